//! Pulling tickets from the work queues: only for the models that this node serves, and only what it can start soon.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use async_nats::jetstream::{
    AckKind, Message,
    consumer::{PullConsumer, pull},
};
use futures_util::StreamExt;
use tokio::{sync::Notify, task::JoinHandle, time::timeout};

use super::{
    Fleet,
    broker::Broker,
    format::{BlobId, Command, Holds, Lane, Millis, NodeId, Outcome},
    link::RETRY_PAUSE,
    roster::{BEAT, condition},
    vital,
    work::Shift,
};
use crate::{catalog::NamedModel, ledger::Ledger, ledger::rules, node::Node, store::Load};

/// The broker hands a ticket to another node once its holder has not spoken for this long.
const ACK_WAIT: Duration = Duration::from_secs(5);
const PULL_TIME: Duration = Duration::from_secs(1);
const MOST_TICKETS_A_PULL: u64 = 256;
/// A node whose function fails on everything takes one parcel this often, to find out whether it works again.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// A parcel that the queue has passed by this much has lost its ticket.
const LOST_AFTER: Millis = 10_000;

/// What this node has taken from one lane, and has not run yet.
#[derive(Default)]
struct Tab {
    cost: AtomicU64,
    paid: Notify,
    suspects: tokio::sync::Mutex<()>,
}

/// A part of a tab.
pub struct Debt {
    fleet: Arc<Fleet>,
    tab: Arc<Tab>,
    load: Load,
}

impl Debt {
    /// The lock that lets one of the lane's suspects run at a time.
    pub fn suspects(&self) -> &tokio::sync::Mutex<()> {
        &self.tab.suspects
    }

    pub fn split_off(&mut self, cost: u64) -> Self {
        let load = Load { cost: cost.min(self.load.cost), ..Load::default() };
        self.load = self.load - load;
        Self { fleet: self.fleet.clone(), tab: self.tab.clone(), load }
    }
}

impl Drop for Debt {
    fn drop(&mut self) {
        self.tab.cost.fetch_sub(self.load.cost, Relaxed);
        self.fleet.held_bytes.fetch_sub(self.load.bytes, Relaxed);
        self.tab.paid.notify_one();
    }
}

pub fn served_model<'a>(node: &'a Node, Lane { model, holds }: &Lane) -> Option<&'a Arc<NamedModel>> {
    node.catalog.names.get(&**model).filter(|named| holds.suits(&named.fingerprint))
}

impl Holds {
    pub fn suits(&self, own: &str) -> bool {
        !matches!(self, Self::Pieces { fingerprint } if **fingerprint != *own)
    }
}

struct Puller {
    fleet: Arc<Fleet>,
    lane: Lane,
    tab: Arc<Tab>,
    /// Of the last ticket's parcel.
    usual_cost: u64,
    next_probe: Instant,
    /// The queue has given out the tickets that it got before this.
    reached: Millis,
    next_search: Instant,
}

impl Fleet {
    /// Starts a puller for each lane that has work for this node.
    pub(super) async fn pull_lanes(self: Arc<Self>) {
        let (mut pullers, mut applied) = (BTreeMap::<Lane, JoinHandle<()>>::new(), self.applied.subscribe());
        while !self.closing.initialized() {
            pullers.retain(|_, puller| !puller.is_finished());
            let node = self.node();
            let is_new = |lane: &&Lane| !pullers.contains_key(lane) && served_model(&node, lane).is_some();
            let lanes = Vec::from_iter(self.index.lock().lanes.keys().filter(is_new).cloned());
            for lane in lanes {
                let (fleet, now) = (self.clone(), Instant::now());
                let puller = Puller {
                    fleet,
                    lane: lane.clone(),
                    tab: Arc::default(),
                    usual_cost: u64::MAX,
                    next_probe: now,
                    reached: 0,
                    next_search: now,
                };
                pullers.insert(lane, tokio::spawn(puller.run()));
            }
            drop(node);
            let _ = timeout(RETRY_PAUSE, applied.changed()).await;
        }
    }

    /// Whether the lane's work is better left to other nodes.
    pub(super) fn is_unfit(&self, node: &Node, named: &NamedModel, lane: &Lane) -> bool {
        let has_a_healthy_node = || {
            let roster = self.roster.lock();
            roster.offers(&lane.model).any(|(_, offer)| offer.is_healthy && lane.holds.suits(&offer.card.fingerprint))
        };
        let (has_a_processor, is_healthy) = condition(node, named);
        !has_a_processor || (!is_healthy && has_a_healthy_node())
    }

    pub(super) fn is_busy_elsewhere(&self, node: Option<NodeId>) -> bool {
        node.is_some_and(|node| node != self.id && !self.roster.lock().is_silent(node))
    }
}

impl Puller {
    async fn run(mut self) {
        let fleet = self.fleet.clone();
        let pull = async {
            while let Err(cause) = self.pull().await {
                tracing::debug!(%cause, "cannot pull from NATS");
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        };
        rules::wait_until(&fleet.closing, None, pull).await;
    }

    async fn consumer(&self) -> Result<PullConsumer> {
        let (broker, name) = (&self.fleet.broker, Broker::queue_of(&self.lane));
        let config = pull::Config {
            durable_name: Some(name.clone()),
            description: Some(self.lane.model.to_string()),
            filter_subject: broker.tickets_of(&self.lane),
            ack_wait: ACK_WAIT,
            max_ack_pending: -1,
            max_waiting: 1 << 14,
            ..Default::default()
        };
        // When several nodes make it at once, the broker answers only one of them.
        Ok(timeout(PULL_TIME, broker.streams()?.work.get_or_create_consumer(&name, config)).await??)
    }

    /// It ends when this node no longer serves the lane.
    async fn pull(&mut self) -> Result<()> {
        let (consumer, mut applied) = (self.consumer().await?, self.fleet.applied.subscribe());
        while let Some(allowance) = self.allowance() {
            let held = self.tab.cost.load(Relaxed);
            if held >= allowance {
                tokio::select! {
                    () = self.tab.paid.notified() => {}
                    _ = applied.changed() => {}
                    () = tokio::time::sleep(RETRY_PAUSE) => {}
                }
                continue;
            }
            let wanted = (allowance - held).div_ceil(self.usual_cost).min(MOST_TICKETS_A_PULL);
            let (asked, mut came) = (self.fleet.now(), 0);
            let mut tickets = consumer.batch().max_messages(wanted as usize).expires(PULL_TIME).messages().await?;
            // The broker says when a pull has expired, so silence means that its consumer or its leader is gone.
            while let Some(ticket) = timeout(2 * PULL_TIME, tickets.next()).await? {
                self.receive(ticket.map_err(|error| anyhow!(error))?).await;
                came += 1;
            }
            if came < wanted {
                self.reached = asked;
            }
            self.requeue_lost_parcels().await;
        }
        Ok(())
    }

    /// The cost that this node should hold: its appetite, or its share of a backlog too small to satisfy all nodes.
    fn allowance(&mut self) -> Option<u64> {
        let (fleet, lane, node) = (&self.fleet, &self.lane, self.fleet.node());
        let named = served_model(&node, lane)?;
        if fleet.is_unfit(&node, named, lane) {
            return Some((condition(&node, named).0 && self.next_probe <= Instant::now()).into());
        }
        let (unfinished, is_full) = {
            let index = fleet.index.lock();
            (
                index.lanes.get(lane).map_or(0, |backlog| backlog.unfinished.cost),
                index.result_bytes >= index.byte_limit(fleet.limits),
            )
        };
        // A function's outputs can outgrow their estimates, and only this keeps the store bounded then.
        if is_full {
            return Some(0);
        }
        if fleet.held_bytes.load(Relaxed) >= node.pending.limit() {
            return Some(1);
        }
        let (own, roster) = (rules::appetite(&node, named).max(1), fleet.roster.lock());
        let rivals = roster
            .working_offers(&lane.model)
            .filter(|(id, offer)| *id != fleet.id && lane.holds.suits(&offer.card.fingerprint));
        let all = own + rivals.map(|(_, offer)| offer.card.appetite).sum::<u64>();
        Some((unfinished.min(all) * own).div_ceil(all).max(1))
    }

    async fn receive(&mut self, ticket: Message) {
        let fleet = self.fleet.clone();
        let id: BlobId = postcard::from_bytes(&ticket.payload).unwrap_or_default();
        if fleet.index.lock().awaits(id) {
            fleet.commit(Command::Nothing).await;
        }
        let (blob, parcel) = {
            let index = fleet.index.lock();
            (index.blob(id), index.parcel(id).filter(|parcel| parcel.lane == self.lane).cloned())
        };
        let Some((blob, parcel)) = blob.zip(parcel) else {
            // Stale tickets come in runs, as after a group is cancelled.
            self.usual_cost = (self.usual_cost / 2).max(1);
            return drop(ticket.ack().await);
        };
        // A ticket comes again while its parcel runs if the broker has missed its holder's word, as in an election.
        if fleet.is_busy_elsewhere(parcel.holder) || fleet.shifts.lock().contains(&id) {
            return drop(ticket.ack_with(AckKind::Nak(Some(BEAT))).await);
        }
        let (held, node) = (self.tab.cost.load(Relaxed), fleet.node());
        if self.allowance().is_none_or(|allowance| held >= 2 * allowance) {
            return drop(ticket.ack_with(AckKind::Nak(None)).await);
        }
        (self.usual_cost, self.next_probe) = (parcel.load.cost.max(1), Instant::now() + PROBE_INTERVAL);
        if parcel.holder.is_none() && ticket.info().is_ok_and(|info| info.delivered == 1) {
            self.reached =
                self.reached.max(ticket.info().map_or(0, |info| info.published.unix_timestamp() as Millis * 1000));
        }
        self.tab.cost.fetch_add(parcel.load.cost, Relaxed);
        fleet.held_bytes.fetch_add(parcel.load.bytes, Relaxed);
        fleet.shifts.lock().insert(id);
        let debt = Debt { fleet: fleet.clone(), tab: self.tab.clone(), load: parcel.load };
        tokio::spawn(vital(Shift::new(fleet, node, self.lane.clone(), blob).work(ticket, parcel.holder, debt)));
    }

    /// A ticket is missing if its issuer died just after the 202, or if the broker has dropped it.
    async fn requeue_lost_parcels(&mut self) {
        if Instant::now() < self.next_search {
            return;
        }
        self.next_search = Instant::now() + BEAT;
        let (fleet, before) = (&self.fleet, self.reached.saturating_sub(LOST_AFTER));
        let old: Vec<_> = {
            let index = fleet.index.lock();
            let old = index.lanes.get(&self.lane).into_iter().flat_map(|backlog| backlog.parcels.range(..(before, 0)));
            old.filter_map(|&(_, id)| Some((id, index.parcel(id)?.holder))).collect()
        };
        let is_lost =
            |(id, holder): &(BlobId, _)| !fleet.is_busy_elsewhere(*holder) && !fleet.shifts.lock().contains(id);
        let parcels = Vec::from_iter(old.into_iter().filter(is_lost).map(|(id, _)| id));
        if !parcels.is_empty()
            && let Outcome::Numbers(parcels) = fleet.commit(Command::Requeue { parcels, before }).await
        {
            tracing::info!(model = &*self.lane.model, parcels = parcels.len(), "queued work again that had no ticket");
            fleet.issue_tickets(parcels);
        }
    }
}

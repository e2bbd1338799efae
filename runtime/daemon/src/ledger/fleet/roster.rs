//! The nodes, as each announces itself once a second. No ending depends on this: it tells what is likely, and is shown.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::scheduler::Prospect;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::{
    Fleet,
    format::{Card, NodeId},
};
use crate::{
    answer::to_json,
    catalog::NamedModel,
    items::Inputs,
    ledger::{Ledger, rules},
    node::Node,
    prepare::Ask,
    status::Status,
};

pub const BEAT: Duration = Duration::from_secs(1);
/// A node is silent after this many of this node's own beats have come back without one of its own. So nobody is blamed
/// for the time in which this node was frozen, or the broker away.
const SILENT_BEATS: u64 = 4;
/// It leaves the status after this in any case.
const SHOWN_FOR: Duration = Duration::from_secs(6);

#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    pub card: Card,
    pub has_a_processor: bool,
    pub is_healthy: bool,
    /// The most that it can serve in a second, where that is known.
    pub top_rate: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Beat {
    id: NodeId,
    is_on_time: bool,
    #[serde(default)]
    is_joined: bool,
    /// With none, it says goodbye.
    pub status: Option<Box<RawValue>>,
    pub name: Arc<str>,
    pub offers: BTreeMap<Arc<str>, Offer>,
}

pub struct Member {
    pub beat: Beat,
    beats: u64,
    heard: Instant,
}

#[derive(Default)]
pub struct Roster {
    /// Of this node's own, that have come back.
    beats: u64,
    /// This node is one of them.
    members: BTreeMap<NodeId, Member>,
}

impl Roster {
    /// Whether every node has had time to be heard.
    pub fn is_complete(&self) -> bool {
        self.beats > 1
    }

    pub fn is_silent(&self, node: NodeId) -> bool {
        self.is_complete() && !self.members.contains_key(&node)
    }

    /// The one that does the chores. Two at once would only waste work.
    pub fn keeper(&self) -> Option<NodeId> {
        self.members.iter().find(|(_, member)| member.beat.is_joined && self.is_complete()).map(|(&id, _)| id)
    }

    pub fn shown(&self) -> impl Iterator<Item = (NodeId, &Beat)> {
        self.members
            .iter()
            .filter(|(_, member)| member.heard.elapsed() < SHOWN_FOR)
            .map(|(&id, member)| (id, &member.beat))
    }

    pub fn all_offers(&self) -> impl Iterator<Item = (&Arc<str>, &Offer)> {
        self.members.values().flat_map(|member| &member.beat.offers)
    }

    pub fn models(&self) -> impl Iterator<Item = &Arc<str>> {
        self.all_offers().map(|(model, _)| model)
    }

    pub fn offers(&self, model: &str) -> impl Iterator<Item = (NodeId, &Offer)> {
        self.members.iter().filter_map(move |(&id, member)| Some((id, member.beat.offers.get(model)?)))
    }

    pub fn working_offers(&self, model: &str) -> impl Iterator<Item = (NodeId, &Offer)> {
        self.offers(model).filter(|(_, offer)| offer.has_a_processor)
    }

    /// It says whether the node is new.
    fn note(&mut self, beat: Beat, own: NodeId) -> bool {
        self.beats += u64::from(beat.id == own && beat.is_on_time);
        let (id, beats) = (beat.id, self.beats);
        self.members.retain(|_, member| member.beats + SILENT_BEATS > beats);
        if beat.status.is_none() {
            self.members.remove(&id);
            return false;
        }
        self.members.insert(id, Member { beat, beats, heard: Instant::now() }).is_none()
    }
}

impl Offer {
    pub fn new(node: &Arc<Node>, named: &NamedModel) -> Option<Self> {
        let empty = to_raw_value("").ok()?;
        let (model, input) = (Some(named.name.to_string()), Inputs::Json(&empty));
        let checked = Ask { model, input, partial: Some(true), ..Ask::default() }.check(node, Instant::now()).ok()?;
        let (demand, least_cost, runtime) = (&checked.demand.0, checked.demand.cost(), &node.runtime);
        let appetite = rules::appetite(node, named);
        let top_rate = named.id().and_then(|model| {
            let cost = 1 + 1000 * appetite;
            let alone = runtime.forecast(Prospect { model, cost, patient: true, behind: 0 }).alone;
            (!alone.is_zero()).then(|| cost as f64 / alone.as_secs_f64())
        });
        // A pipeline goes at the pace of its slowest step.
        let rates =
            demand.iter().map(|&(model, cost)| Some(runtime.likely_rate(model)? * least_cost as f64 / cost as f64));
        let card = Card {
            fingerprint: named.fingerprint.as_str().into(),
            is_built_in: named.built_in().is_some(),
            least_cost,
            most_cost: named.built_in().map_or(least_cost, |model| model.network.max_tokens as u64),
            output_bytes: checked.output_bytes,
            appetite,
            rate: rates.collect::<Option<Vec<_>>>().and_then(|rates| rates.into_iter().reduce(f64::min)),
        };
        let (has_a_processor, is_healthy) = condition(node, named);
        Some(Self { card, has_a_processor, is_healthy, top_rate })
    }
}

/// Whether each model that it needs has a processor, and whether each works.
pub fn condition(node: &Node, named: &NamedModel) -> (bool, bool) {
    let models = rules::queues_of(named);
    let has_a_processor = !models.iter().any(|&model| node.runtime.has_no_processor(model));
    (has_a_processor, node.runtime.first_unhealthy(models.into_iter()).is_none())
}

impl Fleet {
    pub(super) fn offers(&self) -> BTreeMap<Arc<str>, Offer> {
        let node = self.node();
        let served = node.catalog.names.values().filter(|_| !self.closing.initialized());
        served.filter_map(|named| Some((named.name.clone(), Offer::new(&node, named)?))).collect()
    }

    async fn say(&self, status: Option<Box<RawValue>>, is_on_time: bool) {
        let is_joined = self.link.borrow().fault().is_none();
        let beat = Beat { id: self.id, is_on_time, is_joined, status, name: self.name.clone(), offers: self.offers() };
        // Beats that waited for a connection would come all at once.
        if self.broker.is_connected() {
            let _ = self.broker.client.publish(self.broker.subject("nodes"), to_json(&beat).into()).await;
        }
    }

    pub(super) async fn say_goodbye(&self) {
        self.say(None, false).await;
    }

    /// A new node is answered at once, so that it knows the others before its first request.
    pub(super) async fn keep_roster(self: Arc<Self>) -> anyhow::Result<()> {
        let mut beats = self.broker.client.subscribe(self.broker.subject("nodes")).await?;
        let (mut timer, mut is_answer_due) = (tokio::time::interval(BEAT), false);
        timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let is_on_time = tokio::select! {
                biased;
                Some(message) = beats.next() => {
                    let beat = serde_json::from_slice(&message.payload).ok();
                    is_answer_due |= beat.is_some_and(|beat| self.roster.lock().note(beat, self.id));
                    continue;
                }
                _ = timer.tick() => true,
                () = self.offers_changed.notified() => false,
                () = std::future::ready(()), if is_answer_due => false,
            };
            is_answer_due = false;
            let status = Status::take(&self.node(), &*self);
            self.say(to_raw_value(&status).ok(), is_on_time).await;
        }
    }
}

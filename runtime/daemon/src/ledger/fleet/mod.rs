//! The ledger of a fleet, in NATS JetStream.
//!
//! Inputs and answers are blobs in a data stream. What happens to a request is a command in a log, from which every node
//! works out the same [`Index`]. A work queue hands out a ticket for each parcel of inputs, and hands it out again if
//! its holder falls silent. Order, replication and redelivery are all the broker's.

mod blobs;
mod broker;
mod call;
mod chores;
mod credentials;
mod fetch;
mod follow;
mod format;
mod index;
mod join;
mod link;
mod overview;
mod pack;
mod pull;
mod roster;
mod scribe;
mod submit;
mod tidy;
mod vet;
mod work;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    panic::AssertUnwindSafe,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use batchd_core::{Error, Run, State};
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{Notify, SetOnce, mpsc, watch},
    task::JoinSet,
};

pub use self::broker::Broker;
use self::{
    follow::Watch,
    format::{BlobId, Command, Id, Limits, Millis, NodeId, Outcome},
    index::Index,
    link::Link,
    roster::Roster,
    scribe::Errand,
};
use super::{Cursor, Drain, Fetch, Found, Ledger, LedgerStatus, Receipts, Submitted, rules};
use crate::{answer::Ending, budget::Reservation, node::Node, prepare::Admitted, status::FleetStatus};

/// How long the start waits for the broker. After that, the node serves its own routes and joins when it can.
const JOINING_TIME: Duration = Duration::from_secs(10);

pub struct Fleet {
    own: Weak<Self>,
    id: NodeId,
    name: Arc<str>,
    node: RwLock<Arc<Node>>,
    limits: Limits,
    broker: Broker,
    link: watch::Sender<Link>,
    roster: Mutex<Roster>,
    offers_changed: Notify,

    index: Mutex<Index>,
    is_rebuilding: AtomicBool,
    /// Of each message of the log.
    applied: watch::Sender<()>,
    /// Of each one that ends a request.
    stored: Notify,
    /// It is locked after the index.
    watches: Mutex<HashMap<Id, Watch>>,
    /// The broker's time at this node's last batch.
    clock: Mutex<(Millis, Instant)>,
    /// Callers' orders are bounded by the connections, and the others by the work that this node holds.
    orders: mpsc::UnboundedSender<Errand>,
    callers: AtomicU64,

    /// The parcels that this node is running, and their bytes.
    shifts: Mutex<HashSet<BlobId>>,
    held_bytes: AtomicU64,
    /// By address, the runs that are not known to have reached a processor.
    unbegun: Mutex<HashMap<usize, (Id, Arc<Run>)>>,
    suspects: tokio::sync::Mutex<()>,
    /// Each parcel and each caller's run holds a receiver.
    busy: watch::Sender<()>,
    closing: SetOnce<()>,
    putting_back: SetOnce<()>,
    tasks: Mutex<JoinSet<()>>,
}

impl Fleet {
    pub async fn join(broker: Broker, node: Arc<Node>, name: Arc<str>) -> Arc<Self> {
        let ((orders, received), config) = (mpsc::unbounded_channel(), &node.config);
        let time_to_live = config.result_ttl.as_millis().try_into().unwrap_or(Millis::MAX);
        let limits =
            Limits { max_bytes: config.max_result_bytes.0, max_requests: config.fleet.max_requests, time_to_live };
        let fleet = Arc::new_cyclic(|own| Self {
            own: own.clone(),
            id: uuid::Uuid::now_v7().as_u64_pair().1,
            name,
            node: node.into(),
            limits,
            broker,
            link: watch::Sender::new(Link::Away { cause: "none has answered yet".into() }),
            roster: Mutex::default(),
            offers_changed: Notify::new(),
            index: Mutex::default(),
            is_rebuilding: false.into(),
            applied: watch::Sender::new(()),
            stored: Notify::new(),
            watches: Mutex::default(),
            clock: Mutex::new((0, Instant::now())),
            orders,
            callers: AtomicU64::new(0),
            shifts: Mutex::default(),
            held_bytes: AtomicU64::new(0),
            unbegun: Mutex::default(),
            suspects: tokio::sync::Mutex::new(()),
            busy: watch::Sender::new(()),
            closing: SetOnce::new(),
            putting_back: SetOnce::new(),
            tasks: Mutex::default(),
        });
        fleet.spawn(fleet.clone().follow());
        fleet.spawn(fleet.clone().write_orders(received));
        fleet.spawn(fleet.clone().watch_link());
        fleet.spawn(fleet.clone().keep_roster());
        fleet.spawn(fleet.clone().vet_for_others());
        fleet.spawn(fleet.clone().renew_offers());
        fleet.spawn(fleet.clone().pull_lanes());
        fleet.spawn(fleet.clone().report_beginnings());
        fleet.spawn(fleet.clone().keep_time());
        fleet.spawn(fleet.clone().keep_house());
        fleet.spawn(fleet.clone().keep_tidy());

        let patience = if fleet.broker.is_connected() { JOINING_TIME } else { Duration::ZERO };
        let _ = tokio::time::timeout(patience, fleet.commit(Command::Nothing)).await;
        if let Some(fault) = fleet.link.borrow().fault() {
            tracing::error!("submissions are refused for now, since {fault}");
        }
        fleet
    }

    fn spawn<T: 'static>(&self, task: impl Future<Output = T> + Send + 'static) {
        self.tasks.lock().spawn(vital(task));
    }

    fn shared(&self) -> Arc<Self> {
        self.own.upgrade().expect("its caller holds it")
    }
}

/// Without such a task, the node would look healthy to the fleet and hold up its work for ever.
async fn vital<T>(task: impl Future<Output = T>) {
    AssertUnwindSafe(task).catch_unwind().await.map_or_else(|_| std::process::abort(), drop);
}

#[async_trait]
impl Ledger for Fleet {
    fn submit(self: Arc<Self>, submitted: Submitted) -> Result<BoxFuture<'static, Result<Receipts, Error>>, Error> {
        let (checked, reservations) = (self.check(&submitted)?, submitted.reservations);
        Ok(Box::pin(async move {
            let _reservations = reservations;
            self.accept(checked).await
        }))
    }

    async fn call(self: Arc<Self>, admitted: Admitted) -> Result<(Ending, Arc<Reservation>), Error> {
        rules::while_it_has_a_processor(admitted, |admitted| self.run_or_join(admitted)).await
    }

    async fn collect(&self, ids: Arc<[Arc<str>]>, fetch: Fetch) -> Result<Found, Error> {
        self.shared().await_ids(&ids, fetch).await
    }

    async fn drain(&self, drain: Drain, fetch: Fetch) -> Result<(Found, Cursor), Error> {
        self.shared().await_results(drain, fetch).await
    }

    async fn delete(&self, id: Arc<str>) -> Result<(State, bool), Error> {
        match self.ask(Command::Delete(id)).await? {
            Outcome::Ended(stage) => Ok((stage.into(), false)),
            Outcome::Forgotten(stage) => Ok((stage.into(), true)),
            _ => Err(Error::unknown_request()),
        }
    }

    async fn cancel_group(&self, group: Arc<str>) -> Result<usize, Error> {
        Ok(if let Outcome::Count(count) = self.ask(Command::CancelGroup(group)).await? { count } else { 0 })
    }

    fn status(&self) -> LedgerStatus {
        self.ledger_status()
    }

    fn fleet(&self) -> Option<FleetStatus> {
        Some(self.overview())
    }

    /// A node that has models can serve their callers alone.
    fn check_health(&self) -> Result<(), Error> {
        let is_gateway = self.node().catalog.names.is_empty();
        self.link.borrow().fault().filter(|_| is_gateway).map_or(Ok(()), Err)
    }

    fn stranded(&self) -> BTreeMap<String, u64> {
        let (mut stranded, roster) = (rules::not_served(&self.node(), self.status()), self.roster.lock());
        stranded.retain(|model, _| roster.offers(model).all(|(id, _)| id == self.id));
        stranded
    }

    fn close(&self) {
        let _ = self.closing.set(());
        self.offers_changed.notify_one();
    }

    async fn until_idle(&self) {
        self.busy.closed().await;
    }

    fn put_all_back(&self) {
        let _ = self.putting_back.set(());
    }

    async fn stop(&self) {
        let _ = self.unless_away(self.busy.closed()).await;
        self.tasks.lock().abort_all();
        self.say_goodbye().await;
        let _ = self.unless_away(self.broker.client.flush()).await;
    }

    fn node(&self) -> Arc<Node> {
        self.node.read().clone()
    }

    fn set_node(&self, node: Arc<Node>) {
        let _before = std::mem::replace(&mut *self.node.write(), node);
        self.offers_changed.notify_one();
    }
}

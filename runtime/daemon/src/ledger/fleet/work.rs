//! Running one parcel. Its ticket is acknowledged only once the log has an ending for each of its requests.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use async_nats::jetstream::{AckKind, Message};
use batchd_core::{Run, Terms};
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};

use super::{
    Fleet,
    format::{Blob, Command, Id, Lane, Maker, NodeId, Outcome, Stage, Task},
    pull::{Debt, served_model},
    roster::BEAT,
    scribe::Order,
    vet::shift,
};
use crate::{
    answer::Names,
    ledger::Ledger,
    ledger::rules::{self, Concluded},
    node::Node,
};

/// How often the log is told which requests have begun. Most end sooner.
const BEGIN_INTERVAL: Duration = Duration::from_millis(100);
/// A node keeps a parcel for this many beats while its model is down.
const UNFIT_BEATS: u32 = 2;

/// A run that the log will be told of, if it begins and does not end at once.
pub struct Running<'a> {
    fleet: &'a Fleet,
    pub run: Arc<Run>,
}

impl<'a> Running<'a> {
    pub fn new(fleet: &'a Fleet, id: &Id, run: Arc<Run>) -> Self {
        fleet.unbegun.lock().insert(Arc::as_ptr(&run).addr(), (id.clone(), run.clone()));
        Self { fleet, run }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.fleet.unbegun.lock().remove(&Arc::as_ptr(&self.run).addr());
    }
}

impl Fleet {
    pub(super) async fn report_beginnings(self: Arc<Self>) {
        let mut seen = Vec::<(Id, std::sync::Weak<Run>)>::new();
        loop {
            tokio::time::sleep(BEGIN_INTERVAL).await;
            let lasting = Vec::from_iter(seen.drain(..).filter(|(_, run)| run.strong_count() > 0).map(|(id, _)| id));
            let runtime = self.node().runtime.clone();
            let mut unbegun = Vec::from_iter(self.unbegun.lock().values().cloned());
            unbegun.retain(|(_, run)| run.progress(&runtime).started);
            for (id, run) in unbegun {
                self.unbegun.lock().remove(&Arc::as_ptr(&run).addr());
                seen.push((id, Arc::downgrade(&run)));
            }
            if !lasting.is_empty() {
                self.commit(Command::Mark { ids: lasting, has_begun: true }).await;
            }
        }
    }
}

pub struct Shift {
    fleet: Arc<Fleet>,
    /// It keeps this version of the model served.
    node: Arc<Node>,
    lane: Lane,
    blob: Blob,
    /// Once it is set, what has no outcome yet is left to other nodes.
    is_given_up: watch::Sender<bool>,
    saw_death: AtomicBool,
    /// The requests that had begun when it was given up.
    interrupted: Mutex<Vec<Id>>,
    _busy: watch::Receiver<()>,
}

impl Shift {
    pub fn new(fleet: Arc<Fleet>, node: Arc<Node>, lane: Lane, blob: Blob) -> Self {
        let _busy = fleet.busy.subscribe();
        Self {
            fleet,
            node,
            lane,
            blob,
            is_given_up: watch::Sender::new(false),
            saw_death: false.into(),
            interrupted: Mutex::default(),
            _busy,
        }
    }

    pub async fn work(self, ticket: Message, from: Option<NodeId>, debt: Debt) {
        let (fleet, parcel) = (&self.fleet, self.blob.id);
        let work = async {
            self.run_parcel(from, debt).await;
            if fleet.index.lock().parcel(parcel).is_some_and(|parcel| parcel.holder == Some(fleet.id)) {
                let mark = Command::Mark { ids: std::mem::take(&mut self.interrupted.lock()), has_begun: false };
                let release = Command::Release { parcel, saw_death: self.saw_death.load(Relaxed) };
                tokio::join!(fleet.commit(mark), fleet.commit(release));
            }
        };
        tokio::select! {
            biased;
            () = work => {}
            () = self.keep(&ticket) => {}
        }
        fleet.shifts.lock().remove(&parcel);
        let has_work = fleet.index.lock().parcel(parcel).is_some_and(|parcel| parcel.lane == self.lane);
        let pause = (!fleet.closing.initialized() && !*self.is_given_up.borrow()).then_some(BEAT);
        let _ = ticket.ack_with(if has_work { AckKind::Nak(pause) } else { AckKind::Ack }).await;
    }

    /// Tells the broker that the work goes on, however long a batch takes. It never returns.
    async fn keep(&self, ticket: &Message) {
        let mut unfit_beats = 0;
        loop {
            tokio::time::sleep(BEAT).await;
            if self.fleet.broker.is_connected() {
                let _ = ticket.ack_with(AckKind::Progress).await;
            }
            let named = served_model(&self.node, &self.lane);
            let is_unfit = named.is_none_or(|named| self.fleet.is_unfit(&self.node, named, &self.lane));
            unfit_beats = if is_unfit { unfit_beats + 1 } else { 0 };
            let is_repinned =
                self.fleet.index.lock().parcel(self.blob.id).is_some_and(|parcel| parcel.lane != self.lane);
            if unfit_beats >= UNFIT_BEATS || is_repinned {
                self.is_given_up.send_replace(true);
            }
        }
    }

    async fn run_parcel(&self, from: Option<NodeId>, mut debt: Debt) -> Option<()> {
        let (fleet, parcel) = (&self.fleet, self.blob.id);
        served_model(&self.node, &self.lane)?;
        // The claim is in the log before anything runs, so a death that this parcel causes is counted.
        let claim = fleet.commit(Command::Claim { parcel, lane: self.lane.clone(), from });
        let (Outcome::Granted { is_suspect }, bytes) =
            tokio::join!(claim, fleet.persist(|| fleet.broker.get_blob(self.blob)))
        else {
            return None;
        };
        let Some(tasks) = bytes.ok()?.and_then(|bytes| postcard::from_bytes::<Vec<Task>>(&bytes).ok()) else {
            tracing::error!(model = &*self.lane.model, "stored requests are damaged");
            fleet.commit(Command::Damaged(parcel)).await;
            return None;
        };
        let mut wanted = Vec::new();
        for task in tasks {
            let open = {
                let index = fleet.index.lock();
                let entry = index.entry(&task.id);
                entry.and_then(|entry| {
                    Some((entry.names(), entry.open()?.unanswered_in(parcel)?.cost, entry.open()?.runner))
                })
            };
            // A caller's node is running it. If that fails, this parcel's ticket comes round again.
            let is_called = |node| node == fleet.id || fleet.is_busy_elsewhere(Some(node));
            if let Some((names, cost, _)) =
                open.filter(|(.., runner)| !runner.is_some_and(|runner| is_called(runner.node)))
            {
                wanted.push((task, names, debt.split_off(cost)));
            }
        }
        drop(debt.split_off(u64::MAX));
        if !is_suspect {
            let tasks = FuturesUnordered::from_iter(
                wanted.into_iter().map(|(task, names, debt)| self.run_task(task, names, debt)),
            );
            tasks.count().await;
            return Some(());
        }
        for (task, names, own_debt) in wanted {
            let _alone =
                (debt.suspects().lock().await, timeout(rules::SUSPECT_HEAD_START, fleet.suspects.lock()).await);
            (fleet.commit(Command::Try { parcel, id: task.id.clone() }).await == Outcome::Done).then_some(())?;
            self.run_task(task, names, own_debt).await?;
        }
        Some(())
    }

    /// `None` means that it is left to other nodes.
    async fn run_task(&self, Task { id, first_item, body }: Task, names: Names, debt: Debt) -> Option<()> {
        let (fleet, node, began) = (&self.fleet, &self.node, Instant::now());
        let running = Running::new(fleet, &id, Run::new(Terms { deadline: None, patient: true }));
        let run = async {
            let (_, about, plan) = match rules::prepare_stored(node.clone(), names.clone(), body, began).await {
                Ok(prepared) => prepared,
                Err(error) => return (None, Err(error)),
            };
            (Some(about), plan.start(&node.runtime, running.run.clone()).await)
        };
        let (about, mut outcome) = {
            let mut run = std::pin::pin!(run);
            tokio::select! {
                biased;
                _ = fleet.until_ended(&id, |open| open.unanswered_in(self.blob.id).is_some()) => return Some(()),
                () = self.until_given_up(&running.run) => {
                    let progress = running.run.progress(&node.runtime);
                    self.saw_death.fetch_or(progress.saw_death, Relaxed);
                    self.interrupted.lock().extend(progress.started.then(|| id.clone()));
                    return None;
                }
                ran = &mut run => ran,
            }
        };
        drop((running, debt));
        match &mut outcome {
            Ok(served) => served
                .outputs
                .iter_mut()
                .filter_map(|output| output.as_mut().err())
                .for_each(|error| shift(error, first_item)),
            Err(error) => shift(error, first_item),
        }
        let concluded = match (about, outcome) {
            (Some(about), outcome) => rules::conclude(about, outcome).await,
            (None, outcome) => Concluded::failed(&names, outcome.err()?),
        };
        let maker = Maker::Parcel { id: self.blob.id, checksum: self.blob.checksum, holds: self.lane.holds.clone() };
        let (stage, answer) = (Stage::after(concluded.ending.code), Some(concluded.ending.answer.clone()));
        if let Outcome::Ended(_) = fleet.commit(Order::Finish { id, maker, stage, answer }).await {
            concluded.record(node, &names, began);
        }
        Some(())
    }

    /// At a shutdown, what has begun may finish.
    async fn until_given_up(&self, run: &Run) {
        let (fleet, mut is_given_up) = (&self.fleet, self.is_given_up.subscribe());
        let shutdown = async {
            fleet.closing.wait().await;
            if run.progress(&self.node.runtime).started {
                fleet.putting_back.wait().await;
            }
        };
        tokio::select! {
            _ = is_given_up.wait_for(|&is_given_up| is_given_up) => {}
            () = shutdown => {}
        }
    }
}

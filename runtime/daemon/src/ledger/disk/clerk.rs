//! The thread that owns the store: its transactions, and what follows from their success or failure.

use std::{
    collections::HashMap,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::Error;
use tokio::sync::{SetOnce, oneshot};

use super::{
    DiskLedger, Ledger,
    book::{Fault, Live},
};
use crate::{
    answer::Names,
    history::Subject,
    node::Node,
    store::{Digest, Store, Stored, Waiting, since_1970},
};

/// A transaction takes no more orders after this, so that a flood cannot hold back the answers to the first.
const GATHERING_TIME: Duration = Duration::from_millis(10);
/// How often free space is measured, and a store that has failed is tried again.
const TICK: Duration = Duration::from_secs(1);

pub type Reply = Box<dyn FnOnce() + Send>;
type Work = Box<dyn FnOnce(&mut Clerk) -> rusqlite::Result<Reply> + Send>;
/// It is set when a request's result is on disk.
pub type Watch = Arc<SetOnce<()>>;

pub enum Order {
    Write(Work),
    Read(Work),
    /// Store this request's ending.
    Settle(Arc<Live>),
    /// The sender is dropped once the store is closed.
    Stop(oneshot::Sender<()>),
}

pub enum Failure {
    /// Of this order alone, which has changed nothing of its own.
    Refused(Error),
    /// Of the whole transaction.
    Store(rusqlite::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        Self::Store(error)
    }
}

pub enum Known {
    Nothing,
    /// It may be waiting in the store as well.
    Live(Arc<Live>),
    Waiting(Waiting),
    Ended(Stored),
}

impl Known {
    pub fn digest(&self) -> Option<Digest> {
        match self {
            Self::Nothing => None,
            Self::Live(live) => live.digest,
            Self::Waiting(Waiting { digest, .. }) | Self::Ended(Stored { digest, .. }) => Some(*digest),
        }
    }
}

/// What the open transaction does to memory, if it commits.
#[derive(Default)]
pub struct Draft {
    /// These leave the book. They go by address, since two runs may have one ID.
    settled: HashMap<usize, Arc<Live>>,
    has_ended_any: bool,
    watched: Vec<Arc<str>>,
    /// These have ended without leaving the store.
    failed: Vec<(Names, Error)>,
    /// These begin to run, each from its body.
    pub started: Vec<(Arc<Live>, Arc<str>)>,
    /// Those of them that a caller has started, which later orders of the same transaction may meet.
    pub joined: HashMap<Arc<str>, Arc<Live>>,
}

/// The orders of one round that wait for its commit.
#[derive(Default)]
struct Round {
    replies: Vec<Reply>,
    reads: Vec<Work>,
    stop: Option<oneshot::Sender<()>>,
}

pub struct Clerk {
    pub ledger: Arc<DiskLedger>,
    /// As of this round, so that a request starts on the node that was found to serve it.
    pub node: Arc<Node>,
    pub store: Store,
    pub draft: Draft,
    watches: HashMap<Arc<str>, Watch>,
    /// Endings that no commit has taken yet.
    unwritten: Vec<Arc<Live>>,
    has_cleared_marks: bool,
    pub suspect_started: Instant,
    next_tick: Instant,
}

impl Clerk {
    pub fn spawn(ledger: Arc<DiskLedger>, store: Store, orders: flume::Receiver<Order>) -> io::Result<()> {
        let (draft, watches, unwritten) = Default::default();
        let clerk = Self {
            node: ledger.node(),
            ledger,
            store,
            draft,
            watches,
            unwritten,
            has_cleared_marks: false,
            suspect_started: Instant::now(),
            next_tick: Instant::now(),
        };
        // Without its clerk, the daemon would look healthy and store nothing.
        let run =
            move || catch_unwind(AssertUnwindSafe(|| clerk.run(&orders))).unwrap_or_else(|_| std::process::abort());
        std::thread::Builder::new().name("batchd-store".into()).spawn(run).map(drop)
    }

    fn run(mut self, orders: &flume::Receiver<Order>) {
        let mut due = self.next_tick;
        let _stop = loop {
            let first = orders.recv_deadline(due).ok();
            self.node = self.ledger.node();
            if self.next_tick <= Instant::now() {
                self.tick();
            }
            let (arrived, mut round) = (first.into_iter().chain(orders.try_iter()), Round::default());
            let next_chore = self.transaction(|clerk| clerk.gather(arrived, &mut round));
            round.replies.into_iter().filter(|_| next_chore.is_some()).for_each(|reply| reply());
            round.reads.into_iter().filter_map(|read| self.transaction(read)).for_each(|reply| reply());
            due = next_chore.flatten().into_iter().fold(self.next_tick, Instant::min);
            if let Some(stop) = round.stop {
                break stop;
            }
        };
        if self.ledger.check_health().is_ok() {
            // The log holds all that the file lacks, so the next start loses nothing by this.
            self.store.close().unwrap_or_else(|error| tracing::warn!(%error, "cannot tidy the store"));
        }
    }

    /// Carries out the orders that write, and then the clerk's own chores. It says when the next of those is due.
    fn gather(&mut self, arrived: impl Iterator<Item = Order>, round: &mut Round) -> rusqlite::Result<Option<Instant>> {
        // While the store fails, nothing is added that would take callers' own changes down with it.
        let (began, is_sound) = (Instant::now(), self.ledger.book.lock().fault.is_none());
        for order in arrived {
            match order {
                Order::Write(work) => round.replies.push(work(self)?),
                Order::Read(work) => round.reads.push(work),
                Order::Stop(stop) => round.stop = Some(stop),
                Order::Settle(live) => {
                    self.unwritten.push(live.clone());
                    is_sound.then(|| self.settle(&live)).transpose()?;
                }
            }
            if began.elapsed() > GATHERING_TIME {
                break;
            }
        }
        if !is_sound {
            return Ok(None);
        }
        let next_expiry = self.expire()?;
        self.feed()?;
        Ok(next_expiry)
    }

    /// Tries a store that has failed, and gives free pages back.
    fn tick(&mut self) {
        const SHRINKING_PAUSE: Duration = Duration::from_millis(50);
        self.next_tick = Instant::now() + TICK;
        self.watches.retain(|_, watch| Arc::strong_count(watch) > 1);
        self.store.measure_free_disk();
        if self.ledger.check_health().is_err() {
            return;
        }
        if !self.has_cleared_marks {
            let Some(()) = self.transaction(|clerk| clerk.store.clear_marks()) else { return };
            self.has_cleared_marks = true;
            self.store.folder.forget_stop();
        }
        if self.ledger.book.lock().fault.is_some() {
            self.recover();
        }
        if self.ledger.check_health().is_ok() && self.transaction(|clerk| clerk.store.shrink()) == Some(true) {
            self.next_tick = Instant::now() + SHRINKING_PAUSE;
        }
    }

    /// Each step has its own transaction, so that one result which does not fit holds up no other.
    fn recover(&mut self) {
        self.transaction(|clerk| clerk.forget_old_results(since_1970()));
        let mut unwritten = self.unwritten.clone();
        let settle_all = |clerk: &mut Self| unwritten.iter().try_for_each(|live| clerk.settle(live));
        if self.transaction(|clerk| clerk.store.touch().and_then(|()| settle_all(clerk))).is_some() {
            self.ledger.book.lock().fault = None;
            return tracing::info!("the store can be written again");
        }
        unwritten.sort_by_key(|live| live.ending.get().map(|ending| ending.answer.len()));
        for live in unwritten {
            if Instant::now() > self.next_tick || self.transaction(|clerk| clerk.settle(&live)).is_none() {
                break;
            }
        }
        self.transaction(Self::expire);
    }

    /// `None` means that it failed, and has changed nothing.
    fn transaction<T>(&mut self, work: impl FnOnce(&mut Self) -> rusqlite::Result<T>) -> Option<T> {
        let done = self.store.begin().and_then(|()| work(self)).and_then(|done| self.store.commit().map(|()| done));
        let draft = std::mem::take(&mut self.draft);
        match &done {
            Ok(_) => self.publish(draft),
            Err(error) => self.undo(error),
        }
        done.ok()
    }

    fn publish(&mut self, Draft { settled, has_ended_any, watched, failed, mut started, .. }: Draft) {
        let node = &self.node;
        failed.iter().for_each(|(names, error)| Subject::named(node, names, Instant::now()).record(node, Err(error)));
        let mut book = self.ledger.book.lock();
        settled.values().for_each(|live| book.remove(live));
        if self.ledger.closing.initialized() {
            started.drain(..).for_each(|(live, _)| self.ledger.fail(&mut book, &live, Error::stopping()));
        }
        // One may have been cancelled in the same transaction.
        started.retain(|(live, _)| !live.ending.initialized());
        started.iter().for_each(|(live, _)| book.insert(live.clone()));
        book.claimed.clear();
        book.totals.clone_from(&self.store.totals);
        self.unwritten.retain(|live| book.holds(live));
        drop(book);

        started.into_iter().for_each(|(live, body)| {
            drop(self.ledger.tasks.spawn(self.ledger.clone().run_stored(node.clone(), live, body)))
        });
        watched.iter().filter_map(|id| self.watches.remove(id)).for_each(|watch| _ = watch.set(()));
        if has_ended_any {
            self.ledger.stored.notify_waiters();
        }
    }

    fn undo(&mut self, cause: &rusqlite::Error) {
        self.store.roll_back();
        let (fault, mut book) = (Fault::of(cause), self.ledger.book.lock());
        book.claimed.clear();
        if book.fault.as_ref().is_none_or(|before| !before.is_damage && before.error != fault.error) {
            book.fault = Some(fault.clone());
            drop(book);
            tracing::error!(folder = %self.store.folder.path.display(), "{}; new submissions are refused", fault.error);
        }
        if fault.is_damage {
            // If even this fails, so will any write.
            let _ = self.store.forbid_writes();
        }
    }

    pub fn live(&self, id: &str) -> Option<Arc<Live>> {
        let live = self.draft.joined.get(id).cloned().or_else(|| self.ledger.book.lock().live.get(id).cloned());
        live.filter(|live| !self.draft.settled.contains_key(&Arc::as_ptr(live).addr()))
    }

    pub fn look_up(&self, id: &str) -> rusqlite::Result<Known> {
        if let Some(live) = self.live(id) {
            return Ok(Known::Live(live));
        }
        Ok(match self.store.waiting(id)? {
            Some(request) => Known::Waiting(request),
            None => self.store.result(id)?.map_or(Known::Nothing, Known::Ended),
        })
    }

    /// For orders that write, and so can store first an ending whose own order is behind theirs.
    pub fn settle_and_look_up(&mut self, id: &str) -> rusqlite::Result<Known> {
        self.live(id).map(|live| self.settle(&live)).transpose()?;
        self.look_up(id)
    }

    /// Stores its ending, if it has one that is to be stored.
    pub fn settle(&mut self, live: &Arc<Live>) -> rusqlite::Result<()> {
        let id = &live.names.id;
        let is_current = self.live(id).is_some_and(|current| Arc::ptr_eq(&current, live));
        let Some((digest, ending)) = live.digest.as_ref().zip(live.ending.get()).filter(|_| is_current) else {
            return Ok(());
        };
        self.discard(live)?;
        self.store.add_result(&live.names, digest, ending)
    }

    /// Takes it out of the book and the store.
    pub fn discard(&mut self, live: &Arc<Live>) -> rusqlite::Result<()> {
        self.draft.settled.insert(Arc::as_ptr(live).addr(), live.clone());
        self.note_ending(&live.names.id);
        self.store.waiting(&live.names.id)?.map_or(Ok(()), |request| self.store.remove_waiting(&request))
    }

    /// Ends a request of the store's, and its run if it has one.
    pub fn fail(&mut self, request: &Waiting, error: Error) -> rusqlite::Result<()> {
        if let Some(live) = self.live(&request.names.id) {
            return self.fail_live(&live, error);
        }
        self.store.remove_waiting(request)?;
        self.note_ending(&request.names.id);
        self.draft.failed.push((request.names.clone(), error.clone()));
        self.store.add_result(&request.names, &request.digest, &request.names.failed(&error))
    }

    pub fn fail_live(&mut self, live: &Arc<Live>, error: Error) -> rusqlite::Result<()> {
        self.ledger.fail(&mut self.ledger.book.lock(), live, error);
        self.settle(live)
    }

    fn note_ending(&mut self, id: &Arc<str>) {
        self.draft.has_ended_any = true;
        self.draft.watched.extend(self.watches.contains_key(id).then(|| id.clone()));
    }

    pub fn watch(&mut self, id: &Arc<str>) -> Watch {
        self.watches.entry(id.clone()).or_default().clone()
    }
}

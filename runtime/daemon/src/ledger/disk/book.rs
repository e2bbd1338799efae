//! The requests that are running, or whose results are not on disk yet.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::AtomicUsize},
    time::Instant,
};

use batchd_core::{Code, Error, Run, State, Terms};
use tokio::sync::SetOnce;

use super::{DiskLedger, Ledger, Order, rules};
use crate::{
    answer::{Ending, Names},
    budget::Reservation,
    history::{Subject, Work},
    prepare::About,
    store::{self, Digest, Index, Totals},
    value::Outcome,
};

/// New requests leave this much of the disk free, for SQLite's log and for results that outgrow their estimates.
const SPARE_DISK_BYTES: u64 = 64 << 20;

/// One run of a request.
pub struct Live {
    pub names: Names,
    /// With none, it has only a group of its caller's, and its result is not kept.
    pub digest: Option<Digest>,
    /// The memory of a request that did not come from the store. It counts as the store's bytes too.
    pub reservation: Option<Arc<Reservation>>,
    pub run: Arc<Run>,
    pub began: Instant,
    /// How many want it done. Submitting it counts for good. It changes only under the book's lock.
    pub callers: AtomicUsize,
    /// The first one stands. It is set only under the book's lock.
    pub ending: SetOnce<Ending>,
}

#[derive(Clone)]
pub struct Fault {
    pub error: Error,
    /// Any other fault may pass.
    pub is_damage: bool,
}

impl Fault {
    pub fn of(cause: &rusqlite::Error) -> Self {
        let is_damage = store::is_damage(cause);
        let error = match cause.sqlite_error_code() {
            _ if is_damage => {
                Error::new(Code::Unavailable, format!("the store is damaged, and is no longer written: {cause}"))
            }
            Some(rusqlite::ErrorCode::DiskFull) => Error::new(Code::ResultsFull, "the store's disk is full"),
            _ => Error::new(Code::Unavailable, format!("the store has failed: {cause}")),
        };
        Self { error, is_damage }
    }
}

pub struct Book {
    pub live: HashMap<Arc<str>, Arc<Live>>,
    /// The IDs that the open transaction may be adding, and that `index` cannot see yet.
    pub claimed: HashSet<Arc<str>>,
    pub index: Index,
    /// As of the last commit.
    pub totals: Totals,
    /// Of the live requests that will be stored, and have not been.
    pub unstored_bytes: u64,
    pub fault: Option<Fault>,
}

impl Live {
    /// It has one caller.
    pub fn new(
        names: Names,
        digest: Option<Digest>,
        terms: Terms,
        reservation: Option<Arc<Reservation>>,
        began: Instant,
    ) -> Arc<Self> {
        Arc::new(Self {
            names,
            digest,
            reservation,
            run: Run::new(terms),
            began,
            callers: AtomicUsize::new(1),
            ending: SetOnce::new(),
        })
    }

    fn unstored_bytes(&self) -> u64 {
        self.digest.and(self.reservation.as_ref()).map_or(0, |reservation| reservation.bytes())
    }
}

impl Book {
    pub fn new(index: Index, totals: Totals) -> Self {
        Self { live: HashMap::new(), claimed: HashSet::new(), index, totals, unstored_bytes: 0, fault: None }
    }

    /// Whether this very run is here, and not a later one under the same ID.
    pub fn holds(&self, live: &Arc<Live>) -> bool {
        self.live.get(&live.names.id).is_some_and(|held| Arc::ptr_eq(held, live))
    }

    pub fn insert(&mut self, live: Arc<Live>) {
        self.unstored_bytes += live.unstored_bytes();
        self.live.insert(live.names.id.clone(), live);
    }

    pub fn remove(&mut self, live: &Arc<Live>) {
        if self.holds(live) {
            self.unstored_bytes -= live.unstored_bytes();
            self.live.remove(&live.names.id);
        }
    }
}

impl DiskLedger {
    /// Whether `added` bytes may be promised, in place of `freed`.
    pub(super) fn check_room(&self, book: &Book, totals: &Totals, added: u64, freed: u64) -> Result<(), Error> {
        let (limit, held) = (self.max_bytes, totals.bytes() + book.unstored_bytes);
        if added > limit {
            return Err(rules::past_the_byte_limit(added, limit));
        }
        if let Some(fault) = &book.fault {
            return Err(fault.error.clone());
        }
        if held.saturating_sub(freed) + added > limit {
            return Err(rules::results_full(held, limit));
        }
        // What has been accepted must have room for its results, in pages that may be a quarter empty.
        if (held - totals.result_bytes + added) * 4 / 3 + SPARE_DISK_BYTES > totals.free_disk_bytes {
            return Err(Error::new(Code::ResultsFull, "the store's disk is nearly full; take or delete some results"));
        }
        Ok(())
    }

    /// As far as may be shown before its result is on disk.
    pub(super) fn state_of(&self, live: &Live) -> State {
        State::of(live.run.progress(&self.runtime))
    }

    /// Gives it this ending unless it has one, and has that stored.
    pub(super) fn end(&self, book: &mut Book, live: &Arc<Live>, ending: Ending, work: Result<&Work, &Error>) {
        if live.ending.initialized() {
            return;
        }
        // Whoever has seen the ending finds it in the history too.
        let node = self.node();
        Subject::named(&node, &live.names, live.began).record(&node, work);
        let _ = live.ending.set(ending);
        match live.digest {
            None => book.remove(live),
            // Once the clerk has stopped, nothing more is stored.
            Some(_) => drop(self.orders.send(Order::Settle(live.clone()))),
        }
    }

    pub(super) fn fail(&self, book: &mut Book, live: &Arc<Live>, error: Error) {
        self.end(book, live, live.names.failed(&error), Err(&error));
        live.run.end(&self.runtime, error);
    }

    pub(super) async fn conclude(&self, live: Arc<Live>, about: About, outcome: Outcome) {
        let rules::Concluded { ending, work } = rules::conclude(about, outcome).await;
        self.end(&mut self.book.lock(), &live, ending, work.as_ref());
    }
}

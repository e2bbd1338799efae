//! A caller who waits, under an ID or a group. Unless the ID is in the store already, that takes no order to the clerk.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use batchd_core::{Code, Error, Terms, by_deadline};

use super::{Clerk, DiskLedger, Failure, book::Live, clerk::Known};
use crate::{
    answer::{Ending, Names},
    prepare::Admitted,
    store::Digest,
};

/// A caller's wish to have a request done. When the last one is dropped, the request is cancelled.
struct Interest {
    ledger: Arc<DiskLedger>,
    live: Arc<Live>,
    /// This caller's. The request runs until the latest of its callers' deadlines.
    deadline: Option<Instant>,
}

enum Entry {
    Joined(Arc<Live>),
    New(Arc<Live>),
    InStore,
}

enum Joined {
    Ended(Ending),
    Running(Interest),

    Gone,
}

impl DiskLedger {
    pub(super) async fn run_or_join(self: &Arc<Self>, admitted: Admitted) -> Result<Ending, Error> {
        let (terms, digest) = (admitted.terms, admitted.digest);
        let interest = |live| Interest { ledger: self.clone(), live, deadline: terms.deadline };
        let interest = loop {
            match self.enter(&admitted)? {
                Entry::Joined(live) => break interest(live),
                Entry::New(live) => {
                    let running = admitted.plan.start(&self.runtime, live.run.clone());
                    let (ledger, running_live) = (self.clone(), live.clone());
                    tokio::spawn(async move { ledger.conclude(running_live, admitted.about, running.await).await });
                    break interest(live);
                }
                Entry::InStore => {}
            }
            let id = admitted.about.id.clone();
            let join = self.order(true, move |clerk| clerk.join(&id, digest, terms));
            match by_deadline(terms.deadline, join).await.ok_or_else(Error::deadline_exceeded)?? {
                Joined::Ended(ending) => return Ok(ending),
                Joined::Running(interest) => break interest,
                Joined::Gone => {}
            }
        };
        interest.ending().await
    }

    fn enter(&self, Admitted { about, terms, digest, reservation, .. }: &Admitted) -> Result<Entry, Error> {
        let (mut book, id) = (self.book.lock(), &about.id);
        if digest.is_some() {
            let unreadable = |error| Error::new(Code::Unavailable, format!("the store cannot be read: {error}"));
            match book.live.get(id) {
                Some(live) if live.digest != *digest => return Err(Error::conflict(id)),
                Some(live) if live.ending.get().is_some_and(|ending| ending.code.is_some_and(Code::retryable)) => {
                    return Ok(Entry::InStore);
                }
                Some(live) => {
                    self.join(live, *terms);
                    return Ok(Entry::Joined(live.clone()));
                }
                None if book.claimed.contains(id) || book.index.has(id).map_err(unreadable)? => {
                    return Ok(Entry::InStore);
                }
                None => self.check_room(&book, &book.totals, reservation.bytes(), 0)?,
            }
        }
        let live = Live::new(Names::of(about), *digest, *terms, Some(reservation.clone()), about.began);
        book.insert(live.clone());
        Ok(Entry::New(live))
    }

    /// It needs the book's lock.
    pub(super) fn join(&self, live: &Live, terms: Terms) {
        live.callers.fetch_add(1, Relaxed);
        live.run.extend(&self.runtime, terms);
    }
}

impl Clerk {
    /// A request that is still on disk starts at once, since a backlog may take hours. A retryable failure makes way for
    /// a new run.
    fn join(&mut self, id: &Arc<str>, digest: Option<Digest>, terms: Terms) -> Result<Joined, Failure> {
        let known = self.settle_and_look_up(id)?;
        if known.digest().is_some_and(|known| Some(known) != digest) {
            return Err(Error::conflict(id).into());
        }
        let live = match known {
            Known::Nothing => return Ok(Joined::Gone),
            Known::Ended(result) if result.may_run_again() => {
                return Ok(self.store.remove_result(&result).map(|()| Joined::Gone)?);
            }
            Known::Ended(result) => return Ok(Joined::Ended(self.ending_of(&result)?)),
            Known::Live(live) => live,
            Known::Waiting(_) if self.ledger.closing.initialized() => return Err(Error::stopping().into()),
            Known::Waiting(request) => {
                let Some(live) = self.start(request)? else { return self.join(id, digest, terms) };
                self.draft.joined.insert(id.clone(), live.clone());
                live
            }
        };
        let _book = self.ledger.book.lock();
        self.ledger.join(&live, terms);
        Ok(Joined::Running(Interest { ledger: self.ledger.clone(), live, deadline: terms.deadline }))
    }
}

impl Interest {
    async fn ending(self) -> Result<Ending, Error> {
        let live = self.live.clone();
        by_deadline(self.deadline, live.ending.wait()).await;
        // If this caller was the last, and is late, leaving is what ends the request.
        drop(self);
        live.ending.get().cloned().ok_or_else(Error::deadline_exceeded)
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        // The lock also puts the order to store an ending ahead of whatever this caller sends next.
        let mut book = self.ledger.book.lock();
        if self.live.callers.fetch_sub(1, Relaxed) == 1 && !self.live.ending.initialized() {
            let is_late = self.deadline.is_some_and(|deadline| deadline <= Instant::now());
            self.ledger.fail(
                &mut book,
                &self.live,
                if is_late { Error::deadline_exceeded() } else { Error::cancelled() },
            );
        }
    }
}

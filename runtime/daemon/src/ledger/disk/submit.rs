//! Accepting, cancelling and forgetting requests.

use std::{collections::HashMap, sync::Arc, time::Instant};

use batchd_core::{Code, Error, State, Terms, scheduler::size_class};

use super::{
    Clerk, DiskLedger, Failure, Ledger, Receipts, book::Live, clerk::Known, rules::too_large_to_store, to_time_of_day,
};
use crate::{
    answer::Names,
    json::parse_object,
    prepare::{Ask, REQUEST_BYTES},
    store::{Load, MOST_ROW_BYTES, Waiting},
};

pub struct Submission {
    request: Waiting,
    body: Box<str>,
    has_callers_id: bool,
    deadline: Option<Instant>,
    /// Why it could not be done in time. That does not matter if it only joins another.
    refusal: Option<Error>,
}

impl DiskLedger {
    /// Checks one request's JSON. It is tokenised only when its turn comes.
    pub fn check(&self, body: &str, received: Instant) -> Result<Submission, Error> {
        let node = &self.node();
        let checked = parse_object::<Ask>(body)?.check(node, received)?;
        if body.len() > MOST_ROW_BYTES {
            return Err(too_large_to_store("input"));
        }
        // It is held in memory while it runs.
        node.pending.check_size(checked.input_bytes.max(checked.output_bytes))?;
        let (cost, bytes) =
            (checked.demand.cost(), REQUEST_BYTES + checked.input_bytes.max(body.len() as u64) + checked.output_bytes);
        let (deadline, load) = (checked.deadline(), Load { requests: 1, items: checked.items, cost, bytes });
        let request = Waiting {
            number: 0,
            names: Names::of(&checked.about),
            digest: checked.digest(),
            class: size_class(cost),
            load,
            deadline: deadline.map(to_time_of_day),
            deaths: 0,
            is_started: false,
        };
        let (has_room, behind) = {
            let (book, lane) = (self.book.lock(), request.lane());
            (self.check_room(&book, &book.totals, bytes, 0).is_ok(), book.totals.unstarted(|key| *key == lane).cost)
        };
        let refusal = checked.demand.admit(node, Terms { deadline, patient: true }, behind).err();
        if has_room && refusal.is_none() {
            checked.refuse_what_may_not_be_cut()?;
        }
        Ok(Submission { request, body: body.into(), has_callers_id: checked.has_callers_id, deadline, refusal })
    }
}

impl Clerk {
    pub fn submit(&mut self, submissions: Vec<Submission>) -> Result<Receipts, Failure> {
        let are_new = self.admit(&submissions)?;
        let accept = |(submission, is_new): (Submission, bool)| {
            Ok((submission.request.names.id.clone(), self.accept(submission, is_new)?))
        };
        submissions.into_iter().zip(are_new).map(accept).collect()
    }

    pub fn delete(&mut self, id: &str) -> Result<(State, bool), Failure> {
        // A result that the disk has no room for can be given up.
        let has_failed = self.ledger.book.lock().fault.is_some();
        if let Some(live) = self.live(id).filter(|_| has_failed)
            && let Some(ending) = live.ending.get()
        {
            return Ok(self.discard(&live).map(|()| (State::after(ending.code), true))?);
        }
        match self.settle_and_look_up(id)? {
            Known::Nothing => return Err(Error::unknown_request().into()),
            Known::Ended(result) => {
                self.store.remove_result(&result)?;
                return Ok((State::after(result.code), true));
            }
            Known::Live(live) => self.fail_live(&live, Error::cancelled())?,
            Known::Waiting(request) => self.fail(&request, Error::cancelled())?,
        }
        // It may have finished first.
        Ok((self.store.result(id)?.map_or(State::Cancelled, |result| State::after(result.code)), false))
    }

    pub fn cancel_group(&mut self, group: &Arc<str>) -> Result<usize, Failure> {
        let is_member = |live: &&Arc<Live>| live.names.group.as_ref() == Some(group);
        let members = Vec::from_iter(self.ledger.book.lock().live.values().filter(is_member).cloned());
        let mut cancelled = 0;
        for live in members.iter().filter(|live| !live.ending.initialized()) {
            self.fail_live(live, Error::cancelled())?;
            // It may have finished first.
            cancelled += usize::from(live.ending.get().is_some_and(|ending| ending.code == Some(Code::Cancelled)));
        }
        members.iter().try_for_each(|live| self.settle(live))?;
        while let Some(request) = self.store.first_in_group(group)? {
            self.fail(&request, Error::cancelled())?;
            cancelled += 1;
        }
        Ok(cancelled)
    }

    /// Says for each submission whether its ID is new. An error refuses them all.
    fn admit(&mut self, submissions: &[Submission]) -> Result<Vec<bool>, Failure> {
        let (mut digests, mut added, mut freed) = (HashMap::new(), 0, 0);
        let mut are_new = Vec::with_capacity(submissions.len());
        for Submission {
            request: Waiting { names: Names { id, .. }, digest, load, .. },
            has_callers_id,
            refusal,
            ..
        } in submissions
        {
            let (mut earlier, mut known) = (None, Known::Nothing);
            if *has_callers_id {
                self.ledger.book.lock().claimed.insert(id.clone());
                (earlier, known) = (digests.insert(id, *digest), self.settle_and_look_up(id)?);
            }
            if earlier.or(known.digest()).is_some_and(|known| known != *digest) {
                return Err(Error::conflict(id).into());
            }
            let replaced = match &known {
                Known::Nothing => Some(0),
                Known::Ended(result) => result.may_run_again().then_some(result.bytes),
                Known::Live(_) | Known::Waiting(_) => None,
            };
            if let Some(replaced) = replaced.filter(|_| earlier.is_none()) {
                refusal.clone().map_or(Ok(()), Err)?;
                (added, freed) = (added + load.bytes, freed + replaced);
            }
            are_new.push(earlier.is_none() && matches!(known, Known::Nothing));
        }
        if added > 0 {
            self.ledger.check_room(&self.ledger.book.lock(), &self.store.totals, added, freed)?;
        }
        Ok(are_new)
    }

    fn accept(&mut self, mut submission: Submission, is_new: bool) -> rusqlite::Result<State> {
        let Submission { request, body, deadline, .. } = &mut submission;
        let id = request.names.id.clone();
        match if is_new { Known::Nothing } else { self.settle_and_look_up(&id)? } {
            Known::Nothing => {}
            Known::Ended(result) if result.may_run_again() => self.store.remove_result(&result)?,
            Known::Ended(result) => return Ok(State::after(result.code)),
            Known::Waiting(known) => return self.extend_deadline(&known, *deadline).map(|()| State::Queued),
            Known::Live(live) => {
                let book = self.ledger.book.lock();
                if live.ending.initialized() {
                    drop(book);
                    return self.accept(submission, false);
                }
                self.ledger.join(&live, Terms { deadline: *deadline, patient: true });
                drop(book);
                match self.store.waiting(&id)? {
                    Some(known) => self.extend_deadline(&known, *deadline)?,
                    None => {
                        self.store.add_waiting(request, body.as_bytes())?;
                        self.store.mark_started(request)?;
                    }
                }
                return Ok(self.ledger.state_of(&live));
            }
        }
        self.store.add_waiting(request, body.as_bytes()).map(|()| State::Queued)
    }

    /// A request runs until the latest of its callers' deadlines.
    pub fn extend_deadline(&self, request: &Waiting, deadline: Option<Instant>) -> rusqlite::Result<()> {
        let latest = request.deadline.zip(deadline).map(|(old, new)| old.max(to_time_of_day(new)));
        if latest == request.deadline { Ok(()) } else { self.store.set_deadline(request, latest) }
    }
}

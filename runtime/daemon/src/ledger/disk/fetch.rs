//! Showing requests by ID, and draining results in the order in which they were stored.

use std::{sync::Arc, time::Instant};

use axum::body::Bytes;
use batchd_core::{Error, State};

use super::{
    Clerk, Cursor, DiskLedger, Drain, Failure, Fetch, Found,
    clerk::{Known, Watch},
    rules::{self, DRAIN_BYTES, wait_until},
};
use crate::{answer::Ending, store::Stored};

enum Collected {
    Now(Found),
    After(Vec<Watch>),
}

impl DiskLedger {
    pub(super) async fn await_ids(&self, ids: Arc<[Arc<str>]>, Fetch { wait, take }: Fetch) -> Result<Found, Error> {
        let (deadline, mut may_wait) = (Instant::now().checked_add(wait), !wait.is_zero());
        loop {
            let ids = ids.clone();
            let watches = match self.order(take, move |clerk| clerk.collect(&ids, may_wait, take)).await? {
                Collected::Now(found) => return Ok(found),
                Collected::After(watches) => watches,
            };
            let all_finished = async {
                for watch in watches {
                    watch.wait().await;
                }
            };
            may_wait = wait_until(&self.closing, deadline, all_finished).await;
        }
    }

    pub(super) async fn await_results(
        &self,
        drain: Drain,
        Fetch { wait, take }: Fetch,
    ) -> Result<(Found, Cursor), Error> {
        let deadline = Instant::now().checked_add(wait);
        loop {
            let (stored, drain) = (self.stored.notified(), drain.clone());
            let (found, cursor) = self.order(take, move |clerk| clerk.drain(&drain, take)).await?;
            let has_time = deadline.is_none_or(|deadline| deadline > Instant::now());
            if !found.answers.is_empty() || !has_time || !wait_until(&self.closing, deadline, stored).await {
                return Ok((found, cursor));
            }
        }
    }
}

impl Clerk {
    pub fn ending_of(&self, result: &Stored) -> rusqlite::Result<Ending> {
        let Some(answer) = self.store.answer(result)? else {
            tracing::error!(request = &*result.names.id, "a stored result is damaged");
            return Ok(result.names.failed(&rules::damaged("result")));
        };
        Ok(Ending { code: result.code, answer: answer.into() })
    }

    fn hand_out(&mut self, result: &Stored, take: bool) -> rusqlite::Result<Option<Bytes>> {
        let answer = self.ending_of(result)?.answer;
        take.then(|| self.store.remove_result(result)).transpose()?;
        Ok(Some(answer))
    }

    fn collect(&mut self, ids: &[Arc<str>], may_wait: bool, take: bool) -> Result<Collected, Failure> {
        let known = ids.iter().map(|id| self.look_up(id)).collect::<Result<Vec<_>, _>>()?;
        let is_unfinished = |known: &Known| matches!(known, Known::Live(_) | Known::Waiting(_));
        if may_wait && known.iter().any(is_unfinished) && !known.iter().any(|known| matches!(known, Known::Nothing)) {
            let unfinished = ids.iter().zip(&known).filter(|(_, known)| is_unfinished(known));
            return Ok(Collected::After(unfinished.map(|(id, _)| self.watch(id)).collect()));
        }
        let bytes = known.iter().map(|known| if let Known::Ended(result) = known { result.bytes } else { 0 }).sum();
        let reservation = rules::reserve_for_ids(&self.node, ids.len(), bytes)?;
        let answer = |known| match known {
            Known::Nothing => Ok(None),
            Known::Live(live) => Ok(Some(live.names.unfinished(self.ledger.state_of(&live)))),
            Known::Waiting(request) => Ok(Some(request.names.unfinished(State::Queued))),
            Known::Ended(result) => self.hand_out(&result, take),
        };
        Ok(Collected::Now(Found { answers: known.into_iter().map(answer).collect::<Result<_, _>>()?, reservation }))
    }

    fn drain(&mut self, drain: &Drain, take: bool) -> Result<(Found, Cursor), Failure> {
        let mut place = drain.place(self.store.last_place());
        let (mut results, mut bytes) = (Vec::new(), 0);
        while results.len() < drain.max
            && bytes < DRAIN_BYTES
            && let Some(result) = self.store.result_after(place, drain.group.as_deref())?
        {
            (place, bytes) = (result.place, bytes + result.bytes);
            results.push(result);
        }
        let reservation = rules::reserve_for_results(&self.node, bytes)?;
        let answers = results.iter().map(|result| self.hand_out(result, take)).collect::<Result<_, _>>()?;
        Ok((Found { answers, reservation }, Cursor(place)))
    }
}

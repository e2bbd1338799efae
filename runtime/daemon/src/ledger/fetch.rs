//! Showing requests by ID, and draining results in the order in which they were stored.

use std::{
    fmt,
    str::FromStr,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::body::Bytes;
use batchd_core::{Code, Error, State, by_deadline};

use super::{
    Clerk, Failure, Ledger,
    clerk::{Known, Watch},
};
use crate::{answer::Ending, budget::Reservation, store::Stored};

/// One drain stops after about this many bytes of results.
const DRAIN_BYTES: u64 = 32 << 20;
/// One call collects several results by ID only up to this, since its answer is built in memory.
const COLLECT_BYTES: u64 = 256 << 20;

/// A place in the order in which results were stored.
#[derive(Debug, Clone, Copy)]
pub struct Cursor(u64);

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "c{:016x}", self.0)
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let place =
            text.strip_prefix('c').filter(|hex| hex.len() == 16).and_then(|hex| u64::from_str_radix(hex, 16).ok());
        place
            .map(Self)
            .ok_or_else(|| Error::new(Code::InvalidRequest, "`after` must be the `cursor` of an earlier answer"))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Fetch {
    pub wait: Duration,
    /// Removes each finished result, so that no other caller gets it.
    pub take: bool,
}

pub struct Found {
    /// Each in JSON. `None` is an unknown ID.
    pub answers: Vec<Option<Bytes>>,
    pub reservation: Reservation,
}

enum Collected {
    Now(Found),
    After(Vec<Watch>),
}

impl Ledger {
    /// It is `false` if the deadline or a shutdown came first.
    async fn wait_until(&self, deadline: Option<Instant>, event: impl Future<Output = ()>) -> bool {
        tokio::select! {
            biased;
            _ = self.closing.wait() => false,
            came = by_deadline(deadline, event) => came.is_some(),
        }
    }

    /// Waits until all of `ids` have finished, and shows each, in order. An unknown ID ends the wait.
    pub async fn collect(&self, ids: Arc<[Arc<str>]>, Fetch { wait, take }: Fetch) -> Result<Found, Error> {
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
            may_wait = self.wait_until(deadline, all_finished).await;
        }
    }

    /// Up to `max` results that were stored after a cursor, oldest first. It waits only while there are none.
    pub async fn drain(
        &self,
        after: Option<Cursor>,
        group: Option<Arc<str>>,
        max: usize,
        Fetch { wait, take }: Fetch,
    ) -> Result<(Found, Cursor), Error> {
        let deadline = Instant::now().checked_add(wait);
        loop {
            let (stored, group) = (self.stored.notified(), group.clone());
            let (found, cursor) =
                self.order(take, move |clerk| clerk.drain(after, group.as_deref(), max, take)).await?;
            let has_time = deadline.is_none_or(|deadline| deadline > Instant::now());
            if !found.answers.is_empty() || !has_time || !self.wait_until(deadline, stored).await {
                return Ok((found, cursor));
            }
        }
    }
}

impl Clerk {
    pub fn ending_of(&self, result: &Stored) -> rusqlite::Result<Ending> {
        let Some(answer) = self.store.answer(result)? else {
            tracing::error!(request = &*result.names.id, "a stored result is damaged");
            let error =
                Error::new(Code::StoreDamaged, "its result was damaged on disk; delete it, and submit it again");
            return Ok(result.names.failed(&error));
        };
        Ok(Ending { code: result.code, answer: answer.into() })
    }

    /// Any result that could be stored can be fetched, if no other is being fetched.
    fn reserve(&self, bytes: u64) -> Result<Reservation, Error> {
        let transfers = &self.node.transfers;
        transfers.reserve(None, bytes.min(transfers.limit() / 2))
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
        if ids.len() > 1 && bytes > COLLECT_BYTES {
            let message = format!("these requests hold {bytes} bytes; collect at most {COLLECT_BYTES} at a time");
            return Err(Error::new(Code::TooLarge, message).into());
        }
        let reservation = self.reserve(bytes)?;
        let answer = |known| match known {
            Known::Nothing => Ok(None),
            Known::Live(live) => Ok(Some(live.names.unfinished(self.ledger.state_of(&live)))),
            Known::Waiting(request) => Ok(Some(request.names.unfinished(State::Queued))),
            Known::Ended(result) => self.hand_out(&result, take),
        };
        Ok(Collected::Now(Found { answers: known.into_iter().map(answer).collect::<Result<_, _>>()?, reservation }))
    }

    fn drain(
        &mut self,
        after: Option<Cursor>,
        group: Option<&str>,
        max: usize,
        take: bool,
    ) -> Result<(Found, Cursor), Failure> {
        // A cursor from the future is another daemon's. Obeying it would skip results.
        let mut place = after.map(|after| after.0).filter(|&place| place <= self.store.last_place()).unwrap_or(0);
        let (mut results, mut bytes) = (Vec::new(), 0);
        while results.len() < max
            && bytes < DRAIN_BYTES
            && let Some(result) = self.store.result_after(place, group)?
        {
            (place, bytes) = (result.place, bytes + result.bytes);
            results.push(result);
        }
        let reservation = self.reserve(bytes)?;
        let answers = results.iter().map(|result| self.hand_out(result, take)).collect::<Result<_, _>>()?;
        Ok((Found { answers, reservation }, Cursor(place)))
    }
}

//! Showing and taking results. Each call first waits for a batch of its own, and so sees all that any node did before it.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Instant,
};

use axum::body::Bytes;
use batchd_core::{Code, Error};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    Fleet,
    blobs::AT_ONCE,
    format::{Command, Entry, Id, Millis, Outcome, Slice},
    join::join_answers,
};
use crate::{
    ledger::Ledger,
    ledger::{
        Cursor, Drain, Fetch, Found,
        rules::{self, DRAIN_BYTES, wait_until},
    },
    pool::by_size,
};

const TAKING_TIME: Millis = 5000;

impl Fleet {
    pub(super) async fn await_ids(self: &Arc<Self>, ids: &[Id], Fetch { wait, take }: Fetch) -> Result<Found, Error> {
        let (deadline, mut may_wait) = (Instant::now().checked_add(wait), !wait.is_zero());
        self.ask(Command::Nothing).await?;
        loop {
            let (entries, watches) = {
                let index = self.index.lock();
                let entries = Vec::from_iter(ids.iter().map(|id| index.entry(id).cloned()));
                let open = entries.iter().flatten().filter(|entry| entry.open().is_some());
                let waits = may_wait && entries.iter().all(Option::is_some);
                let watches = Vec::from_iter(open.filter(|_| waits).map(|entry| self.watch(&index, &entry.request.id)));
                (entries, watches)
            };
            if !watches.is_empty() {
                let all_finished = async {
                    for watch in watches {
                        watch.wait().await;
                    }
                };
                may_wait = self.unless_away(wait_until(&self.closing, deadline, all_finished)).await?;
                continue;
            }
            let results = entries.iter().flatten().filter(|entry| entry.ended().is_some());
            let bytes = results.map(|entry| entry.request.bytes).sum();
            let reservation = rules::reserve_for_ids(&self.node(), ids.len(), bytes)?;
            return Ok(Found { answers: self.hand_out(entries, take).await?, reservation });
        }
    }

    pub(super) async fn await_results(
        self: &Arc<Self>,
        drain: Drain,
        Fetch { wait, take }: Fetch,
    ) -> Result<(Found, Cursor), Error> {
        let deadline = Instant::now().checked_add(wait);
        self.ask(Command::Nothing).await?;
        loop {
            let stored = self.stored.notified();
            let (entries, place, bytes) = self.next_results(&drain);
            let (reservation, has_any) = (rules::reserve_for_results(&self.node(), bytes)?, !entries.is_empty());
            let mut answers = self.hand_out(entries, take).await?;
            answers.retain(Option::is_some);
            if has_any && answers.is_empty() {
                // Another caller has taken those, and there may be more.
                continue;
            }
            let has_time = deadline.is_none_or(|deadline| deadline > Instant::now());
            if has_any || !has_time || !self.unless_away(wait_until(&self.closing, deadline, stored)).await? {
                return Ok((Found { answers, reservation }, Cursor(place)));
            }
        }
    }

    /// With the place of the last, and their bytes.
    fn next_results(&self, drain: &Drain) -> (Vec<Option<Arc<Entry>>>, u64, u64) {
        let index = self.index.lock();
        let (mut entries, mut place, mut bytes) = (Vec::new(), drain.place(index.facts.last_place), 0);
        for entry in index.results_after(place, drain.group.as_ref()).take(drain.max) {
            (place, bytes) = (entry.place(), bytes + entry.request.bytes);
            entries.push(Some(entry.clone()));
            if bytes >= DRAIN_BYTES {
                break;
            }
        }
        (entries, place, bytes)
    }

    /// A result is taken only once it has been read, so a failure loses none. One that another caller took first is `None`.
    async fn hand_out(
        self: &Arc<Self>,
        entries: Vec<Option<Arc<Entry>>>,
        take: bool,
    ) -> Result<Vec<Option<Bytes>>, Error> {
        let mut answers = self.read(entries.clone()).await?;
        let places = Vec::from_iter(entries.iter().map(|entry| entry.as_ref().map_or(0, |entry| entry.place())));
        let of_results = Vec::from_iter(places.iter().copied().filter(|&place| place > 0));
        // It must not give up while the broker is away, since the results may be taken all the same.
        if take && !of_results.is_empty() {
            let take = Command::Take { places: of_results, not_after: self.now() + TAKING_TIME };
            let Outcome::Numbers(taken) = self.commit(take).await else {
                return Err(Error::new(Code::Unavailable, "NATS was too slow, and nothing was taken"));
            };
            let taken = HashSet::<u64>::from_iter(taken);
            let lost = answers.iter_mut().zip(places).filter(|(_, place)| *place > 0 && !taken.contains(place));
            lost.for_each(|(answer, _)| *answer = None);
        }
        Ok(answers)
    }

    /// A result that has gone since it was looked up is `None`.
    pub(super) async fn read(&self, entries: Vec<Option<Arc<Entry>>>) -> Result<Vec<Option<Bytes>>, Error> {
        let slices = || entries.iter().flatten().flat_map(|entry| entry.slices());
        let blobs: BTreeMap<_, _> = {
            let index = self.index.lock();
            slices().filter_map(|slice| Some((slice.blob, index.blob(slice.blob)?))).collect()
        };
        let get = |(id, blob)| async move { Ok::<_, Error>((id, self.persist(|| self.broker.get_blob(blob)).await?)) };
        let mut blobs: BTreeMap<_, _> = stream::iter(blobs).map(get).buffer_unordered(AT_ONCE).try_collect().await?;
        blobs.retain(|&id, bytes| bytes.is_some() || self.index.lock().blob(id).is_some());

        let to_join =
            entries.iter().flatten().filter(|entry| entry.slices().len() > 1).map(|entry| entry.request.bytes);
        let effort = to_join.sum::<u64>() as usize / 4;
        let answer = move |entry: Arc<Entry>| {
            let (names, Some(ended)) = (entry.names(), entry.ended()) else {
                return Some(entry.names().unfinished(entry.stage().into()));
            };
            if let Some(error) = ended.answer.error() {
                return Some(names.failed(&error).answer);
            }
            let part = |&Slice { blob, start, bytes }: &Slice| {
                Some(blobs.get(&blob)?.as_ref().map(|blob| blob.slice(start as usize..(start + bytes) as usize)))
            };
            let parts: Vec<_> = entry.slices().iter().map(part).collect::<Option<_>>()?;
            Some(parts.into_iter().collect::<Option<_>>().and_then(join_answers).unwrap_or_else(|| {
                tracing::error!(request = &*names.id, "a stored result is damaged");
                names.failed(&rules::damaged("result")).answer
            }))
        };
        Ok(by_size(effort, move || entries.into_iter().map(|entry| entry.and_then(&answer)).collect()).await)
    }
}

//! Keeping the broker's storage in bounds. One node does it, and each step is safe when several do.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use batchd_core::scheduler::size_class;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::{
    Fleet,
    blobs::AT_ONCE,
    broker::Broker,
    follow::{new_snapshot_name, snapshot_sequence},
    format::{Command, Holds, Lane, Millis, encode},
    roster::BEAT,
};
use crate::pool::by_size;

/// A caller who has just looked a result up can still read it.
const GARBAGE_KEPT: Millis = 2000;
/// From one stream in one round, so that the other chores get their turn.
const MOST_DELETED: usize = 16_384;
/// The log is cut once it is larger than this and than a snapshot would be, so that cutting takes linear time in all.
const LEAST_LOG_BYTES: u64 = 4 << 20;
const LOG_BYTES_A_REQUEST: u64 = 256;
const FAILURES_TO_A_WARNING: u32 = 30;
const RARE_CHORE_INTERVAL: Duration = Duration::from_mins(10);

impl Fleet {
    pub(super) async fn keep_tidy(self: Arc<Self>) {
        let (mut next_rare_chores, mut failures) = (Instant::now(), 0);
        loop {
            sleep(BEAT).await;
            if !self.is_keeper() {
                continue;
            }
            let mut outcomes = vec![self.sweep().await, self.cut_log().await];
            if next_rare_chores <= Instant::now() {
                outcomes.extend([
                    self.measure_room().await,
                    self.delete_orphaned_objects().await,
                    self.delete_unused_queues().await,
                ]);
                let pause =
                    if outcomes.iter().all(Result::is_ok) { RARE_CHORE_INTERVAL } else { RARE_CHORE_INTERVAL / 20 };
                next_rare_chores = Instant::now() + pause;
            }
            let failure = outcomes.into_iter().find_map(Result::err);
            failures = failure.as_ref().map_or(0, |_| failures + 1);
            if let Some(cause) = failure.filter(|_| failures % FAILURES_TO_A_WARNING == 0) {
                tracing::warn!("cannot tidy the fleet's streams: {cause}");
            }
        }
    }

    /// Requests get half of the broker's storage. The rest is for the log, snapshots, and what waits to be deleted.
    async fn measure_room(&self) -> Result<()> {
        let (known, wanted) = (self.index.lock().facts.room, self.limits.max_bytes);
        if known.is_none_or(|known| known < wanted) {
            let capacity = async || Ok::<_, anyhow::Error>(self.broker.capacity(wanted.saturating_mul(2)).await? / 2);
            let mut bytes = capacity().await?;
            // A cluster that lacks a server refuses any size, and that may have passed in the middle of the first look.
            if known.is_none() && bytes < wanted {
                bytes = bytes.max(capacity().await?);
            }
            if known < Some(bytes) {
                self.ask(Command::Room(bytes)).await?;
                if bytes < wanted {
                    tracing::warn!(
                        bytes,
                        "NATS has room for less than max_result_bytes, so the fleet will hold only this"
                    );
                }
            }
        }
        Ok(())
    }

    /// Those of models and versions that no node serves. A ticket that is lost by this is made anew.
    async fn delete_unused_queues(&self) -> Result<()> {
        let work = &self.broker.streams()?.work;
        // Cancelled work leaves tickets, and so does a server that was away when they were acknowledged.
        let last_ticket = work.get_info().await?.state.last_sequence;
        if self.ask(Command::Nothing).await.is_ok() && self.index.lock().lanes.is_empty() {
            work.purge().sequence(last_ticket + 1).await?;
        }
        let mut queues: BTreeSet<String> = work.consumer_names().try_collect().await?;
        let mut used = Vec::from_iter(self.index.lock().lanes.keys().cloned());
        for (model, offer) in self.roster.lock().all_offers() {
            let classes = (0..=size_class(u64::MAX)).map(|size_class| Holds::Requests { size_class });
            let holds = classes.chain([Holds::Pieces { fingerprint: offer.card.fingerprint.clone() }]);
            used.extend(holds.map(|holds| Lane { model: model.clone(), holds }));
        }
        used.iter().for_each(|lane| _ = queues.remove(&Broker::queue_of(lane)));
        for queue in queues {
            work.delete_consumer(&queue).await?;
        }
        Ok(())
    }

    async fn sweep(&self) -> Result<()> {
        let garbage = {
            let (now, facts) = (self.now(), &self.index.lock().facts);
            let old = facts.garbage.iter().filter(|(_, since)| *since + GARBAGE_KEPT <= now);
            Vec::from_iter(old.take(MOST_DELETED).map(|(&id, _)| (id, facts.objects.contains(&id))))
        };
        let (mut swept, delete) =
            (Vec::new(), |(id, is_object)| self.broker.delete_blob(id, is_object).map_ok(move |()| id));

        let outcome =
            stream::iter(garbage).map(delete).buffered(AT_ONCE).map_ok(|id| swept.push(id)).try_collect().await;
        if !swept.is_empty() {
            self.ask(Command::Swept(swept)).await?;
        }
        outcome
    }

    async fn cut_log(&self) -> Result<()> {
        let log = &self.broker.streams()?.log;
        let (state, snapshotted) = (log.get_info().await?.state, self.index.lock().facts.snapshotted);
        // A snapshot's last message stays, so that a node can tell that it belongs to this log.
        if state.first_sequence < snapshotted {
            let unneeded = stream::iter(state.first_sequence..snapshotted).take(MOST_DELETED);
            return unneeded
                .map(|sequence| self.broker.delete_message(log, sequence))
                .buffered(AT_ONCE)
                .try_collect()
                .await;
        }
        let snapshot = {
            let index = self.index.lock();
            (state.bytes > LEAST_LOG_BYTES.max(LOG_BYTES_A_REQUEST * index.requests() as u64)).then(|| index.snapshot())
        };
        let Some(snapshot) = snapshot else { return Ok(()) };
        let (sequence, size) = (snapshot.0.position.sequence, snapshot.1.len() * LOG_BYTES_A_REQUEST as usize);
        self.broker.put_object(new_snapshot_name(sequence), &by_size(size, move || encode(&snapshot)).await).await?;
        self.ask(Command::Snapshotted(sequence)).await?;
        for name in self.broker.object_names().await? {
            if snapshot_sequence(&name).is_some_and(|older| older < sequence) {
                self.broker.delete_object(&name).await?;
            }
        }
        Ok(())
    }

    /// Those whose writers died before they could name them in the log.
    async fn delete_orphaned_objects(&self) -> Result<()> {
        for name in self.broker.object_names().await? {
            let is_orphan = |id| {
                let index = self.index.lock();
                !index.awaits(id) && !index.facts.objects.contains(&id)
            };
            if name.parse().is_ok_and(is_orphan) {
                self.broker.delete_object(&name).await?;
            }
        }
        self.broker.delete_abandoned_chunks(Duration::from_millis(self.now())).await
    }
}

//! Reading the log into the index, from a snapshot if its start has been cut off.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, push};
use futures_util::StreamExt;
use tokio::sync::SetOnce;

use super::{
    Fleet,
    broker::Streams,
    format::{Entry, Id, Millis, Open, Position},
    index::Index,
    link::RETRY_PAUSE,
};
use crate::{history::Subject, ledger::Ledger, pool::by_size, prepare::new_id};

const HEARTBEAT: Duration = Duration::from_secs(1);
const SNAPSHOT_PREFIX: &str = "snapshot-";

/// It is set when its request ends. With `None`, anything may have happened.
pub type Watch = Arc<SetOnce<Option<Arc<Entry>>>>;

pub fn new_snapshot_name(sequence: u64) -> String {
    format!("{SNAPSHOT_PREFIX}{sequence}-{}", new_id())
}

pub fn snapshot_sequence(name: &str) -> Option<u64> {
    name.strip_prefix(SNAPSHOT_PREFIX)?.split_once('-')?.0.parse().ok()
}

impl Fleet {
    pub(super) async fn follow(self: Arc<Self>) {
        let mut must_rebuild = true;
        loop {
            let followed = self.follow_until_interrupted(&mut must_rebuild).await;
            self.is_rebuilding.store(false, Relaxed);
            if let Err(cause) = followed {
                self.note_trouble(&cause);
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn follow_until_interrupted(&self, must_rebuild: &mut bool) -> Result<()> {
        let streams = self.broker.open_streams().await?;
        let (log, mut position) = (&streams.log.cached_info().state, self.index.lock().facts.position);
        // Callers go on seeing the old index until the new one has caught up.
        let mut rebuilt = None;
        if *must_rebuild || !(log.first_sequence..=log.last_sequence).contains(&position.sequence) {
            self.is_rebuilding.store(true, Relaxed);
            position = rebuilt.insert(self.latest_snapshot().await?).facts.position;
        }
        let mut messages = self.subscribe(&streams, position.sequence.max(1)).await?;
        let start = position.sequence;
        let mut interrupted = std::pin::pin!(self.broker.interrupted.notified());
        loop {
            if let Some(index) = rebuilt.take_if(|_| position.sequence >= log.last_sequence) {
                *must_rebuild = false;
                self.is_rebuilding.store(false, Relaxed);
                self.replace_index(index);
            }
            let message = tokio::select! {
                biased;
                message = messages.next() => message.context("the connection is closed")??,
                () = &mut interrupted, if rebuilt.is_none() => return Ok(()),
            };
            let info = message.info().map_err(|error| anyhow!(error))?;
            let next =
                Position { sequence: info.stream_sequence, stamp_ns: info.published.unix_timestamp_nanos() as u64 };
            if next.sequence == position.sequence {
                *must_rebuild |= next != position;
                ensure!(next == position, "the log is not the one that this node has read");
                continue;
            }
            if next.sequence != position.sequence + 1 {
                // Later on, messages may have been lost on the way. Here, they have been deleted.
                *must_rebuild |= position.sequence == start;
                bail!("the log goes from message {} to {}", position.sequence, next.sequence);
            }
            position = next;
            match &mut rebuilt {
                Some(index) => {
                    index.apply(position, &message.payload);
                    index.endings.clear();
                }
                None => self.apply(position, &message.payload),
            }
        }
    }

    /// The library's ordered consumer would take longer to notice a dead server, and would pass over a gap.
    async fn subscribe(&self, streams: &Streams, start_sequence: u64) -> Result<push::Messages> {
        let config = push::Config {
            deliver_subject: self.broker.client.new_inbox(),
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence },
            ack_policy: AckPolicy::None,
            flow_control: true,
            idle_heartbeat: HEARTBEAT,
            memory_storage: true,
            num_replicas: 1,
            ..Default::default()
        };
        Ok(streams.log.create_consumer(config).await?.messages().await?)
    }

    /// With none, the index is empty.
    async fn latest_snapshot(&self) -> Result<Index> {
        let names =
            self.broker.object_names().await?.into_iter().filter_map(|name| Some((snapshot_sequence(&name)?, name)));
        let Some((_, name)) = names.max() else { return Ok(Index::default()) };
        let bytes = self.broker.get_object(&name).await?.with_context(|| format!("{name} is gone"))?;
        Ok(by_size(bytes.len(), move || postcard::from_bytes(&bytes).map(Index::restore)).await?)
    }

    fn replace_index(&self, index: Index) {
        let _before = std::mem::replace(&mut *self.index.lock(), index);
        self.watches.lock().drain().for_each(|(_, watch)| _ = watch.set(None));
        self.stored.notify_waiters();
        self.applied.send_replace(());
    }

    fn apply(&self, position: Position, message: &[u8]) {
        let mut index = self.index.lock();
        let is_own = index.apply(position, message) == Some(self.id);
        let (endings, now) = (std::mem::take(&mut index.endings), index.facts.now);
        let mut watches = self.watches.lock();
        let watched =
            Vec::from_iter(endings.iter().filter_map(|entry| Some((watches.remove(&entry.request.id)?, entry))));
        drop((watches, index));

        if is_own {
            *self.clock.lock() = (now, Instant::now());
            // Each ending is counted by one node. One with an answer is its maker's.
            let node = self.node();
            for (entry, error) in endings.iter().filter_map(|entry| Some((entry, entry.ended()?.answer.error()?))) {
                Subject::named(&node, &entry.names(), Instant::now()).record(&node, Err(&error));
            }
        }
        watched.into_iter().for_each(|(watch, entry)| _ = watch.set(entry.ended().map(|_| entry.clone())));
        if !endings.is_empty() {
            self.stored.notify_waiters();
        }
        self.applied.send_replace(());
    }

    /// A little behind the broker's clock.
    pub(super) fn now(&self) -> Millis {
        let (then, at) = *self.clock.lock();
        then + at.elapsed().as_millis() as Millis
    }

    /// It takes the index, since that must stay locked from the look at it until now.
    pub(super) fn watch(&self, _: &Index, id: &Id) -> Watch {
        self.watches.lock().entry(id.clone()).or_default().clone()
    }

    /// Until the request is no longer open as `is_meant`. It gives its ending, if that is known.
    pub(super) async fn until_ended(&self, id: &Id, is_meant: impl Fn(&Open) -> bool) -> Option<Arc<Entry>> {
        loop {
            let watch = {
                let index = self.index.lock();
                if !index.open(id).is_some_and(&is_meant) {
                    return index.entry(id).filter(|entry| entry.ended().is_some()).cloned();
                }
                self.watch(&index, id)
            };
            if let Some(entry) = watch.wait().await {
                return Some(entry.clone());
            }
        }
    }
}

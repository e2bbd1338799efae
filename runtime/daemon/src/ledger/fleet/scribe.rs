//! Writing to the log. All the orders that have arrived go in one batch, so one round trip serves many callers.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use axum::body::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::{
    Fleet,
    blobs::AT_ONCE,
    format::{Batch, Blob, BlobId, Command, Frame, Id, Lane, Maker, Outcome, Stage, encode},
    link::RETRY_PAUSE,
    pack::{Draft, Packer},
};

/// A batch takes no more orders after this, so that a flood cannot hold back the answers to the first.
const BATCH_BYTES: usize = 4 << 20;
/// What an order is taken to need beside its inputs or its answer.
const ORDER_BYTES: usize = 128;
/// A batch that is in the log comes back within this, unless the subscription is lost.
const ECHO_TIME: Duration = Duration::from_secs(2);

pub enum Order {
    Plain(Command),
    Submit(Vec<Draft>),
    Finish { id: Id, maker: Maker, stage: Stage, answer: Option<Bytes> },
}

pub type Errand = (Arc<Order>, oneshot::Sender<Outcome>);

impl From<Command> for Order {
    fn from(command: Command) -> Self {
        Self::Plain(command)
    }
}

impl Order {
    fn stored_bytes(&self) -> usize {
        match self {
            Self::Plain(_) => 0,
            Self::Submit(drafts) => drafts.iter().flat_map(|draft| &draft.tasks).map(|task| task.body.len()).sum(),
            Self::Finish { answer, .. } => answer.as_ref().map_or(0, Bytes::len),
        }
    }
}

impl Fleet {
    /// The order takes its place in line at once. It is dropped if the future is, unless it has been sent by then.
    pub(super) fn attempt(&self, order: Arc<Order>) -> impl Future<Output = Outcome> + use<> {
        let (reply, outcome) = oneshot::channel();
        drop(self.orders.send((order, reply)));
        async { outcome.await.unwrap_or(Outcome::Void) }
    }

    /// It waits for as long as the broker is away.
    pub(super) fn commit<O: Into<Order>>(self: &Arc<Self>, order: O) -> impl Future<Output = Outcome> + use<O> {
        let (fleet, order) = (self.clone(), Arc::new(order.into()));
        let first = self.attempt(order.clone());
        async move {
            let mut outcome = first.await;
            while outcome == Outcome::Void {
                tokio::time::sleep(RETRY_PAUSE).await;
                outcome = fleet.attempt(order.clone()).await;
            }
            outcome
        }
    }

    /// For a caller. After an error, the order may still be carried out.
    pub(super) async fn ask(&self, order: impl Into<Order>) -> Result<Outcome, batchd_core::Error> {
        let order = Arc::new(order.into());
        let attempt = || async {
            let outcome = self.attempt(order.clone()).await;
            if outcome == Outcome::Void { Err(anyhow!("its data is not stored; see the log")) } else { Ok(outcome) }
        };
        self.persist(attempt).await
    }

    pub(super) async fn write_orders(self: Arc<Self>, mut orders: mpsc::UnboundedReceiver<Errand>) {
        let mut number = 0;
        while let Some(first) = orders.recv().await {
            // Those that the same event has woken join in.
            tokio::task::yield_now().await;
            let (mut errands, mut bytes, mut next) = (Vec::new(), 0, Some(first));
            while let Some((order, reply)) = next {
                if !reply.is_closed() {
                    bytes += ORDER_BYTES + order.stored_bytes();
                    errands.push((order, reply));
                }
                next = (bytes < BATCH_BYTES).then(|| orders.try_recv().ok()).flatten();
            }
            if let Some(batch) = self.prepare_batch(&mut errands).await {
                number += 1;
                let outcomes = self.append(number, &encode(&batch)).await;
                self.note_success();
                let parcels = batch.blobs.iter().filter(|(_, lane)| lane.is_some());
                self.issue_tickets(parcels.map(|(blob, _)| blob.id));
                errands.into_iter().zip(&*outcomes).for_each(|((_, reply), outcome)| _ = reply.send(outcome.clone()));
            }
        }
    }

    /// Stores the blobs. If that fails, the orders that have none go on, since they may be what frees the room.
    async fn prepare_batch(&self, errands: &mut Vec<Errand>) -> Option<Batch> {
        loop {
            let orders = Vec::from_iter(errands.iter().map(|(order, _)| &**order));
            let (mut commands, contents) = Packer::new(self.broker.most_message_bytes()).pack(&orders);
            match self.put_all(contents).await {
                Ok(blobs) => {
                    commands.iter_mut().for_each(|command| command.renumber(|place| blobs[place as usize].0.id));
                    return (!commands.is_empty()).then_some(Batch { limits: self.limits, blobs, commands });
                }
                Err(cause) => {
                    tracing::warn!("cannot store in NATS, and will try again: {cause}");
                    self.note_trouble(&cause);
                    errands.retain(|(order, _)| order.stored_bytes() == 0);
                }
            }
        }
    }

    async fn put_all(&self, contents: Vec<(Bytes, Option<Lane>)>) -> Result<Vec<(Blob, Option<Lane>)>> {
        let put = |(bytes, lane)| async { Ok((self.broker.put_blob(bytes).await?, lane)) };
        stream::iter(contents).map(put).buffered(AT_ONCE).try_collect().await
    }

    /// Sends the batch until it comes back.
    async fn append(&self, number: u64, batch: &[u8]) -> Arc<[Outcome]> {
        loop {
            let send = async {
                // Until the log has been opened, it may be of another format.
                if self.broker.streams().is_err() {
                    return tokio::time::sleep(RETRY_PAUSE / 25).await;
                }
                match self.send_frames(number, batch).await {
                    Ok(()) => {
                        while timeout(ECHO_TIME, self.applied.subscribe().changed()).await.is_ok() {}
                        self.broker.interrupted.notify_waiters();
                        self.note_trouble(&anyhow!("what this node has written does not come back"));
                    }
                    Err(cause) => {
                        self.note_trouble(&cause);
                        tokio::time::sleep(RETRY_PAUSE).await;
                    }
                }
            };
            tokio::select! {
                biased;
                outcomes = self.echo_of(number) => return outcomes,
                () = send => {}
                // Others' batches may keep coming while a broker that has lost its last writes lacks this one.
                () = tokio::time::sleep(15 * ECHO_TIME) => {}
            }
        }
    }

    async fn send_frames(&self, number: u64, batch: &[u8]) -> Result<()> {
        anyhow::ensure!(self.broker.is_connected(), "there is no connection");
        let size = self.broker.most_message_bytes();
        for (offset, bytes) in (0..).step_by(size).zip(batch.chunks(size)) {
            let frame = Frame { writer: self.id, number, offset, is_last: offset + size >= batch.len(), bytes };
            self.broker.store(self.broker.subject("log"), encode(&frame).into()).await?;
        }
        Ok(())
    }

    async fn echo_of(&self, number: u64) -> Arc<[Outcome]> {
        let mut applied = self.applied.subscribe();
        loop {
            if let Some(own) = self.index.lock().facts.writers.get(&self.id).filter(|own| own.number == number) {
                return own.outcomes.clone();
            }
            let _ = applied.changed().await;
        }
    }

    /// Puts those of the parcels that have work in their queues. If this node dies first, one that pulls will notice.
    pub(super) fn issue_tickets(self: &Arc<Self>, parcels: impl IntoIterator<Item = BlobId>) {
        let (index, mut by_lane) = (self.index.lock(), BTreeMap::<Lane, Vec<BlobId>>::new());
        for (id, parcel) in parcels.into_iter().filter_map(|id| Some((id, index.parcel(id)?))) {
            by_lane.entry(parcel.lane.clone()).or_default().push(id);
        }
        for (lane, parcels) in by_lane {
            let (fleet, subject) = (self.clone(), self.broker.tickets_of(&lane));
            tokio::spawn(async move {
                let (fleet, subject) = (&fleet, &subject);
                let issue = |id: BlobId| fleet.persist(move || fleet.broker.store(subject.clone(), encode(&id).into()));
                stream::iter(parcels).map(issue).buffered(AT_ONCE).try_for_each(async |_| Ok(())).await
            });
        }
    }
}

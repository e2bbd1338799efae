//! The ledger of one node.
//!
//! One thread, the [`Clerk`], owns the store. It carries out all the orders that have arrived in one transaction, and
//! answers them only after its commit. Requests that are running are also in the [`Book`], in memory, where a waiting
//! caller can enter one without the clerk.

mod book;
mod call;
mod clerk;
mod feed;
mod fetch;
mod submit;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use batchd_core::{Error, State};
use futures_util::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, Semaphore, SetOnce, oneshot};

use self::{
    book::Book,
    clerk::{Clerk, Failure, Order, Reply},
};
use super::{Cursor, Drain, Fetch, Found, Ledger, LedgerStatus, Receipts, Submitted, rules};
use crate::{
    answer::Ending,
    budget::Reservation,
    config::Config,
    lease::Runtime,
    node::Node,
    prepare::Admitted,
    status::FleetStatus,
    store::{Folder, Store, since_1970},
};

/// Callers' orders that may wait for the clerk.
const MOST_ORDERS: usize = 16_384;

pub struct DiskLedger {
    node: RwLock<Arc<Node>>,
    runtime: Arc<Runtime>,
    folder: Folder,
    max_bytes: u64,
    time_to_live: Duration,
    book: Mutex<Book>,
    /// Callers' orders are bounded by `turns`, and the others by the requests in the book.
    orders: flume::Sender<Order>,
    turns: Arc<Semaphore>,
    /// Of each commit that ends a request.
    stored: Notify,
    closing: SetOnce<()>,
    tasks: tokio::runtime::Handle,
}

fn to_time_of_day(deadline: Instant) -> Duration {
    since_1970().saturating_add(deadline - Instant::now())
}

fn to_instant(time_of_day: Duration) -> Option<Instant> {
    Instant::now().checked_add(time_of_day.saturating_sub(since_1970()))
}

impl DiskLedger {
    /// What the store holds unfinished begins to run. It needs a tokio runtime.
    pub fn start(store: Store, node: Arc<Node>, config: &Config) -> anyhow::Result<Arc<Self>> {
        let (orders, received) = flume::unbounded();
        let ledger = Arc::new(Self {
            runtime: node.runtime.clone(),
            node: node.into(),
            folder: store.folder.try_clone()?,
            max_bytes: config.max_result_bytes.0,
            time_to_live: config.result_ttl,
            book: Mutex::new(Book::new(store.index()?, store.totals.clone())),
            orders,
            turns: Arc::new(Semaphore::new(MOST_ORDERS)),
            stored: Notify::new(),
            closing: SetOnce::new(),
            tasks: tokio::runtime::Handle::current(),
        });
        for (model, requests) in ledger.stranded() {
            tracing::warn!(model, requests, "stored requests stay queued, since their model is not served");
        }
        Clerk::spawn(ledger.clone(), store, received)?;
        Ok(ledger)
    }

    /// Has the clerk do `work`, unless the caller has left by then. Work that `writes` is answered after its commit, and
    /// other work sees only what has been committed.
    async fn order<T: Send + 'static>(
        &self,
        writes: bool,
        work: impl FnOnce(&mut Clerk) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Error> {
        let (turn, (reply, answer)) = (self.turns.clone().acquire_owned().await, oneshot::channel());
        let work = Box::new(move |clerk: &mut Clerk| {
            let result = match (!reply.is_closed()).then(|| work(clerk)) {
                Some(Ok(done)) => Ok(done),
                Some(Err(Failure::Refused(error))) => Err(error),
                Some(Err(Failure::Store(error))) => {
                    drop(reply.send(Err(book::Fault::of(&error).error)));
                    return Err(error);
                }
                None => Err(Error::cancelled()),
            };
            Ok(Box::new(move || drop((reply.send(result), turn))) as Reply)
        });
        self.orders.send(if writes { Order::Write(work) } else { Order::Read(work) }).map_err(|_| Error::stopping())?;
        // A reply is dropped if its commit fails, or the clerk has stopped.
        answer.await.unwrap_or_else(|_| {
            Err(self.book.lock().fault.as_ref().map_or_else(Error::stopping, |fault| fault.error.clone()))
        })
    }
}

#[async_trait]
impl Ledger for DiskLedger {
    fn submit(self: Arc<Self>, submitted: Submitted) -> Result<BoxFuture<'static, Result<Receipts, Error>>, Error> {
        let submissions = submitted.check_each(|body| self.check(body, submitted.received))?;
        let reservations = submitted.reservations;
        let store = move |clerk: &mut Clerk| {
            let _reservations = reservations;
            clerk.submit(submissions)
        };
        Ok(Box::pin(async move { self.order(true, store).await }))
    }

    async fn call(self: Arc<Self>, admitted: Admitted) -> Result<(Ending, Arc<Reservation>), Error> {
        rules::while_it_has_a_processor(admitted, |admitted| self.run_or_join(admitted)).await
    }

    async fn collect(&self, ids: Arc<[Arc<str>]>, fetch: Fetch) -> Result<Found, Error> {
        self.await_ids(ids, fetch).await
    }

    async fn drain(&self, drain: Drain, fetch: Fetch) -> Result<(Found, Cursor), Error> {
        self.await_results(drain, fetch).await
    }

    async fn delete(&self, id: Arc<str>) -> Result<(State, bool), Error> {
        self.order(true, move |clerk| clerk.delete(&id)).await
    }

    async fn cancel_group(&self, group: Arc<str>) -> Result<usize, Error> {
        self.order(true, move |clerk| clerk.cancel_group(&group)).await
    }

    fn status(&self) -> LedgerStatus {
        let book = self.book.lock();
        let (totals, models) = (&book.totals, book.totals.lanes.keys().map(|(model, _)| model));
        LedgerStatus {
            unstarted: models.map(|model| (model.clone(), totals.unstarted(|key| key.0 == *model))).collect(),
            shares: BTreeMap::new(),
            unfinished: totals.waiting().requests,
            results: totals.results,
            bytes: totals.bytes() + book.unstored_bytes,
            folder: Some(self.folder.path.to_string_lossy().into_owned()),
            fault: book.fault.as_ref().map(|fault| fault.error.message.clone()),
        }
    }

    fn fleet(&self) -> Option<FleetStatus> {
        None
    }

    /// A full disk leaves it healthy, since callers must still reach it to take their results.
    fn check_health(&self) -> Result<(), Error> {
        self.book.lock().fault.as_ref().filter(|fault| fault.is_damage).map_or(Ok(()), |fault| Err(fault.error.clone()))
    }

    fn stranded(&self) -> BTreeMap<String, u64> {
        rules::not_served(&self.node(), self.status())
    }

    fn close(&self) {
        let _ = self.closing.set(());
        self.put_back(false);
    }

    async fn until_idle(&self) {
        loop {
            let stored = self.stored.notified();
            if self.book.lock().live.is_empty() {
                return;
            }
            stored.await;
        }
    }

    fn put_all_back(&self) {
        self.put_back(true);
    }

    async fn stop(&self) {
        let (stopping, stopped) = oneshot::channel();
        drop(self.orders.send(Order::Stop(stopping)));
        let _ = stopped.await;
    }

    fn node(&self) -> Arc<Node> {
        self.node.read().clone()
    }

    fn set_node(&self, node: Arc<Node>) {
        let _before = std::mem::replace(&mut *self.node.write(), node);
    }
}

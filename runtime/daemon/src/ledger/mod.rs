//! The ledger: requests by ID, from their acceptance until they are taken, deleted or expired.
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

use batchd_core::Error;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, Semaphore, SetOnce, oneshot};

pub use self::fetch::{Cursor, Fetch, Found};
use self::{
    book::Book,
    clerk::{Clerk, Failure, Order, Reply},
};
use crate::{
    config::Config,
    lease::Runtime,
    node::Node,
    store::{Folder, Store, Totals, since_1970},
};

/// Callers' orders that may wait for the clerk.
const MOST_ORDERS: usize = 16_384;

pub struct Ledger {
    node: RwLock<Arc<Node>>,
    runtime: Arc<Runtime>,
    pub folder: Folder,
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

pub struct LedgerStatus {
    pub totals: Totals,
    /// What counts against `max_result_bytes`.
    pub bytes: u64,
    /// Why the store cannot be written.
    pub fault: Option<String>,
}

fn to_time_of_day(deadline: Instant) -> Duration {
    since_1970().saturating_add(deadline - Instant::now())
}

fn to_instant(time_of_day: Duration) -> Option<Instant> {
    Instant::now().checked_add(time_of_day.saturating_sub(since_1970()))
}

impl Ledger {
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

    /// The one that new requests go to.
    pub fn node(&self) -> Arc<Node> {
        self.node.read().clone()
    }

    pub fn set_node(&self, node: Arc<Node>) {
        let _before = std::mem::replace(&mut *self.node.write(), node);
    }

    /// By model that is not served, the stored requests that wait for it.
    pub fn stranded(&self) -> BTreeMap<String, u64> {
        let (node, mut stranded) = (self.node(), BTreeMap::new());
        for ((model, _), lane) in &self.book.lock().totals.lanes {
            if !node.catalog.names.contains_key(&**model) && lane.waiting.requests > lane.started.requests {
                *stranded.entry(model.to_string()).or_default() += lane.waiting.requests - lane.started.requests;
            }
        }
        stranded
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

    pub fn status(&self) -> LedgerStatus {
        let book = self.book.lock();
        let fault = book.fault.as_ref().map(|fault| fault.error.message.clone());
        LedgerStatus { totals: book.totals.clone(), bytes: book.totals.bytes() + book.unstored_bytes, fault }
    }

    /// A full disk leaves it healthy, since callers must still reach it to take their results.
    pub fn check_health(&self) -> Result<(), Error> {
        self.book.lock().fault.as_ref().filter(|fault| fault.is_damage).map_or(Ok(()), |fault| Err(fault.error.clone()))
    }

    /// Starts nothing more from the store, leaves there what has not begun to run, and ends every long poll.
    pub fn close(&self) {
        let _ = self.closing.set(());
        self.put_back(false);
    }

    /// Until every request that was running has its result on disk.
    pub async fn until_idle(&self) {
        loop {
            let stored = self.stored.notified();
            if self.book.lock().live.is_empty() {
                return;
            }
            stored.await;
        }
    }

    pub async fn stop(&self) {
        let (stopping, stopped) = oneshot::channel();
        drop(self.orders.send(Order::Stop(stopping)));
        let _ = stopped.await;
    }
}

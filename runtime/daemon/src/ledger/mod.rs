//! The ledger: requests by ID, from their acceptance until they are taken, deleted or expired. It is on disk for one
//! node, and in JetStream for a fleet.

mod disk;
mod fleet;
mod rules;

use std::{
    collections::BTreeMap,
    fmt,
    str::FromStr,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use axum::body::Bytes;
use batchd_core::{Code, Error, State};
use futures_util::future::BoxFuture;

pub use self::{
    disk::DiskLedger,
    fleet::{Broker, Fleet},
};
use crate::{answer::Ending, budget::Reservation, node::Node, prepare::Admitted, status::FleetStatus, store::Load};

/// Each request's ID and state.
pub type Receipts = Vec<(Arc<str>, State)>;

#[async_trait]
pub trait Ledger: Send + Sync {
    /// Checks the requests, which takes time in proportion to their size. The future accepts all of them or none, and
    /// ends once they are stored.
    fn submit(self: Arc<Self>, submitted: Submitted) -> Result<BoxFuture<'static, Result<Receipts, Error>>, Error>;

    /// Runs the request for a caller who waits, or joins the one that has its ID.
    async fn call(self: Arc<Self>, admitted: Admitted) -> Result<(Ending, Arc<Reservation>), Error>;

    /// Waits until all of `ids` have finished, and shows each, in order. An unknown ID ends the wait.
    async fn collect(&self, ids: Arc<[Arc<str>]>, fetch: Fetch) -> Result<Found, Error>;

    /// Results in the order in which they were stored. It waits only while there are none.
    async fn drain(&self, drain: Drain, fetch: Fetch) -> Result<(Found, Cursor), Error>;

    /// Cancels a request that has not finished, or forgets one that has. It gives its state, and whether it is gone.
    async fn delete(&self, id: Arc<str>) -> Result<(State, bool), Error>;

    /// Cancels a group's unfinished requests, and counts them.
    async fn cancel_group(&self, group: Arc<str>) -> Result<usize, Error>;

    fn status(&self) -> LedgerStatus;

    fn fleet(&self) -> Option<FleetStatus>;

    fn check_health(&self) -> Result<(), Error>;

    /// By model that is not served, the stored requests that wait for it.
    fn stranded(&self) -> BTreeMap<String, u64>;

    /// Starts nothing more, puts back what has not begun to run, and ends every long poll.
    fn close(&self);

    /// Until every request that was running has its result stored.
    async fn until_idle(&self);

    /// Leaves the submitted requests that are still running to the next daemon, or to other nodes.
    fn put_all_back(&self);

    async fn stop(&self);

    /// The one that new requests go to.
    fn node(&self) -> Arc<Node>;

    fn set_node(&self, node: Arc<Node>);
}

/// One call's requests.
pub struct Submitted<'a> {
    pub bodies: Vec<&'a str>,
    pub is_array: bool,
    pub received: Instant,
    /// They cover the bodies until those are stored.
    pub reservations: Vec<Reservation>,
}

impl Submitted<'_> {
    fn check_each<T>(&self, mut check: impl FnMut(&str) -> Result<T, Error>) -> Result<Vec<T>, Error> {
        let check_one = |(position, body): (usize, &&str)| check(body).map_err(in_request(self.is_array, position));
        self.bodies.iter().enumerate().map(check_one).collect()
    }
}

fn in_request(is_array: bool, position: usize) -> impl Fn(Error) -> Error {
    move |error| if is_array { Error { message: format!("request {position}: {error}"), ..error } } else { error }
}

#[derive(Debug, Clone, Copy)]
pub struct Fetch {
    pub wait: Duration,
    /// Removes each finished result, so that no other caller gets it.
    pub take: bool,
}

#[derive(Clone)]
pub struct Drain {
    pub after: Option<Cursor>,
    pub group: Option<Arc<str>>,
    pub max: usize,
}

impl Drain {
    /// A cursor from the future is another ledger's. Obeying it would skip results.
    fn place(&self, last_place: u64) -> u64 {
        self.after.map(|after| after.0).filter(|&place| place <= last_place).unwrap_or(0)
    }
}

pub struct Found {
    /// Each in JSON. `None` is an unknown ID.
    pub answers: Vec<Option<Bytes>>,
    pub reservation: Reservation,
}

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

pub struct LedgerStatus {
    /// By model, what no scheduler has been given yet.
    pub unstarted: BTreeMap<Arc<str>, Load>,
    /// By model, the part of that which this node can expect to do, where it is not all.
    pub shares: BTreeMap<Arc<str>, f64>,
    pub unfinished: u64,
    pub results: u64,
    /// What counts against `max_result_bytes`.
    pub bytes: u64,
    /// A fleet has none.
    pub folder: Option<String>,
    /// Why nothing can be stored.
    pub fault: Option<String>,
}

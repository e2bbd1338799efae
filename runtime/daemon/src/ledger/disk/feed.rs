//! Giving the scheduler what can start soon, and ending what has waited too long.
//!
//! A request may take the daemon down, as when it uses up a container's memory. So each is marked on disk before it
//! starts, and a mark that is found after a crash counts as a death. Suspects then run one at a time, which leaves only
//! the culprit to collect more.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use batchd_core::{Error, Terms};

use super::{
    Clerk, DiskLedger, Ledger, Order, Reply,
    book::Live,
    rules::{self, MOST_DEATHS, SUSPECT_HEAD_START, appetite},
    to_instant, to_time_of_day,
};
use crate::{
    admission::Demand,
    node::Node,
    store::{LaneKey, Waiting, since_1970},
};

/// One request is prepared while another runs, however large they are.
const LEAST_STARTED: u64 = 2;
const MOST_STARTED: u64 = 16_384;
/// In one transaction, so that callers' orders get their turn.
const MOST_EXPIRED: usize = 2000;
/// What falls due within this goes in one commit.
const EXPIRY_GRAIN: Duration = Duration::from_millis(10);

const RESCUE_INTERVAL: Duration = Duration::from_secs(1);

impl DiskLedger {
    /// At a shutdown, leaves submitted requests for the next daemon: all, or those that have not begun and that nobody
    /// waits for. It needs no clerk, since the disk may be slow.
    pub fn put_back(&self, all: bool) {
        let mut book = self.book.lock();
        self.folder.note_stop();
        let submitted = book.live.values().filter(|live| live.run.terms().patient && !live.ending.initialized());
        for live in submitted.cloned().collect::<Vec<_>>() {
            let progress = live.run.progress(&self.runtime);
            if all || (!progress.started && live.callers.load(Relaxed) == 1) {
                // Once it is out of the book, its ending reaches its callers and is not stored.
                book.remove(&live);
                self.fail(&mut book, &live, Error::stopping());
                if progress.saw_death {
                    let charge = move |clerk: &mut Clerk| {
                        clerk.store.charge_death(&live.names.id).map(|()| Box::new(|| ()) as Reply)
                    };
                    drop(self.orders.send(Order::Write(Box::new(charge))));
                }
            }
        }
    }

    pub(super) async fn run_stored(self: Arc<Self>, mut node: Arc<Node>, live: Arc<Live>, body: Arc<str>) {
        loop {
            let prepared = rules::prepare_stored(node.clone(), live.names.clone(), body.clone(), live.began);
            let (demand, about, plan) = match prepared.await {
                Ok(prepared) => prepared,
                Err(error) => return self.fail(&mut self.book.lock(), &live, error),
            };
            node = tokio::select! {
                biased;
                outcome = plan.start(&self.runtime, live.run.clone()) => return self.conclude(live, about, outcome).await,
                newer = self.rescuer(&demand, &live.names.model) => newer,
            };
            live.run.forget_jobs();
        }
    }

    /// The node to start a request again on, once a reload has replaced a model that it needs and the old one is down.
    async fn rescuer(&self, demand: &Demand, model: &str) -> Arc<Node> {
        loop {
            tokio::time::sleep(RESCUE_INTERVAL).await;
            let newest = self.node();
            let replaced =
                demand.0.iter().map(|&(model, _)| model).filter(|&old| newest.catalog.ids().all(|id| id != old));
            if newest.catalog.names.contains_key(model) && self.runtime.first_unhealthy(replaced).is_some() {
                return newest;
            }
        }
    }
}

impl Clerk {
    pub fn feed(&mut self) -> rusqlite::Result<()> {
        // A function's outputs can outgrow their estimates, and only this keeps the store bounded then.
        if self.ledger.closing.initialized() || self.store.totals.result_bytes >= self.ledger.max_bytes {
            return Ok(());
        }
        let node = self.node.clone();
        let lanes = self.store.totals.lanes.iter().filter(|(_, lane)| lane.started.requests < lane.waiting.requests);
        let served =
            lanes.filter_map(|(key, _)| Some((key.clone(), appetite(&node, node.catalog.names.get(&*key.0)?))));
        let served: Vec<_> = served.collect();
        for (key, appetite) in &served {
            while self.is_hungry(key, *appetite)
                && let Some(request) = self.store.next_in_lane(key)?
            {
                if !request.is_started && !request.is_suspect() {
                    self.start(request)?;
                }
            }
        }
        if served.is_empty() { Ok(()) } else { self.feed_suspects() }
    }

    fn feed_suspects(&mut self) -> rusqlite::Result<()> {
        let mut models: Vec<_> = self.store.totals.lanes.keys().map(|(model, _)| model.clone()).collect();
        models.dedup();
        models.retain(|model| self.node.catalog.names.contains_key(&**model));
        loop {
            let firsts = models.iter().filter_map(|model| self.store.first_suspect(model).transpose());
            let (started, next): (Vec<_>, Vec<_>) =
                firsts.collect::<Result<Vec<_>, _>>()?.into_iter().partition(|first| first.is_started);
            let may_start = started.is_empty() || self.suspect_started.elapsed() > SUSPECT_HEAD_START;
            let Some(suspect) = next.into_iter().min_by_key(|suspect| suspect.deaths).filter(|_| may_start) else {
                return Ok(());
            };
            self.suspect_started = Instant::now();
            self.start(suspect)?;
        }
    }

    fn is_hungry(&self, key: &LaneKey, appetite: u64) -> bool {
        let totals = &self.store.totals;
        let Some(started) = totals.lanes.get(key).map(|lane| lane.started) else { return false };
        let has_memory = started.requests < MOST_STARTED && totals.started().bytes < self.node.pending.limit();
        started.requests < LEAST_STARTED || (started.cost < appetite && has_memory)
    }

    /// It runs once the transaction has committed. `None` means that it has failed instead.
    pub fn start(&mut self, request: Waiting) -> rusqlite::Result<Option<Arc<Live>>> {
        let id = &*request.names.id;
        if request.deaths >= MOST_DEATHS {
            tracing::error!(request = id, "a request fails, since batchd or a processor keeps dying while it runs");
            return self.fail(&request, rules::kept_dying()).map(|()| None);
        }
        let Some(body) = self.store.body(&request)? else {
            tracing::error!(request = id, "a stored request is damaged");
            return self.fail(&request, rules::damaged("input")).map(|()| None);
        };
        self.store.mark_started(&request)?;
        let terms = Terms { deadline: request.deadline.and_then(to_instant), patient: true };
        let live = Live::new(request.names, Some(request.digest), terms, None, Instant::now());
        self.draft.started.push((live.clone(), String::from_utf8_lossy(&body).into()));
        Ok(Some(live))
    }

    /// Ends requests at their deadlines, and forgets results at their time to live. It says when to do so next.
    pub fn expire(&mut self) -> rusqlite::Result<Option<Instant>> {
        let now = since_1970();
        let next = [self.end_late_requests(now)?, self.forget_old_results(now)?].into_iter().flatten().min();
        Ok(next.and_then(|due| to_instant(if due > now { due.max(now + EXPIRY_GRAIN) } else { now })))
    }

    fn end_late_requests(&mut self, now: Duration) -> rusqlite::Result<Option<Duration>> {
        for _ in 0..MOST_EXPIRED {
            let request = match self.store.first_due()? {
                Some(request) if request.deadline <= Some(now) => request,
                later => return Ok(later.and_then(|request| request.deadline)),
            };
            // A waiting caller who joins a run gives it more time without the clerk.
            match self.live(&request.names.id).map(|live| live.run.terms().deadline) {
                Some(deadline) if deadline.is_none_or(|deadline| deadline > Instant::now()) => {
                    self.store.set_deadline(&request, deadline.map(to_time_of_day))?;
                }
                _ => self.fail(&request, Error::deadline_exceeded())?,
            }
        }
        Ok(Some(now))
    }

    pub fn forget_old_results(&mut self, now: Duration) -> rusqlite::Result<Option<Duration>> {
        for _ in 0..MOST_EXPIRED {
            let Some(oldest) = self.store.result_after(0, None)? else { return Ok(None) };
            match oldest.finished.saturating_add(self.ledger.time_to_live) {
                due if due > now => return Ok(Some(due)),
                _ => self.store.remove_result(&oldest)?,
            }
        }
        Ok(Some(now))
    }
}

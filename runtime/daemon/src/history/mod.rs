//! What the daemon has done: totals since it started, and a bounded record of the last minutes.
//!
//! Everything is keyed by a model's name or a processor's ID, and holds no part of a node.

mod batches;
mod finished;
mod requests;
mod samples;
mod subject;
mod timeline;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::{Code, Observer};
use parking_lot::Mutex;
use serde::Serialize;

pub use self::{
    batches::BatchTotals,
    finished::{Ended, Filter, ShownRequest},
    requests::{RequestTotals, STAGES},
    samples::Summary,
    subject::{OpenCall, Subject, Work},
};
use self::{
    batches::{Batches, ShownLane},
    requests::Requests,
    samples::{Point, Recent, Sample, Samples},
};
use crate::{overflow::Fate, status::Status};

/// How far back the history goes.
pub const LONGEST_WINDOW: Duration = Duration::from_mins(15);

/// Callers' tasks, executors and readers each have a lock of their own, and never hold two.
#[derive(Default)]
pub struct History {
    requests: Mutex<Requests>,
    batches: Mutex<Batches>,
    samples: Mutex<Samples>,
    error_answers: Mutex<BTreeMap<Code, u64>>,
}

/// Its times count back from now, so a reader's clock need not agree with the daemon's.
#[derive(Serialize)]
pub struct Window {
    window_s: f64,
    points: Vec<Point>,
    lanes: Vec<ShownLane>,
}

pub struct Totals {
    pub requests: BTreeMap<Arc<str>, RequestTotals>,
    /// By queue.
    pub batches: BTreeMap<Arc<str>, BatchTotals>,
    pub error_answers: BTreeMap<Code, u64>,
}

impl History {
    pub fn observer(self: &Arc<Self>) -> Observer {
        let history = self.clone();
        Box::new(move |batch| history.batches.lock().record(&batch, Instant::now()))
    }

    pub fn count_error_answer(&self, code: Code) {
        *self.error_answers.lock().entry(code).or_default() += 1;
    }

    pub fn count_overflow(&self, model: &Arc<str>, fate: Fate) {
        self.requests.lock().count_overflow(model, fate);
    }

    /// Closes the interval since the last call. It is to be called every second.
    pub fn sample(&self, status: &Status) {
        let now = Instant::now();
        let requests = self.requests.lock().close_interval(status);
        let batches = self.batches.lock().close_interval(status, now);
        self.samples.lock().push(Sample::new(status, requests, batches), now);
    }

    pub fn recent(&self) -> Recent {
        self.samples.lock().recent()
    }

    pub fn window(&self, window: Duration) -> Window {
        let now = Instant::now();
        let slices = self.samples.lock().slices(window);
        let lanes = self.batches.lock().lanes(window, now);
        Window { window_s: window.as_secs_f64(), points: slices.iter().map(|slice| slice.point(now)).collect(), lanes }
    }

    /// The latest first.
    pub fn finished(&self, filter: &Filter) -> Vec<ShownRequest> {
        self.requests.lock().finished.find(filter)
    }

    pub fn totals(&self) -> Totals {
        let requests = self.requests.lock().totals();
        let batches = self.batches.lock().totals();
        Totals { requests, batches, error_answers: self.error_answers.lock().clone() }
    }
}

/// To the microsecond, which keeps JSON short.
pub fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

//! Counting and timing requests, by the name of their model.

use std::{collections::BTreeMap, sync::Arc};

use batchd_core::Code;
use prometheus_client::metrics::histogram::Histogram;

use super::{
    Ended, Work,
    finished::{Finished, Latest},
    samples::RequestTally,
};
use crate::{overflow::Fate, status::Status};

/// Parsing, tokenising and decoding; waiting for a processor; running on one; writing the answer.
pub const STAGES: [&str; 4] = ["prepare", "queue", "batch", "answer"];

#[derive(Clone)]
pub struct RequestTotals {
    /// In the order of [`Ended::ALL`].
    pub by_state: [u64; Ended::ALL.len()],
    pub errors: BTreeMap<Code, u64>,
    pub overflow: BTreeMap<Fate, u64>,
    /// These are of the requests that succeeded.
    pub duration: Histogram,
    pub stages: [Histogram; STAGES.len()],
}

pub(super) fn time_histogram() -> Histogram {
    Histogram::new([
        0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
        60.0, 300.0,
    ])
}

impl Default for RequestTotals {
    fn default() -> Self {
        let (by_state, errors, overflow) = Default::default();
        Self { by_state, errors, overflow, duration: time_histogram(), stages: STAGES.map(|_| time_histogram()) }
    }
}

#[derive(Default)]
pub struct Requests {
    /// Since the start, and since the last sample.
    models: BTreeMap<Arc<str>, (RequestTotals, Option<RequestTally>)>,
    pub finished: Latest,
}

impl Requests {
    pub fn record(&mut self, finished: Finished, work: Option<&Work>) {
        let Finished { subject, state, ended, error, .. } = &finished;
        let (totals, tally) = self.models.entry(subject.model.clone()).or_default();
        let tally = tally.get_or_insert_default();
        totals.by_state[*state as usize] += 1;
        tally.by_state[*state as usize] += 1;
        if let Some(error) = error {
            *totals.errors.entry(error.code).or_default() += 1;
        }
        if let Some(work) = work {
            let duration = *ended - subject.began;
            tally.add_success(work.items, duration);
            totals.duration.observe(duration.as_secs_f64());
            for (histogram, time) in totals.stages.iter().zip(work.stages(subject.began, *ended)) {
                histogram.observe(time.as_secs_f64());
            }
        }
        self.finished.push(finished);
    }

    pub fn count_overflow(&mut self, model: &Arc<str>, fate: Fate) {
        let (totals, _) = self.models.entry(model.clone()).or_default();
        *totals.overflow.entry(fate).or_default() += 1;
    }

    /// It forgets the models that are no longer served.
    pub fn close_interval(&mut self, status: &Status) -> Vec<(Arc<str>, RequestTally)> {
        self.finished.note_peaks(status);
        let tallies = self.models.iter_mut().filter_map(|(name, (_, tally))| Some((name.clone(), tally.take()?)));
        let tallies = tallies.collect();
        self.models.retain(|name, _| status.models.iter().any(|model| model.name == *name));
        tallies
    }

    pub fn totals(&self) -> BTreeMap<Arc<str>, RequestTotals> {
        self.models.iter().map(|(name, (totals, _))| (name.clone(), totals.clone())).collect()
    }
}

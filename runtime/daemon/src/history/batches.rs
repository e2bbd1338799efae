//! Counting and timing batches, by queue, and keeping each processor's timeline.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::{BatchReport, ProcessorId};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use serde::Serialize;

use super::{
    LONGEST_WINDOW,
    requests::time_histogram,
    samples::BatchTally,
    timeline::{ShownSpan, Span, Timeline},
};
use crate::status::Status;

#[derive(Clone)]
pub struct BatchTotals {
    pub failed: u64,
    pub size: Histogram,
    pub duration: Histogram,
}

impl Default for BatchTotals {
    fn default() -> Self {
        Self { failed: 0, size: Histogram::new(exponential_buckets(1.0, 2.0, 13)), duration: time_histogram() }
    }
}

struct Queue {
    name: Arc<str>,
    totals: BatchTotals,
    /// Since the last sample.
    tally: BatchTally,
}

#[derive(Default)]
struct Lane {
    /// The first sample that sees the processor gives it.
    name: Option<Arc<str>>,
    timeline: Timeline,
}

#[derive(Serialize)]
pub struct ShownLane {
    id: ProcessorId,
    name: Arc<str>,
    spans: Vec<ShownSpan>,
}

#[derive(Default)]
pub struct Batches {
    queues: Vec<Queue>,
    lanes: BTreeMap<ProcessorId, Lane>,
}

impl Batches {
    pub fn record(&mut self, batch: &BatchReport, now: Instant) {
        let Queue { name, totals, tally } = match self.queues.iter().position(|queue| *queue.name == *batch.model) {
            Some(place) => &mut self.queues[place],
            None => {
                let (totals, tally) = Default::default();
                self.queues.push_mut(Queue { name: batch.model.into(), totals, tally })
            }
        };
        totals.failed += u64::from(batch.error.is_some());
        totals.size.observe(batch.items as f64);
        totals.duration.observe(batch.took.as_secs_f64());
        *tally += BatchTally { batches: 1, items: batch.items as u64 };
        self.lanes.entry(batch.processor).or_default().timeline.push(Span::of(batch, name.clone(), now));
    }

    /// It forgets the queues that are gone, and the processors that are gone and have nothing left to show.
    pub fn close_interval(&mut self, status: &Status, now: Instant) -> Vec<(Arc<str>, BatchTally)> {
        for processor in &status.processors {
            self.lanes.entry(processor.id).or_default().name = Some(processor.name.clone());
        }
        self.lanes.retain(|id, Lane { timeline, .. }| {
            timeline.forget_older(LONGEST_WINDOW, now);
            !timeline.is_empty() || status.processors.iter().any(|processor| processor.id == *id)
        });
        let served = status.queues();
        self.queues.retain(|queue| served.contains_key(&*queue.name));
        self.queues.iter_mut().map(|queue| (queue.name.clone(), std::mem::take(&mut queue.tally))).collect()
    }

    pub fn lanes(&self, window: Duration, now: Instant) -> Vec<ShownLane> {
        let show = |(&id, Lane { name, timeline }): (_, &Lane)| {
            Some(ShownLane { id, name: name.clone()?, spans: timeline.show(window, now) })
        };
        self.lanes.iter().filter_map(show).collect()
    }

    pub fn totals(&self) -> BTreeMap<Arc<str>, BatchTotals> {
        self.queues.iter().map(|queue| (queue.name.clone(), queue.totals.clone())).collect()
    }
}

//! What the curves say about work that has not been submitted yet.

use std::time::{Duration, Instant};

use super::{Lane, Profile, Scheduler};
use crate::ModelId;

/// A feeder keeps this much waiting, so that no processor runs dry while the feeder's disk is busy.
const FEED_AHEAD_SECONDS: f64 = 0.25;
const FEED_AHEAD_BATCHES: u64 = 4;

/// A job that may be submitted.
#[derive(Debug, Clone, Copy)]
pub struct Prospect {
    pub model: ModelId,
    pub cost: u64,
    pub patient: bool,
    /// The cost of jobs of its size that go first, and that the scheduler has not been given yet.
    pub behind: u64,
}

/// If nothing else arrives. Each leaves out the batches that are running, and so errs on the short side.
#[derive(Debug, Clone, Copy)]
pub struct Forecast {
    pub starts_in: Duration,
    pub ends_in: Duration,
    /// What it would take with nothing else waiting.
    pub alone: Duration,
}

impl<I, O, T> Scheduler<I, O, T> {
    fn serving(&self, model: ModelId) -> impl Iterator<Item = (&Lane, &Profile)> {
        self.lanes.iter().filter_map(move |lane| Some((lane, lane.profiles[model].as_ref()?)))
    }

    fn best_rate(&self, model: ModelId) -> Option<f64> {
        self.serving(model)
            .map(|(_, profile)| profile.curve.best_rate())
            .sum::<Option<f64>>()
            .filter(|&rate| rate > 0.0)
    }

    /// The cost that its processors are predicted to serve in a second, however erratic they are.
    pub fn likely_rate(&self, model: ModelId) -> Option<f64> {
        let of_one = |(_, Profile { curve, .. }): (_, &Profile)| {
            curve.chosen_cost() as f64 / curve.predict_seconds(curve.chosen_cost())
        };
        self.serving(model).map(of_one).filter(|rate| rate.is_finite()).reduce(|sum, rate| sum + rate)
    }

    /// Where timing is unknown or erratic, all that is known is how long the first in its class has waited already.
    pub fn forecast(&self, prospect: Prospect, now: Instant) -> Forecast {
        self.predict(prospect, now).unwrap_or_else(|| {
            let queue = &self.queues[prospect.model];
            let first = queue.oldest_in(queue.class_of(prospect.cost, prospect.patient));
            let starts_in = first.map_or(Duration::ZERO, |job| now - self.jobs[&job].submitted);
            Forecast { starts_in, ends_in: Duration::ZERO, alone: Duration::ZERO }
        })
    }

    /// By rule 5, a backlog of another size or model delays a job by no more than the job's own class takes.
    fn predict(&self, Prospect { model, cost, patient, behind }: Prospect, now: Instant) -> Option<Forecast> {
        let (queue, rate) = (&self.queues[model], self.best_rate(model)?);
        let class = queue.class_of(cost, patient);
        let rivals = (0..self.queues.len()).filter(|&other| {
            other != model && self.queues[other].items() > 0 && self.serving(model).all(|(lane, _)| lane.serves(other))
        });
        let rivals: Vec<_> =
            rivals.filter_map(|other| Some(self.queues[other].cost() as f64 / self.best_rate(other)?)).collect();
        let seconds_for = |of_class: u64| {
            let own = queue.cost_beside(class, of_class) as f64 / rate;
            own + rivals.iter().map(|rival| rival.min(own)).sum::<f64>()
        };

        let of_each = self.serving(model).map(|(lane, Profile { curve, .. })| {
            (curve.predict_seconds(1), curve.certain_share(lane.has_just_run(now)))
        });
        let (least, certain) = of_each.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1)))?;
        let (ahead, own) = (queue.cost_in(class) + behind, cost as f64 / rate);
        let alone = certain * own.max(least);
        let [starts_in, ends_in, alone] =
            [seconds_for(ahead), (seconds_for(ahead + cost) - own).max(0.0) + alone, alone]
                .map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        Some(Forecast { starts_in, ends_in, alone })
    }

    /// The cost that a feeder should keep submitted, to fill every batch.
    pub fn appetite(&self, model: ModelId) -> u64 {
        let of_one = |(_, Profile { curve, max_items, .. }): (_, &Profile)| {
            let batch = match self.queues[model].max_wait {
                Some(_) => *max_items as u64,
                None => curve.next_cost(true).max(curve.chosen_cost()),
            };
            FEED_AHEAD_BATCHES * batch + (FEED_AHEAD_SECONDS * curve.rate().unwrap_or(0.0)) as u64
        };
        self.serving(model).map(of_one).sum()
    }
}

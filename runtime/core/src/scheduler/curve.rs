//! Rules 1 and 2: the time that a batch takes on one processor, and the size that follows from it.

use std::time::Duration;

/// A batch is the smallest that reaches this share of the best throughput.
const ENOUGH: f64 = 0.95;
/// While short jobs wait behind bulk work, each batch delays them.
const ENOUGH_IN_A_HURRY: f64 = 0.88;
/// One batch in this many tries a neighbouring size, so that the curve stays true around the chosen one.
const PROBE_EVERY: u64 = 16;
// A busy or throttled machine slows every size alike. So each batch corrects the level of the whole curve, and its
// shape is corrected only by how a batch compares with the one just before it.
const DRIFT_GAIN: f64 = 0.2;
/// At a typical error of 10%. A quieter machine is believed sooner, up to ten times.
const SHAPE_GAIN: f64 = 0.025;
/// Past this typical relative error, predictions say nothing.
const ERRATIC: f64 = 0.5;

#[derive(Debug, Clone, Copy)]
struct Point {
    cost: u64,
    seconds: f64,
}

impl Point {
    fn rate(self) -> f64 {
        self.cost as f64 / self.seconds
    }
}

#[derive(Debug, Clone)]
pub struct Curve {
    /// Each costs about twice the one before.
    points: Vec<Point>,
    /// How much slower everything runs now than `points` says.
    drift: f64,
    typical_error: f64,
    batches: u64,
    /// The last batch, and its number of items.
    latest: Option<(Point, usize)>,
    least_cost: u64,
    max_cost: u64,
    is_steady: bool,
}

fn seconds(time: Duration) -> f64 {
    time.as_secs_f64().max(1e-9)
}

impl Curve {
    /// `warm_up` has times by rising cost. With none, batches start at one item and double while that pays.
    pub fn new(warm_up: &[(u64, Duration)], max_cost: u64, is_steady: bool) -> Self {
        let points = warm_up.iter().map(|&(cost, time)| Point { cost, seconds: seconds(time) }).collect();
        Self { points, drift: 1.0, typical_error: 0.0, batches: 0, latest: None, least_cost: 0, max_cost, is_steady }
    }

    /// For a device that is known to have idle parts below `least_cost`, which noise could hide.
    pub fn with_least_cost(self, least_cost: u64) -> Self {
        Self { least_cost, ..self }
    }

    /// The first point that may be chosen.
    fn lowest(&self) -> usize {
        self.points.partition_point(|point| point.cost < self.least_cost).min(self.points.len().saturating_sub(1))
    }

    /// A steady model takes time by its cost, so noise on it is the machine's and passes.
    fn is_erratic(&self) -> bool {
        !self.is_steady && self.typical_error > ERRATIC
    }

    /// Cost a second at the chosen size, unless that is unknown or erratic.
    pub fn rate(&self) -> Option<f64> {
        self.knee().filter(|_| !self.is_erratic()).map(|knee| self.points[knee].rate() / self.drift)
    }

    /// The most that its rate could turn out to be, since work must not be refused for a size that was never tried.
    pub(super) fn best_rate(&self) -> Option<f64> {
        let may_grow = !self.is_steady && self.untried_cost().is_some();
        Some(self.rate()? * if may_grow { self.max_cost as f64 / self.chosen_cost() as f64 } else { 1.0 })
    }

    /// The part of its predicted times that is certain. Only batches correct a prediction, so one that refused them all
    /// would stand for ever: it must not rest on a busy moment, a slow first call, or how a function once was.
    pub(super) fn certain_share(&self, has_just_run: bool) -> f64 {
        const FEW_BATCHES: u64 = 3;
        const WARM_UP_SHARE: f64 = 0.1;
        match self.is_steady {
            _ if has_just_run && self.batches > FEW_BATCHES => 1.0,
            true => WARM_UP_SHARE * self.drift.recip().min(1.0),
            false => 0.0,
        }
    }

    pub(super) fn typical_error(&self) -> f64 {
        self.typical_error
    }

    pub fn predict_seconds(&self, cost: u64) -> f64 {
        let (Some(first), Some(last)) = (self.points.first(), self.points.last()) else { return 0.0 };
        let seconds = match self.points.get(1) {
            _ if cost > last.cost => cost as f64 / last.rate(),
            Some(second) if cost < first.cost => {
                let slope = (second.seconds - first.seconds) / (second.cost - first.cost) as f64;
                first.seconds - (first.cost - cost) as f64 * slope.clamp(0.0, 1.0 / first.rate())
            }
            _ => self.neighbours(cost).iter().map(|&(index, weight)| self.points[index].seconds * weight).sum(),
        };
        self.drift * seconds
    }

    /// The points on either side of `cost`, each weighted by its nearness.
    fn neighbours(&self, cost: u64) -> [(usize, f64); 2] {
        let above = self.points.partition_point(|point| point.cost < cost);
        if above == 0 || above == self.points.len() {
            return [(above.saturating_sub(1), 1.0), (0, 0.0)];
        }
        let (low, high) = (self.points[above - 1].cost, self.points[above].cost);
        let weight = (cost - low) as f64 / (high - low) as f64;
        [(above - 1, 1.0 - weight), (above, weight)]
    }

    fn knee(&self) -> Option<usize> {
        self.first_to_reach(ENOUGH)
    }

    fn first_to_reach(&self, share: f64) -> Option<usize> {
        let rates = (self.lowest()..self.points.len()).map(|index| (index, self.points[index].rate()));
        let best = rates.clone().map(|(_, rate)| rate).fold(0.0, f64::max);
        rates.filter(|&(_, rate)| rate >= share * best).map(|(index, _)| index).next()
    }

    /// The cost of the smallest batch that is nearly as efficient as any.
    pub fn chosen_cost(&self) -> u64 {
        self.knee().map_or(1, |knee| self.points[knee].cost)
    }

    /// The cost that has not been measured and may pay, if the largest that has been is the best.
    fn untried_cost(&self) -> Option<u64> {
        let last = self.points.last()?;
        (self.chosen_cost() == last.cost && last.cost < self.max_cost).then(|| self.max_cost.min(2 * last.cost))
    }

    /// The cost to fill the next batch to: the chosen one, or now and then another, to measure it. In a `hurry`,
    /// it may be smaller, and no larger one is tried.
    pub fn next_cost(&self, hurry: bool) -> u64 {
        let Some(knee) = self.knee() else { return 1 };
        if self.is_erratic() {
            return self.max_cost;
        }
        if let Some(smaller) =
            self.first_to_reach(ENOUGH_IN_A_HURRY).filter(|&first| hurry && self.is_steady && first < knee)
        {
            return self.points[smaller].cost;
        }
        let chosen = self.points[knee].cost;
        self.untried_cost().filter(|_| !hurry || !self.is_steady).unwrap_or(match self.batches % (2 * PROBE_EVERY) {
            // Half as much again says enough, and delays the requests behind it less than the next size would. Large
            // items overshoot the chosen cost, so it is measured from the batches that really run.
            PROBE_EVERY if !hurry => {
                let usual = self.latest.map_or(chosen, |(batch, _)| batch.cost.clamp(chosen, 2 * chosen));
                (3 * usual).div_ceil(2).min(self.max_cost)
            }
            0 if self.batches > 0 => self.points[knee.saturating_sub(1).max(self.lowest())].cost,
            _ => chosen,
        })
    }

    pub fn observe(&mut self, items: usize, cost: u64, time: Duration) {
        self.batches += 1;
        let batch = Point { cost, seconds: seconds(time) };
        // A long text costs more for each token than a short one, so two batches tell about size only if the costlier
        // has more items.
        let before = self.latest.replace((batch, items));
        let before = before.filter(|(before, their_items)| items.cmp(their_items) == cost.cmp(&before.cost));
        let is_untried = |untried| cost >= untried - untried / 4 && cost > self.chosen_cost();
        if self.points.is_empty() || self.untried_cost().is_some_and(is_untried) {
            self.points.push(Point { cost, seconds: batch.seconds / self.drift });
            return;
        }
        // The clamps keep one frozen batch from erasing what is known.
        let slowness = |batch: Point| batch.seconds / self.predict_seconds(batch.cost);
        let surprise = slowness(batch).min(3.0) - 1.0;
        // Far below the first point, a prediction is too much of a guess to compare with.
        if let Some((before, _)) = before.filter(|(before, _)| 2 * cost.min(before.cost) > self.points[0].cost) {
            let noise = if self.batches < PROBE_EVERY { 0.1 } else { self.typical_error.clamp(0.01, 0.1) };
            let step = SHAPE_GAIN * (0.1 / noise) * (slowness(batch) / slowness(before)).ln().clamp(-0.3, 0.3);
            for (cost, step) in [(batch.cost, step), (before.cost, -step)] {
                for (index, weight) in self.neighbours(cost) {
                    self.points[index].seconds *= (step * weight).exp();
                }
            }
        }
        self.typical_error += 0.1 * (surprise.abs() - self.typical_error);
        self.drift *= 1.0 + DRIFT_GAIN * surprise;
    }
}

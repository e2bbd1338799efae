//! Rule 4: how much of a model's backlog one processor takes when others serve it too.

use super::Curve;

/// A processor with this many times another's throughput counts as faster. Nearer than that is measuring noise.
const FASTER: f64 = 1.5;

#[derive(Clone, Copy)]
pub struct Contender<'a> {
    pub curve: &'a Curve,
    /// Seconds until it has finished what it holds.
    pub free_in: f64,
    pub idle: bool,
}

pub struct Allowance<'a> {
    taker: Contender<'a>,
    /// Its part of the backlog, if all are to finish together.
    cost: f64,
    /// When the faster processors would have finished the whole backlog without it.
    finish_within: f64,
}

impl<'a> Allowance<'a> {
    pub fn new(backlog: u64, taker: Contender<'a>, others: &[Contender]) -> Self {
        let (backlog, mut finish_within) = (backlog as f64, f64::INFINITY);
        if others.is_empty() {
            return Self { taker, cost: f64::INFINITY, finish_within };
        }
        let paces: Option<Vec<_>> = others.iter().map(|other| Some((other.free_in, other.curve.rate()?))).collect();
        let (Some(rate), Some(mut paces)) = (taker.curve.rate(), paces) else {
            let free = 1 + others.iter().filter(|other| other.idle).count();
            return Self { taker, cost: backlog / free as f64, finish_within };
        };
        let faster: Vec<_> = std::iter::zip(others, &paces).filter(|(_, pace)| pace.1 > FASTER * rate).collect();
        if let Some(soonest) =
            faster.iter().map(|(other, _)| other.free_in + other.curve.predict_seconds(1)).reduce(f64::min)
        {
            finish_within = soonest.max(finishing_time(backlog, faster.iter().map(|(_, pace)| **pace).collect()));
        }
        paces.push((taker.free_in, rate));
        Self { taker, cost: rate * (finishing_time(backlog, paces) - taker.free_in), finish_within }
    }

    /// Whether a batch that holds `taken` may add an item of `cost`.
    pub fn admits(&self, taken: u64, cost: u64) -> bool {
        // An idle processor rounds its part up. A busy one rounds down, which leaves a last item to whoever is free.
        let within_part = match self.taker.idle {
            true => taken == 0 || (taken as f64) < self.cost - 1e-6,
            false => (taken + cost) as f64 <= self.cost,
        };
        let finish = || self.taker.free_in + self.taker.curve.predict_seconds(taken + cost);
        within_part && (self.finish_within.is_infinite() || finish() <= self.finish_within)
    }
}

/// When processors, each given as the seconds until it is free and its rate, would finish `backlog` between them.
fn finishing_time(backlog: f64, mut paces: Vec<(f64, f64)>) -> f64 {
    paces.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut work, mut total_rate, mut finish) = (backlog, 0.0, f64::INFINITY);
    for (free_in, rate) in paces {
        if free_in < finish {
            work += free_in * rate;
            total_rate += rate;
            finish = work / total_rate;
        }
    }
    finish
}

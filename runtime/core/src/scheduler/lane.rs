//! What one processor holds, and by rule 3, when it has room for more.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{Curve, fair::FairShares, share::Contender};
use crate::ModelId;

/// About what it takes to wake an executor and get a batch to its processor.
const HANDOVER_SECONDS: f64 = 300e-6;
/// Beside a batch this long the handover is nothing, so the next is better chosen when it has ended.
const SLOW_SECONDS: f64 = 0.2;

/// How one processor serves one model.
#[derive(Debug, Clone)]
pub struct Profile {
    pub curve: Curve,
    pub max_items: usize,
}

struct Flight {
    seconds: f64,
    /// How long after its start the next batch is due, if one may be staged behind it.
    stage_after: Option<f64>,
}

pub struct Lane {
    /// By model. All are `None` while the processor is down.
    pub profiles: Vec<Option<Profile>>,
    pub turns: FairShares,
    /// The running batch, and perhaps one staged behind it.
    flights: VecDeque<Flight>,
    running_since: Option<Instant>,
}

pub enum Room {
    Now,
    At(Instant),
    WhenBatchEnds,
}

impl Lane {
    pub fn new(profiles: Vec<Option<Profile>>) -> Self {
        Self { turns: FairShares::new(profiles.len()), profiles, flights: VecDeque::new(), running_since: None }
    }

    pub fn is_idle(&self) -> bool {
        self.flights.is_empty()
    }

    pub fn room(&self, now: Instant) -> Room {
        let Some(since) = self.running_since else { return Room::Now };
        match self.flights[0].stage_after.filter(|_| self.flights.len() == 1) {
            None => Room::WhenBatchEnds,
            Some(seconds) => match since + Duration::from_secs_f64(seconds) {
                due if due > now => Room::At(due),
                _ => Room::Now,
            },
        }
    }

    pub fn contender(&self, model: ModelId, now: Instant) -> Option<Contender<'_>> {
        let elapsed = self.running_since.map_or(0.0, |since| (now - since).as_secs_f64());
        // The longer a batch is overdue, the longer it is expected to go on.
        let free_in = (self.flights.iter().map(|flight| flight.seconds).sum::<f64>() - elapsed).abs();
        Some(Contender { curve: &self.profiles[model].as_ref()?.curve, free_in, idle: self.is_idle() })
    }

    pub fn launch(&mut self, model: ModelId, cost: u64, now: Instant) {
        let Some(Profile { curve, .. }) = &self.profiles[model] else { return };
        let seconds = curve.predict_seconds(cost);
        let lead = HANDOVER_SECONDS + 2.0 * curve.typical_error() * seconds;
        let stage_after = (curve.rate().is_some() && seconds < SLOW_SECONDS).then(|| (seconds - lead).max(0.0));
        self.turns.charge(model, seconds);
        self.flights.push_back(Flight { seconds, stage_after });
        self.running_since.get_or_insert(now);
    }

    /// Ends the running batch, and learns from it.
    pub fn land(&mut self, model: ModelId, items: usize, cost: u64, took: Duration, now: Instant) {
        self.flights.pop_front();
        self.running_since = (!self.is_idle()).then_some(now);
        if let Some(profile) = &mut self.profiles[model] {
            profile.curve.observe(items, cost, took);
        }
    }
}

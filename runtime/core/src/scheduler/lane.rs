//! What one processor holds, and by rule 3, when it has room for more.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{Batch, Curve, MemoryBound, bound::Starvation, fair::FairShares, share::Contender};
use crate::{Finished, JobId, ModelId};

/// About what it takes to wake an executor and get a batch to its processor.
const HANDOVER_SECONDS: f64 = 300e-6;
/// What each item and each unit of cost add to that. It matters for a GPU, whose batches are large and quick.
const ITEM_SECONDS: f64 = 2e-6;
const COST_SECONDS: f64 = 20e-9;
/// Beside a batch this long the handover is nothing, so the next is better chosen when it has ended.
const SLOW_SECONDS: f64 = 0.2;

/// A batch that nobody wants is left to run for at least this long, however quick a restart would be.
const LEAST_PATIENCE: Duration = Duration::from_millis(250);

/// The least that a probe is given before it counts as hung.
const PROBE_SECONDS: f64 = 10.0;

/// A default limit is at least this many times a batch's predicted time.
const OVERRUN: f64 = 20.0;
/// A function that has been idle for this long may have become quicker than it was measured to be.
const FRESH_TIME: Duration = Duration::from_secs(10);

pub fn handover_seconds(items: usize, cost: u64) -> f64 {
    HANDOVER_SECONDS + items as f64 * ITEM_SECONDS + cost as f64 * COST_SECONDS
}

/// How long a batch may run before its processor is killed.
#[derive(Debug, Clone, Copy)]
pub enum TimeLimit {
    Exactly(Duration),
    /// Or longer, for a batch that is predicted to be slow.
    AtLeast(Duration),
}

/// How one processor serves one model.
#[derive(Debug, Clone)]
pub struct Profile {
    pub curve: Curve,
    pub max_items: usize,
    pub bound: MemoryBound,
    /// Whether it can be handed a batch while it runs another.
    pub can_stage: bool,
    /// How long it takes to start, if it may be killed to be rid of a batch that nobody wants.
    pub restart_time: Option<Duration>,
    pub time_limit: Option<TimeLimit>,
}

impl Profile {
    pub fn new(curve: Curve, max_items: usize) -> Self {
        Self { curve, max_items, bound: MemoryBound::default(), can_stage: true, restart_time: None, time_limit: None }
    }
}

struct Flight {
    seconds: f64,
    /// How long after its start the next batch is due, if one may be staged behind it.
    stage_after: Option<f64>,
    /// If it may be killed: its jobs, and how much of its time that would have to save.
    killable: Option<(Vec<JobId>, Duration)>,
    abandoned_at: Option<Instant>,
    is_killable_probe: bool,
}

pub struct Lane {
    /// By model. All are `None` while the processor is down.
    pub profiles: Vec<Option<Profile>>,
    pub turns: FairShares,
    /// The running batch, and perhaps one staged behind it.
    flights: VecDeque<Flight>,
    running_since: Option<Instant>,
    starvation: Option<Starvation>,
    landed_at: Option<Instant>,
}

pub enum Room {
    Now,
    At(Instant),
    WhenBatchEnds,
}

impl Lane {
    pub fn new(profiles: Vec<Option<Profile>>) -> Self {
        Self {
            turns: FairShares::new(profiles.len()),
            profiles,
            flights: VecDeque::new(),
            running_since: None,
            starvation: None,
            landed_at: None,
        }
    }

    pub fn add_model(&mut self) {
        self.profiles.push(None);
        self.turns.add_flow();
    }

    pub fn is_idle(&self) -> bool {
        self.flights.is_empty()
    }

    pub fn serves(&self, model: ModelId) -> bool {
        self.profiles[model].is_some()
    }

    pub fn has_just_run(&self, now: Instant) -> bool {
        self.landed_at.is_some_and(|at| now - at < FRESH_TIME)
    }

    /// Whether the running batch may be killed, and none of its jobs is open.
    pub fn is_abandoned(&self, is_open: impl Fn(&JobId) -> bool) -> bool {
        self.flights
            .front()
            .and_then(|flight| flight.killable.as_ref())
            .is_some_and(|(jobs, _)| !jobs.iter().any(is_open))
    }

    /// When to kill an abandoned batch: now if it is predicted to outlast a restart, and else once it has.
    pub fn kill_at(&mut self, now: Instant) -> Option<Instant> {
        let (flight, since) = (self.flights.front_mut()?, self.running_since?);
        let patience = flight.killable.as_ref()?.1;
        let is_slow = flight.seconds > (now - since + patience).as_secs_f64();
        Some(if is_slow { now } else { *flight.abandoned_at.get_or_insert(now) + patience })
    }

    /// When to kill a running probe. Each of the `failures` before it adds time, in case the function is only slow.
    pub fn probe_deadline(&self, failures: u32) -> Option<Instant> {
        let probe = self.flights.front().filter(|flight| flight.is_killable_probe)?;
        let seconds = PROBE_SECONDS.max(10.0 * probe.seconds) * f64::from(failures.clamp(1, 30));
        Some(self.running_since? + Duration::from_secs_f64(seconds))
    }

    fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.starvation.map(|starvation| starvation.retry_at()).filter(|&until| until > now)
    }

    /// Whether it has had no memory for so long that waiting for it is no use.
    pub fn is_starved(&self, now: Instant) -> bool {
        self.starvation.is_some_and(|starvation| starvation.is_long(now))
    }

    pub fn room(&self, now: Instant) -> Room {
        if let Some(until) = self.paused_until(now) {
            return Room::At(until);
        }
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
        let profile = self.profiles[model].as_ref().filter(|_| self.paused_until(now).is_none())?;
        Some(Contender { curve: &profile.curve, free_in, idle: self.is_idle() })
    }

    pub fn launch<I>(&mut self, batch: &mut Batch<I>, now: Instant) {
        let (model, items, cost) = (batch.model, batch.inputs.len(), batch.cost);
        let Some(Profile { curve, can_stage, restart_time, time_limit, .. }) = &self.profiles[model] else { return };
        let seconds = curve.predict_seconds(cost);
        batch.time_limit = time_limit.map(|limit| match limit {
            TimeLimit::Exactly(time) => time,
            TimeLimit::AtLeast(time) => time.max(Duration::from_secs_f64(OVERRUN * seconds)),
        });

        let lead = handover_seconds(items, cost) + 2.0 * curve.typical_error() * seconds;
        let stage_after =
            (*can_stage && curve.rate().is_some() && seconds < SLOW_SECONDS).then(|| (seconds - lead).max(0.0));
        self.turns.charge(model, seconds);
        let jobs = || batch.slots.iter().map(|slot| slot.job).collect();
        let killable = restart_time.filter(|_| !batch.is_probe()).map(|time| (jobs(), time.max(LEAST_PATIENCE)));
        self.flights.push_back(Flight {
            seconds,
            stage_after,
            killable,
            abandoned_at: None,
            is_killable_probe: restart_time.is_some() && batch.is_probe(),
        });
        self.running_since.get_or_insert(now);
    }

    /// Ends the running batch, and learns from it.
    pub fn land<O>(&mut self, model: ModelId, cost: u64, finished: &Finished<O>, now: Instant) {
        self.flights.pop_front();
        self.landed_at = Some(now);
        self.running_since = (!self.is_idle()).then_some(now);
        let (Some(profile), items) = (&mut self.profiles[model], finished.outputs.len()) else { return };
        profile.bound.report(finished.gpu_memory);
        if finished.failure().is_some() {
            return;
        }
        if !finished.ran_out_of_memory() {
            profile.curve.observe(items, cost, finished.took);
            self.starvation = None;
            return;
        }
        profile.bound.lower_below(cost, now);
        if items == 1 {
            self.starvation = Some(Starvation::after(self.starvation, now));
        }
    }
}

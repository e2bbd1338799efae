//! Processors that come and go: which is waited for, which is withdrawn, and when a standby takes over.

use std::time::{Duration, Instant};

use super::{Batch, Lane, Profile, Scheduler, faults::Record, outage};
use crate::{Code, Error, ModelId, ProcessorId};

/// A device is withdrawn at this many deaths that no item explains, within this time.
const MOST_DEATHS: usize = 5;
const DEATHS_WINDOW: Duration = Duration::from_mins(10);
/// Once this many items have been convicted with no success between them, the device is the likelier cause.
const MOST_CONVICTIONS: u32 = 5;
/// With nothing to probe with, only work can show that a processor is well again, so it is unready only for this long.
const UNREADY_TIME: Duration = Duration::from_secs(10);
/// A lowered ceiling doubles after each of these. Finding that it is still too high costs a restart.
const CEILING_RECOVERY: Duration = Duration::from_mins(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Up,
    /// Callers wait for it. It is `excused` if it went down over a batch, so that an item may be the cause.
    Starting {
        excused: bool,
    },
    /// Nobody waits for it, though it is tried now and then.
    Lost,
    /// A standby that is not needed.
    Dormant,
}

/// When a processor that has gone down is to be started again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Comeback {
    /// The search for a bad item, or an outage, sets the pace.
    AtOnce,
    AfterBackOff,
    /// It keeps dying, and others can do its work.
    Withdrawn,
}

/// What is known of a processor across its deaths.
pub struct Post {
    pub presence: Presence,
    pub is_on_leave: bool,
    models: Vec<ModelId>,
    /// If it is a standby, the models that it starts for when they have lost every other processor.
    stands_in_for: Vec<ModelId>,
    unexplained_deaths: Vec<Instant>,
    convictions_in_a_row: u32,
    /// When it last failed in a way that no item explains, unless it has had a success since.
    failed_at: Option<Instant>,
    /// Half of the last batch that ran out of time or memory, and when that was.
    ceiling: Option<(usize, Instant)>,
}

impl Post {
    pub fn new(stands_in_for: Vec<ModelId>) -> Self {
        let (models, unexplained_deaths) = (stands_in_for.clone(), Vec::new());
        let post = Self {
            presence: Presence::Lost,
            is_on_leave: false,
            models,
            stands_in_for,
            unexplained_deaths,
            convictions_in_a_row: 0,
            failed_at: None,
            ceiling: None,
        };
        Self { presence: post.first_presence(), ..post }
    }

    pub fn first_presence(&self) -> Presence {
        if self.stands_in_for.is_empty() { Presence::Starting { excused: false } } else { Presence::Dormant }
    }

    pub fn is_for(&self, model: ModelId) -> bool {
        self.models.contains(&model)
    }

    pub fn acquit(&mut self) {
        self.unexplained_deaths.clear();
        self.ceiling = None;
    }

    pub fn note_success(&mut self) {
        (self.convictions_in_a_row, self.failed_at) = (0, None);
    }

    pub fn note_outage(&mut self, now: Instant) {
        self.failed_at = Some(now);
    }

    /// For a built-in model's processor, whose warm-up may pass though all else fails.
    pub fn may_convict(&mut self, now: Instant) -> bool {
        self.convictions_in_a_row += 1;
        self.failed_at = (self.convictions_in_a_row > MOST_CONVICTIONS).then_some(now);
        self.failed_at.is_none()
    }

    pub fn keep_below(&mut self, items: usize, now: Instant) {
        self.ceiling = Some((items / 2, now));
    }

    pub fn most_items(&self, now: Instant) -> usize {
        let recovered = |(items, since): (usize, Instant)| {
            items.checked_mul(2usize.checked_pow((now - since).div_duration_f64(CEILING_RECOVERY) as u32)?)
        };
        self.ceiling.and_then(recovered).unwrap_or(usize::MAX)
    }
}

pub fn no_processor() -> Error {
    Error::new(
        Code::Unavailable,
        "the model has no processor: its devices are suspended, or none could be restarted in time, and the log says why",
    )
}

impl<I, O, T> Scheduler<I, O, T> {
    /// `profiles` has an entry for each model. A processor that runs a function runs nothing else.
    pub fn processor_up(&mut self, processor: ProcessorId, profiles: Vec<Option<Profile>>) {
        assert_eq!(profiles.len(), self.queues.len());
        let post = &mut self.posts[processor];
        (post.presence, post.models) =
            (Presence::Up, (0..profiles.len()).filter(|&model| profiles[model].is_some()).collect());
        let function = post.models.first().copied().filter(|&model| self.queues[model].is_function);
        self.records[processor] = self.records[processor].take().or(function.map(Record::new));
        self.lanes[processor] = Lane::new(profiles);
        // A standby may not have had room for all its models.
        self.end_jobs_with_no_processor();
    }

    /// Takes back the batches that it `held`, oldest first. If it died in a `crash`, the running one is suspect.
    pub fn processor_down(
        &mut self,
        processor: ProcessorId,
        held: Vec<Batch<I>>,
        mut crash: Option<Error>,
        now: Instant,
    ) -> Comeback {
        let is_failing = self.posts[processor].convictions_in_a_row > MOST_CONVICTIONS;
        let comeback = match held.first() {
            _ if is_failing && self.is_covered(processor) => Comeback::Withdrawn,
            Some(running) if running.is_suspect || self.records[processor].is_some() => Comeback::AtOnce,
            _ if crash.is_some() && self.keeps_dying(processor, now) => Comeback::Withdrawn,
            _ => Comeback::AfterBackOff,
        };
        self.posts[processor].presence = match comeback {
            Comeback::Withdrawn => Presence::Lost,
            _ => Presence::Starting { excused: !held.is_empty() },
        };
        self.lanes[processor] = Lane::new(vec![None; self.queues.len()]);
        match (held.first(), &mut self.records[processor]) {
            (Some(running), _) if crash.is_some() => {
                for slot in &running.slots {
                    self.jobs.get_mut(&slot.job).into_iter().for_each(|job| job.progress.saw_death = true);
                }
            }
            // A function that hangs on everything shows only by callers who give up, so that too leads to a probe.
            (Some(running), Some(record)) if !running.is_probe() => record.failures += 1,
            _ => {}
        }
        for (position, batch) in held.into_iter().enumerate().rev() {
            let hung = || batch.is_probe().then(outage::unavailable);
            match crash.take_if(|_| position == 0).or_else(hung) {
                Some(error) => self.batch_failed(processor, batch, error, now),
                None => {
                    let model = batch.model;
                    self.unpack(batch).into_iter().rev().for_each(|(slot, input)| self.requeue(model, slot, input));
                }
            }
        }
        if self.is_on_leave(processor) {
            self.give_up_on(processor, now);
        }
        comeback
    }

    /// Counts a death. No device is judged while a search that may explain its deaths is going on.
    fn keeps_dying(&mut self, processor: ProcessorId, now: Instant) -> bool {
        let Post { unexplained_deaths: deaths, models, .. } = &mut self.posts[processor];
        deaths.retain(|&death| now - death < DEATHS_WINDOW);
        deaths.push(now);
        deaths.len() >= MOST_DEATHS
            && models.iter().all(|&model| self.queues[model].suspect_items() == 0)
            && self.is_covered(processor)
    }

    /// It could not be started, or has taken too long. Callers whom no other processor can serve are answered now.
    pub fn give_up_on(&mut self, processor: ProcessorId, now: Instant) {
        self.posts[processor].presence = Presence::Lost;
        self.release_accused(processor);
        self.end_jobs_with_no_processor();
        if let Some(record) = &self.records[processor] {
            self.end_jobs_that_cannot_wait(record.model, now);
        }
    }

    fn end_jobs_with_no_processor(&mut self) {
        let lost: Vec<_> = (0..self.queues.len()).filter(|&model| self.has_no_processor(model)).collect();
        if !lost.is_empty() {
            self.end_where(&no_processor(), |job| !job.patient && lost.contains(&job.model));
        }
    }

    /// Whether it has none that is up, or worth waiting for.
    pub fn has_no_processor(&self, model: ModelId) -> bool {
        self.posts.iter().all(|post| !post.is_for(model) || post.presence == Presence::Lost)
    }

    /// Whether each of its models can do without it.
    pub fn is_covered(&self, processor: ProcessorId) -> bool {
        let others = || {
            self.posts.iter().enumerate().filter(|&(other, post)| other != processor && post.presence != Presence::Lost)
        };
        self.posts[processor].models.iter().all(|&model| others().any(|(_, post)| post.is_for(model)))
    }

    /// Only a standby may not be, or one that is on leave.
    pub fn is_needed(&self, processor: ProcessorId) -> bool {
        let regulars =
            || self.posts.iter().filter(|post| post.stands_in_for.is_empty() && post.presence != Presence::Lost);
        let models = &self.posts[processor].stands_in_for;
        let is_wanted = models.is_empty() || models.iter().any(|&model| !regulars().any(|post| post.is_for(model)));
        is_wanted && !self.is_on_leave(processor)
    }

    /// Whether a processor that is down should be started. A standby is called up or sent to rest here.
    pub fn call_up(&mut self, processor: ProcessorId) -> bool {
        let (is_needed, post) = (self.is_needed(processor), &mut self.posts[processor]);
        if post.is_on_leave {
            return false;
        }
        if !is_needed {
            (post.presence, post.models) = (Presence::Dormant, post.stands_in_for.clone());
        } else if post.presence == Presence::Dormant {
            post.presence = Presence::Starting { excused: false };
        }
        is_needed
    }

    pub fn presence(&self, processor: ProcessorId) -> Presence {
        self.posts[processor].presence
    }

    pub fn is_healthy(&self, model: ModelId, now: Instant) -> bool {
        let is_failing = self.queues[model].known_good.exists() && self.outage_since(model).is_some();
        let is_ready = |post: &Post| {
            matches!(post.presence, Presence::Up | Presence::Starting { excused: true })
                && post.failed_at.is_none_or(|at| now - at > UNREADY_TIME)
        };
        !is_failing && self.posts.iter().any(|post| post.is_for(model) && is_ready(post))
    }
}

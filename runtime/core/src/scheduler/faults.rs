//! Finding the item that makes batches fail, and telling that from a function that fails on everything.
//!
//! A failed batch is cut up until an item fails alone. For a function, that only accuses the item. It is convicted when
//! it has failed alone twice and the same processor has had a success in between. Where no other work gives that
//! success, a known good input is run as a probe. If even that fails, the processor has an outage.

use std::time::{Duration, Instant};

use super::{Batch, LOOK_AGAIN, Next, Scheduler, outage::Outage, presence::Post, queue::Slot};
use crate::{Code, Error, JobId, ModelId, ProcessorId};

/// An item of a built-in model fails once this many processors have died while running it alone.
const MOST_CRASHES: u8 = 3;
/// After this many failures in a row, a probe comes before any more halving.
const FAILURES_BEFORE_PROBE: u32 = 3;
/// A function with no known good input has an outage once items of this many jobs, or this many batches, have failed.
const MOST_FAILED_JOBS: usize = 5;
const MOST_FAILURES: u32 = 100;

/// How a user's function is scheduled, beside what holds for every model.
#[derive(Debug, Clone)]
pub struct FunctionRules<I> {
    /// How long an item may wait for a full batch while a processor is free.
    pub max_wait: Option<Duration>,
    /// How long a patient job is kept during an outage.
    pub retry_for: Duration,
    /// The input to probe with. Without one, it is the latest that succeeded.
    pub example: Option<I>,
}

/// The input to probe with. It is lent to one processor at a time, so inputs need not be `Clone`.
pub struct KnownGood<I> {
    input: Option<I>,
    exists: bool,
    is_example: bool,
}

impl<I> KnownGood<I> {
    pub fn new(example: Option<I>) -> Self {
        Self { exists: example.is_some(), is_example: example.is_some(), input: example }
    }

    pub fn exists(&self) -> bool {
        self.exists
    }

    pub fn learn(&mut self, input: I) {
        if !self.is_example {
            (self.input, self.exists) = (Some(input), true);
        }
    }

    pub fn give_back(&mut self, lent: Option<I>) {
        self.input = self.input.take().or(lent);
    }
}

/// How a function has been doing on one processor. It outlasts the processor's deaths.
pub struct Record<I> {
    pub model: ModelId,
    /// Since the last success.
    pub failures: u32,
    failed_jobs: Vec<JobId>,
    accused: Vec<(Slot, I, Error)>,
    pub outage: Option<Outage>,
}

impl<I> Record<I> {
    pub fn new(model: ModelId) -> Self {
        Self { model, failures: 0, failed_jobs: Vec::new(), accused: Vec::new(), outage: None }
    }
}

impl<I, O, T> Scheduler<I, O, T> {
    /// Takes back a batch that failed as a whole, or whose processor died while running it.
    pub(super) fn batch_failed(&mut self, processor: ProcessorId, batch: Batch<I>, error: Error, now: Instant) {
        let (model, is_probe) = (batch.model, batch.is_probe());
        let mut items = self.unpack(batch);
        let (queue, mut record) = (&mut self.queues[model], self.records[processor].as_mut());
        if let Some(record) = &mut record {
            record.failures += 1;
            if is_probe || record.outage.is_some() {
                return self.declare_outage(processor, items, now);
            }
        }
        if items.len() > 1 {
            if matches!(error.code, Code::TimedOut | Code::OutOfMemory) {
                self.posts[processor].keep_below(items.len(), now);
            }
            // Each halving would wait for the whole time limit again.
            if error.code == Code::TimedOut {
                return items.into_iter().rev().for_each(|item| self.suspect(model, vec![item]));
            }
            let second_half = items.split_off(items.len() / 2);
            return [second_half, items].into_iter().for_each(|half| self.suspect(model, half));
        }
        let Some((mut slot, input)) = items.pop() else { return };
        let Some(record) = record else {
            slot.strikes += 1;
            let message =
                format!("{MOST_CRASHES} processors were lost while running this item alone; the last time, {error}");
            return match slot.strikes < MOST_CRASHES {
                true => self.suspect(model, vec![(slot, input)]),
                false if self.posts[processor].may_convict(now) => {
                    self.convict(model, slot, Error { message, ..error }, now)
                }
                false => {
                    self.end(slot.job, Error::new(Code::Unavailable, "the model's processor is failing on every input"))
                }
            };
        };

        if queue.known_good.exists {
            return match slot.strikes > 0 && record.failures == 1 {
                true => self.convict(model, slot, error, now),
                false => record.accused.push((slot, input, error)),
            };
        }
        // Nothing has ever succeeded, so only the number of failures can speak for an outage.
        if !record.failed_jobs.contains(&slot.job) {
            record.failed_jobs.push(slot.job);
        }
        if record.failed_jobs.len() >= MOST_FAILED_JOBS || record.failures >= MOST_FAILURES {
            self.declare_outage(processor, vec![(slot, input)], now);
        } else if slot.strikes == 0 {
            self.suspect(model, vec![(Slot { strikes: 1, ..slot }, input)]);
        } else if self.jobs.get(&slot.job).is_some_and(|job| job.patient) {
            record.accused.push((Slot { strikes: 0, ..slot }, input, error));
        } else {
            self.convict(model, slot, error, now);
        }
    }

    /// Fails an item, and clears the processors that it may have brought under suspicion.
    fn convict(&mut self, model: ModelId, slot: Slot, error: Error, now: Instant) {
        self.posts.iter_mut().filter(|post| post.is_for(model)).for_each(Post::acquit);
        self.settle(slot.job, slot.index, Err(error), now);
    }

    pub(super) fn batch_succeeded(&mut self, processor: ProcessorId, now: Instant) {
        self.posts[processor].note_success();
        let Some(record) = self.records[processor].as_mut().filter(|record| record.failures > 0) else { return };
        let Record { model, accused, .. } = std::mem::replace(record, Record::new(record.model));
        for (slot, input, error) in accused {
            match slot.strikes {
                0 => self.suspect(model, vec![(Slot { strikes: 1, ..slot }, input)]),
                _ => self.convict(model, slot, error, now),
            }
        }
    }

    /// A processor that is lost cannot judge the items that it has accused, so they go to the others.
    pub(super) fn release_accused(&mut self, processor: ProcessorId) {
        let Some(record) = &mut self.records[processor] else { return };
        let (model, accused) = (record.model, std::mem::take(&mut record.accused));
        accused
            .into_iter()
            .for_each(|(slot, input, _)| self.suspect(model, vec![(Slot { strikes: 0, ..slot }, input)]));
    }

    /// Starts or prolongs an outage. What failed in it counts against no item.
    fn declare_outage(&mut self, processor: ProcessorId, mut items: Vec<(Slot, I)>, now: Instant) {
        let Some(record) = &mut self.records[processor] else { return };
        record.outage = Some(Outage::after(record.outage, now));
        self.posts[processor].note_outage(now);
        items.extend(record.accused.drain(..).map(|(slot, input, _)| (slot, input)));
        items.retain(|(slot, _)| self.jobs.contains(&slot.job));
        items.iter_mut().for_each(|(slot, _)| slot.strikes = 0);
        let model = record.model;
        self.queues[model].suspect_last(items);
        self.end_jobs_that_cannot_wait(model, now);
    }

    fn suspect(&mut self, model: ModelId, mut items: Vec<(Slot, I)>) {
        items.retain(|(slot, _)| self.jobs.contains(&slot.job));
        self.queues[model].suspect_first(items);
    }

    /// What a processor whose last batch failed must do before any ordinary work.
    pub(super) fn next_after_failure(&mut self, processor: ProcessorId, now: Instant) -> Option<Next<I>> {
        let record = self.records[processor].as_ref().filter(|record| record.failures > 0)?;
        if !self.lanes[processor].is_idle() || self.lanes[processor].profiles[record.model].is_none() {
            Some(Next::Wait { until: None, has_room: false })
        } else if record.outage.is_some() {
            Some(self.next_in_outage(processor, now))
        } else if record.failures >= FAILURES_BEFORE_PROBE {
            self.probe(record.model).map(|probe| self.launch(processor, probe, now))
        } else {
            None
        }
    }

    /// What a processor does about its accused items when there is no other work to judge them by.
    pub(super) fn next_for_accused(&mut self, processor: ProcessorId, now: Instant) -> Option<Next<I>> {
        let record = self.records[processor].as_mut()?;
        record.accused.retain(|(slot, ..)| self.jobs.contains(&slot.job));
        let model = (!record.accused.is_empty()).then_some(record.model)?;
        if !self.queues[model].known_good.exists {
            for (slot, _, error) in std::mem::take(&mut record.accused) {
                self.convict(model, slot, error, now);
            }
            return None;
        }
        Some(match self.probe(model) {
            Some(probe) => self.launch(processor, probe, now),
            None => Next::Wait { until: Some(now + LOOK_AGAIN), has_room: true },
        })
    }

    pub(super) fn probe(&mut self, model: ModelId) -> Option<Batch<I>> {
        let input = self.queues[model].known_good.input.take()?;
        Some(Batch { inputs: vec![input], cost: 1, ..Batch::new(model, 0) })
    }
}

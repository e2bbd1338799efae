//! The central queue, as a state machine with no threads, clock or I/O.
//!
//! Its driver reports what happens (`submit`, `end`, `complete`, `processor_up`, `processor_down`), asks `next_batch`
//! for each processor, and collects `take_ended`. Every job appears there exactly once, with the tag that it came with.

mod batch;
mod bound;
mod curve;
mod fair;
mod faults;
mod forecast;
mod jobs;
mod lane;
mod outage;
mod presence;
mod queue;
mod roster;
mod share;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use self::{
    batch::Batch,
    bound::MemoryBound,
    curve::Curve,
    faults::FunctionRules,
    forecast::{Forecast, Prospect},
    lane::{Profile, TimeLimit, handover_seconds},
    presence::{Comeback, Presence, no_processor},
    queue::size_class,
};
use self::{
    faults::Record,
    jobs::Jobs,
    lane::{Lane, Room},
    presence::Post,
    queue::{ModelQueue, Slot},
};
use crate::{
    Error, Few, Finished, Job, JobId, ModelId, Outcome, ProcessorId, Progress, Served, processor::is_out_of_memory,
};

/// When a processor that left work to others looks again, in case they have stalled.
const LOOK_AGAIN: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub enum Next<I> {
    Run(Batch<I>),
    /// Ask again at `until`, when a batch of this processor ends, and if it `has_room`, when the queue changes.
    Wait {
        until: Option<Instant>,
        has_room: bool,
    },
    /// The running batch is a probe that hangs, or nobody wants it and a restart is quicker than waiting for it.
    Kill,
    /// It has finished its work, and is on leave, or a standby that is no longer needed.
    Retire,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ModelCounts {
    pub waiting_items: usize,
    pub waiting_cost: u64,
    pub served_items: u64,
    /// Of all the batches that gave outputs.
    pub served_cost: u64,
    pub batches: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchCosts {
    /// What a batch is filled to.
    pub chosen: u64,
    /// What it never passes, unless it is one item.
    pub bound: Option<u64>,
}

struct OpenJob<O, T> {
    tag: T,
    name: Option<Arc<str>>,
    model: ModelId,
    class: usize,
    partial: bool,
    patient: bool,
    submitted: Instant,
    deadline: Option<Instant>,
    progress: Progress,
    outputs: Few<Option<Result<O, Error>>>,
    missing: usize,
    processors: Few<ProcessorId>,
    batch_time: Duration,
    /// The last batch that `batch_time` counts.
    counted_batch: u64,
}

pub struct Scheduler<I, O, T> {
    queues: Vec<ModelQueue<I>>,
    /// Items served, their cost, and batches run, by model.
    totals: Vec<(u64, u64, u64)>,
    lanes: Vec<Lane>,
    posts: Vec<Post>,
    /// For each processor that runs a function.
    records: Vec<Option<Record<I>>>,
    /// Processors whose running batch has just lost its last job.
    abandoned: Vec<ProcessorId>,
    jobs: Jobs<OpenJob<O, T>>,
    ended: Vec<(T, Outcome<O>)>,
    free_models: Vec<ModelId>,
    free_processors: Vec<ProcessorId>,
}

impl<I, O, T> Scheduler<I, O, T> {
    /// `models` has an entry for each model, which is `None` for a built-in one.
    pub fn new(models: Vec<Option<FunctionRules<I>>>) -> Self {
        Self {
            totals: vec![(0, 0, 0); models.len()],
            queues: models.into_iter().map(ModelQueue::new).collect(),
            lanes: Vec::new(),
            posts: Vec::new(),
            records: Vec::new(),
            abandoned: Vec::new(),
            jobs: Jobs::new(),
            ended: Vec::new(),
            free_models: Vec::new(),
            free_processors: Vec::new(),
        }
    }

    pub fn submit(&mut self, job: Job<I>, tag: T, now: Instant) -> JobId {
        let Job { name, model, items, deadline, partial, patient } = job;
        let class = self.queues[model].class_of(items.iter().flatten().map(|item| item.cost).sum(), patient);
        let open = OpenJob {
            tag,
            name,
            model,
            class,
            partial,
            patient,
            submitted: now,
            deadline,
            progress: Progress::default(),
            outputs: items.iter().map(|_| None).collect(),
            missing: items.len(),
            processors: Few::new(),
            batch_time: Duration::ZERO,
            counted_batch: 0,
        };
        let id = self.jobs.insert(open);
        if !patient && self.has_no_processor(model) {
            self.end(id, no_processor());
            return id;
        }
        if !patient && !self.admits_impatient(model, now) {
            self.end(id, outage::unavailable());
            return id;
        }
        let (mut waiting, mut unprepared) = (Few::with_capacity(items.len()), Vec::new());
        for (index, item) in items.into_iter().enumerate().rev() {
            match item {
                Ok(item) => waiting.push((Slot { job: id, index, cost: item.cost.max(1), strikes: 0 }, item.input)),
                Err(error) => unprepared.push((index, error)),
            }
        }
        let has_none_to_run = waiting.is_empty();
        self.queues[model].push_front(class, waiting);
        for (index, error) in unprepared.into_iter().rev() {
            self.settle(id, index, Err(error), now);
        }
        if has_none_to_run {
            self.finish(id, now);
        }
        id
    }

    /// Ends a job early, unless it has ended. What still waits of it never reaches a processor.
    pub fn end(&mut self, id: JobId, error: Error) {
        let Some(job) = self.jobs.remove(&id) else { return };
        self.queues[job.model].remove(job.class, id);
        self.ended.push((job.tag, Err(error)));
        if job.progress.started {
            let is_abandoned =
                |&processor: &ProcessorId| self.lanes[processor].is_abandoned(|job| self.jobs.contains(job));
            self.abandoned = (0..self.lanes.len()).filter(is_abandoned).collect();
        }
    }

    fn end_where(&mut self, error: &Error, is_meant: impl Fn(&OpenJob<O, T>) -> bool) {
        let meant = self.jobs.iter().filter(|(_, job)| is_meant(job)).map(|(id, _)| id);
        meant.collect::<Vec<_>>().into_iter().for_each(|id| self.end(id, error.clone()));
    }

    pub fn end_all(&mut self, error: &Error) {
        self.end_where(error, |_| true);
    }

    /// Gives an open job new terms, since another caller has joined it.
    pub fn extend(&mut self, id: JobId, deadline: Option<Instant>, patient: bool) {
        if let Some(job) = self.jobs.get_mut(&id) {
            (job.deadline, job.patient) = (deadline, patient);
        }
    }

    /// Ends a job whose deadline has passed. Otherwise it returns the deadline, if the job is open and has one.
    pub fn expire(&mut self, id: JobId, now: Instant) -> Option<Instant> {
        let deadline = self.jobs.get(&id)?.deadline?;
        if deadline > now {
            return Some(deadline);
        }
        self.end(id, Error::deadline_exceeded());
        None
    }

    pub fn take_ended(&mut self) -> Vec<(T, Outcome<O>)> {
        std::mem::take(&mut self.ended)
    }

    /// One for which `next_batch` should be asked now, though it has no room.
    pub fn take_abandoned_processor(&mut self) -> Option<ProcessorId> {
        self.abandoned.pop()
    }

    pub fn stop_waiting_for_full_batches(&mut self) {
        self.queues.iter_mut().filter_map(|queue| queue.max_wait.as_mut()).for_each(|wait| *wait = Duration::ZERO);
    }

    pub fn next_batch(&mut self, processor: ProcessorId, now: Instant) -> Next<I> {
        let lane = &mut self.lanes[processor];
        let kill_at = match lane.is_abandoned(|job| self.jobs.contains(job)) {
            true => lane.kill_at(now),
            false => self.records[processor].as_ref().and_then(|record| lane.probe_deadline(record.failures)),
        };
        if let Some(due) = kill_at {
            return if due <= now { Next::Kill } else { Next::Wait { until: Some(due), has_room: false } };
        }
        if !self.is_needed(processor) {
            return if self.is_idle(processor) { Next::Retire } else { Next::Wait { until: None, has_room: false } };
        }
        if let Some(next) = self.next_after_failure(processor, now) {
            return next;
        }
        match self.lanes[processor].room(now) {
            Room::Now => {}
            Room::At(due) => return Next::Wait { until: Some(due), has_room: false },
            Room::WhenBatchEnds => return Next::Wait { until: None, has_room: false },
        }
        let (mut passed_over, mut until) = (Vec::new(), None);
        loop {
            let lane = &self.lanes[processor];
            let waiting = (0..self.queues.len())
                .filter(|&model| self.queues[model].items() > 0 && lane.serves(model) && !passed_over.contains(&model));
            let Some(model) = lane.turns.next(waiting) else {
                return self.next_for_accused(processor, now).unwrap_or(Next::Wait { until, has_room: true });
            };
            let full_or_due = self.waits_until(processor, model, now);
            if full_or_due.is_none()
                && let Some(batch) = self.take_batch(processor, model, now)
            {
                return self.launch(processor, batch, now);
            }
            if self.queues[model].items() > 0 {
                passed_over.push(model);
                until = full_or_due.or(Some(now + LOOK_AGAIN));
            }
        }
    }

    fn launch(&mut self, processor: ProcessorId, mut batch: Batch<I>, now: Instant) -> Next<I> {
        for of_one_job in batch.slots.chunk_by(|a, b| a.job == b.job) {
            self.jobs.get_mut(&of_one_job[0].job).into_iter().for_each(|job| job.progress.started = true);
        }
        self.lanes[processor].launch(&mut batch, now);
        Next::Run(batch)
    }

    /// Takes the outputs of the oldest batch that `processor` holds, one for each input. It is `true` if items have gone
    /// back to the queue.
    pub fn complete(&mut self, processor: ProcessorId, batch: Batch<I>, finished: Finished<O>, now: Instant) -> bool {
        assert_eq!(finished.outputs.len(), batch.inputs.len());
        let (model, waiting) = (batch.model, self.queues[batch.model].items());
        self.lanes[processor].land(model, batch.cost, &finished, now);
        if let Some(error) = finished.failure() {
            self.batch_failed(processor, batch, error.clone(), now);
            return true;
        }
        // A function may refuse items without getting as far as what is broken.
        let works = batch.is_probe() || finished.outputs.iter().any(Result::is_ok);
        if batch.is_probe() {
            self.unpack(batch);
        } else {
            self.hand_out(processor, batch, finished, now);
        }
        if works {
            self.batch_succeeded(processor, now);
        }
        self.queues[model].items() != waiting
    }

    fn hand_out(&mut self, processor: ProcessorId, batch: Batch<I>, finished: Finished<O>, now: Instant) {
        let (Batch { model, inputs, slots, cost, .. }, Finished { outputs, took, .. }) = (batch, finished);
        let is_hopeless = self.lanes.iter().filter(|lane| lane.serves(model)).all(|lane| lane.is_starved(now));
        let (items, served_cost, batches) = &mut self.totals[model];
        *items += outputs.iter().filter(|output| !is_out_of_memory(output)).count() as u64;
        *served_cost += cost;
        *batches += 1;
        let (number, mut again, mut good) = (*batches, Vec::new(), None);
        self.ended.reserve(slots.chunk_by(|a, b| a.job == b.job).count());
        for ((slot, input), output) in slots.into_iter().zip(inputs).zip(outputs) {
            match &output {
                Ok(_) => good = Some(input),
                Err(_) if is_out_of_memory(&output) && !is_hopeless => {
                    again.push((slot, input));
                    continue;
                }
                Err(_) => {}
            }
            if let Some(job) = self.jobs.get_mut(&slot.job).filter(|job| job.counted_batch != number) {
                job.counted_batch = number;
                job.batch_time += took;
                if !job.processors.contains(&processor) {
                    job.processors.push(processor);
                }
            }
            self.settle(slot.job, slot.index, output, now);
        }
        again.into_iter().rev().for_each(|(slot, input)| self.requeue(model, slot, input));
        if let Some(input) = good.filter(|_| self.queues[model].is_function) {
            self.queues[model].known_good.learn(input);
        }
    }

    fn requeue(&mut self, model: ModelId, slot: Slot, input: I) {
        if let Some(job) = self.jobs.get(&slot.job) {
            self.queues[model].push_front(job.class, [(slot, input)].into());
        }
    }

    fn settle(&mut self, id: JobId, index: usize, output: Result<O, Error>, now: Instant) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        match output.map_err(|error| error.at(index)) {
            Err(error) if !job.partial => self.end(id, error),
            output => {
                job.outputs[index] = Some(output);
                job.missing -= 1;
                if job.missing == 0 {
                    self.finish(id, now);
                }
            }
        }
    }

    fn finish(&mut self, id: JobId, now: Instant) {
        if let Some(OpenJob { tag, outputs, processors, submitted, batch_time, .. }) = self.jobs.remove(&id) {
            let outputs = outputs.into_iter().map(|output| output.expect("none is missing")).collect();
            let queue_time = (now - submitted).saturating_sub(batch_time);
            self.ended.push((tag, Ok(Served { outputs, processors, queue_time, batch_time })));
        }
    }

    /// `None` means that it has ended.
    pub fn progress(&self, id: JobId) -> Option<Progress> {
        self.jobs.get(&id).map(|job| job.progress)
    }

    /// Of the open jobs that have items in it.
    pub fn names_in(&self, batch: &Batch<I>) -> impl Iterator<Item = &Arc<str>> {
        batch.slots.chunk_by(|a, b| a.job == b.job).filter_map(|slots| self.jobs.get(&slots[0].job)?.name.as_ref())
    }

    pub fn has_outage(&self, processor: ProcessorId) -> bool {
        self.records[processor].as_ref().is_some_and(|record| record.outage.is_some())
    }

    pub fn is_idle(&self, processor: ProcessorId) -> bool {
        self.lanes[processor].is_idle()
    }

    pub fn has_items_for(&self, processor: ProcessorId) -> bool {
        self.queues.iter().enumerate().any(|(model, queue)| queue.items() > 0 && self.lanes[processor].serves(model))
    }

    pub fn waiting_items(&self, model: ModelId) -> usize {
        self.queues[model].items()
    }

    pub fn open_jobs(&self) -> usize {
        self.jobs.len()
    }

    /// By model.
    pub fn batch_costs(&self, processor: ProcessorId, now: Instant) -> Vec<Option<BatchCosts>> {
        let costs = |profile: &Profile| {
            let bound = profile.bound.cost(now);
            BatchCosts { chosen: profile.curve.chosen_cost().min(bound.unwrap_or(u64::MAX)), bound }
        };
        self.lanes[processor].profiles.iter().map(|profile| profile.as_ref().map(costs)).collect()
    }

    pub fn counts(&self) -> Vec<ModelCounts> {
        let count = |(queue, &(served_items, served_cost, batches)): (&ModelQueue<I>, _)| ModelCounts {
            waiting_items: queue.items(),
            waiting_cost: queue.cost(),
            served_items,
            served_cost,
            batches,
        };
        self.queues.iter().zip(&self.totals).map(count).collect()
    }
}

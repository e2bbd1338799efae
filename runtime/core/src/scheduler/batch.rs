//! Choosing the items of a batch.

use std::time::{Duration, Instant};

use super::{Scheduler, queue::Slot, share::Allowance};
use crate::{Error, ModelId, ProcessorId};

/// A caller who sent one short request past bulk work is likely to send the next within this many batches.
const HURRIED_BATCHES: u8 = 4;
/// A lone short job that takes less than this share of a full batch's time runs by itself, since bulk work hardly notices.
const SMALL_SHARE: f64 = 0.1;
/// Past this many suspects, fresh work goes one item at a time, so that they cannot pile up.
const MANY_SUSPECTS: usize = 256;

fn is_bulk(class: usize, beside: usize) -> bool {
    class / 2 > beside / 2 + 1
}

/// Items of one model. It goes back to the scheduler when it has run, or when its processor has died.
#[derive(Debug)]
pub struct Batch<I> {
    pub(super) model: ModelId,
    pub(super) inputs: Vec<I>,
    /// One for each input. A probe has none.
    pub(super) slots: Vec<Slot>,
    pub(super) cost: u64,
    /// Whether it is part of a batch that failed.
    pub(super) is_suspect: bool,
    pub(super) time_limit: Option<Duration>,
}

impl<I> Batch<I> {
    pub(super) fn new(model: ModelId, capacity: usize) -> Self {
        let (inputs, slots) = (Vec::with_capacity(capacity), Vec::with_capacity(capacity));
        Self { model, inputs, slots, cost: 0, is_suspect: false, time_limit: None }
    }

    pub fn model(&self) -> ModelId {
        self.model
    }

    pub fn inputs(&self) -> &[I] {
        &self.inputs
    }

    /// Counted from when it begins to run.
    pub fn time_limit(&self) -> Option<Duration> {
        self.time_limit
    }

    /// Whether it is a known good input, run only to see whether the function works.
    pub fn is_probe(&self) -> bool {
        self.slots.is_empty()
    }

    fn push(&mut self, slot: Slot, input: I) {
        self.inputs.push(input);
        self.slots.push(slot);
        self.cost += slot.cost;
    }

    fn unless_empty(self) -> Option<Self> {
        (!self.inputs.is_empty()).then_some(self)
    }
}

impl<I, O, T> Scheduler<I, O, T> {
    /// When the oldest item will have waited `max_wait`, if that is yet to come and a batch would not be full.
    pub(super) fn waits_until(&self, processor: ProcessorId, model: ModelId, now: Instant) -> Option<Instant> {
        let (queue, profile) = (&self.queues[model], self.lanes[processor].profiles[model].as_ref()?);
        let max_wait = queue.max_wait.filter(|_| queue.items() < profile.max_items && queue.suspect_items() == 0)?;
        self.jobs[&queue.oldest_job()?].submitted.checked_add(max_wait).filter(|&due| due > now)
    }

    /// Suspects take turns with fresh work.
    pub(super) fn take_batch(&mut self, processor: ProcessorId, model: ModelId, now: Instant) -> Option<Batch<I>> {
        let queue = &mut self.queues[model];
        let suspects_first = queue.suspect_items() > 0 && !std::mem::take(&mut queue.suspects_went_last);
        let suspects = if suspects_first { self.take_suspects(model, now) } else { None };
        suspects.or_else(|| self.fill(processor, model, now)).or_else(|| self.take_suspects(model, now))
    }

    /// One fresh item, or else the next suspects.
    pub(super) fn take_least(&mut self, model: ModelId, now: Instant) -> Option<Batch<I>> {
        let Some((class, _)) = self.peek_wanted(model, now) else { return self.take_suspects(model, now) };
        let (mut batch, (slot, input)) = (Batch::new(model, 1), self.queues[model].pop(class)?);
        batch.push(slot, input);
        Some(batch)
    }

    fn take_suspects(&mut self, model: ModelId, now: Instant) -> Option<Batch<I>> {
        let mut batch = Batch { is_suspect: true, ..Batch::new(model, 0) };
        while batch.inputs.is_empty() {
            for (slot, input) in self.queues[model].pop_suspects()? {
                self.expire(slot.job, now);
                if self.jobs.contains(&slot.job) {
                    batch.push(slot, input);
                }
            }
        }
        self.queues[model].suspects_went_last = true;
        Some(batch)
    }

    /// The fresh item whose turn it is, and its class. Jobs that are past their deadline end here.
    fn peek_wanted(&mut self, model: ModelId, now: Instant) -> Option<(usize, Slot)> {
        loop {
            let (class, slot) = self.queues[model].peek()?;
            if self.jobs[&slot.job].deadline.is_none_or(|deadline| deadline > now) {
                return Some((class, slot));
            }
            self.end(slot.job, Error::deadline_exceeded());
        }
    }

    fn fill(&mut self, processor: ProcessorId, model: ModelId, now: Instant) -> Option<Batch<I>> {
        let (lane, queue) = (&self.lanes[processor], &mut self.queues[model]);
        let (profile, taker) = (lane.profiles[model].as_ref()?, lane.contender(model, now)?);
        let is_well = |other: ProcessorId| self.records[other].as_ref().is_none_or(|record| record.outage.is_none());
        // Whoever asks to wait for a fuller batch wants it neither cut short nor shared.
        let wants_full = queue.max_wait.is_some();
        let others =
            self.lanes.iter().enumerate().filter(|&(other, _)| other != processor && is_well(other) && !wants_full);
        let others: Vec<_> = others.filter_map(|(_, lane)| lane.contender(model, now)).collect();
        let allowance = Allowance::new(queue.cost(), taker, &others);
        if queue.peek().is_some_and(|(class, _)| is_bulk(class, queue.shortest_class)) {
            queue.hurried_batches = HURRIED_BATCHES;
        }
        let full = if wants_full { u64::MAX / 2 } else { profile.curve.next_cost(queue.hurried_batches > 0) };
        queue.hurried_batches = queue.hurried_batches.saturating_sub(1);
        let bound = profile.bound.cost(now).unwrap_or(u64::MAX);
        let max_items = match queue.suspect_items() > MANY_SUSPECTS {
            true => 1,
            false => profile.max_items.min(self.posts[processor].most_items(now)),
        };

        let mut batch = Batch::new(model, max_items.min(queue.items()).min(full as usize));
        let (mut shortest_class, mut late) = (usize::MAX, Vec::new());
        while batch.slots.len() < max_items {
            let Some((class, slot)) = queue.peek() else { break };
            let is_new_job = batch.slots.last().is_none_or(|last| last.job != slot.job);
            if is_new_job && self.jobs[&slot.job].deadline.is_some_and(|deadline| deadline <= now) {
                queue.remove(class, slot.job);
                late.push(slot.job);
                continue;
            }
            // Bulk work that joins a short job delays it, so it finds the batch full at half the size.
            shortest_class = shortest_class.min(class);
            let mut filled = batch.cost;
            if is_bulk(class, shortest_class) {
                (filled, queue.hurried_batches) = (2 * filled, HURRIED_BATCHES);
                let seconds = |cost| profile.curve.predict_seconds(cost);
                let is_lone =
                    batch.slots[0].job == batch.slots[batch.slots.len() - 1].job && queue.cost_in(shortest_class) == 0;
                if is_lone && queue.cost() >= full && seconds(batch.cost) < SMALL_SHARE * seconds(full) && !wants_full {
                    break;
                }
            }
            // Stopping at the nearest to `full` also leaves an item of several batches' worth to run alone.
            let has_room = 2 * filled + slot.cost <= 2 * full && batch.cost + slot.cost <= bound;
            if !(batch.slots.is_empty() || has_room) || !allowance.admits(batch.cost, slot.cost) {
                break;
            }
            queue.pop(class).into_iter().for_each(|(slot, input)| batch.push(slot, input));
        }
        queue.shortest_class = shortest_class;
        late.into_iter().for_each(|job| self.end(job, Error::deadline_exceeded()));
        batch.unless_empty()
    }

    /// The items of a batch that gave no outputs. A probe has none, and its input goes back.
    pub(super) fn unpack(&mut self, Batch { model, mut inputs, slots, .. }: Batch<I>) -> Vec<(Slot, I)> {
        if slots.is_empty() {
            self.queues[model].known_good.give_back(inputs.pop());
        }
        slots.into_iter().zip(inputs).collect()
    }
}

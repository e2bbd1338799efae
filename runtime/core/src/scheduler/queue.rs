//! One model's waiting items, in the order of rule 5.
//!
//! Jobs fall into classes by their whole cost, each four times the last. A class is served in order of arrival, and
//! the classes take fair turns item by item. So a short job passes bulk work, equal jobs keep their order, and a large
//! one never stops advancing.

use std::collections::{BTreeMap, VecDeque};

use super::fair::FairShares;
use crate::JobId;

const CLASSES: usize = 16;

/// An item's place in its job.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    pub job: JobId,
    pub index: usize,
    pub cost: u64,
    /// It was running when a processor died, so from now on it runs alone.
    pub suspect: bool,
    pub crashes_alone: u8,
}

pub fn class_of(job_cost: u64) -> usize {
    (job_cost.max(1).ilog2() as usize / 2).min(CLASSES - 1)
}

pub struct ModelQueue<I> {
    classes: [BTreeMap<JobId, VecDeque<(Slot, I)>>; CLASSES],
    turns: FairShares,
    items: usize,
    cost: u64,
    /// For how many more batches a short job is expected, because one has just passed bulk work.
    pub hurried_batches: u8,
}

impl<I> ModelQueue<I> {
    pub fn new() -> Self {
        Self { classes: Default::default(), turns: FairShares::new(CLASSES), items: 0, cost: 0, hurried_batches: 0 }
    }

    pub fn items(&self) -> usize {
        self.items
    }

    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// Puts an item ahead of its job's others.
    pub fn push_front(&mut self, class: usize, slot: Slot, input: I) {
        self.classes[class].entry(slot.job).or_default().push_front((slot, input));
        self.items += 1;
        self.cost += slot.cost;
    }

    pub fn remove(&mut self, class: usize, job: JobId) {
        let items = self.classes[class].remove(&job).unwrap_or_default();
        self.items -= items.len();
        self.cost -= items.iter().map(|(slot, _)| slot.cost).sum::<u64>();
    }

    /// The item whose turn it is, and its class.
    pub fn peek(&self) -> Option<(usize, Slot)> {
        let class = self.turns.next((0..CLASSES).filter(|&class| !self.classes[class].is_empty()))?;
        Some((class, self.classes[class].first_key_value()?.1.front()?.0))
    }

    pub fn pop(&mut self, class: usize) -> Option<I> {
        let mut job = self.classes[class].first_entry()?;
        let (slot, input) = job.get_mut().pop_front()?;
        if job.get().is_empty() {
            job.remove();
        }
        self.turns.charge(class, slot.cost as f64);
        self.items -= 1;
        self.cost -= slot.cost;
        Some(input)
    }
}

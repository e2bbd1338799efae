//! One model's waiting items, in the order of rule 5.
//!
//! Jobs fall into classes by their whole cost, each four times the last. A class is served in order of arrival, and
//! the classes take fair turns item by item. So a short job passes bulk work, equal jobs keep their order, and a large
//! one never stops advancing. Patient jobs have classes of their own, so no caller waits behind a submitted backlog.

use std::{collections::VecDeque, time::Duration};

use super::{FunctionRules, fair::FairShares, faults::KnownGood};
use crate::{Few, JobId};

const SIZES: usize = 16;
const CLASSES: usize = 2 * SIZES;
/// Shorter texts are in this one's class. If they passed each other, the longer queries would make the tail.
const QUERY_TOKENS: u64 = 63;

/// An item's place in its job.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    pub job: JobId,
    pub index: usize,
    pub cost: u64,
    /// How often it has failed alone, in a way that counts against it.
    pub strikes: u8,
}

pub fn size_class(job_cost: u64) -> usize {
    (job_cost.max(1).ilog2() as usize / 2).min(SIZES - 1)
}

/// Jobs in order of arrival, each with its waiting items, last first.
struct Class<I> {
    /// A job that is removed from the middle stays for a while, with no items. The first always has some.
    jobs: VecDeque<(JobId, Few<(Slot, I)>)>,
    removals: usize,
    cost: u64,
}

impl<I> Class<I> {
    fn add(&mut self, job: JobId, items: Few<(Slot, I)>) {
        self.cost += cost_of(&items);
        if self.jobs.back().is_none_or(|(newest, _)| *newest < job) {
            return self.jobs.push_back((job, items));
        }
        match self.jobs.binary_search_by_key(&job, |(job, _)| *job) {
            Ok(place) => self.jobs[place].1.extend(items),
            Err(place) => self.jobs.insert(place, (job, items)),
        }
    }

    fn remove(&mut self, job: JobId) -> Few<(Slot, I)> {
        let Ok(place) = self.jobs.binary_search_by_key(&job, |(job, _)| *job) else { return Few::new() };
        let items = std::mem::take(&mut self.jobs[place].1);
        self.cost -= cost_of(&items);
        self.removals += 1;
        if 2 * self.removals > self.jobs.len() {
            self.jobs.retain(|(_, items)| !items.is_empty());
            self.removals = 0;
        }
        items
    }
}

pub struct ModelQueue<I> {
    classes: [Class<I>; CLASSES],
    /// A bit for each class that has items.
    occupied: u32,
    turns: FairShares,
    /// Parts of batches that failed. Each is run as it is, with nothing added.
    suspects: VecDeque<Vec<(Slot, I)>>,
    /// Suspects included.
    items: usize,
    cost: u64,
    suspect_items: usize,
    pub suspects_went_last: bool,
    /// For how many more batches a short job is expected, because one has just passed bulk work.
    pub hurried_batches: u8,
    /// Of the jobs in the last batch.
    pub shortest_class: usize,
    pub is_function: bool,
    pub max_wait: Option<Duration>,
    pub retry_for: Duration,
    pub known_good: KnownGood<I>,
}

fn cost_of<I>(items: &[(Slot, I)]) -> u64 {
    items.iter().map(|(slot, _)| slot.cost).sum()
}

impl<I> ModelQueue<I> {
    pub fn new(function: Option<FunctionRules<I>>) -> Self {
        Self {
            classes: std::array::from_fn(|_| Class { jobs: VecDeque::new(), removals: 0, cost: 0 }),
            occupied: 0,
            turns: FairShares::new(CLASSES),
            suspects: VecDeque::new(),
            items: 0,
            cost: 0,
            suspect_items: 0,
            suspects_went_last: false,
            hurried_batches: 0,
            shortest_class: usize::MAX,
            is_function: function.is_some(),
            max_wait: function.as_ref().and_then(|rules| rules.max_wait),
            retry_for: function.as_ref().map_or(Duration::ZERO, |rules| rules.retry_for),
            known_good: KnownGood::new(function.and_then(|rules| rules.example)),
        }
    }

    pub fn class_of(&self, job_cost: u64, patient: bool) -> usize {
        let cost = if self.is_function { job_cost } else { job_cost.max(QUERY_TOKENS) };
        2 * size_class(cost) + usize::from(patient)
    }

    pub fn items(&self) -> usize {
        self.items
    }

    pub fn cost(&self) -> u64 {
        self.cost
    }

    pub fn cost_in(&self, class: usize) -> u64 {
        self.classes[class].cost
    }

    /// The cost that is served in all while `class` is served `cost`.
    pub fn cost_beside(&self, class: usize, cost: u64) -> u64 {
        let others = self.occupied_classes().filter(|&other| other != class);
        cost + others.map(|other| self.cost_in(other).min(cost)).sum::<u64>()
    }

    pub fn suspect_items(&self) -> usize {
        self.suspect_items
    }

    fn count_in(&mut self, items: &[(Slot, I)]) {
        (self.items, self.cost) = (self.items + items.len(), self.cost + cost_of(items));
    }

    fn count_out(&mut self, items: &[(Slot, I)]) {
        (self.items, self.cost) = (self.items - items.len(), self.cost - cost_of(items));
    }

    /// Puts items of one job, given last first, ahead of its others.
    pub fn push_front(&mut self, class: usize, items: Few<(Slot, I)>) {
        let Some((Slot { job, .. }, _)) = items.first() else { return };
        let job = *job;
        self.count_in(&items);
        self.occupied |= 1 << class;
        self.classes[class].add(job, items);
    }

    pub fn remove(&mut self, class: usize, job: JobId) {
        let mut items = self.classes[class].remove(job);
        self.drop_emptied_jobs(class);
        let fresh = items.len();
        self.suspects.retain_mut(|group| {
            items.extend(group.extract_if(.., |(slot, _)| slot.job == job));
            !group.is_empty()
        });
        self.suspect_items -= items.len() - fresh;
        self.count_out(&items);
    }

    fn drop_emptied_jobs(&mut self, class: usize) {
        let jobs = &mut self.classes[class].jobs;
        while jobs.pop_front_if(|(_, items)| items.is_empty()).is_some() {}
        self.occupied &= !(u32::from(jobs.is_empty()) << class);
    }

    fn occupied_classes(&self) -> impl Iterator<Item = usize> + use<I> {
        let bits = std::iter::successors(Some(self.occupied), |bits| Some(bits & bits.wrapping_sub(1)));
        bits.take_while(|&bits| bits != 0).map(|bits| bits.trailing_zeros() as usize)
    }

    pub fn oldest_in(&self, class: usize) -> Option<JobId> {
        self.classes[class].jobs.front().map(|(job, _)| *job)
    }

    pub fn oldest_job(&self) -> Option<JobId> {
        self.occupied_classes().filter_map(|class| self.oldest_in(class)).min()
    }

    /// The fresh item whose turn it is, and its class.
    pub fn peek(&self) -> Option<(usize, Slot)> {
        let class = self.turns.next(self.occupied_classes())?;
        Some((class, self.classes[class].jobs.front()?.1.last()?.0))
    }

    pub fn pop(&mut self, class: usize) -> Option<(Slot, I)> {
        let item = self.classes[class].jobs.front_mut()?.1.pop()?;
        self.drop_emptied_jobs(class);
        self.classes[class].cost -= item.0.cost;
        self.turns.charge(class, item.0.cost as f64);
        self.count_out(std::slice::from_ref(&item));
        Some(item)
    }

    pub fn suspect_first(&mut self, items: Vec<(Slot, I)>) {
        self.suspect_at(0, items);
    }

    pub fn suspect_last(&mut self, items: Vec<(Slot, I)>) {
        self.suspect_at(self.suspects.len(), items);
    }

    fn suspect_at(&mut self, place: usize, items: Vec<(Slot, I)>) {
        if !items.is_empty() {
            self.count_in(&items);
            self.suspect_items += items.len();
            self.suspects.insert(place, items);
        }
    }

    pub fn pop_suspects(&mut self) -> Option<Vec<(Slot, I)>> {
        let items = self.suspects.pop_front()?;
        self.count_out(&items);
        self.suspect_items -= items.len();
        Some(items)
    }
}

//! What an executor needs from the thing that runs its batches, and how that thing is first measured.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Item, ModelId,
    scheduler::{Curve, Profile},
};

/// An output or an error for each item of a batch, in order.
pub type Outputs<O> = Vec<Result<O, Error>>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Finished<O> {
    pub outputs: Outputs<O>,
    /// By the processor's own clock. An executor that wakes late would shift time from one batch to the next.
    pub took: Duration,
}

pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// Runs batches in the order that they are started. After an I/O error it is dead, and is dropped.
pub trait Processor<I, O> {
    /// Hands a batch over, even while another runs.
    fn start(&mut self, model: ModelId, inputs: &[I]) -> io::Result<()>;

    /// The outputs of the oldest batch, or `None` if `until` or the waker comes first.
    fn wait(&mut self, until: Option<Instant>) -> io::Result<Option<Finished<O>>>;

    /// Ends the current `wait`, or else the next, from any thread.
    fn waker(&self) -> Waker;

    fn pid(&self) -> u32;
}

/// Runs one batch on an idle processor, and times it with its hand-over.
pub fn run_batch<I, O>(
    processor: &mut dyn Processor<I, O>,
    model: ModelId,
    inputs: &[I],
) -> io::Result<(Outputs<O>, Duration)> {
    let started = Instant::now();
    processor.start(model, inputs)?;
    loop {
        if let Some(Finished { outputs, .. }) = processor.wait(None)? {
            return Ok((outputs, started.elapsed()));
        }
    }
}

/// A model, as one processor is to serve it.
#[derive(Debug, Clone)]
pub struct ServedModel<I> {
    pub model: ModelId,
    /// An item to warm up with. Without one, the processor only ever sees callers' inputs.
    pub example: Option<Item<I>>,
    pub max_items: usize,
    pub max_cost: u64,
}

impl<I: Clone> ServedModel<I> {
    /// Times batches of doubling size, briefly. The curve goes on doubling under real load if that still pays.
    pub fn warm_up<O>(&self, processor: &mut dyn Processor<I, O>) -> io::Result<Profile> {
        let long_enough = |sizes: usize| Duration::from_millis(if sizes < 4 { 60 } else { 18 });

        let mut times = Vec::new();
        if let Some(example) = &self.example {
            let mut time = |items| mean_time(processor, self.model, &vec![example.input.clone(); items]);
            let most = self.max_items.min((self.max_cost / example.cost).max(1) as usize);
            let mut series = Vec::new();
            for items in std::iter::successors(Some(1), |&items| (items < most).then(|| most.min(2 * items))) {
                let first = time(items)?;
                series.push((items, vec![first]));
                if first > long_enough(series.len()) {
                    break;
                }
            }
            // Repeating the whole series lets a slow moment of the machine's fall on every size alike.
            for _ in 0..2 {
                series.iter_mut().try_for_each(|(items, rounds)| time(*items).map(|round| rounds.push(round)))?;
            }
            for (items, mut rounds) in series {
                rounds.sort_unstable();
                times.push((items as u64 * example.cost, rounds[1]));
            }
        }
        Ok(Profile { curve: Curve::new(&times, self.max_cost), max_items: self.max_items })
    }
}

/// A short batch may slip between the machine's interruptions, and so look better than it is. It is run several times.
fn mean_time<I, O>(processor: &mut dyn Processor<I, O>, model: ModelId, inputs: &[I]) -> io::Result<Duration> {
    let (mut total, mut runs) = (Duration::ZERO, 0);
    while total < Duration::from_millis(5) && runs < 8 {
        total += run_batch(processor, model, inputs)?.1;
        runs += 1;
    }
    Ok(total / runs)
}

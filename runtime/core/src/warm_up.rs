//! Rule 1's first measurement of a processor, before it is given work.

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, Instant},
};

use crate::{
    GpuMemory, Item, ModelId, Processor, run_batch,
    scheduler::{Curve, Profile, TimeLimit},
};

/// A model, as one processor is to serve it.
#[derive(Debug, Clone)]
pub struct ServedModel<I> {
    pub model: ModelId,
    /// An item to warm up with. Without one, the processor only ever sees callers' inputs.
    pub example: Option<Item<I>>,
    pub max_items: usize,
    pub least_cost: u64,
    pub max_cost: u64,
    /// Whether its time follows from the cost alone, as a built-in model's does.
    pub is_steady: bool,
    pub time_limit: Option<TimeLimit>,
}

impl<I> ServedModel<I> {
    /// A user's function, whose items each cost 1.
    pub fn function(model: ModelId, max_items: usize) -> Self {
        Self {
            model,
            example: None,
            max_items,
            least_cost: 0,
            max_cost: max_items as u64,
            is_steady: false,
            time_limit: None,
        }
    }

    fn profile(&self, times: &[(u64, Duration)]) -> Profile {
        let curve = Curve::new(times, self.max_cost, self.is_steady).with_least_cost(self.least_cost);
        Profile { time_limit: self.time_limit, ..Profile::new(curve, self.max_items) }
    }
}

pub struct WarmProcessor<I, O> {
    pub processor: Box<dyn Processor<I, O>>,
    pub profiles: BTreeMap<ModelId, Profile>,
    pub gpu_memory: Option<GpuMemory>,
    /// From the start of its process to the end of its warm-up.
    pub load_time: Duration,
}

impl<I, O> WarmProcessor<I, O> {
    pub fn unmeasured(processor: Box<dyn Processor<I, O>>, served: &ServedModel<I>) -> Self {
        Self {
            processor,
            profiles: [(served.model, served.profile(&[]))].into(),
            gpu_memory: None,
            load_time: Duration::ZERO,
        }
    }
}

impl<I: Clone, O> WarmProcessor<I, O> {
    pub fn new<'a>(
        processor: Box<dyn Processor<I, O>>,
        models: impl IntoIterator<Item = &'a ServedModel<I>>,
        started: Instant,
    ) -> io::Result<Self>
    where
        I: 'a,
    {
        let mut warm = Self { processor, profiles: BTreeMap::new(), gpu_memory: None, load_time: Duration::ZERO };
        for served in models {
            let times = served.example.as_ref().map_or(Ok(Vec::new()), |example| warm.time_sizes(served, example))?;
            let mut profile = served.profile(&times);
            profile.bound.report(warm.gpu_memory);
            warm.profiles.insert(served.model, profile);
        }
        warm.processor.allow(None);
        warm.load_time = started.elapsed();
        Ok(warm)
    }

    /// Times batches of doubling size, briefly. The curve goes on doubling under real load if that still pays.
    fn time_sizes(&mut self, served: &ServedModel<I>, example: &Item<I>) -> io::Result<Vec<(u64, Duration)>> {
        let long_enough = |sizes: usize| Duration::from_millis(if sizes < 4 { 60 } else { 18 });

        let (mut series, mut items) = (Vec::new(), 1);
        loop {
            let inputs = vec![example.input.clone(); items];
            let mut first = self.mean_time(served.model, &inputs)?;
            // A GPU loads kernels and records a graph when it first sees a size. A function may do as much on its first call.
            if self.gpu_memory.is_some() || (!served.is_steady && items == 1) {
                first = self.mean_time(served.model, &inputs)?;
            }
            let Some(first) = first else { break };
            series.push((inputs, vec![first]));
            let max_cost = self.gpu_memory.map_or(served.max_cost, |memory| memory.max_cost.min(served.max_cost));
            let most = served.max_items.min((max_cost / example.cost) as usize);
            if first > long_enough(series.len()) || items >= most {
                break;
            }
            items = most.min(2 * items);
        }
        // Repeating the whole series lets a slow moment of the machine's fall on every size alike.
        for _ in 0..2 {
            for (inputs, rounds) in &mut series {
                rounds.extend(self.mean_time(served.model, inputs)?);
            }
        }
        let median = |(inputs, mut rounds): (Vec<I>, Vec<Duration>)| {
            rounds.sort_unstable();
            (inputs.len() as u64 * example.cost, rounds[rounds.len() / 2])
        };
        Ok(series.into_iter().map(median).collect())
    }

    /// A short batch may slip between the machine's interruptions, and so look better than it is. It is run several
    /// times. `None` means that it failed, or that there is no memory for it.
    fn mean_time(&mut self, model: ModelId, inputs: &[I]) -> io::Result<Option<Duration>> {
        let (mut total, mut runs) = (Duration::ZERO, 0);
        while total < Duration::from_millis(5) && runs < 8 {
            let (finished, time) = run_batch(&mut *self.processor, model, inputs)?;
            self.gpu_memory = finished.gpu_memory;
            if finished.ran_out_of_memory() || finished.failure().is_some() {
                return Ok(None);
            }
            total += time;
            runs += 1;
        }
        Ok(Some(total / runs))
    }
}

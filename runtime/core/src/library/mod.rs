//! The runtime by itself, around one Rust function.

mod function;
mod pending;
mod results;

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::Arc,
    time::{Duration, Instant},
};

use self::{function::InThread, results::ResultMap};
pub use self::{
    function::{BatchFunction, BoxError, IntoOutputs},
    pending::Pending,
};
use crate::{
    DEFAULT_FUNCTION_BATCH, DEFAULT_RETRY_FOR, Error, ExecutorSpec, Item, Job, ProcessorState, Runtime, ServedModel,
    State, WarmProcessor, scheduler::FunctionRules,
};

/// How a [`Batcher`] behaves. The defaults need no tuning.
#[derive(Debug, Clone)]
pub struct Options {
    /// A ceiling in inputs. Beneath it, the size is chosen by timing the function. Default: 64.
    pub max_batch_size: usize,
    /// How long an input may wait for a batch of `max_batch_size` while a worker is free. Default: not at all.
    pub max_wait: Option<Duration>,
    /// Work that is not finished this long after its submission fails. Default: none.
    pub request_timeout: Option<Duration>,
    /// How long work is kept while the function fails on every input. Default: 10 minutes.
    pub retry_for: Duration,
    /// Past this many waiting inputs, submissions fail as overloaded. Default: 10 million.
    pub max_waiting: usize,
    /// Past this many IDs, waiting or finished, new ones are refused. Default: 1 million.
    pub max_ids: usize,
    /// How long the result for an ID is kept after it finishes. Default: 24 hours.
    pub result_ttl: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_batch_size: DEFAULT_FUNCTION_BATCH,
            max_wait: None,
            request_timeout: None,
            retry_for: DEFAULT_RETRY_FOR,
            max_waiting: 10_000_000,
            max_ids: 1_000_000,
            result_ttl: Duration::from_hours(24),
        }
    }
}

/// An ID, and the result that was stored under it.
pub type Drained<O> = (Arc<str>, Result<O, Error>);

/// What a [`Batcher`] is doing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BatcherStatus {
    /// Inputs that no worker has yet.
    pub waiting: usize,
    /// Inputs that have been answered.
    pub served: u64,
    pub batches: u64,
    /// Results for IDs that have not been taken.
    pub stored: usize,
    pub workers: Vec<ProcessorState>,
}

/// A queue of inputs, and workers that run them through a function in batches. Share it by reference, or in an `Arc`.
///
/// Dropping it fails what is unfinished; [`shutdown`](Self::shutdown) finishes that first.
pub struct Batcher<I, O> {
    runtime: Arc<Runtime<I, O>>,
    results: Arc<ResultMap<I, O>>,
    options: Options,
    hasher: RandomState,
}

impl<I: Send + 'static, O: Send + Sync + 'static> Batcher<I, O> {
    /// Starts one worker.
    pub fn new(function: impl BatchFunction<I, Output = O>) -> Self {
        Self::with_options(Options::default(), function)
    }

    pub fn with_options(options: Options, function: impl BatchFunction<I, Output = O>) -> Self {
        let rules = FunctionRules { max_wait: options.max_wait, retry_for: options.retry_for, example: None };
        let runtime = Arc::new(Runtime::new(None));
        runtime.add_model("the function", Some(rules));
        let results = ResultMap::new(runtime.clone(), &options);
        let batcher = Self { runtime, results, options, hasher: RandomState::new() };
        batcher.add_worker(function);
        batcher
    }

    /// Starts another thread, which takes its share of the queue at once.
    ///
    /// # Panics
    /// If the system cannot start a thread.
    pub fn add_worker(&self, function: impl BatchFunction<I, Output = O>) {
        let (served, mut function) = (ServedModel::function(0, self.options.max_batch_size.max(1)), Some(function));
        let launch = move || {
            let function = function.take().expect("a function on the executor's thread never dies");
            let mut warm = WarmProcessor::unmeasured(Box::new(InThread::new(function)), &served);
            warm.profiles.values_mut().for_each(|profile| profile.can_stage = false);
            Ok(warm)
        };
        let executor = ExecutorSpec {
            name: "worker".into(),
            device: "cpu".into(),
            launch: Box::new(launch),
            restart_wait: Duration::ZERO,
            stands_in_for: Vec::new(),
        };
        self.runtime.add(vec![executor]).expect("a thread can be started");
    }

    fn job(&self, inputs: impl IntoIterator<Item = I>, partial: bool) -> Job<I> {
        let items = inputs.into_iter().map(|input| Ok(Item { input, cost: 1 })).collect();
        let deadline = self.options.request_timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Job { deadline, patient: true, ..Job::new(0, items, partial) }
    }

    /// Queues an input at once. Dropping the answer cancels it.
    pub fn submit(&self, input: I) -> Pending<Result<O, Error>> {
        let ticket = self.runtime.submit_within(self.job([input], false), self.options.max_waiting);
        Pending::new(async { ticket.outcome().await?.outputs.remove(0) })
    }

    /// Queues all of `inputs` at once, or none. Each gets its own output or error, in order.
    pub fn submit_many(&self, inputs: impl IntoIterator<Item = I>) -> Pending<Vec<Result<O, Error>>> {
        let job = self.job(inputs, true);
        let (count, ticket) = (job.items.len(), self.runtime.submit_within(job, self.options.max_waiting));
        let for_each_input = move |error: Error| (0..count).map(|_| Err(error.clone())).collect();
        Pending::new(
            async move { ticket.outcome().await.map_or_else(for_each_input, |served| served.outputs.into_vec()) },
        )
    }

    /// Queues an input whose result is kept under `id`, with nobody waiting for it.
    ///
    /// A known ID with an equal input is not run again, unless it was cancelled or failed retryably. With another input,
    /// it is a [`Conflict`](crate::Code::Conflict).
    pub fn submit_with_id(&self, id: impl Into<Arc<str>>, input: I) -> Result<State, Error>
    where
        I: Hash,
    {
        self.results.submit(id.into(), self.hasher.hash_one(&input), self.job([input], false))
    }

    /// `None` is an unknown ID.
    pub fn state(&self, id: &str) -> Option<State> {
        self.results.state(id)
    }

    /// Waits up to `timeout` for the result under `id`, and leaves it there. `None` means that there is none yet.
    pub fn result(&self, id: &str, timeout: Duration) -> Pending<Option<Result<O, Error>>>
    where
        O: Clone,
    {
        let (results, id) = (self.results.clone(), id.to_owned());
        Pending::new(async move { results.result(&id, timeout).await })
    }

    /// Takes up to `max` results with their IDs, oldest first. While there are none, it waits up to `timeout`.
    pub fn drain(&self, max: usize, timeout: Duration) -> Pending<Vec<Drained<O>>>
    where
        O: Clone,
    {
        let results = self.results.clone();
        Pending::new(async move { results.drain(max, timeout).await })
    }

    /// Cancels an unfinished ID, or forgets a finished one. It gives the state that the ID was left in.
    pub fn delete(&self, id: &str) -> Option<State> {
        self.results.delete(id)
    }

    pub fn status(&self) -> BatcherStatus {
        let status = self.runtime.status();
        BatcherStatus {
            waiting: status.models[0].waiting_items,
            served: status.models[0].served_items,
            batches: status.models[0].batches,
            stored: self.results.stored_results(),
            workers: status.processors.iter().map(|worker| worker.state).collect(),
        }
    }

    /// Refuses new work, blocks until all that was accepted has finished, and ends the workers. Results stay.
    pub fn shutdown(&self) {
        self.runtime.close();
        self.runtime.stop(Duration::from_hours(24 * 365));
        let results = self.results.clone();
        Pending::new(async move { results.all_stored().await }).wait();
    }
}

impl<I, O> Drop for Batcher<I, O> {
    fn drop(&mut self) {
        self.runtime.stop(Duration::ZERO);
        self.results.stop_waits();
    }
}

//! A request as the scheduler sees it: prepared items going in, and outputs coming out.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{Code, Error};

/// A list that needs no allocation for one element, which is all that most requests have.
pub type Few<T> = smallvec::SmallVec<T, 1>;

pub type ModelId = usize;
pub type ProcessorId = usize;

/// Later jobs have larger IDs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId {
    pub(crate) number: u64,
    pub(crate) place: usize,
}

#[derive(Debug, Clone)]
pub struct Item<I> {
    pub input: I,
    /// Its token count, or 1.
    pub cost: u64,
}

#[derive(Debug)]
pub struct Job<I> {
    /// For the log.
    pub name: Option<Arc<str>>,
    pub model: ModelId,
    /// An item that could not be prepared keeps its place as an error.
    pub items: Few<Result<Item<I>, Error>>,
    pub deadline: Option<Instant>,
    /// Whether the other items go on when one fails.
    pub partial: bool,
    /// Whether it waits while its model cannot be served. No caller is held up by that if it was submitted.
    pub patient: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Progress {
    /// Whether any of its items has been handed to a processor.
    pub started: bool,
    /// Whether a processor has died while running one.
    pub saw_death: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl State {
    pub fn of(progress: Progress) -> Self {
        if progress.started { Self::Running } else { Self::Queued }
    }

    /// `code` is that of the error that it ended with, if any.
    pub fn after(code: Option<Code>) -> Self {
        match code {
            None => Self::Succeeded,
            Some(Code::Cancelled) => Self::Cancelled,
            Some(_) => Self::Failed,
        }
    }
}

impl<I> Job<I> {
    /// With no name or deadline, and not patient.
    pub fn new(model: ModelId, items: Few<Result<Item<I>, Error>>, partial: bool) -> Self {
        Self { name: None, model, items, deadline: None, partial, patient: false }
    }
}

pub type Outcome<O> = Result<Served<O>, Error>;

#[derive(Debug)]
pub struct Served<O> {
    /// In the order of the items. Only a partial job has errors here.
    pub outputs: Few<Result<O, Error>>,
    pub processors: Few<ProcessorId>,
    /// The time from submission to the end that was not `batch_time`.
    pub queue_time: Duration,
    /// The running time of the batches that held its items.
    pub batch_time: Duration,
}

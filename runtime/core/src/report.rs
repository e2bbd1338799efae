//! What an executor tells an observer about each batch.

use std::time::Duration;

use crate::{Error, ProcessorId};

/// A batch that has just ended.
pub struct BatchReport<'a> {
    pub processor: ProcessorId,
    pub model: &'a str,
    pub items: usize,
    pub took: Duration,
    /// Its processor's death, or the first of its items' errors.
    pub error: Option<&'a Error>,
}

/// It is called on the executor's thread, outside the scheduler's lock, and must be quick.
pub type Observer = Box<dyn Fn(BatchReport) + Send + Sync>;

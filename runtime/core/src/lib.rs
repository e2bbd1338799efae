//! batchd's runtime: a queue, adaptive batches and results by ID, around a batch function of your own.
//!
//! ```
//! use batchd_core::Batcher;
//!
//! let lengths = Batcher::new(|texts: &[String]| texts.iter().map(String::len).collect::<Vec<_>>());
//!
//! // Callers on any thread send single inputs, and the function gets them in batches. In async code, use `.await`.
//! assert_eq!(lengths.submit("four".into()).wait(), Ok(4));
//! assert_eq!(lengths.submit_many(["a".into(), "bc".into()]).wait(), [Ok(1), Ok(2)]);
//!
//! // Under an ID, a result is kept until it is taken, and an input that is sent twice runs once.
//! lengths.submit_with_id("first", "three".into())?;
//! lengths.submit_with_id("first", "three".into())?;
//! lengths.shutdown();
//! assert_eq!(lengths.drain(10, std::time::Duration::ZERO).wait(), [("first".into(), Ok(5))]);
//! # Ok::<(), batchd_core::Error>(())
//! ```
//!
//! [`Batcher`] and the types that it names are the library. The rest is what the daemon is built from, and may change
//! with any version: a [`Job`] goes to the [`Runtime`], whose [`scheduler`] cuts it into batches, and an executor thread
//! takes each batch to its [`Processor`]. The outcome comes back through a [`Ticket`].

pub mod child;
mod error;
mod executor;
mod job;
mod library;
pub mod nvml;
mod plan;
pub mod platform;
mod processor;
mod report;
mod runtime;
pub mod scheduler;
mod staffing;
pub mod telemetry;
mod warm_up;

pub use error::{Code, Error};
pub use executor::ExecutorSpec;
pub use job::{Few, Item, Job, JobId, ModelId, Outcome, ProcessorId, Progress, Served, State};
pub use library::{BatchFunction, Batcher, BatcherStatus, BoxError, Drained, IntoOutputs, Options, Pending};
pub use plan::{Plan, Run, Running, Terms};
pub use processor::{Finished, GpuMemory, Outputs, Processor, Waker, run_batch};
pub use report::{BatchReport, Observer};
pub use runtime::{ProcessorState, ProcessorStatus, Runtime, Status, Ticket, by_deadline};
pub use warm_up::{ServedModel, WarmProcessor};

/// The largest batch that a user's function is given, unless it is configured with another.
pub const DEFAULT_FUNCTION_BATCH: usize = 64;
/// How long submitted work waits for a function that fails on everything.
pub const DEFAULT_RETRY_FOR: std::time::Duration = std::time::Duration::from_mins(10);

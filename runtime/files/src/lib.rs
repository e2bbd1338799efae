//! The files of a bulk job: rows in, results out, and the journal by which the job is resumed. It knows no model and no
//! HTTP.
//!
//! An [`Input`] is read twice: once to count and check it, and once for its [`Rows`]. A [`Recorder`] takes their results
//! in order, and gives the output its name when it is whole.

mod input;
mod kind;
mod output;
mod row;
mod sample;

pub use input::{Format, Input, Reading, Rows, Shard, Sources, Takes};
pub use kind::Kind;
pub use output::{Job, Opened, Recorder, Summary, Target};
pub use row::{Chunk, Fault, Outcome, Output, Results, Row};
pub use sample::sample;

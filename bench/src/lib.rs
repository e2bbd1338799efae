//! The batch-size sweep, the load generator, and their reports.

mod load;
mod plot;
mod report;
mod stats;
mod sweep;
mod views;

pub use load::{Client, LoadRow, Pace};
pub use report::{Report, ReportFile};
pub use sweep::{Subject, Sweep, SweepRow};

//! The batch-size sweep, and its report.

mod report;
mod sweep;

pub use report::table;
pub use sweep::{Row, Sweep};

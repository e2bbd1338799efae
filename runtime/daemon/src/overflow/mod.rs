//! Forwarding a request that would be refused for load, or for lack of a device, to its model's `overflow_url`.
//!
//! The remote call is a plan like any other, and gives the outputs that a processor would have given. So each route
//! writes its own answer, and the ledger keeps one answer for each ID.

mod address;
mod batchd;
mod cargo;
mod circuit;
mod detour;
mod far_side;
mod lookup;
mod openai;
mod slot;

use std::fmt;

use axum::http::HeaderName;
use batchd_core::{Error, Few};
use serde::{Deserialize, Serialize};

use self::address::Dialect;
pub use self::{address::Address, detour::Detour, far_side::FarSide};
use crate::value::Output;

/// A request that has this header is not forwarded.
pub const FORWARDED_HEADER: HeaderName = HeaderName::from_static("x-batchd-forwarded");
/// In an answer, it names the far side that gave it.
pub const OVERFLOW_HEADER: HeaderName = HeaderName::from_static("x-batchd-overflow");

/// What became of a request that its model's overflow was to take. The last three were not sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Succeeded,
    /// The far side works, and did not take this request.
    Refused,
    Failed,
    /// It was cancelled, or passed its deadline.
    Abandoned,
    Paused,
    Full,
    /// It would have meant something else there.
    Unsuitable,
}

/// Why the far side gave no outputs. The words are for the log, so they quote nothing of a request or its answer.
enum Fault {
    Refusal(reqwest::StatusCode),
    Silence,
    NoRoom,
    Failure(String),
}

impl Fault {
    fn bad_answer(problem: &str) -> Self {
        Self::Failure(format!("its answer {problem}"))
    }

    fn fate(&self) -> Fate {
        if let Self::Refusal(_) = self { Fate::Refused } else { Fate::Failed }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Refusal(status) => write!(f, "it refused the request with {status}"),
            Self::Silence => f.write_str("it did not answer in time"),
            Self::NoRoom => f.write_str("its answer does not fit in max_pending_bytes"),
            Self::Failure(words) => f.write_str(words),
        }
    }
}

/// The far side's answer, once it has been checked.
struct Reply {
    outputs: Few<Result<Output, Error>>,
    tokens: u64,
    truncated: u64,
}

/// How a batchd's answer names its model's version.
#[derive(Deserialize)]
struct ServedBy {
    fingerprint: String,
}

//! Why a request or an item was refused, or failed.

use std::io;

use serde::{Deserialize, Serialize};

use crate::ProcessorId;

/// The stable name of an error. Callers branch on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidRequest,
    /// The API key is missing or wrong.
    Unauthorized,
    /// A web page sent it.
    Forbidden,
    UnknownRoute,
    MethodNotAllowed,
    UnknownModel,
    UnknownRequest,
    /// The ID is taken by a request with other content.
    Conflict,
    /// Past a limit, however idle the daemon is.
    TooLarge,
    InvalidInput,
    /// The route is for another task than the model's.
    WrongTask,
    /// Only TEI's routes refuse these.
    EmptyInput,
    InputTooLong,
    Overloaded,
    ResultsFull,
    /// What was stored of this request fails its checksum.
    StoreDamaged,
    Unavailable,
    DeadlineExceeded,
    Cancelled,
    InferenceFailed,
    NonFiniteOutput,
    ProcessorCrashed,
    /// The item ran past its batch's time limit.
    TimedOut,
    /// The item took its processor past its memory limit.
    OutOfMemory,
    /// From a processor, it stands for every item of a batch that failed as a whole.
    FunctionFailed,
    /// From a processor, it asks for the item to be run again in a smaller batch.
    DeviceMemoryFull,
}

impl Code {
    /// Whether the same request may succeed later.
    pub fn retryable(self) -> bool {
        matches!(
            self,
            Self::Overloaded
                | Self::ResultsFull
                | Self::Unavailable
                | Self::DeadlineExceeded
                | Self::Cancelled
                | Self::DeviceMemoryFull
        )
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
    /// The item at fault, if one is.
    pub index: Option<usize>,
    /// For a refusal under load, about how many seconds it will last.
    #[serde(skip)]
    pub retry_after_s: Option<u16>,
    /// Where it happened. It is narrow, since every item has room for an error.
    #[serde(skip)]
    pub processor: Option<u32>,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), index: None, retry_after_s: None, processor: None }
    }

    /// For a message that a user's code made, which may be of any length.
    pub fn in_short(code: Code, message: &str) -> Self {
        const LONGEST_BYTES: usize = 500;
        let cut = if message.len() > LONGEST_BYTES { "…" } else { "" };
        Self::new(code, [&message[..message.floor_char_boundary(LONGEST_BYTES)], cut].concat())
    }

    /// For the item that a processor was running when it died.
    pub(crate) fn of_death(death: &io::Error, processor: ProcessorId) -> Self {
        let code = match death.kind() {
            io::ErrorKind::TimedOut => Code::TimedOut,
            io::ErrorKind::OutOfMemory => Code::OutOfMemory,
            _ => Code::ProcessorCrashed,
        };
        Self { processor: Some(processor as u32), ..Self::in_short(code, &death.to_string()) }
    }

    pub fn at(self, index: usize) -> Self {
        Self { index: Some(index), ..self }
    }

    pub fn cancelled() -> Self {
        Self::new(Code::Cancelled, "the request was cancelled")
    }

    pub fn deadline_exceeded() -> Self {
        Self::new(Code::DeadlineExceeded, "the request was not finished within its timeout")
    }

    pub fn conflict(id: &str) -> Self {
        Self::new(Code::Conflict, format!("the ID {id:?} belongs to a request with other content"))
    }

    pub fn overloaded() -> Self {
        Self::new(Code::Overloaded, "too much work is waiting; try again shortly")
    }

    pub fn unknown_request() -> Self {
        Self::new(
            Code::UnknownRequest,
            "no request has this ID: it was never submitted, or was taken, deleted or expired",
        )
    }

    pub fn stopping() -> Self {
        Self::new(Code::Unavailable, "batchd is stopping")
    }
}

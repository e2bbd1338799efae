//! A request's state and outcome, as batchd's own routes show them.

use std::{sync::Arc, time::Duration};

use axum::{body::Bytes, http::StatusCode};
use batchd_core::{Code, Error, Served, State};
use batchd_models::Encoder;
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    catalog::Kind,
    config::Device,
    output::Written,
    prepare::About,
    value::{Outcome, Output},
};

#[derive(Serialize, ToSchema)]
pub struct ErrorBody<'a> {
    #[schema(value_type = String)]
    code: Code,
    message: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    retryable: bool,
    r#type: &'static str,
    /// Always null, as OpenAI's is when no one field is at fault.
    param: Option<&'static str>,
}

impl<'a> From<&'a Error> for ErrorBody<'a> {
    fn from(Error { code, message, index, .. }: &'a Error) -> Self {
        let r#type = if status_of(*code).is_server_error() { "server_error" } else { "invalid_request_error" };
        Self { code: *code, message, index: *index, retryable: code.retryable(), r#type, param: None }
    }
}

pub fn status_of(code: Code) -> StatusCode {
    match code {
        Code::InvalidRequest | Code::EmptyInput => StatusCode::BAD_REQUEST,
        Code::Unauthorized => StatusCode::UNAUTHORIZED,
        Code::Forbidden => StatusCode::FORBIDDEN,
        Code::StoreDamaged => StatusCode::INTERNAL_SERVER_ERROR,
        Code::UnknownRoute | Code::UnknownModel | Code::UnknownRequest => StatusCode::NOT_FOUND,
        Code::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        Code::Conflict | Code::Cancelled => StatusCode::CONFLICT,
        Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        // Clients retry every 5xx, and these would only fail again.
        Code::InvalidInput
        | Code::WrongTask
        | Code::InputTooLong
        | Code::InferenceFailed
        | Code::NonFiniteOutput
        | Code::FunctionFailed
        | Code::TimedOut
        | Code::OutOfMemory
        | Code::ProcessorCrashed => StatusCode::UNPROCESSABLE_ENTITY,
        Code::Overloaded | Code::ResultsFull => StatusCode::TOO_MANY_REQUESTS,
        Code::Unavailable | Code::DeviceMemoryFull => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
    }
}

/// How a request ended, and its answer in JSON. This is what the store keeps of a result.
#[derive(Clone)]
pub struct Ending {
    /// `None` is success.
    pub code: Option<Code>,
    pub answer: Bytes,
}

/// What every answer says of its request.
#[derive(Clone)]
pub struct Names {
    pub id: Arc<str>,
    pub model: Arc<str>,
    pub group: Option<Arc<str>>,
}

#[derive(Serialize, ToSchema)]
pub struct Answer<'a> {
    id: &'a str,
    /// `queued`, `running`, `succeeded`, `failed` or `cancelled`.
    #[schema(value_type = String)]
    state: State,
    model: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<ErrorBody<'a>>,
    #[serde(flatten)]
    success: Option<Success<'a>>,
}

#[derive(Serialize, ToSchema)]
struct Success<'a> {
    /// A failed item of a partial request is null.
    #[schema(value_type = Vec<Value>)]
    output: Vec<Option<Written<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    errors: Option<Vec<ErrorBody<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens: Option<u64>,
    #[serde(flatten)]
    receipt: Receipt<'a>,
}

/// What every successful answer says about how it was made.
#[derive(Serialize, ToSchema)]
pub struct Receipt<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    truncated: Option<u64>,
    served_by: ServedBy<'a>,
    timing: Timing,
}

#[derive(Serialize, ToSchema)]
struct ServedBy<'a> {
    #[schema(value_type = Vec<String>)]
    devices: Vec<Device>,
    /// In a fleet.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<String>>)]
    nodes: Option<[&'a str; 1]>,
    fingerprint: &'a str,
    /// The server that the request was forwarded to, if it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    overflow: Option<&'a str>,
}

#[derive(Serialize, ToSchema)]
struct Timing {
    queue_ms: f64,
    batch_ms: f64,
}

fn has_tokens(about: &About) -> bool {
    about
        .model
        .built_in()
        .map_or(matches!(about.model.kind, Kind::Pipeline(_)), |model| matches!(model.encoder, Encoder::Text(_)))
}

impl<'a> Receipt<'a> {
    pub fn new(about: &'a About, served: &Served<Output>) -> Self {
        let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
        let mut devices: Vec<_> = served.processors.iter().map(|&id| about.node.device_of(id)).collect();
        devices.sort_unstable();
        devices.dedup();
        Self {
            truncated: has_tokens(about).then(|| about.tally.truncated()),
            served_by: ServedBy {
                devices,
                nodes: about.node.name.as_deref().map(|name| [name]),
                fingerprint: &about.model.fingerprint,
                overflow: about.forwarded_to(),
            },
            timing: Timing { queue_ms: milliseconds(served.queue_time), batch_ms: milliseconds(served.batch_time) },
        }
    }
}

impl Names {
    pub fn of(about: &About) -> Self {
        Self { id: about.id.clone(), model: about.model.name.clone(), group: about.group.clone() }
    }

    fn answer(&self, state: State, error: Option<&Error>, success: Option<Success>) -> Bytes {
        let (Self { id, model, group }, error) = (self, error.map(Into::into));
        to_json(&Answer { id, state, model, group: group.as_deref(), error, success }).into()
    }

    pub fn unfinished(&self, state: State) -> Bytes {
        self.answer(state, None, None)
    }

    pub fn failed(&self, error: &Error) -> Ending {
        Ending { code: Some(error.code), answer: self.answer(State::after(Some(error.code)), Some(error), None) }
    }
}

impl Ending {
    pub fn new(about: &About, outcome: &Outcome) -> Self {
        let served = match outcome {
            Ok(served) => served,
            Err(error) => return Names::of(about).failed(error),
        };
        let outputs = || served.outputs.iter().map(Result::as_ref);
        let success = Success {
            output: outputs().map(|output| Some(about.format.write(output.ok()?, about.shape.as_ref()))).collect(),
            errors: about.partial.then(|| outputs().filter_map(|output| Some(output.err()?.into())).collect()),
            tokens: has_tokens(about).then(|| about.tally.tokens()),
            receipt: Receipt::new(about, served),
        };
        Self { code: None, answer: Names::of(about).answer(State::Succeeded, None, Some(success)) }
    }
}

/// About the time that writing an outcome takes, in bytes of text to tokenise. JSON is only copied.
pub fn effort(outcome: Result<&Served<Output>, &Error>) -> usize {
    let outputs = outcome.into_iter().flat_map(|served| &served.outputs).flatten();
    outputs.map(|output| output.bytes() as usize / if let Output::Json(_) = output { 16 } else { 1 }).sum()
}

/// Unlike `axum::Json`, this writes to a plain vector, which is several times faster for many small pieces.
pub fn to_json(body: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(512);
    serde_json::to_writer(&mut bytes, body).expect("answers hold only strings, numbers, lists and structs");
    bytes
}

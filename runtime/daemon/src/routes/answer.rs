//! A request's state and outcome, as batchd's own routes show them.

use std::{borrow::Cow, sync::Arc, time::Duration};

use axum::{
    http::header,
    response::{IntoResponse, Response},
};
use batchd_core::{Outcome, Served, results::State};
use serde::Serialize;

use super::error::ErrorBody;
use crate::{
    node::{Node, View},
    prepare::About,
};

#[derive(Serialize)]
pub struct Answer<'a> {
    id: &'a str,
    state: State,
    model: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<&'a Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<ErrorBody<'a>>,
    #[serde(flatten)]
    success: Option<Success<'a>>,
}

#[derive(Serialize)]
struct Success<'a> {
    /// A failed item of a partial request is null.
    output: Vec<Option<Cow<'a, [f32]>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    errors: Option<Vec<ErrorBody<'a>>>,
    tokens: u64,
    #[serde(flatten)]
    receipt: Receipt<'a>,
}

/// What every successful answer says about how it was made.
#[derive(Serialize)]
pub struct Receipt<'a> {
    truncated: usize,
    served_by: ServedBy<'a>,
    timing: Timing,
}

#[derive(Serialize)]
struct ServedBy<'a> {
    devices: Vec<&'a str>,
    fingerprint: &'a str,
}

#[derive(Serialize)]
struct Timing {
    queue_ms: f64,
    batch_ms: f64,
}

impl<'a> Receipt<'a> {
    pub fn new(node: &'a Node, about: &'a About, served: &Served<Vec<f32>>) -> Self {
        let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
        let devices = served.processors.iter().map(|&id| node.runtime.devices()[id].as_str()).collect();
        Self {
            truncated: about.truncated,
            served_by: ServedBy { devices, fingerprint: &about.model.fingerprint },
            timing: Timing { queue_ms: milliseconds(served.queue_time), batch_ms: milliseconds(served.batch_time) },
        }
    }
}

impl<'a> Answer<'a> {
    pub fn finished(node: &'a Node, id: &'a str, about: &'a About, outcome: &'a Outcome<Vec<f32>>) -> Self {
        let success = |served: &'a Served<Vec<f32>>| Success {
            output: served.outputs.iter().map(|output| Some(about.shape(output.as_ref().ok()?))).collect(),
            errors: about
                .partial
                .then(|| served.outputs.iter().filter_map(|output| Some(output.as_ref().err()?.into())).collect()),
            tokens: about.tokens,
            receipt: Receipt::new(node, about, served),
        };
        let (error, success) = (outcome.as_ref().err().map(Into::into), outcome.as_ref().ok().map(success));
        Self { id, state: State::after(outcome), model: &about.model.name, group: None, error, success }
    }

    pub fn of(node: &'a Node, view: &'a View) -> Self {
        let (id, about, group) = (&view.request.id, &view.request.about, view.request.group.as_ref());
        match view.outcome() {
            Some(outcome) => Self { group, ..Self::finished(node, id, about, outcome) },
            None => Self { id, state: view.state, model: &about.model.name, group, error: None, success: None },
        }
    }
}

/// The bytes of an outcome's vectors, which is what encoding it takes time for.
pub fn output_bytes(outcome: Option<&Outcome<Vec<f32>>>) -> usize {
    let outputs = outcome.into_iter().flatten().flat_map(|served| &served.outputs);
    outputs.flatten().map(|vector| size_of_val(&vector[..])).sum()
}

/// Unlike `axum::Json`, this writes to a plain vector, which is several times faster for many small pieces.
pub fn json(body: &impl Serialize) -> Response {
    let bytes = serde_json::to_vec(body).expect("answers hold only strings, numbers, lists and structs");
    ([(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"))], bytes).into_response()
}

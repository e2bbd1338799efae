//! One answer from those of a request's pieces. Outputs are copied as they were written.

use std::collections::BTreeSet;

use axum::body::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::answer::to_json;

#[derive(Serialize, Deserialize)]
struct Answer<'a> {
    #[serde(borrow)]
    id: &'a RawValue,
    state: &'a RawValue,
    model: &'a RawValue,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<&'a RawValue>,
    output: Vec<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    errors: Option<Vec<&'a RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    truncated: Option<u64>,
    served_by: ServedBy,
    timing: Timing,
}

#[derive(Serialize, Deserialize)]
struct ServedBy {
    devices: BTreeSet<String>,
    nodes: BTreeSet<String>,
    fingerprint: String,
}

#[derive(Serialize, Deserialize)]
struct Timing {
    queue_ms: f64,
    batch_ms: f64,
}

pub fn join_answers(mut parts: Vec<Bytes>) -> Option<Bytes> {
    if parts.len() == 1 {
        return parts.pop();
    }
    let mut answers = parts.iter().map(|part| serde_json::from_slice::<Answer>(part).ok());
    let mut whole = answers.next()??;
    for answer in answers {
        let (part, sum) = (answer?, |a: Option<u64>, b: Option<u64>| Some(a? + b?));
        whole.output.extend(part.output);
        whole.errors.iter_mut().zip(part.errors).for_each(|(errors, more)| errors.extend(more));
        (whole.tokens, whole.truncated) = (sum(whole.tokens, part.tokens), sum(whole.truncated, part.truncated));
        whole.served_by.devices.extend(part.served_by.devices);
        whole.served_by.nodes.extend(part.served_by.nodes);
        whole.timing.queue_ms = whole.timing.queue_ms.max(part.timing.queue_ms);
        whole.timing.batch_ms = ((whole.timing.batch_ms + part.timing.batch_ms) * 1e3).round() / 1e3;
    }
    Some(to_json(&whole).into())
}

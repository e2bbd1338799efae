//! `/v1/requests`: submit, look, wait and cancel.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::Body,
    extract::{
        Path, Query,
        rejection::{PathRejection, QueryRejection},
    },
    http::StatusCode,
    response::{IntoResponse, Response},
};
use batchd_core::{
    Code, Error,
    results::{Fetch, Submission},
};
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::{
    Ready, Refusal,
    answer::{Answer, json, output_bytes},
    body, by_size,
    error::unknown_request,
};
use crate::{
    node::Node,
    prepare::{Ask, Prepared},
};

/// The most requests that one call submits or fetches.
pub const MAX_REQUESTS: usize = 10_000;

pub fn check_count(count: usize, what: &str) -> Result<(), Error> {
    match count {
        0 => Err(Error::new(Code::InvalidRequest, format!("the list of {what} is empty"))),
        1..=MAX_REQUESTS => Ok(()),
        _ => Err(Error::new(Code::TooLarge, format!("one call takes at most {MAX_REQUESTS} {what}, not {count}"))),
    }
}

fn prepare_array(node: &Node, text: &str, received: Instant) -> Result<Vec<Prepared>, Error> {
    // Counting first takes no memory, however many there are.
    check_count(body::parse::<Vec<serde::de::IgnoredAny>>(text)?.len(), "requests")?;
    let mut held = 0;
    let prepare = |(position, request): (usize, &RawValue)| {
        let prepared = body::parse_object::<Ask>(request.get()).and_then(|ask| ask.prepare(node, received, held));
        let prepared = prepared.map_err(|error| Error { message: format!("request {position}: {error}"), ..error })?;
        held += prepared.reservation.num_permits() as u64 * 1024;
        Ok(prepared)
    };
    body::parse::<Vec<&RawValue>>(text)?.into_iter().enumerate().map(prepare).collect()
}

pub async fn submit(Ready(node): Ready, body: Body) -> Result<Response, Refusal> {
    let accept = |node: &Node, text: &str, received| {
        let is_array = text.trim_start().starts_with('[');
        let prepared = match is_array {
            true => prepare_array(node, text, received)?,
            false => vec![body::parse_object::<Ask>(text)?.prepare(node, received, 0)?],
        };
        let submissions = prepared.into_iter().map(|prepared| Submission { keep: true, ..prepared.submission });
        let views = node.results.submit(submissions.collect())?.into_iter().map(|interest| interest.detach());
        let receipts: Vec<_> = views.map(|view| json!({"id": view.request.id, "state": view.state})).collect();
        Ok(if is_array { json(&receipts) } else { json(&receipts[0]) })
    };
    Ok((StatusCode::ACCEPTED, body::with_text(body, node, accept).await?).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    #[serde(default, with = "humantime_serde")]
    wait: Duration,
}

pub async fn look(
    Ready(node): Ready,
    id: Result<Path<String>, PathRejection>,
    query: Result<Query<Wait>, QueryRejection>,
) -> Result<Response, Refusal> {
    let fetch = Fetch { wait: query?.wait, take: false };
    let view = node.results.collect(&[id?.0], fetch).await?.remove(0).ok_or_else(unknown_request)?;
    Ok(by_size(output_bytes(view.outcome()), move || json(&Answer::of(&node, &view))).await)
}

pub async fn delete(Ready(node): Ready, id: Result<Path<String>, PathRejection>) -> Result<Response, Refusal> {
    let Path(id) = id?;
    let (state, forgotten) = node.results.delete(&id).ok_or_else(unknown_request)?;
    Ok(json(&json!({"id": id, "state": state, "forgotten": forgotten})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    group: Arc<str>,
}

pub async fn cancel_group(
    Ready(node): Ready,
    query: Result<Query<Group>, QueryRejection>,
) -> Result<Response, Refusal> {
    let Query(Group { group }) = query?;
    Ok(json(&json!({"cancelled": node.results.cancel_group(&group), "group": group})))
}

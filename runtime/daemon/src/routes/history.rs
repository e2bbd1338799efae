//! `/v1/history`: what the dashboard draws.

use std::time::Duration;

use axum::{
    extract::{Query, rejection::QueryRejection},
    response::Response,
};
use batchd_core::{Code, telemetry::SAMPLE_INTERVAL};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{Ready, Refusal, error::Failure, json};
use crate::history::{Filter, LONGEST_WINDOW};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Reach {
    /// From `1s` to `15m`, and `1m` by default.
    #[param(value_type = Option<String>)]
    #[serde(default, with = "humantime_serde")]
    window: Option<Duration>,
}

/// Rates, latencies, memory and each processor's batches, over the last minutes.
#[utoipa::path(get, path = "/v1/history", params(Reach), responses((status = 200, body = Object), (status = "default", body = Failure)))]
pub async fn window(
    Ready { node, .. }: Ready,
    query: Result<Query<Reach>, QueryRejection>,
) -> Result<Response, Refusal> {
    let window = query?.window.unwrap_or(Duration::from_mins(1));
    if !(SAMPLE_INTERVAL..=LONGEST_WINDOW).contains(&window) {
        let [least, most] = [SAMPLE_INTERVAL, LONGEST_WINDOW].map(humantime::format_duration);
        return Err(Refusal::new(Code::InvalidRequest, format!("`window` must be from {least} to {most}")));
    }
    Ok(json(&node.history.window(window)))
}

/// The latest finished requests, newest first, without their inputs and outputs.
#[utoipa::path(get, path = "/v1/history/requests", params(Filter), responses((status = 200, body = Vec<Object>), (status = "default", body = Failure)))]
pub async fn requests(
    Ready { node, .. }: Ready,
    query: Result<Query<Filter>, QueryRejection>,
) -> Result<Response, Refusal> {
    Ok(json(&node.history.finished(&query?.0)))
}

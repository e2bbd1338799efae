//! `/v1/status`, `/v1/config`, `/metrics`, `/health` and `/health/live`.

use axum::{
    http::header,
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{Ready, Refusal, error::Failure, json};
use crate::{metrics, status::Status};

/// Whether the daemon runs.
#[utoipa::path(get, path = "/health/live", security(()), responses((status = 200)))]
pub async fn live() -> Response {
    json(&json!({"status": "live"}))
}

/// Whether every model can be served.
#[utoipa::path(get, path = "/health", security(()), responses((status = 200), (status = 503, body = Failure)))]
pub async fn health(Ready { node, ledger }: Ready) -> Result<Response, Refusal> {
    Status::check_health(&node, &*ledger)?;
    Ok(json(&json!({"status": "ready"})))
}

/// Models, devices, processors, the queue and the store.
#[utoipa::path(get, path = "/v1/status", responses((status = 200, body = Object)))]
pub async fn status(Ready { node, ledger }: Ready) -> Response {
    json(&Status::take_with_fleet(&node, &*ledger))
}

/// The configuration in force, as TOML, without secrets.
#[utoipa::path(get, path = "/v1/config", responses((status = 200, body = String)))]
pub async fn config(Ready { node, .. }: Ready) -> String {
    node.config.without_secrets()
}

/// Metrics in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String)))]
pub async fn metrics(Ready { node, ledger }: Ready) -> Response {
    let text = metrics::exposition(&Status::take_with_fleet(&node, &*ledger), &node.history);
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response()
}

//! `/v1/admin`: reloading, and suspending devices.

use axum::{
    extract::{Path, Request, State, rejection::PathRejection},
    response::Response,
};
use batchd_core::{Code, Error};
use serde::Deserialize;
use utoipa::ToSchema;

use super::{Gate, Refusal, body, error::Failure, json, loading};
use crate::json::parse_object;

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct Reload {
    /// To read again, though their settings are the same.
    models: Vec<String>,
}

/// A parser quotes the file's line under its number, and a value of the wrong type. Either may be a secret, so only the
/// log has them.
fn refusal(error: anyhow::Error) -> Refusal {
    let (message, is_of_the_file) = (format!("{error:#}"), error.chain().any(|cause| cause.is::<toml::de::Error>()));
    let shown = |line: &str| match line.rsplit_once(", expected ") {
        _ if !is_of_the_file => Some(line.to_owned()),
        _ if line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|') => None,
        Some((_, expected)) if line.starts_with("invalid ") => Some(format!("expected {expected}")),
        _ => Some(line.to_owned()),
    };
    Refusal::new(Code::InvalidInput, Vec::from_iter(message.lines().filter_map(shown)).join("\n"))
}

/// Applies the configuration file as it is now.
#[utoipa::path(post, path = "/v1/admin/reload", request_body = Reload, responses((status = 200, body = Object), (status = "default", body = Failure)))]
pub async fn reload(State(gate): State<Gate>, request: Request) -> Result<Response, Refusal> {
    let control = gate.get().ok_or_else(loading)?.clone();
    let Reload { models } = body::with_bytes(request, control.ledger.node(), |_, bytes, _| match bytes.is_empty() {
        true => Ok(Reload::default()),
        false => parse_object(&body::as_text(bytes)?),
    })
    .await?;
    Ok(json(&control.reload(models).await.map_err(|error| refusal(error.context("nothing has changed")))?))
}

/// Ends a device's processors once their batches have finished, or starts them again.
#[utoipa::path(post, path = "/v1/admin/devices/{device}/{action}", params(("device" = String, Path), ("action" = String, Path, description = "`suspend` or `resume`")), responses((status = 200, body = Object), (status = "default", body = Failure)))]
pub async fn device(
    State(gate): State<Gate>,
    path: Result<Path<(String, String)>, PathRejection>,
) -> Result<Response, Refusal> {
    let (control, (device, action)) = (gate.get().ok_or_else(loading)?.clone(), path?.0);
    if !["suspend", "resume"].contains(&&*action) {
        return Err(Refusal::new(Code::UnknownRoute, "a device's actions are `suspend` and `resume`"));
    }
    let device = device.parse().map_err(|expected| Error::new(Code::InvalidRequest, expected))?;
    Ok(json(&control.set_suspended(device, action == "suspend").await.map_err(refusal)?))
}

//! `/v1/requests`: submit, look, wait and cancel.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{
        Path, Query, Request,
        rejection::{PathRejection, QueryRejection},
    },
    http::StatusCode,
    response::{IntoResponse, Response},
};
use batchd_core::{Code, Error, State};
use serde::{Deserialize, Serialize};
use serde_json::{json, value::RawValue};

use utoipa::{IntoParams, ToSchema};

use super::{Ready, Refusal, body, error::Failure, json, reserved_json};
use crate::{
    answer::Answer,
    json::parse,
    ledger::{Fetch, Found, Submitted},
    prepare::Ask,
};

/// The most requests that one call submits or fetches.
pub const MAX_REQUESTS: usize = 10_000;

pub fn check_count(count: usize, what: &str) -> Result<(), Error> {
    match count {
        0 => Err(Error::new(Code::InvalidRequest, format!("the list of {what} is empty"))),
        1..=MAX_REQUESTS => Ok(()),
        _ => {
            Err(Error::new(Code::TooLarge, format!("one call takes at most {MAX_REQUESTS} {what}, and this has more")))
        }
    }
}

#[derive(Serialize, ToSchema)]
struct Accepted {
    #[schema(value_type = String)]
    id: Arc<str>,
    #[schema(value_type = String)]
    state: State,
}

/// Stores a request, or an array of them, to be run and collected later.
#[utoipa::path(post, path = "/v1/requests", request_body = Ask, responses((status = 202, body = Accepted), (status = "default", body = Failure)))]
pub async fn submit(Ready { node, ledger }: Ready, request: Request) -> Result<Response, Refusal> {
    let check = move |_: &_, text: &str, upload: &mut body::Upload| {
        let is_array = text.trim_start().starts_with('[');
        let bodies = if is_array {
            // Counting first takes no memory, however many there are.
            check_count(parse::<Vec<serde::de::IgnoredAny>>(text)?.len(), "requests")?;
            parse::<Vec<&RawValue>>(text)?.into_iter().map(RawValue::get).collect()
        } else {
            vec![text]
        };
        let (received, reservations) = (upload.received, std::mem::take(&mut upload.reservations));
        Ok((is_array, ledger.submit(Submitted { bodies, is_array, received, reservations })?))
    };
    let (is_array, storing) = body::with_text(request, node, check).await?;
    let accepted = storing.await?;
    let receipts: Vec<_> = accepted.into_iter().map(|(id, state)| Accepted { id, state }).collect();
    Ok((StatusCode::ACCEPTED, if is_array { json(&receipts) } else { json(&receipts[0]) }).into_response())
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// Such as `10s`.
    #[param(value_type = Option<String>)]
    #[serde(default, with = "humantime_serde")]
    wait: Duration,
}

/// Shows a request, once it has finished or `wait` has passed.
#[utoipa::path(get, path = "/v1/requests/{id}", params(("id" = String, Path), Wait), responses((status = 200, body = Answer), (status = "default", body = Failure)))]
pub async fn look(
    Ready { ledger, .. }: Ready,
    id: Result<Path<String>, PathRejection>,
    query: Result<Query<Wait>, QueryRejection>,
) -> Result<Response, Refusal> {
    let fetch = Fetch { wait: query?.wait, take: false };
    let Found { mut answers, reservation } = ledger.collect([id?.0.into()].into(), fetch).await?;
    Ok(reserved_json(answers.remove(0).ok_or_else(Error::unknown_request)?, reservation.into()))
}

/// Cancels a request, or forgets it if it has finished.
#[utoipa::path(delete, path = "/v1/requests/{id}", params(("id" = String, Path)), responses((status = 200, body = Object)))]
pub async fn delete(Ready { ledger, .. }: Ready, id: Result<Path<String>, PathRejection>) -> Result<Response, Refusal> {
    let Path(id) = id?;
    let (state, forgotten) = ledger.delete(id.as_str().into()).await?;
    Ok(json(&json!({"id": id, "state": state, "forgotten": forgotten})))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Group {
    #[param(value_type = String)]
    group: Arc<str>,
}

/// Cancels a group's unfinished requests.
#[utoipa::path(delete, path = "/v1/requests", params(Group), responses((status = 200, body = Object)))]
pub async fn cancel_group(
    Ready { ledger, .. }: Ready,
    query: Result<Query<Group>, QueryRejection>,
) -> Result<Response, Refusal> {
    let Query(Group { group }) = query?;
    Ok(json(&json!({"cancelled": ledger.cancel_group(group.clone()).await?, "group": group})))
}

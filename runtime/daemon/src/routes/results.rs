//! `POST /v1/results`: collect given IDs, or drain whatever has finished.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use axum::{extract::Request, response::Response};
use batchd_core::{Code, Error};
use serde::Deserialize;
use serde_json::json;

use super::{
    Ready, Refusal, body,
    requests::{MAX_REQUESTS, check_count},
    reserved_json,
};
use crate::{
    answer::{ErrorBody, to_json},
    items::List,
    json::parse_object,
    ledger::{Cursor, Drain, Fetch, Found},
    pool::by_size,
};

const DEFAULT_MAX: usize = 100;

#[derive(Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Wanted {
    #[schema(value_type = Option<Vec<String>>)]
    ids: Option<List<Arc<str>>>,
    #[schema(value_type = Option<String>)]
    group: Option<Arc<str>>,
    /// The `cursor` of an earlier answer.
    after: Option<String>,
    #[schema(value_type = Option<usize>, minimum = 1)]
    max: Option<NonZeroUsize>,
    #[serde(default, with = "humantime_serde")]
    #[schema(value_type = Option<String>)]
    wait: Option<Duration>,
    take: Option<bool>,
}

/// Collects the given IDs, or drains whatever has finished.
#[utoipa::path(post, path = "/v1/results", request_body = Wanted, responses((status = 200, body = Object, description = "`results`, and for a drain its `cursor`")))]
pub async fn fetch(Ready { node, ledger }: Ready, request: Request) -> Result<Response, Refusal> {
    let Wanted { ids, group, after, max, wait, take } =
        body::with_text(request, node, |_, text, _| parse_object(text)).await?;
    let fetch = Fetch { wait: wait.unwrap_or_default(), take: take == Some(true) };
    match ids {
        Some(_) if group.is_some() || after.is_some() => {
            Err(Refusal::new(Code::InvalidRequest, "`ids` cannot be combined with `group` or `after`"))
        }
        Some(List(mut ids)) => {
            ids.truncate(max.map_or(usize::MAX, usize::from));
            check_count(ids.len(), "IDs")?;
            if let Some(index) = first_repeat(&ids) {
                return Err(Refusal::new(Code::InvalidRequest, format!("ids[{index}] repeats an earlier ID")));
            }
            let ids: Arc<[_]> = ids.into();
            Ok(respond(ledger.collect(ids.clone(), fetch).await?, ids, None).await)
        }
        None => {
            let after = after.map(|cursor| cursor.parse()).transpose()?;
            let max = max.map_or(DEFAULT_MAX, usize::from).min(MAX_REQUESTS);
            let (found, cursor) = ledger.drain(Drain { after, group, max }, fetch).await?;
            Ok(respond(found, Arc::default(), Some(cursor)).await)
        }
    }
}

/// Repeats are refused, because they would let an answer grow far past the limit on stored results.
fn first_repeat(ids: &[Arc<str>]) -> Option<usize> {
    let mut seen = std::collections::HashSet::new();
    ids.iter().position(|id| !seen.insert(id))
}

/// `ids` names the answers that are missing.
async fn respond(Found { answers, reservation }: Found, ids: Arc<[Arc<str>]>, cursor: Option<Cursor>) -> Response {
    // Copying is far quicker than the work that the pool is sized by.
    let bytes: usize = answers.iter().flatten().map(|answer| answer.len() + 1).sum();
    by_size(bytes / 16, move || {
        let (unknown, mut body) = (Error::unknown_request(), Vec::with_capacity(bytes + 64));
        body.extend(br#"{"results":["#);
        for (index, answer) in answers.into_iter().enumerate() {
            body.extend((index > 0).then_some(b','));
            let missing =
                || to_json(&json!({"id": ids[index], "state": "unknown", "error": ErrorBody::from(&unknown)}));
            body.extend_from_slice(&answer.unwrap_or_else(|| missing().into()));
        }
        body.extend(cursor.map_or("]}".into(), |cursor| format!(r#"],"cursor":"{cursor}"}}"#)).bytes());
        reserved_json(body.into(), reservation.into())
    })
    .await
}

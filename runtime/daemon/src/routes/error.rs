//! Errors on the wire. One body serves our own routes and OpenAI's clients.

use axum::{
    Json,
    extract::rejection::{PathRejection, QueryRejection},
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use batchd_core::{Code, Error};

use crate::answer::{ErrorBody, status_of};

/// `body`, with the status and the advice on retrying that go with `code`.
pub fn failure(code: Code, retry_after_s: Option<u16>, body: impl IntoResponse) -> Response {
    let mut response = (status_of(code), body).into_response();
    response.extensions_mut().insert(code);
    match response.status() {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            response.headers_mut().insert(header::RETRY_AFTER, retry_after_s.unwrap_or(1).into())
        }
        StatusCode::UNAUTHORIZED => {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
        }
        _ => None,
    };
    response
}

#[derive(serde::Serialize, utoipa::ToSchema)]
pub struct Failure<'a> {
    error: ErrorBody<'a>,
}

pub struct Refusal(pub Error);

impl Refusal {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Error::new(code, message))
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<QueryRejection> for Refusal {
    fn from(rejection: QueryRejection) -> Self {
        Self::new(Code::InvalidRequest, rejection.body_text())
    }
}

impl From<PathRejection> for Refusal {
    fn from(rejection: PathRejection) -> Self {
        Self::new(Code::InvalidRequest, rejection.body_text())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        // The message may quote the caller's input, so it stays out of the log.
        tracing::debug!(code = ?self.0.code, "refused a request");
        failure(self.0.code, self.0.retry_after_s, Json(Failure { error: (&self.0).into() }))
    }
}

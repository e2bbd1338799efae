//! The HTTP routes. They only translate: decode, submit, encode.

mod body;
mod cohere;
mod control;
mod error;
mod history;
mod infer;
mod openai;
mod openapi;
mod requests;
mod results;
mod status;
mod tei;
mod translate;
mod ui;

use std::sync::{Arc, OnceLock};

use axum::{
    Router,
    body::Bytes,
    extract::FromRequestParts,
    http::{HeaderValue, Method, Uri, header, request::Parts},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use batchd_core::{Code, Error};

pub use self::{error::Refusal, ui::is_dashboard_file};
use crate::{answer::to_json, budget::Reservation, control::Control, ledger::Ledger, node::Node};

/// It opens once the models are loaded.
pub type Gate = Arc<OnceLock<Arc<Control>>>;

/// The routes that change the daemon.
pub const ADMIN_PREFIX: &str = "/v1/admin/";

pub fn router(gate: Gate) -> Router {
    Router::new()
        .route("/v1/embeddings", post(openai::embeddings))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*name}", get(openai::model))
        .route("/v1/infer", post(infer::infer))
        .route("/v1/requests", post(requests::submit).delete(requests::cancel_group))
        .route("/v1/requests/{*id}", get(requests::look).delete(requests::delete))
        .route("/v1/results", post(results::fetch))
        .route("/v1/status", get(status::status))
        .route("/v1/config", get(status::config))
        .route("/v1/admin/reload", post(control::reload))
        .route("/v1/admin/devices/{device}/{action}", post(control::device))
        .route("/v1/history", get(history::window))
        .route("/v1/history/requests", get(history::requests))
        .route("/metrics", get(status::metrics))
        .route("/v1/rerank", post(cohere::rerank))
        .route("/v2/rerank", post(cohere::rerank))
        .route("/embeddings", post(openai::embeddings))
        .route("/embed", post(tei::embed))
        .route("/rerank", post(tei::tei_rerank))
        .route("/predict", post(tei::predict))
        .route("/similarity", post(tei::similarity))
        .route("/info", get(tei::info))
        .route("/", post(tei::any).get(status::health))
        .route("/models/{*path}", get(tei::of_model).post(tei::of_model))
        .route("/openapi.json", get(openapi::document))
        .route("/ping", get(status::health))
        .route("/health", get(status::health))
        .route("/health/live", get(status::live))
        .merge(ui::routes())
        .fallback(async |uri: Uri| {
            Refusal::new(
                Code::UnknownRoute,
                format!("there is no route {}; embeddings are at /v1/embeddings", uri.path()),
            )
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Refusal::new(Code::MethodNotAllowed, format!("{} does not take {method}", uri.path()))
        })
        .with_state(gate)
}

/// The node, or a 503 while it starts.
pub struct Ready {
    pub node: Arc<Node>,
    pub ledger: Arc<dyn Ledger>,
}

impl FromRequestParts<Gate> for Ready {
    type Rejection = Refusal;

    async fn from_request_parts(_: &mut Parts, gate: &Gate) -> Result<Self, Refusal> {
        let ledger = gate.get().ok_or_else(loading)?.ledger.clone();
        Ok(Self { node: ledger.node(), ledger })
    }
}

fn loading() -> Error {
    Error::new(Code::Unavailable, "batchd is loading its models")
}

fn json(body: &impl serde::Serialize) -> Response {
    written_json(to_json(body).into())
}

fn written_json(bytes: Bytes) -> Response {
    ([(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))], bytes).into_response()
}

/// An answer counts against its budget until the client has read it.
fn reserved_json(bytes: Bytes, reservation: Arc<Reservation>) -> Response {
    struct Reserved {
        bytes: Bytes,
        _reservation: Arc<Reservation>,
    }

    impl AsRef<[u8]> for Reserved {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }

    written_json(Bytes::from_owner(Reserved { bytes, _reservation: reservation }))
}

//! The routes of Text Embeddings Inference. Its clients name no model, so each is also under `/models/NAME/`.

mod bodies;

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, Request, rejection::PathRejection},
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use batchd_core::{Code, Error};
use batchd_models::{PoolingMode, Task};
use serde::Serialize;
use serde_json::{Map, json};
use utoipa::ToSchema;

use self::bodies::{EmbedRequest, PredictRequest, Rank, RerankRequest, SimilarityRequest};
use super::{Ready, Refusal, error::failure, json, status, translate::translate};
use crate::{
    catalog::{Kind, NamedModel},
    items::MAX_ITEMS,
    node::Node,
    output::Labelled,
};

#[derive(Clone, Copy)]
enum Route {
    Embed,
    Rerank,
    Predict,
    Similarity,
    /// By the model and the body.
    Any,
    Info,
    Health,
}

impl Route {
    const NAMED: [(&str, Self); 6] = [
        ("/embed", Self::Embed),
        ("/rerank", Self::Rerank),
        ("/predict", Self::Predict),
        ("/similarity", Self::Similarity),
        ("/info", Self::Info),
        ("/health", Self::Health),
    ];

    fn model<'a>(self, node: &'a Node, name: Option<&str>) -> Result<&'a Arc<NamedModel>, Error> {
        let found = match self {
            Self::Embed | Self::Similarity => node.catalog.find_for(name, &[Task::Embedding]),
            Self::Rerank => node.catalog.find_for(name, &[Task::Reranking]),
            Self::Predict => node.catalog.find_for(name, &[Task::Classification, Task::Reranking]),
            Self::Any | Self::Info | Self::Health => node.catalog.find(name),
        };
        found.map_err(|error| match error.code {
            Code::InvalidRequest => {
                Error::new(Code::InvalidInput, format!("{error}; add /models/NAME to the server's URL"))
            }
            _ => error,
        })
    }
}

#[derive(Serialize, ToSchema)]
struct TeiError<'a> {
    error: &'a str,
    error_type: &'static str,
}

fn refuse(error: &Error) -> Response {
    let (status, error_type) = match error.code {
        Code::EmptyInput => (Some(StatusCode::BAD_REQUEST), "Empty"),
        Code::InvalidRequest if error.message.contains("JSON") => (None, "Validation"),
        Code::TooLarge if error.message.contains("max_body_bytes") => (None, "Validation"),
        Code::InvalidRequest | Code::InvalidInput | Code::InputTooLong | Code::TooLarge => {
            (Some(StatusCode::UNPROCESSABLE_ENTITY), "Validation")
        }
        Code::UnknownModel | Code::MethodNotAllowed => (None, "Validation"),
        Code::Overloaded | Code::DeadlineExceeded => (None, "Overloaded"),
        Code::Unavailable | Code::DeviceMemoryFull => (None, "Unhealthy"),
        _ => (Some(StatusCode::FAILED_DEPENDENCY), "Backend"),
    };
    let mut response = failure(error.code, error.retry_after_s, Json(TeiError { error: &error.message, error_type }));
    *response.status_mut() = status.unwrap_or(response.status());
    response
}

type Arrived = Result<Ready, Refusal>;

async fn serve(ready: Arrived, route: Route, name: Option<String>, request: Request) -> Response {
    let answer = async {
        let ready = ready.map_err(|Refusal(error)| error)?;
        let model = route.model(&ready.node, name.as_deref())?.clone();
        match (route, request.method()) {
            (Route::Info, &Method::GET) => Ok(describe(&ready.node, &model)),
            (Route::Health | Route::Any, &Method::GET) => Ok(status::health(ready).await.into_response()),
            (Route::Info | Route::Health, _) | (_, &Method::GET) => {
                Err(Error::new(Code::MethodNotAllowed, "this route takes the other of GET and POST"))
            }
            _ => {
                translate(ready.node, request, move |node, body, arrival| {
                    bodies::read(route, node, &model, body, arrival)
                })
                .await
            }
        }
    };
    answer.await.unwrap_or_else(|error| refuse(&error))
}

fn describe(node: &Node, named: &NamedModel) -> Response {
    let loaded = if let Kind::BuiltIn { id, .. } = named.kind { Some(&node.catalog.loaded[&id]) } else { None };
    let model_type = match named.built_in().map(|model| (model, &model.labels)) {
        Some((model, Some(labels))) => {
            let names = || labels.names.iter().enumerate();
            let id2label: Map<_, _> = names().map(|(id, name)| (id.to_string(), json!(name))).collect();
            let label2id: Map<_, _> = names().map(|(id, name)| (name.clone(), json!(id))).collect();
            json!({if model.task() == Task::Reranking { "reranker" } else { "classifier" }: {"id2label": id2label, "label2id": label2id}})
        }
        embedding => {
            let mode = embedding.and_then(|(model, _)| model.network.pooling.first());
            json!({"embedding": {"pooling": if mode == Some(&PoolingMode::LastToken) { json!("last_token") } else { json!(mode) }}})
        }
    };
    let max_tokens = named.built_in().map(|model| model.network.max_tokens);
    json(&json!({
        "model_id": loaded.map_or(named.name.to_string(), |loaded| loaded.identity.source.to_string()),
        "model_sha": loaded.and_then(|loaded| loaded.revision.as_ref()),
        "model_dtype": "float32",
        "served_model_name": named.name,
        "model_type": model_type,
        "max_concurrent_requests": MAX_ITEMS,
        "max_input_length": max_tokens,
        "max_batch_tokens": max_tokens.map(|tokens| tokens * MAX_ITEMS),
        "max_batch_requests": null,
        "max_client_batch_size": MAX_ITEMS,
        "auto_truncate": true,
        "tokenization_workers": batchd_core::platform::usable_cores(),
        "version": env!("CARGO_PKG_VERSION"),
        "sha": null,
        "docker_label": null,
    }))
}

/// TEI's embeddings.
#[utoipa::path(post, path = "/embed", request_body = EmbedRequest, responses((status = 200, body = Vec<Vec<f32>>), (status = "default", body = TeiError)))]
pub async fn embed(ready: Arrived, request: Request) -> Response {
    serve(ready, Route::Embed, None, request).await
}

/// TEI's reranking. With `documents` in place of `texts`, it is Cohere's.
#[utoipa::path(post, path = "/rerank", request_body = RerankRequest, responses((status = 200, body = Vec<Rank>), (status = "default", body = TeiError)))]
pub async fn tei_rerank(ready: Arrived, request: Request) -> Response {
    serve(ready, Route::Rerank, None, request).await
}

/// TEI's classification. A batch gets a list for each input.
#[utoipa::path(post, path = "/predict", request_body = PredictRequest, responses((status = 200, body = Vec<Labelled>), (status = "default", body = TeiError)))]
pub async fn predict(ready: Arrived, request: Request) -> Response {
    serve(ready, Route::Predict, None, request).await
}

/// TEI's cosines between one text and others.
#[utoipa::path(post, path = "/similarity", request_body = SimilarityRequest, responses((status = 200, body = Vec<f32>), (status = "default", body = TeiError)))]
pub async fn similarity(ready: Arrived, request: Request) -> Response {
    serve(ready, Route::Similarity, None, request).await
}

/// Whichever of TEI's routes suits the model and the body. An image model also takes a bare file.
#[utoipa::path(post, path = "/", request_body = Object, responses((status = 200, body = Value), (status = "default", body = TeiError)))]
pub async fn any(ready: Arrived, request: Request) -> Response {
    serve(ready, Route::Any, None, request).await
}

/// TEI's description of a model.
#[utoipa::path(get, path = "/info", responses((status = 200, body = Object), (status = "default", body = TeiError)))]
pub async fn info(ready: Arrived, request: Request) -> Response {
    serve(ready, Route::Info, None, request).await
}

/// Each of TEI's routes for one model, whose name may have slashes. With no `route`, it is `/`.
#[utoipa::path(
    post,
    path = "/models/{name}/{route}",
    params(("name" = String, Path), ("route" = String, Path)),
    request_body = Object,
    responses((status = 200, body = Value), (status = "default", body = TeiError))
)]
pub async fn of_model(
    ready: Arrived,
    path: Result<Path<String>, PathRejection>,
    request: Request,
) -> Result<Response, Refusal> {
    let Path(path) = path?;
    let is_name = |name: &str| ready.as_ref().is_ok_and(|ready| ready.node.catalog.names.contains_key(name));
    let split = Route::NAMED
        .into_iter()
        .find_map(|(ending, route)| Some((path.strip_suffix(ending)?, route)))
        .filter(|_| !is_name(&path));
    let (name, route) = split.unwrap_or((&path, Route::Any));
    // A base URL may end in a slash, and a folder's name may too.
    let name = if is_name(name) { name } else { name.trim_end_matches('/') };
    Ok(serve(ready, route, Some(name.to_owned()), request).await)
}

//! OpenAI's `/v1/embeddings` and `/v1/models`.

use std::{num::NonZeroUsize, sync::Arc, time::SystemTime};

use axum::{
    extract::{Path, Request, rejection::PathRejection},
    response::Response,
};
use batchd_core::Error;
use batchd_models::Task;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{
    Ready, Refusal, body,
    error::Failure,
    json,
    translate::{Done, Writer, translate},
};
use crate::{
    answer::{Receipt, to_json},
    items::Inputs,
    json::parse_object,
    node::Node,
    output::{Format, Written},
    prepare::{Admitted, Arrival, Ask},
};

/// Unknown fields are ignored, since clients add their own.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object with `input`")]
struct EmbeddingsRequest<'a> {
    model: Option<String>,
    /// A string, or a list of them.
    #[serde(borrow)]
    #[schema(value_type = Value)]
    input: Inputs<'a>,
    encoding_format: Option<Format>,
    #[schema(value_type = Option<usize>, minimum = 1)]
    dimensions: Option<NonZeroUsize>,
    truncate: Option<bool>,
    prompt_name: Option<String>,
    normalize: Option<bool>,
    timeout_ms: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct Embeddings<'a> {
    object: &'static str,
    data: Vec<Embedding<'a>>,
    model: &'a str,
    usage: Usage,
    #[serde(flatten)]
    receipt: Receipt<'a>,
}

#[derive(Serialize, ToSchema)]
struct Embedding<'a> {
    object: &'static str,
    index: usize,
    /// Numbers, or their bytes in base64.
    #[schema(value_type = Value)]
    embedding: Written<'a>,
}

#[derive(Serialize, ToSchema)]
struct Usage {
    prompt_tokens: u64,
    total_tokens: u64,
}

fn read(node: &Arc<Node>, body: &[u8], arrival: Arrival) -> Result<(Admitted, Writer), Error> {
    let text = body::as_text(body)?;
    let EmbeddingsRequest { model, input, encoding_format, dimensions, truncate, prompt_name, normalize, timeout_ms } =
        parse_object(&text)?;
    let model = Some(node.catalog.find_for(model.as_deref(), &[Task::Embedding])?.name.to_string());
    let ask = Ask {
        model,
        input,
        dimensions,
        truncate,
        prompt_name,
        normalize,
        timeout_ms,
        encoding_format,
        ..Ask::default()
    };
    Ok((ask.admit(node, arrival)?, Box::new(write)))
}

fn write(done @ Done { about, served }: &Done) -> Result<Vec<u8>, Error> {
    let embedding =
        |(index, vector)| Embedding { object: "embedding", index, embedding: about.format.write_vector(vector) };
    Ok(to_json(&Embeddings {
        object: "list",
        data: done.vectors()?.into_iter().enumerate().map(embedding).collect(),
        model: &about.model.name,
        usage: Usage { prompt_tokens: about.tally.tokens(), total_tokens: about.tally.tokens() },
        receipt: Receipt::new(about, served),
    }))
}

/// OpenAI's embeddings.
#[utoipa::path(post, path = "/v1/embeddings", request_body = EmbeddingsRequest, responses((status = 200, body = Embeddings), (status = "default", body = Failure)))]
pub async fn embeddings(Ready { node, .. }: Ready, request: Request) -> Result<Response, Refusal> {
    Ok(translate(node, request, read).await?)
}

fn describe(node: &Node, name: &str) -> Value {
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(node.started.elapsed());
    json!({"id": name, "object": "model", "created": created.as_secs(), "owned_by": "batchd"})
}

/// OpenAI's list of models.
#[utoipa::path(get, path = "/v1/models", responses((status = 200, body = Object)))]
pub async fn models(Ready { node, .. }: Ready) -> Response {
    let models: Vec<_> = node.catalog.names.keys().map(|name| describe(&node, name)).collect();
    json(&json!({"object": "list", "data": models}))
}

/// One of those.
#[utoipa::path(get, path = "/v1/models/{name}", params(("name" = String, Path)), responses((status = 200, body = Object)))]
pub async fn model(Ready { node, .. }: Ready, name: Result<Path<String>, PathRejection>) -> Result<Response, Refusal> {
    Ok(json(&describe(&node, &node.catalog.find(Some(&name?.0))?.name)))
}

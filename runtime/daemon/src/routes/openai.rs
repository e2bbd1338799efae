//! OpenAI's `/v1/embeddings` and `/v1/models`.

use std::{borrow::Cow, num::NonZeroUsize, time::SystemTime};

use axum::{
    body::Body,
    extract::{Path, rejection::PathRejection},
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use batchd_core::results::Submission;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Ready, Refusal, Texts,
    answer::{Receipt, json},
    body, by_size,
};
use crate::{
    node::Node,
    prepare::{Ask, Prepared},
};

/// Unknown fields are ignored, since clients add their own.
#[derive(Deserialize)]
#[serde(expecting = "an object with `input`")]
struct Request {
    model: Option<String>,
    input: Texts,
    encoding_format: Option<Format>,
    dimensions: Option<NonZeroUsize>,
    truncate: Option<bool>,
    prompt_name: Option<String>,
    normalize: Option<bool>,
    timeout_ms: Option<u64>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    Float,
    Base64,
}

impl Format {
    fn encode(self, vector: Cow<'_, [f32]>) -> Vector<'_> {
        match self {
            Self::Float => Vector::Float(vector),
            Self::Base64 => Vector::Base64(STANDARD.encode(bytemuck::cast_slice(&vector))),
        }
    }
}

#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    data: Vec<Embedding<'a>>,
    model: &'a str,
    usage: Usage,
    #[serde(flatten)]
    receipt: Receipt<'a>,
}

#[derive(Serialize)]
struct Embedding<'a> {
    object: &'static str,
    index: usize,
    embedding: Vector<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Float(Cow<'a, [f32]>),
    Base64(String),
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: u64,
    total_tokens: u64,
}

const _: () = assert!(cfg!(target_endian = "little"), "base64 vectors are the bytes of little-endian f32");

pub async fn embeddings(Ready(node): Ready, body: Body) -> Result<Response, Refusal> {
    let prepare = |node: &Node, text: &str, received| {
        let Request { model, input, encoding_format, dimensions, truncate, prompt_name, normalize, timeout_ms } =
            body::parse_object(text)?;
        let ask = Ask {
            model,
            input,
            dimensions,
            truncate,
            prompt_name,
            normalize,
            timeout_ms,
            id: None,
            group: None,
            partial: None,
        };
        Ok((ask.prepare(node, received, 0)?, encoding_format.unwrap_or(Format::Float)))
    };
    let (Prepared { submission, reservation: _reservation }, format) =
        body::with_text(body, node.clone(), prepare).await?;
    let Submission { id, job, about, output_bytes, .. } = submission;
    let served = node.runtime.submit(job).outcome().await?;

    // Base64 is far quicker to write than decimals.
    let effort = output_bytes as usize / if matches!(format, Format::Base64) { 16 } else { 1 };
    let respond = move || {
        let vectors = served.outputs.iter().flatten().map(|vector| format.encode(about.shape(vector)));
        let list = List {
            object: "list",
            data: vectors
                .enumerate()
                .map(|(index, embedding)| Embedding { object: "embedding", index, embedding })
                .collect(),
            model: &about.model.name,
            usage: Usage { prompt_tokens: about.tokens, total_tokens: about.tokens },
            receipt: Receipt::new(&node, &about, &served),
        };
        ([("x-request-id", &*id)], json(&list)).into_response()
    };
    Ok(by_size(effort, respond).await)
}

fn describe(node: &Node, name: &str) -> Value {
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(node.started.elapsed());
    json!({"id": name, "object": "model", "created": created.as_secs(), "owned_by": "batchd"})
}

pub async fn models(Ready(node): Ready) -> Response {
    let models: Vec<_> = node.catalog.names.keys().map(|name| describe(&node, name)).collect();
    json(&json!({"object": "list", "data": models}))
}

pub async fn model(Ready(node): Ready, name: Result<Path<String>, PathRejection>) -> Result<Response, Refusal> {
    Ok(json(&describe(&node, &node.catalog.find(Some(&name?.0))?.name)))
}

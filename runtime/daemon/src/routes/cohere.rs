//! Cohere's `/v1/rerank` and `/v2/rerank`. One reading serves both.

use std::{borrow::Cow, num::NonZeroUsize, sync::Arc};

use axum::{Json, extract::Request, response::Response};
use batchd_core::{Code, Error};
use batchd_models::Task;
use serde::{Deserialize, Serialize};
use serde_json::{json, value::RawValue};
use utoipa::ToSchema;

use super::{
    Ready, Refusal, body,
    error::{Failure, failure},
    translate::{Done, Writer, translate},
};
use crate::{
    answer::{ErrorBody, to_json},
    items::{Given, Inputs, List, Text},
    json::{parse_field, parse_object},
    node::Node,
    prepare::{Admitted, Arrival, Ask},
};

const USUAL_DOCUMENT_TOKENS: usize = 4096;

/// Unknown fields are ignored.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object with `query` and `documents`")]
struct CohereRequest<'a> {
    model: Option<String>,
    query: String,
    /// Strings, or objects with `text`.
    #[serde(borrow)]
    #[schema(value_type = Vec<Value>)]
    documents: List<&'a RawValue>,
    #[schema(value_type = Option<usize>, minimum = 1)]
    top_n: Option<NonZeroUsize>,
    max_tokens_per_doc: Option<usize>,
    return_documents: Option<bool>,
    /// Only `["text"]`.
    #[schema(value_type = Option<Vec<String>>)]
    rank_fields: Option<List<String>>,
}

#[derive(Serialize, ToSchema)]
struct Reranked<'a> {
    id: &'a str,
    /// Best first.
    results: Vec<Relevance<'a>>,
    meta: serde_json::Value,
}

#[derive(Serialize, ToSchema)]
struct Relevance<'a> {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    document: Option<&'a RawValue>,
}

#[derive(Serialize, Deserialize)]
struct Document<'a> {
    #[serde(borrow)]
    text: Cow<'a, str>,
}

fn text_of((index, document): (usize, &RawValue)) -> Result<Cow<'_, str>, Error> {
    match document.get().starts_with('{') {
        true => parse_field("documents[]", document).map(|Document { text }| text),
        false => parse_field("documents[]", document).map(|Text(text)| text),
    }
    .map_err(|error| error.at(index))
}

/// `named` is the model of the path, which comes before that of the body.
pub fn read(node: &Arc<Node>, text: &str, arrival: Arrival, named: Option<&str>) -> Result<(Admitted, Writer), Error> {
    let CohereRequest {
        model,
        query,
        documents: List(documents),
        top_n,
        max_tokens_per_doc,
        return_documents,
        rank_fields,
    } = parse_object(text)?;
    if rank_fields.is_some_and(|List(fields)| fields != ["text"]) {
        return Err(Error::new(Code::InvalidInput, "only `text` can be in `rank_fields`; join the fields into it"));
    }
    let model = Some(node.catalog.find_for(named.or(model.as_deref()), &[Task::Reranking])?.name.to_string());
    let texts = documents.iter().copied().enumerate().map(text_of).collect::<Result<Vec<_>, _>>()?;
    let as_object = |(document, text): (&&RawValue, &Cow<str>)| match document.get().starts_with('{') {
        true => (*document).to_owned(),
        false => {
            serde_json::value::to_raw_value(&Document { text: text.as_ref().into() }).expect("a string serialises")
        }
    };
    let returned: Vec<_> =
        documents.iter().zip(&texts).filter(|_| return_documents == Some(true)).map(as_object).collect();

    let input = Inputs::Given(texts.into_iter().map(|text| Given::Pair(query.as_str().into(), text)).collect());
    let most_second_tokens = Some(max_tokens_per_doc.unwrap_or(USUAL_DOCUMENT_TOKENS));
    let write = move |done: &Done| {
        let relevance = |(index, relevance_score)| Relevance {
            index,
            relevance_score,
            document: returned.get(index).map(|document: &Box<_>| &**document),
        };
        let results = done.ranks()?.into_iter().take(top_n.map_or(usize::MAX, usize::from)).map(relevance).collect();
        Ok(to_json(&Reranked {
            id: &done.about.id,
            results,
            meta: json!({"tokens": {"input_tokens": done.about.tally.tokens()}}),
        }))
    };
    Ok((Ask { model, input, most_second_tokens, ..Ask::default() }.admit(node, arrival)?, Box::new(write)))
}

/// Cohere's reranking. `/v1/rerank` is the same.
#[utoipa::path(post, path = "/v2/rerank", request_body = CohereRequest, responses((status = 200, body = Reranked), (status = "default", body = Failure)))]
pub async fn rerank(ready: Result<Ready, Refusal>, request: Request) -> Response {
    let answer = async {
        translate(ready.map_err(|Refusal(error)| error)?.node, request, |node, body, arrival| {
            read(node, &body::as_text(body)?, arrival, None)
        })
        .await
    };
    answer.await.unwrap_or_else(|error| {
        failure(
            error.code,
            error.retry_after_s,
            Json(json!({"message": error.message, "error": ErrorBody::from(&error)})),
        )
    })
}

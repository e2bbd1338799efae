//! TEI's requests and answers. Unknown fields are ignored, as they are there.

use std::{num::NonZeroUsize, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use batchd_core::{Code, Error};
use batchd_models::{Encoder, Side, Task};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::Route;
use crate::{
    answer::to_json,
    catalog::NamedModel,
    items::{Given, Inputs, List, Text},
    json::{parse_field, parse_object},
    node::Node,
    prepare::{Admitted, Arrival, Ask},
    routes::{
        body, cohere,
        translate::{Done, Writer},
    },
};

#[derive(Deserialize, ToSchema)]
pub struct EmbedRequest<'a> {
    /// A string, or a list of them.
    #[serde(borrow)]
    #[schema(value_type = Value)]
    inputs: Inputs<'a>,
    truncate: Option<bool>,
    #[schema(value_type = Option<String>)]
    truncation_direction: Option<Side>,
    prompt_name: Option<String>,
    #[schema(default = true)]
    normalize: Option<bool>,
    #[schema(value_type = Option<usize>, minimum = 1)]
    dimensions: Option<NonZeroUsize>,
}

#[derive(Deserialize, ToSchema)]
pub struct RerankRequest<'a> {
    query: String,
    #[serde(borrow)]
    #[schema(value_type = Vec<String>)]
    texts: List<Text<'a>>,
    truncate: Option<bool>,
    #[schema(value_type = Option<String>)]
    truncation_direction: Option<Side>,
    raw_scores: Option<bool>,
    return_text: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct Rank<'a> {
    index: usize,
    score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
}

#[derive(Deserialize, ToSchema)]
pub struct PredictRequest<'a> {
    /// `"a"` or `["a"]`, the one pair `["a", "b"]`, or a batch such as `[["a"], ["b", "c"]]`.
    #[serde(borrow)]
    #[schema(value_type = Value)]
    inputs: &'a RawValue,
    truncate: Option<bool>,
    #[schema(value_type = Option<String>)]
    truncation_direction: Option<Side>,
    raw_scores: Option<bool>,
    /// As huggingface_hub's client sends them. It then gets a batch for a text too, as it expects.
    parameters: Option<HubParameters>,
}

#[derive(Deserialize, ToSchema)]
struct HubParameters {
    #[schema(value_type = Option<usize>, minimum = 1)]
    top_k: Option<NonZeroUsize>,
    /// Only `none`, for logits.
    function_to_apply: Option<String>,
}

#[derive(Deserialize, ToSchema)]
pub struct SimilarityRequest<'a> {
    #[serde(borrow)]
    inputs: Sentences<'a>,
    parameters: Option<SimilarityParameters>,
}

#[derive(Deserialize, ToSchema)]
struct Sentences<'a> {
    source_sentence: String,
    #[serde(borrow)]
    #[schema(value_type = Vec<String>)]
    sentences: List<Text<'a>>,
}

#[derive(Default, Deserialize, ToSchema)]
struct SimilarityParameters {
    truncate: Option<bool>,
    #[schema(value_type = Option<String>)]
    truncation_direction: Option<Side>,
    prompt_name: Option<String>,
}

/// The fields that tell one kind of body from another.
#[derive(Deserialize)]
struct Glance<'a> {
    #[serde(borrow)]
    inputs: Option<&'a RawValue>,
    query: Option<IgnoredAny>,
    documents: Option<IgnoredAny>,
}

struct Call<'a> {
    node: &'a Arc<Node>,
    model: &'a NamedModel,
    takes_images: bool,
    arrival: Arrival,
}

pub fn read(
    route: Route,
    node: &Arc<Node>,
    model: &NamedModel,
    body: &[u8],
    arrival: Arrival,
) -> Result<(Admitted, Writer), Error> {
    let takes_images = model.built_in().is_some_and(|model| matches!(model.encoder, Encoder::Image(_)));
    let is_file =
        takes_images && body.iter().take(64).any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace());
    let text =
        if is_file { format!(r#"{{"inputs": "{}"}}"#, STANDARD.encode(body)).into() } else { body::as_text(body)? };
    let (call, task) =
        (Call { node, model, takes_images, arrival }, model.built_in().map_or(Task::Embedding, |model| model.task()));
    let glance = || parse_object::<Glance>(&text);
    let is_similarity = |inputs: &RawValue| !takes_images && inputs.get().starts_with('{');
    match (route, task) {
        (Route::Similarity, _) => call.similarity(parse_object(&text)?),
        (Route::Any, Task::Embedding) if glance()?.inputs.is_some_and(is_similarity) => {
            call.similarity(parse_object(&text)?)
        }
        (_, Task::Embedding) => call.embed(parse_object(&text)?),
        (Route::Rerank | Route::Any, Task::Reranking) => match glance()? {
            Glance { documents: Some(_), .. } => cohere::read(node, &text, arrival, Some(&model.name)),
            Glance { query: None, .. } if matches!(route, Route::Any) => call.predict(parse_object(&text)?),
            _ => call.rerank(parse_object(&text)?),
        },
        _ => call.predict(parse_object(&text)?),
    }
}

fn empty() -> Error {
    Error::new(Code::EmptyInput, "inputs cannot be empty")
}

fn is_empty_list(json: &RawValue) -> bool {
    json.get().strip_prefix('[').is_some_and(|rest| rest.trim_start() == "]")
}

impl Call<'_> {
    fn admit(
        &self,
        mut ask: Ask,
        write: impl FnOnce(&Done) -> Result<Vec<u8>, Error> + Send + 'static,
    ) -> Result<(Admitted, Writer), Error> {
        if ask.input.as_json().is_ok_and(is_empty_list) {
            return Err(empty());
        }
        if self.model.built_in().is_some() {
            ask.input = match std::mem::take(&mut ask.input) {
                Inputs::Given(items) if items.is_empty() => return Err(empty()),
                inputs => Inputs::Given(
                    Some(inputs.for_built_in()?)
                        .filter(|items| items.iter().all(|item| item.bytes() > 0))
                        .ok_or_else(empty)?,
                ),
            };
        }
        Ok((Ask { model: Some(self.model.name.to_string()), ..ask }.admit(self.node, self.arrival)?, Box::new(write)))
    }

    fn embed(&self, request: EmbedRequest) -> Result<(Admitted, Writer), Error> {
        let EmbedRequest { inputs: input, truncate, truncation_direction, prompt_name, normalize, dimensions } =
            request;
        let normalize = normalize.or(self.model.built_in().map(|_| true));
        let ask = Ask { input, truncate, truncation_direction, prompt_name, normalize, dimensions, ..Ask::default() };
        self.admit(ask, |done| Ok(to_json(&done.vectors()?)))
    }

    fn similarity(
        &self,
        SimilarityRequest { inputs, parameters }: SimilarityRequest,
    ) -> Result<(Admitted, Writer), Error> {
        let (Sentences { source_sentence, sentences: List(sentences) }, parameters) =
            (inputs, parameters.unwrap_or_default());
        let SimilarityParameters { truncate, truncation_direction, prompt_name } = parameters;
        let source = (!sentences.is_empty()).then_some(Text(source_sentence.into()));
        let input = Inputs::Given(source.into_iter().chain(sentences).map(|Text(text)| Given::Text(text)).collect());
        self.admit(
            Ask { input, truncate, truncation_direction, prompt_name, normalize: Some(true), ..Ask::default() },
            |done| {
                let vectors = done.vectors()?;
                let cosine = |other: &[f32]| std::iter::zip(&*vectors[0], other).map(|(a, b)| a * b).sum::<f32>();
                Ok(to_json(&Vec::from_iter(vectors[1..].iter().map(|other| cosine(other)))))
            },
        )
    }

    fn rerank(&self, request: RerankRequest) -> Result<(Admitted, Writer), Error> {
        let RerankRequest { query, texts: List(texts), truncate, truncation_direction, raw_scores, return_text } =
            request;
        let returned: Vec<_> =
            texts.iter().filter(|_| return_text == Some(true)).map(|Text(text)| text.to_string()).collect();
        let input =
            Inputs::Given(texts.into_iter().map(|Text(text)| Given::Pair(query.as_str().into(), text)).collect());
        self.admit(Ask { input, truncate, truncation_direction, raw_scores, ..Ask::default() }, move |done| {
            let rank = |(index, score)| Rank { index, score, text: returned.get(index).map(String::as_str) };
            Ok(to_json(&Vec::from_iter(done.ranks()?.into_iter().map(rank))))
        })
    }

    fn predict(&self, request: PredictRequest) -> Result<(Admitted, Writer), Error> {
        let PredictRequest { inputs, truncate, truncation_direction, mut raw_scores, parameters } = request;
        let is_list = |rest: &str| self.takes_images || !rest.trim_start().starts_with('"');
        let is_batch = inputs.get().strip_prefix('[').is_some_and(is_list);
        let input = if is_batch { Inputs::Json(inputs) } else { Inputs::Given(vec![parse_field("inputs", inputs)?]) };
        match parameters.as_ref().and_then(|parameters| parameters.function_to_apply.as_deref()) {
            None => {}
            Some("none") => raw_scores = Some(true),
            Some(_) => {
                return Err(Error::new(
                    Code::InvalidInput,
                    "`function_to_apply` can only be none; the model's files choose between the others",
                ));
            }
        }
        let (is_nested, top_k) = (
            is_batch || (parameters.is_some() && !self.takes_images),
            parameters.and_then(|parameters| parameters.top_k),
        );
        self.admit(
            Ask { input, truncate, truncation_direction, raw_scores, top_k, allows_single: true, ..Ask::default() },
            move |done| {
                let labelled: Vec<_> = done.vectors()?.iter().map(|logits| done.scoring().labelled(logits)).collect();
                Ok(if is_nested { to_json(&labelled) } else { to_json(&labelled[0]) })
            },
        )
    }
}

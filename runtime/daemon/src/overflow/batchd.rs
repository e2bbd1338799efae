//! A request to another batchd's `/v1/infer`. A built-in model is asked for whole vectors or logits, to be shaped here.

use std::{collections::HashMap, num::NonZeroUsize, time::Duration};

use batchd_core::{Error, Few, child::Json};
use batchd_models::{Model, Side, Task};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Detour, Fault, Reply, ServedBy, cargo::Cargo};
use crate::{
    answer::to_json,
    config::Feed,
    intake::Options,
    items::Given,
    output::{Format, read_vector},
    pipeline::Passage,
    value::Output,
};

/// It has no `id`, since the far side's IDs are its own callers'.
#[derive(Serialize)]
struct Request<'a> {
    model: &'a str,
    input: Input<'a>,
    timeout_ms: u64,
    partial: bool,
    truncate: Option<bool>,
    truncation_direction: Option<Side>,
    prompt_name: Option<&'a str>,
    #[serde(flatten)]
    shaping: Shaping<'a>,
}

#[derive(Default, Serialize)]
struct Shaping<'a> {
    outputs: Option<&'a [String]>,
    encoding_format: Format,
    dimensions: Option<NonZeroUsize>,
    normalize: Option<bool>,
    raw_scores: Option<bool>,
    top_k: Option<NonZeroUsize>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Input<'a> {
    Given(&'a [Given<'a>]),
    Values(&'a [Json]),
}

#[derive(Deserialize)]
struct Answer<'a> {
    #[serde(borrow)]
    output: Vec<&'a RawValue>,
    #[serde(default)]
    errors: Vec<Error>,
    #[serde(default)]
    tokens: u64,
    #[serde(default)]
    truncated: u64,
    served_by: ServedBy,
}

/// `None` if `/v1/infer` has no way to ask for it.
pub fn write(detour: &Detour, cargo: &Cargo, time_left: Duration) -> Option<Vec<u8>> {
    let Options { truncate, truncation_direction, ref prompt_name, dimensions, normalize, raw_scores, top_k, .. } =
        detour.options;
    let (input, shaping) = match cargo {
        Cargo::BuiltIn(_, intake, items) if intake.needs_its_route(items) => return None,
        Cargo::BuiltIn(_, intake, items) => {
            let raw_scores = Some(intake.shape.scoring().is_some());
            (Input::Given(items), Shaping { encoding_format: Format::Base64, raw_scores, ..Shaping::default() })
        }
        Cargo::Values(_, values) => (Input::Values(values), Shaping::default()),
        // A step's output is shaped before it feeds the next, so only the far side can do that.
        Cargo::Steps(Passage { wanted, format, .. }, values) => {
            let outputs = matches!(wanted, Feed::Several(_)).then(|| wanted.names());
            (
                Input::Values(values),
                Shaping { outputs, encoding_format: *format, dimensions, normalize, raw_scores, top_k },
            )
        }
    };
    Some(to_json(&Request {
        model: &detour.far_side.model,
        input,
        // Rounded up, so that it is this side that finds the request late.
        timeout_ms: u64::try_from(time_left.as_millis() + 1).unwrap_or(u64::MAX),
        partial: detour.partial,
        truncate,
        truncation_direction,
        prompt_name: prompt_name.as_deref(),
        shaping,
    }))
}

pub fn read(detour: &Detour, cargo: &Cargo, body: &[u8]) -> Result<Reply, Fault> {
    let count = cargo.count();
    let Answer { output, errors, tokens, truncated, served_by } = serde_json::from_slice(body).map_err(|_| {
        Fault::bad_answer("is not batchd's; the URL of an OpenAI-style endpoint must end in /v1 or /embeddings")
    })?;
    detour.far_side.check_version(&served_by, Some(&detour.model.fingerprint))?;
    if output.len() != count {
        return Err(Fault::bad_answer("has the wrong number of outputs"));
    }
    let mut failures = vec![None; count];
    for Error { code, message, index, .. } in errors {
        let index = index.filter(|&index| detour.partial && index < count);
        let index = index.ok_or_else(|| Fault::bad_answer("has an error where none can be"))?;
        failures[index] = Some(Error::in_short(code, &message).at(index));
    }
    let of_steps = if let Cargo::Steps(passage, _) = cargo { passage.dimensions() } else { None };
    let read_output = |(json, failure): (&RawValue, Option<Error>)| match (failure, detour.model.built_in(), of_steps) {
        (Some(error), ..) => Some(Err(error)),
        (None, Some(model), _) => read_numbers(model, json).map(Output::Vector).map(Ok),
        (None, None, Some(dimensions)) => read_vector(json, dimensions).map(Output::Vector).map(Ok),
        (None, None, None) => Some(Ok(Output::Json(json.to_owned()))),
    };
    let outputs: Option<Few<_>> = output.into_iter().zip(failures).map(read_output).collect();
    let outputs = outputs.ok_or_else(|| Fault::bad_answer("has an output that this model cannot give"))?;
    Ok(Reply { outputs, tokens, truncated })
}

/// What the model's network gave.
fn read_numbers(model: &Model, json: &RawValue) -> Option<Vec<f32>> {
    let logits = match &model.labels {
        None => return read_vector(json, model.network.dimensions),
        Some(_) if model.task() == Task::Reranking => vec![serde_json::from_str(json.get()).ok()?],
        Some(labels) => in_order_of(&labels.names, json)?,
    };
    logits.iter().all(|logit| logit.is_finite()).then_some(logits)
}

/// A classifier's logits come best first. Two labels may have one name, as ImageNet's do.
fn in_order_of(names: &[String], json: &RawValue) -> Option<Vec<f32>> {
    #[derive(Deserialize)]
    struct Labelled {
        label: String,
        score: f32,
    }
    let labelled = serde_json::from_str(json.get()).ok().filter(|all: &Vec<Labelled>| all.len() == names.len())?;
    let mut by_name = HashMap::<_, Vec<_>>::new();
    labelled.into_iter().for_each(|Labelled { label, score }| by_name.entry(label).or_default().push(score));
    names.iter().map(|name| by_name.get_mut(name)?.pop()).collect()
}

//! A request to an OpenAI-style `/embeddings`. It has only texts, since no two such servers agree on anything more.

use batchd_core::Few;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Detour, Fault, Reply, ServedBy, cargo::Cargo};
use crate::{
    answer::to_json,
    catalog::Kind,
    output::{Format, Shape, read_vector, unit_vector},
    value::Output,
};

#[derive(Serialize)]
struct Request<'a> {
    model: &'a str,
    input: Vec<String>,
    encoding_format: Format,
}

#[derive(Deserialize)]
struct Answer<'a> {
    #[serde(borrow)]
    data: Vec<Embedding<'a>>,
    /// A batchd adds it. Another server may mean something else by it.
    #[serde(borrow)]
    served_by: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Embedding<'a> {
    index: usize,
    #[serde(borrow)]
    embedding: &'a RawValue,
}

/// The body and its count of tokens, or `None` if the vectors could differ from this model's.
pub fn write(detour: &Detour, cargo: &Cargo) -> Option<(Vec<u8>, u64)> {
    let Cargo::BuiltIn(_, intake, items) = cargo else { return None };
    // Most such servers normalise whatever the model says, and a vector's length cannot be had back.
    if !detour.model.built_in()?.normalized && !matches!(intake.shape, Shape::Vector { normalize: true, .. }) {
        return None;
    }
    let (input, tokens) = intake.as_plain_texts(items)?;
    Some((to_json(&Request { model: &detour.far_side.model, input, encoding_format: Format::Float }), tokens))
}

pub fn read(detour: &Detour, count: usize, tokens: u64, body: &[u8]) -> Result<Reply, Fault> {
    let Kind::BuiltIn { model, default_prompt, .. } = &detour.model.kind else {
        unreachable!("only a built-in model has such a far side");
    };
    let Answer { mut data, served_by } =
        serde_json::from_slice(body).map_err(|_| Fault::bad_answer("is not a list of embeddings in OpenAI's form"))?;
    if let Some(served_by) = served_by.and_then(|json| serde_json::from_str::<ServedBy>(json.get()).ok()) {
        let own = default_prompt.text().is_empty().then_some(&*detour.model.fingerprint);
        detour.far_side.check_version(&served_by, own)?;
    }
    data.sort_by_key(|embedding| embedding.index);
    if !data.iter().map(|embedding| embedding.index).eq(0..count) {
        return Err(Fault::bad_answer("does not have one embedding for each input"));
    }
    let dimensions = model.network.dimensions;
    let read_output = |Embedding { embedding, .. }| {
        let vector = read_vector(embedding, dimensions).filter(|vector| vector.iter().any(|&value| value != 0.0))?;
        Some(Ok(Output::Vector(if model.normalized { unit_vector(&vector) } else { vector })))
    };
    let outputs: Option<Few<_>> = data.into_iter().map(read_output).collect();
    let problem = || Fault::bad_answer(&format!("has an embedding that is zero, or not {dimensions} finite numbers"));
    Ok(Reply { outputs: outputs.ok_or_else(problem)?, tokens, truncated: 0 })
}

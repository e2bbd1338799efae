//! What a job must know of its model, and what it records of it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use batchd_files::{Job, Kind, Shard, Takes};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::options::Asked;
use crate::config::{Feed, INPUT};

/// A model, as `/v1/status` shows it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Described {
    pub name: String,
    pub fingerprint: String,
    /// The task, for a built-in model.
    pub kind: String,
    pub takes: Option<String>,
    pub dimensions: Option<usize>,
    pub source: Option<String>,
    pub revision: Option<String>,
    pub precision: Option<String>,
    pub prompt: Option<String>,
    pub steps: BTreeMap<String, Step>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    pub model: String,
    pub from: Feed,
}

impl Described {
    fn takes(&self) -> Takes {
        match (self.takes.as_deref(), &*self.kind) {
            (None, _) => Takes::Anything,
            (Some("images"), _) => Takes::Image,
            (_, "reranking") => Takes::Pair,
            (_, "classification") => Takes::TextOrPair,
            _ => Takes::Text,
        }
    }

    /// A function's source is a path on some machine, and is left out.
    fn provenance(&self) -> BTreeMap<&'static str, &str> {
        let source = self.source.as_ref().filter(|_| self.takes.is_some());
        let facts = [
            ("model", Some(&self.name)),
            ("fingerprint", Some(&self.fingerprint)),
            ("source", source),
            ("revision", self.revision.as_ref()),
            ("precision", self.precision.as_ref()),
            ("prompt", self.prompt.as_ref()),
        ];
        facts.into_iter().filter_map(|(key, fact)| Some((key, fact?.as_str()))).collect()
    }
}

/// The one that is named, or else the only one.
pub fn only<'a>(chosen: &[&'a String], all: impl Iterator<Item = &'a String>) -> Result<&'a String> {
    match (chosen, &all.collect::<Vec<_>>()[..]) {
        (&[name], _) | (&[], &[name]) => Ok(name),
        ([], names) | (names, _) => bail!("a job has one model; pick one of {names:?} with --model"),
    }
}

pub struct Model {
    pub own: Described,
    /// By step, for a pipeline.
    of_steps: BTreeMap<String, Described>,
}

impl Model {
    pub fn among(all: &[Described], name: &str) -> Result<Self> {
        let find = |name: &str| {
            let names = || Vec::from_iter(all.iter().map(|model| &model.name));
            let found = all.iter().find(|model| model.name == name).cloned();
            found.with_context(|| format!("no model is named {name:?}; there are {:?}", names()))
        };
        let own = find(name)?;
        let of_steps = own.steps.iter().map(|(name, step)| Ok((name.clone(), find(&step.model)?)));
        Ok(Self { of_steps: of_steps.collect::<Result<_>>()?, own })
    }

    /// A pipeline takes what the built-in models do that are given its input.
    pub fn takes(&self) -> Takes {
        let first = self.own.steps.iter().filter(|(_, step)| step.from.names() == [INPUT]);
        let all = first.map(|(name, _)| &self.of_steps[name]).chain([&self.own]).map(Described::takes);
        all.min_by_key(|takes| [Takes::TextOrPair, Takes::Anything].iter().position(|wide| wide == takes))
            .unwrap_or(Takes::Anything)
    }

    pub fn is_built_in(&self) -> bool {
        self.own.takes.is_some()
    }

    pub fn gives_vectors(&self) -> bool {
        self.own.kind == "embedding"
    }

    pub fn job(&self, asked: &Asked, shard: Shard) -> Job {
        let kind = match &*self.own.kind {
            "embedding" => asked.dimensions.map(usize::from).or(self.own.dimensions).map(Kind::Vector),
            "reranking" => Some(Kind::Score),
            "classification" => Some(Kind::Labels),
            _ => None,
        };
        let spelled = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let asked: Vec<_> = asked.fields().into_iter().map(|(field, value)| (field, spelled(&value))).collect();
        let flags = asked.iter().map(|(field, value)| (format!("--{}", field.replace('_', "-")), value.clone()));
        let settings = flags.chain([("the model's fingerprint".into(), self.own.fingerprint.clone())]).collect();

        let mut facts: Vec<_> =
            self.own.provenance().into_iter().map(|(key, fact)| (key.into(), fact.into())).collect();
        for (step, model) in &self.of_steps {
            facts.extend(model.provenance().into_iter().map(|(key, fact)| (format!("{step}.{key}"), fact.into())));
        }
        facts.extend((shard != Shard::WHOLE).then(|| ("shard".into(), shard.to_string())));
        let metadata = facts.into_iter().chain(asked).map(|(key, fact)| (format!("batchd.{key}"), fact)).collect();
        Job { shard, settings, kind, metadata }
    }
}

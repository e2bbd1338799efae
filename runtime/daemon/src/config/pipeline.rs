//! A `[pipelines.NAME]` table: steps by name, each a model and what feeds it, and the keys of an overflow.

use std::{collections::BTreeMap, fmt, path::Path};

use anyhow::{Context, Result, bail, ensure};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error, MapAccess, Visitor},
};

use super::ModelConfig;

/// What `from` calls the request's own item.
pub const INPUT: &str = "input";

/// The steps, and a model's table that has only its `overflow_` keys.
#[derive(Debug, Clone)]
pub struct PipelineConfig(pub BTreeMap<String, StepConfig>, pub ModelConfig);

/// `#[serde(flatten)]` would lose the place of a fault in a step.
struct PipelineVisitor;

impl<'de> Visitor<'de> for PipelineVisitor {
    type Value = PipelineConfig;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a table of steps")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<PipelineConfig, A::Error> {
        let (mut steps, mut overflow) = (BTreeMap::new(), toml::Table::new());
        while let Some(key) = table.next_key::<String>()? {
            if key.starts_with("overflow_") {
                overflow.insert(key, table.next_value()?);
            } else {
                steps.insert(key, table.next_value()?);
            }
        }
        Ok(PipelineConfig(steps, overflow.try_into().map_err(A::Error::custom)?))
    }
}

impl<'de> Deserialize<'de> for PipelineConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(PipelineVisitor)
    }
}

impl Serialize for PipelineConfig {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Table<'a> {
            #[serde(flatten)]
            overflow: &'a ModelConfig,
            #[serde(flatten)]
            steps: &'a BTreeMap<String, StepConfig>,
        }
        Table { overflow: &self.1, steps: &self.0 }.serialize(serializer)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a step, such as { model = \"name\", from = \"step\" }")]
pub struct StepConfig {
    pub model: String,
    #[serde(default = "the_input")]
    pub from: Feed,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a step's name, or a list of them")]
pub enum Feed {
    One(String),
    /// They arrive as an object, keyed by step.
    Several(Vec<String>),
}

fn the_input() -> Feed {
    Feed::One(INPUT.into())
}

impl Feed {
    pub fn names(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Several(names) => names,
        }
    }
}

impl PipelineConfig {
    /// Checks it, and makes its paths absolute, as seen from `base`.
    pub(super) fn resolve(&mut self, base: &Path, models: &BTreeMap<String, ModelConfig>) -> Result<()> {
        self.1.resolve_overflow(base)?;
        ensure!(!self.0.is_empty(), "it has no step");
        ensure!(!self.0.contains_key(INPUT), "no step can be called {INPUT:?}, which names the request's own item");
        for (name, step) in &self.0 {
            self.check_step(step, models).with_context(|| format!("step {name}"))?;
        }
        self.in_order().map(drop)
    }

    fn check_step(
        &self,
        StepConfig { model, from }: &StepConfig,
        models: &BTreeMap<String, ModelConfig>,
    ) -> Result<()> {
        let known: Vec<_> = models.keys().collect();
        let takes_text = !models
            .get(model)
            .with_context(|| format!("no model is named {model:?}; there are {known:?}"))?
            .is_function();
        ensure!(!from.names().is_empty(), "`from` is empty");
        for (place, source) in from.names().iter().enumerate() {
            let steps: Vec<_> = self.0.keys().collect();
            ensure!(source == INPUT || steps.contains(&source), "no step is named {source:?}; there are {steps:?}");
            ensure!(!from.names()[..place].contains(source), "`from` has {source:?} twice");
            let gives_vectors =
                self.0.get(source).and_then(|step| models.get(&step.model)).is_some_and(|model| !model.is_function());
            ensure!(
                !(takes_text && gives_vectors),
                "{model} takes text or images, and the step {source} gives vectors or scores"
            );
        }
        ensure!(
            !(takes_text && matches!(from, Feed::Several(_))),
            "{model} takes text or images, and a list in `from` gives objects"
        );
        Ok(())
    }

    /// The steps' names, each after those that feed it.
    pub fn in_order(&self) -> Result<Vec<&String>> {
        let mut order = Vec::new();
        self.0.keys().try_for_each(|name| self.visit(name, &mut Vec::new(), &mut order))?;
        Ok(order)
    }

    fn visit<'a>(&'a self, name: &'a String, path: &mut Vec<&'a str>, order: &mut Vec<&'a String>) -> Result<()> {
        if let Some(start) = path.iter().position(|on_path| on_path == name) {
            bail!("its steps form a cycle: {} is fed by {name}", path[start..].join(" is fed by "));
        }
        if let Some(step) = self.0.get(name).filter(|_| !order.contains(&name)) {
            path.push(name);
            step.from.names().iter().try_for_each(|source| self.visit(source, path, order))?;
            path.pop();
            order.push(name);
        }
        Ok(())
    }
}

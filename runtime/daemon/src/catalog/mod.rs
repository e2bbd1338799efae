//! The models that are loaded, and the names that callers know them by.

mod read;

use std::{
    collections::{BTreeMap, BTreeSet},
    num::{NonZeroU16, NonZeroUsize},
    path::PathBuf,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use batchd_core::{
    Code, Error, ModelId,
    child::{Json, Limits},
    scheduler::TimeLimit,
};
use batchd_models::{Model, Precision, Prompt, Reading, Source, Task};

pub use self::read::Reader;
use crate::{
    config::{Config, Program, Wants},
    lease::Lease,
    overflow::FarSide,
    pipeline::Pipeline,
};

/// The least that a batch is given, unless `batch_timeout` is set.
const LEAST_BUILT_IN_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Catalog {
    pub loaded: BTreeMap<ModelId, LoadedModel>,
    pub functions: Vec<Arc<Function>>,
    pub names: BTreeMap<String, Arc<NamedModel>>,
}

/// Names that agree in all of this share one loaded model.
#[derive(PartialEq)]
pub struct Identity {
    pub source: Source,
    pub precision: Precision,
    reading: Reading,
    pub wants: Wants,
}

pub struct LoadedModel {
    pub lease: Arc<Lease>,
    pub identity: Identity,
    pub revision: Option<String>,
    pub model: Arc<Model>,
    names: BTreeSet<String>,
    /// This and the timeouts are the lowest that its names set.
    pub max_batch_size: Option<NonZeroUsize>,
    batch_timeout: Option<Duration>,
    pub load_timeout: Option<Duration>,
}

impl LoadedModel {
    pub fn time_limit(&self, config: &Config) -> TimeLimit {
        self.batch_timeout.or(config.batch_timeout).map_or(TimeLimit::AtLeast(LEAST_BUILT_IN_TIME), TimeLimit::Exactly)
    }

    /// For messages.
    pub fn name(&self) -> String {
        Vec::from_iter(self.names.iter().cloned()).join(", ")
    }
}

/// A user's own batch function.
pub struct Function {
    pub id: ModelId,
    lease: Arc<Lease>,
    /// All that decides how a replica behaves. It may hold secrets.
    version: String,
    pub name: String,
    pub program: Program,
    pub folder: PathBuf,
    pub env: BTreeMap<String, String>,
    pub wants: Wants,
    pub replicas: Option<NonZeroU16>,
    pub max_batch_size: Option<NonZeroUsize>,
    pub example: Option<Json>,
    pub limits: Limits,
    pub time_limit: TimeLimit,

    /// A running mean, by which room is set aside for outputs that are yet to come.
    pub usual_output_bytes: Arc<AtomicU64>,
}

pub struct NamedModel {
    pub name: Arc<str>,
    pub kind: Kind,
    /// Of everything that decides its answers, as far as batchd can see.
    pub fingerprint: String,
    /// Those that it requires of a device. A pipeline has those of all its steps.
    pub labels: Arc<[String]>,
    pub overflow: Option<Arc<FarSide>>,
}

pub enum Kind {
    BuiltIn { id: ModelId, default_prompt: Prompt, model: Arc<Model> },
    Function(Arc<Function>),
    Pipeline(Arc<Pipeline>),
}

impl NamedModel {
    pub fn built_in(&self) -> Option<&Model> {
        if let Kind::BuiltIn { model, .. } = &self.kind { Some(model) } else { None }
    }

    /// A pipeline has no queue of its own.
    pub fn id(&self) -> Option<ModelId> {
        match &self.kind {
            Kind::BuiltIn { id, .. } => Some(*id),
            Kind::Function(function) => Some(function.id),
            Kind::Pipeline(_) => None,
        }
    }
}

impl Catalog {
    pub fn ids(&self) -> impl Iterator<Item = ModelId> {
        self.loaded.keys().copied().chain(self.functions.iter().map(|function| function.id))
    }

    /// For messages. A processor may still be finishing a batch of a model that is not here.
    pub fn name_of(&self, model: ModelId) -> String {
        let function =
            || self.functions.iter().find(|function| function.id == model).map(|function| function.name.clone());
        self.loaded.get(&model).map(LoadedModel::name).or_else(function).unwrap_or_else(|| "a replaced model".into())
    }

    /// For a route that serves the first of `tasks`, and can serve the others. The name may be left out when only one
    /// model suits it best. A function or a pipeline may give embeddings.
    pub fn find_for(&self, name: Option<&str>, tasks: &[Task]) -> Result<&Arc<NamedModel>, Error> {
        let with_task =
            |task| self.names.values().filter(move |named| named.built_in().is_some_and(|model| model.task() == task));
        let best = tasks
            .iter()
            .filter(|_| name.is_none())
            .map(|&task| Vec::from_iter(with_task(task)))
            .find(|named| !named.is_empty());
        let named = if let Some(&[only]) = best.as_deref() { only } else { self.find(name)? };
        match named.built_in().map_or(Task::Embedding, Model::task) {
            task if tasks.contains(&task) => Ok(named),
            _ => {
                let message = format!("{} is not for {}; call it at /v1/infer", named.name, tasks[0]);
                Err(Error::new(Code::WrongTask, message))
            }
        }
    }

    /// The name may be left out when there is only one.
    pub fn find(&self, name: Option<&str>) -> Result<&Arc<NamedModel>, Error> {
        let found = match name {
            Some(name) => self.names.get(name),
            None => self.names.values().next().filter(|_| self.names.len() == 1),
        };
        found.ok_or_else(|| {
            let served: Vec<_> = self.names.keys().collect();
            match name {
                _ if served.is_empty() => Error::new(
                    Code::UnknownModel,
                    "this node is a gateway, and serves no model; submit to /v1/requests",
                ),
                Some(name) => {
                    Error::new(Code::UnknownModel, format!("no model is named {name:.200?}; served here: {served:?}"))
                }
                None => {
                    Error::new(Code::InvalidRequest, format!("`model` is needed, since several are served: {served:?}"))
                }
            }
        })
    }
}

//! The models that are loaded, and the names that callers know them by.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    num::{NonZeroU16, NonZeroUsize},
    path::PathBuf,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use anyhow::{Context, Result};
use batchd_core::{
    Code, DEFAULT_RETRY_FOR, Error, ModelId,
    child::{Json, Limits},
    scheduler::{FunctionRules, TimeLimit},
};
use batchd_models::{Encoder, Model, Precision, Prompt, Reading, Repository, Source, Task};

use crate::{
    config::{Config, ModelConfig, Origin, Program, Wants},
    pipeline::Pipeline,
    value::{ITEM_BYTES, Input},
};

/// The least that a batch is given, unless `batch_timeout` is set. Nothing is known of what a function has to do.
const LEAST_BUILT_IN_TIME: Duration = Duration::from_secs(30);
const LEAST_FUNCTION_TIME: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Catalog {
    /// The built-in models have the first [`ModelId`]s, and the functions the rest.
    pub loaded: Vec<LoadedModel>,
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
    pub identity: Identity,
    pub revision: Option<String>,
    pub model: Arc<Model>,
    names: Vec<String>,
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
        self.names.join(", ")
    }
}

/// A user's own batch function.
pub struct Function {
    pub id: ModelId,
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
    rules: FunctionRules<Input>,
    /// A running mean, by which room is set aside for outputs that are yet to come.
    pub usual_output_bytes: AtomicU64,
}

pub struct NamedModel {
    pub name: Arc<str>,
    pub kind: Kind,
    /// Of everything that decides its answers, as far as batchd can see.
    pub fingerprint: String,
    /// Those that it requires of a device. A pipeline has those of all its steps.
    pub labels: Arc<[String]>,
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
    /// Reads every configured model, and downloads those that are not cached.
    pub fn read(config: &Config) -> Result<Self> {
        let mut catalog = Self::default();
        let mut models: Vec<_> = config.models.iter().collect();
        models.sort_by_key(|(_, model)| model.is_function());
        for (name, model) in models {
            let added = match model.origin() {
                Origin::BuiltIn(source) => catalog.add_built_in(name, source, model),
                Origin::Function(program) => catalog.add_function(name, program, model, config),
            };
            added.with_context(|| format!("cannot load the model {name}"))?;
        }
        for (name, steps) in &config.pipelines {
            let pipeline = Pipeline::new(steps, &catalog.names)?;
            let models: Vec<_> = steps.0.values().map(|step| &catalog.names[&step.model].fingerprint).collect();
            let fingerprint = blake3::hash(&serde_json::to_vec(&(steps, models))?);
            catalog.name(name, Kind::Pipeline(Arc::new(pipeline)), fingerprint);
        }
        Ok(catalog)
    }

    fn name(&mut self, name: &str, kind: Kind, fingerprint: blake3::Hash) {
        let labels: BTreeSet<_> = match &kind {
            Kind::BuiltIn { id, .. } => self.loaded[*id].identity.wants.labels.iter().collect(),
            Kind::Function(function) => function.wants.labels.iter().collect(),
            Kind::Pipeline(pipeline) => pipeline.steps().iter().flat_map(|step| &*step.model.labels).collect(),
        };
        let labels = labels.into_iter().cloned().collect();
        let named = NamedModel { name: name.into(), kind, fingerprint: fingerprint.to_hex()[..16].to_owned(), labels };
        self.names.insert(name.to_owned(), Arc::new(named));
    }

    fn add_built_in(&mut self, name: &str, source: Source, config: &ModelConfig) -> Result<()> {
        let precision = config.precision.unwrap_or_default();
        let identity = Identity {
            source,
            precision,
            reading: Reading { task: config.task, pooling: config.pooling },
            wants: config.wants(),
        };
        let id = self.loaded.iter().position(|loaded| loaded.identity == identity).unwrap_or(self.loaded.len());
        if id == self.loaded.len() {
            let repository = Repository::open(&identity.source)?;
            let model = Arc::new(Model::read(&repository, identity.reading)?);
            let revision = repository.revision().map(str::to_owned);
            self.loaded.push(LoadedModel {
                identity,
                revision,
                model,
                names: Vec::new(),
                max_batch_size: None,
                batch_timeout: None,
                load_timeout: None,
            });
        }
        let LoadedModel { model, names, max_batch_size, batch_timeout, load_timeout, .. } = &mut self.loaded[id];
        names.push(name.to_owned());
        *max_batch_size = max_batch_size.iter().copied().chain(config.max_batch_size).min();
        *batch_timeout = batch_timeout.iter().copied().chain(config.batch_timeout).min();
        *load_timeout = load_timeout.iter().copied().chain(config.load_timeout).min();

        let default_prompt = match (&config.prompt, &model.encoder) {
            (Some(text), Encoder::Text(encoder)) => encoder.prompt(text)?,
            (Some(_), Encoder::Image(_)) => anyhow::bail!("`prompt` is for text, and this model takes images"),
            (None, _) => model.prompts.default.clone(),
        };
        let named_prompts: Vec<_> = model.prompts.named.iter().map(|(name, prompt)| (name, prompt.text())).collect();
        let settings = serde_json::to_vec(&(precision, default_prompt.text(), named_prompts))?;
        let fingerprint = blake3::keyed_hash(model.fingerprint.as_bytes(), &settings);
        let model = model.clone();
        self.name(name, Kind::BuiltIn { id, default_prompt, model }, fingerprint);
        Ok(())
    }

    fn add_function(&mut self, name: &str, program: Program, config: &ModelConfig, defaults: &Config) -> Result<()> {
        // The values of `env` stay out, since they may be secrets, and a fingerprint is shown to every caller.
        let fingerprint = match &program {
            Program::Python { module, name, .. } if module.ends_with(".py") => {
                blake3::keyed_hash(blake3::hash(name.as_bytes()).as_bytes(), &fs::read(module)?)
            }
            _ => blake3::hash(&serde_json::to_vec(&program)?),
        };
        let example = config.example.as_ref().map(serde_json::value::to_raw_value).transpose()?;
        let function = Arc::new(Function {
            id: self.loaded.len() + self.functions.len(),
            name: name.to_owned(),
            program,
            folder: config.working_dir.clone().unwrap_or_default(),
            env: config.env.clone(),
            wants: config.wants(),
            replicas: config.replicas,
            max_batch_size: config.max_batch_size,
            rules: FunctionRules {
                max_wait: config.max_wait,
                retry_for: config.retry_for.unwrap_or(DEFAULT_RETRY_FOR),
                example: example.clone().map(Input::Json),
            },
            example,
            limits: Limits {
                load_timeout: config.load_timeout.unwrap_or(defaults.load_timeout),
                memory_bytes: config.memory_limit.map(|limit| limit.0),
            },
            time_limit: config
                .batch_timeout
                .or(defaults.batch_timeout)
                .map_or(TimeLimit::AtLeast(LEAST_FUNCTION_TIME), TimeLimit::Exactly),
            usual_output_bytes: AtomicU64::new(ITEM_BYTES),
        });
        self.functions.push(function.clone());
        self.name(name, Kind::Function(function), fingerprint);
        Ok(())
    }

    /// What the scheduler must know of each model.
    pub fn rules(&self) -> Vec<(String, Option<FunctionRules<Input>>)> {
        let functions = self.functions.iter().map(|function| (function.name.clone(), Some(function.rules.clone())));
        self.loaded.iter().map(|loaded| (loaded.name(), None)).chain(functions).collect()
    }

    /// For messages.
    pub fn name_of(&self, model: ModelId) -> String {
        self.loaded.get(model).map_or_else(|| self.functions[model - self.loaded.len()].name.clone(), LoadedModel::name)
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

//! Reading the configured models, and keeping those of an earlier catalog that have not changed.

use std::{
    collections::BTreeSet,
    fs,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use anyhow::{Context, Result};
use batchd_core::{
    DEFAULT_RETRY_FOR,
    child::Limits,
    scheduler::{FunctionRules, TimeLimit},
};
use batchd_models::{Encoder, Model, Reading, Repository, Source};

use super::{Catalog, Function, Identity, Kind, LoadedModel, NamedModel};
use crate::{
    config::{Config, ModelConfig, Origin, PipelineConfig, Program},
    lease::{Lease, Runtime},
    overflow::FarSide,
    pipeline::Pipeline,
    value::{ITEM_BYTES, Input},
};

/// The least that a function's batch is given, unless `batch_timeout` is set. Nothing is known of what it has to do.
const LEAST_FUNCTION_TIME: Duration = Duration::from_mins(10);

pub struct Reader<'a> {
    pub config: &'a Config,
    pub runtime: &'a Arc<Runtime>,
    pub before: &'a Catalog,
    /// The names to read again, though nothing shows that they have changed.
    pub afresh: &'a [String],
}

impl Reader<'_> {
    /// It downloads the models that are not cached.
    pub fn read(&self) -> Result<Catalog> {
        let (mut catalog, mut models) = (Catalog::default(), Vec::from_iter(&self.config.models));
        // The first name of a loaded model decides whether it is read again.
        models.sort_by_key(|(name, _)| !self.afresh.contains(name));
        for (name, model) in models {
            let added = match model.origin() {
                Origin::BuiltIn(source) => self.add_built_in(&mut catalog, name, source, model),
                Origin::Function(program) => self.add_function(&mut catalog, name, program, model),
            };
            added.with_context(|| format!("cannot load the model {name}"))?;
        }
        for (name, config @ PipelineConfig(steps, overflow)) in &self.config.pipelines {
            let kind = Kind::Pipeline(Arc::new(Pipeline::new(config, &catalog.names)?));
            let models: Vec<_> = steps.values().map(|step| &catalog.names[&step.model].fingerprint).collect();
            let fingerprint = blake3::hash(&serde_json::to_vec(&(steps, models))?);
            let overflow = self.far_side(name, &kind, overflow).with_context(|| format!("[pipelines.{name}]"))?;
            catalog.name(name, kind, fingerprint, overflow);
        }
        Ok(catalog)
    }

    fn load(&self, name: &str, identity: Identity) -> Result<LoadedModel> {
        let is_afresh = self.afresh.iter().any(|afresh| afresh == name);
        let kept = self
            .before
            .loaded
            .values()
            .find(|old| old.identity == identity && !is_afresh && old.model.network.can_be_loaded());
        let (lease, model, revision) = match kept {
            Some(old) => (old.lease.clone(), old.model.clone(), old.revision.clone()),
            None => {
                let repository = Repository::open_version(&identity.source, is_afresh)?;
                let model = Arc::new(Model::read(&repository, identity.reading)?);
                (Lease::of_new_model(self.runtime, name, None), model, repository.revision().map(str::to_owned))
            }
        };
        let (names, max_batch_size, batch_timeout, load_timeout) = Default::default();
        Ok(LoadedModel { lease, identity, revision, model, names, max_batch_size, batch_timeout, load_timeout })
    }

    fn add_built_in(&self, catalog: &mut Catalog, name: &str, source: Source, config: &ModelConfig) -> Result<()> {
        let (precision, reading) =
            (config.precision.unwrap_or_default(), Reading { task: config.task, pooling: config.pooling });
        let identity = Identity { source, precision, reading, wants: config.wants() };
        let shared = catalog.loaded.extract_if(.., |_, loaded| loaded.identity == identity).next();
        let loaded = shared.map_or_else(|| self.load(name, identity), |(_, loaded)| Ok(loaded))?;
        let id = loaded.lease.id;
        let LoadedModel { model, names, max_batch_size, batch_timeout, load_timeout, .. } =
            catalog.loaded.entry(id).or_insert(loaded);
        names.insert(name.to_owned());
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
        let kind = Kind::BuiltIn { id, default_prompt, model: model.clone() };
        let overflow = self.far_side(name, &kind, config)?;
        catalog.name(name, kind, fingerprint, overflow);
        Ok(())
    }

    fn add_function(&self, catalog: &mut Catalog, name: &str, program: Program, config: &ModelConfig) -> Result<()> {
        // The values of `env` stay out, since they may be secrets, and a fingerprint is shown to every caller.
        let fingerprint = match &program {
            Program::Python { module, name, .. } if module.ends_with(".py") => {
                blake3::keyed_hash(blake3::hash(name.as_bytes()).as_bytes(), &fs::read(module)?)
            }
            _ => blake3::hash(&serde_json::to_vec(&program)?),
        };
        let example = config.example.as_ref().map(serde_json::value::to_raw_value).transpose()?;

        let limits = Limits {
            load_timeout: config.load_timeout.unwrap_or(self.config.load_timeout),
            memory_bytes: config.memory_limit.map(|limit| limit.0),
        };
        let time_limit = config
            .batch_timeout
            .or(self.config.batch_timeout)
            .map_or(TimeLimit::AtLeast(LEAST_FUNCTION_TIME), TimeLimit::Exactly);
        let (max_wait, retry_for) = (config.max_wait, config.retry_for.unwrap_or(DEFAULT_RETRY_FOR));

        let ModelConfig { working_dir, env, .. } = config;
        let version = format!(
            "{:?}",
            (fingerprint, &program, working_dir, env, &example, limits, time_limit, max_wait, retry_for)
        );
        let is_kept =
            |old: &&Arc<Function>| old.name == name && old.version == version && !self.afresh.contains(&old.name);
        let kept =
            self.before.functions.iter().find(is_kept).map(|old| (old.lease.clone(), old.usual_output_bytes.clone()));
        let (lease, usual_output_bytes) = kept.unwrap_or_else(|| {
            let rules = FunctionRules { max_wait, retry_for, example: example.clone().map(Input::Json) };
            (Lease::of_new_model(self.runtime, name, Some(rules)), Arc::new(AtomicU64::new(ITEM_BYTES)))
        });
        let function = Arc::new(Function {
            id: lease.id,
            lease,
            version,
            name: name.to_owned(),
            program,
            folder: working_dir.clone().unwrap_or_default(),
            env: env.clone(),
            wants: config.wants(),
            replicas: config.replicas,
            max_batch_size: config.max_batch_size,
            example,
            limits,
            time_limit,
            usual_output_bytes,
        });
        catalog.functions.push(function.clone());
        let kind = Kind::Function(function);
        let overflow = self.far_side(name, &kind, config)?;
        catalog.name(name, kind, fingerprint, overflow);
        Ok(())
    }

    fn far_side(&self, name: &str, kind: &Kind, config: &ModelConfig) -> Result<Option<Arc<FarSide>>> {
        let address = config.overflow_url.as_ref().filter(|_| !self.config.is_offline);
        address.map(|address| FarSide::new(address, name, kind, config).map(Arc::new)).transpose()
    }
}

impl Catalog {
    fn name(&mut self, name: &str, kind: Kind, fingerprint: blake3::Hash, overflow: Option<Arc<FarSide>>) {
        let labels: BTreeSet<_> = match &kind {
            Kind::BuiltIn { id, .. } => self.loaded[id].identity.wants.labels.iter().collect(),
            Kind::Function(function) => function.wants.labels.iter().collect(),
            Kind::Pipeline(pipeline) => pipeline.steps().iter().flat_map(|step| &*step.model.labels).collect(),
        };
        let labels = labels.into_iter().cloned().collect();
        let named = NamedModel {
            name: name.into(),
            kind,
            fingerprint: fingerprint.to_hex()[..16].to_owned(),
            labels,
            overflow,
        };
        self.names.insert(name.to_owned(), Arc::new(named));
    }
}

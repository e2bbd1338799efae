//! A job's requests, served in this process by the path that a daemon's take.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use batchd_core::{Error, Terms};
use batchd_files::{Output, Results};
use batchd_models::Encoder;

use super::{
    backend::{Failure, Patience, fault},
    model::{self, Described, Model, Step},
    options::Options,
};
use crate::{
    catalog::{Catalog, Kind, NamedModel},
    config::{Config, Overrides},
    json::parse_object,
    logging,
    node::Node,
    output::Written,
    pool::by_size,
    prepare::Ask,
};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const STOP_TIME: Duration = Duration::from_millis(1500);

pub struct Local {
    node: Arc<Node>,
    /// Digests of what the configuration says of functions, and their fingerprints leave out.
    pub settings: Vec<(String, String)>,
}

impl Local {
    pub fn start(file: Option<&Path>, overrides: &Overrides, options: &Options) -> Result<(Self, Model)> {
        let mut config = Config::load(file, overrides)?;
        config.is_offline = true;
        let name =
            model::only(&overrides.chosen_models(), config.models.keys().chain(config.pipelines.keys()))?.clone();
        if let Some(prompt) = &options.prompt {
            let model = config.models.get_mut(&name).filter(|model| !model.is_function());
            model.context("--prompt is for a built-in model; for a pipeline's, set `prompt` in the file")?.prompt =
                Some(prompt.clone());
        }
        logging::start(config.log_format, config.log_level);

        let node = Arc::new(Node::start(&config, Arc::default())?);
        let functions = || node.catalog.functions.iter();
        let variables: Vec<_> = functions().flat_map(|function| &function.env).collect();
        let programs: Vec<_> = functions().map(|function| (&function.program, &function.folder)).collect();
        let settings = [
            ("`env`", serde_json::to_vec(&variables)?),
            ("the functions' programs and folders", serde_json::to_vec(&programs)?),
        ];
        let settings = settings.into_iter().filter(|(_, json)| json != b"[]");
        let settings = settings
            .map(|(what, json)| (format!("the digest of {what}"), blake3::hash(&json).to_hex()[..16].to_owned()))
            .collect();
        let prompt_name = options.asked.prompt_name.as_deref();
        let all: Vec<_> =
            node.catalog.names.values().map(|named| describe(&node.catalog, named, prompt_name)).collect();
        Ok((Self { node, settings }, Model::among(&all, &name)?))
    }

    pub async fn infer(&self, body: String, patience: &Patience) -> Result<Results, Failure> {
        let (node, bytes) = (self.node.clone(), body.len());
        let prepare = move || parse_object::<Ask>(&body)?.check(&node, Instant::now())?.prepare(&node, None);
        let (about, plan) = by_size(bytes, prepare).await?;
        // The scheduler keeps patient work through an outage, and tells a bad item from one.
        let served = tokio::select! {
            outcome = plan.outcome(&self.node.runtime, Terms { deadline: None, patient: true }) => outcome?,
            error = self.until_down_too_long(patience) => return Err(Failure::Fatal(error)),
        };
        let outcome = |output: &Result<_, Error>| match output {
            Ok(output) => Ok(Ok(match about.format.write(output, about.shape.as_ref()) {
                Written::Floats(vector) => Output::Vector(vector.into_owned()),
                written => Output::Json(serde_json::to_string(&written).expect("strings and numbers serialise")),
            })),
            Err(error) => fault(error).map(Err),
        };
        let outcomes = served.outputs.iter().map(outcome).collect::<Result<_, _>>()?;
        Ok(Results { outcomes, truncated: about.tally.truncated() })
    }

    async fn until_down_too_long(&self, patience: &Patience) -> anyhow::Error {
        let mut last_well = Instant::now();
        loop {
            tokio::time::sleep(LOOK_INTERVAL).await;
            match self.node.runtime.first_unhealthy(self.node.catalog.ids()) {
                None => last_well = Instant::now(),
                Some(model) if last_well.elapsed() >= patience.limit() => {
                    let name = self.node.catalog.name_of(model);
                    return patience.spent(anyhow!("{name} fails on every input, or cannot start; the log says why"));
                }
                Some(_) => {}
            }
        }
    }

    pub fn stop(&self) {
        self.node.runtime.stop(STOP_TIME);
    }
}

fn describe(catalog: &Catalog, named: &NamedModel, prompt_name: Option<&str>) -> Described {
    let common =
        Described { name: named.name.to_string(), fingerprint: named.fingerprint.clone(), ..Described::default() };
    match &named.kind {
        Kind::BuiltIn { id, default_prompt, model } => {
            let loaded = &catalog.loaded[id];
            let prompt = prompt_name.map_or(Some(default_prompt), |name| model.prompts.named.get(name));
            Described {
                kind: super::word(model.task()),
                takes: Some(if matches!(model.encoder, Encoder::Text(_)) { "text" } else { "images" }.into()),
                dimensions: Some(model.network.dimensions),
                source: Some(loaded.identity.source.to_string()),
                revision: loaded.revision.clone(),
                precision: Some(super::word(loaded.identity.precision)),
                prompt: prompt.map(|prompt| prompt.text().to_owned()),
                ..common
            }
        }
        Kind::Function(_) => common,
        Kind::Pipeline(pipeline) => {
            let steps = pipeline.steps().iter();
            let steps = steps
                .map(|step| (step.name.clone(), Step { model: step.model.name.to_string(), from: step.from.clone() }));
            Described { steps: steps.collect(), ..common }
        }
    }
}

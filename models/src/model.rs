//! A model as its files describe it: what it takes, what it gives, and the network between.

use std::{collections::BTreeMap, fmt, sync::Arc};

use anyhow::{Context, Result, ensure};
use batchd_kernels::PoolingMode;
use serde::{Deserialize, Serialize};

use crate::{
    ImageEncoder, Labels, NetworkSpec, Prompt, Repository, TextEncoder, checkpoint::WeightsFiles, config::Config,
    family::Family, head::StepSpec, modules::Modules, network::Architecture, patches, text_encoder::TextSettings,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    Embedding,
    Reranking,
    Classification,
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// What the configuration says in place of the model's files.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Reading {
    pub task: Option<Task>,
    pub pooling: Option<PoolingMode>,
}

pub enum Encoder {
    Text(Box<TextEncoder>),
    Image(ImageEncoder),
}

pub struct Model {
    pub encoder: Encoder,
    pub network: NetworkSpec,
    pub prompts: Prompts,
    /// With these, its outputs are their logits.
    pub labels: Option<Arc<Labels>>,
    /// Whether its vectors have length 1.
    pub normalized: bool,
    /// Of the weights, the tokenizer and every setting but the prompts.
    pub fingerprint: blake3::Hash,
}

#[derive(Default)]
pub struct Prompts {
    pub named: BTreeMap<String, Prompt>,
    pub default: Prompt,
}

fn task_of(labels: Option<&Labels>, takes_text: bool) -> Task {
    match labels {
        None => Task::Embedding,
        Some(labels) if labels.names.len() == 1 && takes_text => Task::Reranking,
        Some(_) => Task::Classification,
    }
}

impl Model {
    pub fn task(&self) -> Task {
        task_of(self.labels.as_deref(), matches!(self.encoder, Encoder::Text(_)))
    }

    /// The weights are fetched last, once all else is known to be supported.
    pub fn read(repository: &Repository, reading: Reading) -> Result<Self> {
        let modules = Modules::read(repository, reading.pooling.is_some())?;
        let (config, architecture) = Config::read(repository, &modules.folder)?;
        let gives_vectors = modules.pooling.is_some() || reading.task == Some(Task::Embedding);
        let labels = if gives_vectors { None } else { config.labels()? };

        let mut fingerprint = blake3::Hasher::new();
        let encoder = read_encoder(repository, &modules, &config, &architecture, &mut fingerprint)?;
        let task = task_of(labels.as_ref(), matches!(encoder, Encoder::Text(_)));
        ensure!(
            reading.task.is_none_or(|asked| asked == task),
            "its files make it a model for {task}; `task` can only make it one for embedding"
        );
        let (image, max_tokens, samples, prompts) = match &encoder {
            Encoder::Text(text) => (None, text.max_tokens(), text.samples(labels.is_some())?, modules.prompts(text)?),
            Encoder::Image(image) => (Some(image.spec.clone()), image.rows, image.samples(), Prompts::default()),
        };

        let varied_samples = match &encoder {
            Encoder::Text(text) => text.varied_samples(task == Task::Reranking)?,
            Encoder::Image(_) => Vec::new(),
        };

        let (pooling, head) = match &labels {
            Some(labels) => {
                ensure!(
                    reading.pooling.is_none(),
                    "`pooling` is for embeddings; add `task = \"embedding\"` to leave the classifier off"
                );
                classifier(&config, &architecture, labels.names.len(), max_tokens)
            }
            None => {
                let own = || {
                    modules
                        .pooling
                        .as_ref()
                        .map_or(Ok(vec![usual_pooling(&config, &architecture)]), |pooling| pooling.modes())
                };
                (
                    reading.pooling.map_or_else(own, |mode| Ok(vec![mode]))?,
                    modules.read_head(repository, &mut fingerprint)?,
                )
            }
        };
        let dimensions =
            head.iter().try_fold(architecture.width() * pooling.len(), |width, step| step.output_width(width))?;
        serde_json::to_writer(
            &mut fingerprint,
            &(&architecture, &pooling, dimensions, &labels, config.head_activation()),
        )?;
        let weights = WeightsFiles::find(repository, &modules.folder, &mut fingerprint)?;
        Ok(Self {
            encoder,
            prompts,
            labels: labels.map(Arc::new),
            normalized: matches!(head.last(), Some(StepSpec::Normalize)),
            network: NetworkSpec {
                architecture,
                image,
                weights,
                head,
                pooling,
                dimensions,
                max_tokens,
                samples,
                varied_samples,
            },
            fingerprint: fingerprint.finalize(),
        })
    }
}

fn read_encoder(
    repository: &Repository,
    modules: &Modules,
    config: &Config,
    architecture: &Architecture,
    fingerprint: &mut blake3::Hasher,
) -> Result<Encoder> {
    let spec = match architecture {
        Architecture::Transformer(spec) if spec.patch_size.is_none() => spec,
        _ => {
            let mut encoder = ImageEncoder::read(repository, &modules.folder)?;
            encoder.rows = match architecture {
                Architecture::Transformer(spec) => patches::window(&encoder.spec, spec.patch_size.unwrap_or(1))?.rows(),
                Architecture::ResNet(spec) => spec.rows(&encoder.spec),
            };
            serde_json::to_writer(fingerprint, &encoder)?;
            return Ok(Encoder::Image(encoder));
        }
    };
    let settings = TextSettings {
        usual_tokenizer: config.tokenizer_class().context("a transformer has a family")?,
        max_seq_length: modules.transformer.max_seq_length,
        do_lower_case: modules.transformer.do_lower_case,
        include_prompt: modules.pooling.as_ref().and_then(|pooling| pooling.include_prompt).unwrap_or(true),
        positions: spec.positions.saturating_sub(spec.padding.map_or(0, |padding| padding as usize + 1)),
        padding: spec.padding,
        has_types: spec.names().types.is_some() && spec.types > 1,
        vocab_size: spec.words,
    };
    Ok(Encoder::Text(TextEncoder::read(repository, &modules.folder, &settings, fingerprint)?.into()))
}

/// For a model that names none: sentence-transformers' choice for text, and the usual one for images.
fn usual_pooling(config: &Config, architecture: &Architecture) -> PoolingMode {
    match architecture {
        Architecture::Transformer(spec) if spec.patch_size.is_some() => PoolingMode::Cls,
        _ if config.class_name().ends_with("ForCausalLM")
            && config.family().is_some_and(|(family, _)| family == Family::Qwen3) =>
        {
            PoolingMode::LastToken
        }
        _ => PoolingMode::Mean,
    }
}

fn classifier(
    config: &Config,
    architecture: &Architecture,
    labels: usize,
    rows: usize,
) -> (Vec<PoolingMode>, Vec<StepSpec>) {
    let last = |name: &str, patches| StepSpec::Classifier { name: name.into(), labels, patches };
    let Architecture::Transformer(spec) = architecture else {
        return (vec![PoolingMode::Mean], vec![last("classifier.1", None)]);
    };
    let (hidden, name) = spec.names().classifier;
    let hidden = hidden.map(|(name, usual)| StepSpec::Hidden {
        name: name.into(),
        activation: config.head_activation().unwrap_or(usual),
    });
    match spec.family {
        Family::Dinov2 => (vec![PoolingMode::Cls, PoolingMode::Mean], vec![last(name, Some(rows - 1))]),
        Family::ModernBert => {
            let norm = StepSpec::Norm { name: "head.norm".into(), epsilon: spec.epsilon };
            (
                vec![config.classifier_pooling.unwrap_or(PoolingMode::Cls)],
                hidden.into_iter().chain([norm, last(name, None)]).collect(),
            )
        }
        _ => (vec![PoolingMode::Cls], hidden.into_iter().chain([last(name, None)]).collect()),
    }
}

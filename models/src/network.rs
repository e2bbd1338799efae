//! Tokens or images in, vectors out: the body, its pooling and its head.

use anyhow::{Context, Result};
use batchd_kernels::{Backend, Batch, Flight, PackedLinear, Pooling, PoolingMode, Runner};
use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use crate::{
    Tokens,
    checkpoint::WeightsFiles,
    family::Family,
    head::{Step, StepSpec},
    image_encoder::ImageSpec,
    resnet::{ResNet, ResNetSpec},
    transformer::{Transformer, TransformerSpec},
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Architecture {
    Transformer(TransformerSpec),
    ResNet(ResNetSpec),
}

impl Architecture {
    pub fn width(&self) -> usize {
        match self {
            Self::Transformer(spec) => spec.width,
            Self::ResNet(spec) => spec.width(),
        }
    }
}

/// All that a processor needs to load a network. It names local files only.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NetworkSpec {
    pub(crate) architecture: Architecture,
    pub(crate) image: Option<ImageSpec>,
    pub(crate) weights: WeightsFiles,
    pub(crate) head: Vec<StepSpec>,
    pub pooling: Vec<PoolingMode>,
    pub dimensions: usize,
    /// Of one input.
    pub max_tokens: usize,
    /// For the check at load, short to long. The last also serves for warming up.
    pub samples: Vec<Tokens>,
    /// More of them, for bringing layers to 8 bits.
    pub(crate) varied_samples: Vec<Tokens>,
}

impl NetworkSpec {
    /// Its rounding errors are far larger than other families', and vary far more from text to text.
    pub(crate) fn is_modern_bert(&self) -> bool {
        matches!(&self.architecture, Architecture::Transformer(layers) if layers.family == Family::ModernBert)
    }

    /// Whether its weights are still on disk as they were read, so that a processor can load them.
    pub fn can_be_loaded(&self) -> bool {
        self.weights.open().is_ok()
    }

    pub fn weight_bytes(&self, backend: &Backend) -> u64 {
        let head: u64 = self.head.iter().map(StepSpec::own_parameters).sum();
        self.weights.parameters * backend.bytes_per_weight() + head * backend.after_pooling().bytes_per_weight()
    }

    /// The working memory that a batch takes for each of its tokens.
    pub fn bytes_per_token(&self, backend: &Backend) -> u64 {
        let values = match &self.architecture {
            Architecture::Transformer(spec) => spec.activations_per_token(),
            Architecture::ResNet(spec) => self.image.as_ref().map_or(0, |image| spec.activations_per_row(image)),
        };
        values as u64 * backend.bytes_per_activation()
    }

    /// The working memory for the longest input.
    pub fn least_working_bytes(&self, backend: &Backend) -> u64 {
        self.max_tokens as u64 * self.bytes_per_token(backend)
    }
}

pub struct Network {
    backend: Backend,
    runner: Runner,
    layers: Layers,
}

enum Body {
    Transformer(Box<Transformer>),
    ResNet(Box<ResNet>),
}

struct Layers {
    body: Body,
    pooling: Pooling,
    head: Vec<Step>,
}

impl Network {
    pub fn load(spec: &NetworkSpec, backend: Backend) -> Result<Self> {
        let checkpoint = spec.weights.open()?;
        let (mut head, mut width) = (Vec::new(), spec.architecture.width() * spec.pooling.len());
        for step in &spec.head {
            head.push(Step::load(step, width, &checkpoint, &backend.after_pooling())?);
            width = step.output_width(width)?;
        }
        let body = match &spec.architecture {
            Architecture::Transformer(layers) => {
                Body::Transformer(Transformer::load(layers, spec, checkpoint, &backend)?.into())
            }
            Architecture::ResNet(layers) => {
                let image = spec.image.as_ref().context("a ResNet takes images")?;
                Body::ResNet(ResNet::load(layers, image, &checkpoint.under("resnet."), &backend)?.into())
            }
        };
        let layers = Layers { body, pooling: Pooling::new(&backend, &spec.pooling)?, head };
        Ok(Self { runner: Runner::new(&backend, spec.dimensions)?, backend, layers })
    }

    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    pub fn runner(&self) -> &Runner {
        &self.runner
    }

    /// The layers that may go to 8 bits.
    pub(crate) fn packed_linears(&mut self) -> Vec<&mut PackedLinear> {
        match &mut self.layers.body {
            Body::Transformer(body) => body.packed_linears(),
            Body::ResNet(_) => Vec::new(),
        }
    }

    pub fn start(&mut self, texts: &[Tokens]) -> candle_core::Result<Flight> {
        self.runner.start(texts, |batch| self.layers.forward(batch))
    }

    pub fn embed(&mut self, texts: &[Tokens]) -> candle_core::Result<Vec<Vec<f32>>> {
        self.start(texts)?.finish()
    }
}

impl Layers {
    fn forward(&self, batch: &Batch) -> candle_core::Result<Tensor> {
        let pooled = match &self.body {
            Body::Transformer(body) => body.forward(batch, &self.pooling)?,
            Body::ResNet(body) => self.pooling.forward(&body.forward(batch)?, batch)?,
        };
        self.head.iter().try_fold(pooled, |x, step| step.forward(&x))
    }
}

//! Tokens in, vectors out: the encoder, its pooling and its head.

use anyhow::Result;
use batchd_kernels::{Backend, Pooling, PoolingMode, Sequences};
use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use crate::{
    Tokens,
    bert::{Bert, BertConfig},
    checkpoint::WeightsFile,
    head::{Step, StepSpec},
};

/// All that a processor needs to load a network. It names local files only.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NetworkSpec {
    pub(crate) config: BertConfig,
    pub(crate) weights: WeightsFile,
    pub(crate) head: Vec<StepSpec>,
    pub pooling: Vec<PoolingMode>,
    /// Real text for the check at load, short to long. The last, a paragraph, also serves for warming up.
    pub samples: Vec<Tokens>,
}

pub struct Network {
    backend: Backend,
    encoder: Bert,
    pooling: Pooling,
    head: Vec<Step>,
}

impl Network {
    pub fn load(spec: &NetworkSpec, backend: Backend) -> Result<Self> {
        Ok(Self {
            encoder: Bert::load(&spec.config, &spec.weights.open()?, &backend)?,
            pooling: Pooling::new(&backend, &spec.pooling),
            head: spec.head.iter().map(|step| Step::load(step, &backend)).collect::<Result<_>>()?,
            backend,
        })
    }

    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    pub fn embed(&self, texts: &[Tokens]) -> Result<Vec<Vec<f32>>> {
        Ok(self.backend.run_in_groups(texts, |text| text.ids.len(), |group| self.forward(group))?)
    }

    fn forward(&self, texts: &[Tokens]) -> candle_core::Result<Vec<Vec<f32>>> {
        let sequences = Sequences::from_lengths(texts.iter().map(|text| text.ids.len()))?;
        let ids = Tensor::from_iter(texts.iter().flat_map(|text| &text.ids).copied(), self.backend.device())?;
        let skipped: Vec<usize> = texts.iter().map(|text| text.not_pooled).collect();
        let pooled = self.pooling.forward(&self.encoder.forward(&ids, &sequences)?, &sequences, &skipped)?;
        self.head.iter().try_fold(pooled, |x, step| step.forward(&x))?.to_vec2()
    }
}

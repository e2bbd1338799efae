//! Reducing each sequence's rows to one vector.

use std::{fmt, ops::Range};

use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

use crate::{Backend, Sequences, cpu};

/// Spelt as sentence-transformers spells them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolingMode {
    Cls,
    Max,
    Mean,
    MeanSqrtLenTokens,
    /// Each token counts by its position, from 1.
    #[serde(rename = "weightedmean")]
    WeightedMean,
    #[serde(rename = "lasttoken")]
    LastToken,
}

impl fmt::Display for PoolingMode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a mode does with some neighbouring rows.
pub(crate) enum Reduction {
    Max(Range<usize>),
    WeightedSum { first_row: usize, weights: Vec<f32> },
}

impl PoolingMode {
    fn reduction(self, sequence: Range<usize>, skipped: usize) -> Reduction {
        let rows = sequence.start + skipped.min(sequence.len() - 1)..sequence.end;
        let count = rows.len() as f32;
        let (first_row, weights) = match self {
            Self::Max => return Reduction::Max(rows),
            Self::Cls => (rows.start, vec![1.0]),
            Self::LastToken => (rows.end - 1, vec![1.0]),
            Self::Mean => (rows.start, vec![1.0 / count; rows.len()]),
            Self::MeanSqrtLenTokens => (rows.start, vec![1.0 / count.sqrt(); rows.len()]),
            Self::WeightedMean => {
                let positions = rows.clone().map(|row| row - sequence.start + 1);
                let total = positions.clone().sum::<usize>() as f32;
                (rows.start, positions.map(|position| position as f32 / total).collect())
            }
        };
        Reduction::WeightedSum { first_row, weights }
    }
}

pub struct Pooling {
    backend: Backend,
    modes: Vec<PoolingMode>,
}

impl Pooling {
    pub fn new(backend: &Backend, modes: &[PoolingMode]) -> Self {
        Self { backend: backend.clone(), modes: modes.to_vec() }
    }

    /// One row for each sequence, with the modes' vectors side by side. The first `skipped[i]` tokens of sequence `i`
    /// are left out, though never its last.
    pub fn forward(&self, hidden: &Tensor, sequences: &Sequences, skipped: &[usize]) -> Result<Tensor> {
        let reductions: Vec<_> = std::iter::zip(sequences.iter(), skipped)
            .flat_map(|(rows, &skipped)| self.modes.iter().map(move |mode| mode.reduction(rows.clone(), skipped)))
            .collect();
        let reduce = |reduction: &Reduction| match reduction {
            Reduction::Max(rows) => hidden.narrow(0, rows.start, rows.len())?.max_keepdim(0),
            Reduction::WeightedSum { first_row, weights } => {
                let rows = hidden.narrow(0, *first_row, weights.len())?;
                Tensor::from_slice(weights, (1, weights.len()), hidden.device())?.matmul(&rows)
            }
        };
        let pooled = match self.backend {
            Backend::Cpu(cpu) => cpu::reduce(cpu, hidden, &reductions)?,
            _ => Tensor::cat(&reductions.iter().map(reduce).collect::<Result<Vec<_>>>()?, 0)?,
        };
        pooled.reshape((sequences.count(), ()))
    }
}

//! Adding the residual stream and normalising each row.

use candle_core::{Result, Tensor};

use crate::{Backend, Weight, cpu};

pub struct LayerNorm(Form);

enum Form {
    Plain { scale: Tensor, bias: Tensor, epsilon: f32 },
    Cpu(cpu::RowNorm),
}

impl LayerNorm {
    pub fn new(backend: &Backend, scale: &Weight, bias: &Weight, epsilon: f32) -> Result<Self> {
        let (scale, bias) = (scale.read()?.to_device(backend.device())?, bias.read()?.to_device(backend.device())?);
        Ok(Self(match *backend {
            Backend::Cpu(cpu) => {
                Form::Cpu(cpu::RowNorm { cpu, scale: scale.to_vec1()?, bias: bias.to_vec1()?, epsilon })
            }
            _ => Form::Plain { scale, bias, epsilon },
        }))
    }

    pub fn add_and_normalize(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Form::Cpu(norm) => norm.add_and_normalize(x, residual),
            // The fused form takes the variance as E[x²] - mean², which loses digits that a reference needs.
            Form::Plain { scale, bias, epsilon } => {
                candle_nn::ops::layer_norm_slow(&(x + residual)?, scale, bias, *epsilon)
            }
        }
    }
}

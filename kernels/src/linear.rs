//! `activation(x · weightᵀ + bias + residual)`.

use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

use crate::{
    Backend, Weight, cpu,
    weight::{PlainMatrix, matrix_dims},
};

/// `cuda/linear.cu` has these in the same order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activation {
    Identity,
    /// The exact form, by the error function.
    Gelu,
    GeluTanh,
    Relu,
    Silu,
    Sigmoid,
    Tanh,
}

pub struct Linear {
    form: Form,
    activation: Activation,
}

enum Form {
    Plain {
        weights: Vec<PlainMatrix>,
        bias: Tensor,
    },
    Cpu(Box<cpu::PackedLinear>),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::FusedLinear),
}

impl Linear {
    /// Each part is an `[outputs, inputs]` weight and its bias. The outputs of several parts lie side by side, so that
    /// layers with one input, such as query, key and value, make one product.
    pub fn new(backend: &Backend, parts: &[(Weight, Option<Weight>)], activation: Activation) -> Result<Self> {
        let mut biases = Vec::new();
        for (weight, bias) in parts {
            let (outputs, _) = matrix_dims(weight)?;
            biases.extend(match bias {
                Some(bias) => bias.read()?.reshape(outputs)?.to_vec1::<f32>()?,
                None => vec![0.0; outputs],
            });
        }
        let weights: Vec<_> = parts.iter().map(|(weight, _)| weight).collect();
        let form = match backend {
            Backend::Cpu(cpu) => Form::Cpu(cpu::PackedLinear::new(*cpu, &weights, biases)?.into()),
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) => Form::Cuda(crate::cuda::FusedLinear::new(cuda, &weights, biases, activation)?),
            _ => Form::Plain {
                weights: weights.iter().map(|weight| PlainMatrix::new(backend, weight)).collect::<Result<_>>()?,
                bias: Tensor::new(biases, backend.device())?,
            },
        };
        Ok(Self { form, activation })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_onto(x, None)
    }

    pub(crate) fn packed(&self) -> Option<(&cpu::PackedLinear, Activation)> {
        if let Form::Cpu(packed) = &self.form { Some((packed, self.activation)) } else { None }
    }

    pub fn packed_mut(&mut self) -> Option<&mut cpu::PackedLinear> {
        if let Form::Cpu(packed) = &mut self.form { Some(packed) } else { None }
    }

    pub fn forward_onto(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        match &self.form {
            Form::Cpu(packed) => packed.forward(x, None, residual, self.activation),
            #[cfg(feature = "cuda")]
            Form::Cuda(fused) => fused.forward(x, residual),
            Form::Plain { weights, bias } => {
                let parts: Result<Vec<_>> = weights.iter().map(|weight| x.matmul(&weight.whole()?.t()?)).collect();
                let sums = Tensor::cat(&parts?, 1)?.broadcast_add(bias)?;
                activate(residual.map_or(Ok(sums.clone()), |residual| sums + residual)?, self.activation)
            }
        }
    }
}

pub(crate) fn activate(x: Tensor, activation: Activation) -> Result<Tensor> {
    match activation {
        Activation::Identity => Ok(x),
        Activation::Gelu => x.gelu_erf(),
        Activation::GeluTanh => x.gelu(),
        Activation::Relu => x.relu(),
        Activation::Silu => x.silu(),
        Activation::Sigmoid => candle_nn::ops::sigmoid(&x),
        Activation::Tanh => x.tanh(),
    }
}

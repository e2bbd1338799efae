//! The operations that models are written in.
//!
//! Each has a plain candle form, which runs on any device and is the reference, and a tuned CPU form. A [`Backend`]
//! picks between them when the weights are loaded. Activations are `[tokens, width]` f32 tensors that hold their
//! [`Sequences`] end to end, with no padding.

mod attention;
mod backend;
mod cpu;
mod embedding;
mod linear;
mod norm;
mod pooling;
mod sequences;
mod weight;

pub use attention::Attention;
pub use backend::Backend;
pub use cpu::{Cpu, InstructionSet, Products};
pub use embedding::Embedding;
pub use linear::{Activation, Linear};
pub use norm::LayerNorm;
pub use pooling::{Pooling, PoolingMode};
pub use sequences::Sequences;
pub use weight::{StoredTensor, Weight};

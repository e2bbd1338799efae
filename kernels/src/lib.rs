//! The operations that models are written in.
//!
//! Each has a plain candle form, which runs on any device and is the reference, a tuned CPU form, and with the `cuda`
//! feature a tuned CUDA form. A [`Backend`] picks between them when the weights are loaded. Activations are
//! `[tokens, width]` tensors that hold the texts of a [`Batch`] end to end, with no padding between them. An image
//! is a row for each of its places, from left to right and then down, with a column for each channel.

mod attention;
mod backend;
mod batch;
mod convolution;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod embedding;
mod gate;
mod linear;
mod norm;
mod pixels;
mod pooling;
mod rotary;
mod runner;
mod weight;

pub use attention::{Attention, Pattern};
pub use backend::Backend;
pub use batch::{Batch, Tokens};
pub use convolution::{Convolution, MaxPool, Window};
pub use cpu::{Cpu, InstructionSet, PackedLinear, Products};
pub use embedding::Embedding;
pub use gate::Gate;
pub use linear::{Activation, Linear};
pub use norm::{Centre, LayerNorm, UnitLength};
pub use pixels::Pixels;
pub use pooling::{Pooling, PoolingMode};
pub use rotary::{Angles, Heads, Rotary};
pub use runner::{Flight, Runner};
pub use weight::{StoredTensor, Weight};

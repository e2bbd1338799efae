//! The built-in models: finding their files, turning text and images into inputs, and running the network.
//!
//! The daemon reads a model's files into a [`Model`], keeps its [`Encoder`], and hands its [`NetworkSpec`] to each
//! processor, which loads a [`Network`] from it.

mod check;
mod checkpoint;
mod config;
mod family;
mod head;
mod hub;
mod image_encoder;
mod image_file;
mod int8;
mod labels;
mod model;
mod modules;
mod network;
mod patches;
mod repository;
mod resnet;
mod sample_text;
mod shortcut;
mod text_encoder;
mod tokenizer;
mod transformer;
mod weights;

pub use batchd_kernels::{InstructionSet, PoolingMode, Tokens};
pub use check::{CheckedNetwork, Precision};
pub use image_encoder::ImageEncoder;
pub use image_file::ImageError;
pub use labels::Labels;
pub use model::{Encoder, Model, Prompts, Reading, Task};
pub use network::{Network, NetworkSpec};
pub use repository::{Repository, Source};
pub use sample_text::SAMPLE_TEXTS;
pub use text_encoder::{Encoded, Part, Prompt, Side, TextEncoder};

//! The one transformer that every family is.

use anyhow::Result;
use batchd_kernels::{
    Activation, Angles, Attention, Backend, Batch, Centre, Embedding, Gate, Heads, LayerNorm, Linear, PackedLinear,
    Pattern, Pooling, PoolingMode, Rotary, Weight,
};
use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use crate::{
    NetworkSpec,
    checkpoint::Checkpoint,
    family::{Family, Names},
    patches::Patches,
    weights::{self, Part},
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TransformerSpec {
    pub family: Family,
    pub width: usize,
    pub heads: usize,
    pub shared_heads: usize,
    pub head_size: usize,
    pub wide: usize,
    pub is_gated: bool,
    pub activation: Activation,
    pub epsilon: f32,
    /// The rows of each table, where the family has it.
    pub words: usize,
    pub positions: usize,
    pub types: usize,
    /// The token after whose number positions begin, and which itself takes none.
    pub padding: Option<u32>,
    pub patch_size: Option<usize>,
    pub layers: Vec<LayerSpec>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LayerSpec {
    /// The base of its rotary positions.
    pub theta: Option<f32>,
    /// How many places a token sees on either side, if not all.
    pub reach: Option<usize>,
}

impl TransformerSpec {
    pub fn names(&self) -> Names {
        self.family.names(self.is_gated)
    }

    /// The most that a forward pass holds at once for each token.
    pub fn activations_per_token(&self) -> usize {
        let turned = if self.names().positions.is_none() { 3 * self.heads * self.head_size } else { 0 };
        let patch = self.patch_size.map_or(0, |size| 6 * size * size);
        3 * self.width
            + 4 * self.heads * self.head_size
            + self.wide * if self.is_gated { 3 } else { 1 }
            + turned
            + patch
    }
}

pub struct Transformer {
    start: Start,
    first_norm: Option<LayerNorm>,
    layers: Vec<Layer>,
    last_norm: Option<LayerNorm>,
    /// Where pooling takes one row of each text, the last layer works on those rows alone once they have attended.
    pools_early: bool,
}

enum Start {
    Tokens { words: Embedding, types: Option<Embedding>, positions: Option<Embedding> },
    Patches(Box<Patches>),
}

struct Layer {
    qkv: Linear,
    rotary: Option<Rotary>,
    attention: Attention,
    mixed: Linear,
    up: Linear,
    gate: Option<Gate>,
    down: Linear,
    /// Of attention, and of the feed-forward block.
    norms: [Option<LayerNorm>; 2],
}

struct Loader<'a> {
    spec: &'a TransformerSpec,
    names: Names,
    checkpoint: &'a Checkpoint,
    backend: &'a Backend,
    /// By base.
    angles: Vec<(f32, Angles)>,
    bias: Vec<Vec<f32>>,
}

impl Loader<'_> {
    fn table(&self, name: &str, rows: usize) -> Result<Embedding> {
        Ok(Embedding::new(self.backend, &self.checkpoint.weight(&format!("{name}.weight"), &[rows, self.spec.width])?)?)
    }

    fn norm(&self, name: &str) -> Result<LayerNorm> {
        let centre = if self.spec.family == Family::Qwen3 { Centre::Zero } else { Centre::Mean };
        self.checkpoint.norm(self.backend, name, self.spec.width, self.spec.epsilon, centre)
    }

    /// MPNet's bias by distance: exact up to 8 places, and beyond that in buckets of growing size up to 128.
    fn bias_by_distance(&self) -> Result<Vec<Vec<f32>>> {
        let table = self.checkpoint.weight("encoder.relative_attention_bias.weight", &[32, self.spec.heads])?.read()?;
        let bucket = |distance: i32| {
            let places = distance.unsigned_abs() as usize;
            let bucket = if places < 8 { places } else { (places * places / 64).ilog2().min(7) as usize + 8 };
            bucket + if distance > 0 { 16 } else { 0 }
        };
        Ok(table
            .t()?
            .to_vec2::<f32>()?
            .iter()
            .map(|head| (-128..=128).map(|distance| head[bucket(distance)]).collect())
            .collect())
    }

    fn layer(&self, index: usize, LayerSpec { theta, reach }: &LayerSpec) -> Result<Layer> {
        let (Self { spec, names, checkpoint, backend, .. }, named) =
            (self, |name: &str| format!("{}.{index}.{name}", self.names.layers));
        let (width, heads) =
            (spec.width, Heads { queries: spec.heads, shared: spec.shared_heads, size: spec.head_size });
        // One name for several parts means that they are stored together.
        let side_by_side = |parts: &[&str], widths: &[usize], activation| -> Result<Linear> {
            let widths = if parts.len() == 1 { &[widths.iter().sum()] } else { widths };
            let parts =
                parts.iter().zip(widths).map(|(name, &outputs)| checkpoint.linear(&named(name), width, outputs));
            Ok(Linear::new(backend, &parts.collect::<Result<Vec<_>>>()?, activation)?)
        };
        let back_to_width = |block: usize, name, inputs| -> Result<Linear> {
            let mut part: Part = checkpoint.linear(&named(name), inputs, width)?;
            if let Some(scales) = names.layer_scales {
                part = weights::scaled(part, checkpoint.weight(&named(scales[block]), &[width])?.read()?)?;
            }
            Ok(Linear::new(backend, &[part], Activation::Identity)?)
        };
        let head_norms = names.head_norms.map(|norms| -> Result<([Weight; 2], f32)> {
            let [query, key] = norms.map(|name| checkpoint.weight(&format!("{}.weight", named(name)), &[heads.size]));
            Ok(([query?, key?], spec.epsilon))
        });
        let (angles, head_norms) =
            (self.angles.iter().find(|(base, _)| Some(*base) == *theta), head_norms.transpose()?);
        let before = reach.unwrap_or(Pattern::FAR).min(Pattern::FAR);
        let pattern =
            Pattern { before, after: if spec.family == Family::Qwen3 { 0 } else { before }, bias: self.bias.clone() };
        // ModernBERT's embeddings have just been normalised.
        let has_first_norm = (spec.family, index) != (Family::ModernBert, 0);
        Ok(Layer {
            qkv: side_by_side(
                names.qkv,
                &[heads.queries, heads.shared, heads.shared].map(|count| count * heads.size),
                Activation::Identity,
            )?,
            rotary: angles.map(|(_, angles)| Rotary::new(backend, heads, angles, head_norms)).transpose()?,
            attention: Attention::new(backend, heads.queries, heads.size, pattern)?,
            mixed: back_to_width(0, names.mixed, heads.queries * heads.size)?,
            up: match spec.is_gated {
                true => side_by_side(names.up, &[spec.wide; 2], Activation::Identity)?,
                false => side_by_side(names.up, &[spec.wide], spec.activation)?,
            },
            gate: spec.is_gated.then(|| Gate::new(backend, spec.activation)).transpose()?,
            down: back_to_width(1, names.down, spec.wide)?,
            norms: [
                has_first_norm.then(|| self.norm(&named(names.norms[0]))).transpose()?,
                Some(self.norm(&named(names.norms[1]))?),
            ],
        })
    }
}

impl Transformer {
    pub fn load(
        spec: &TransformerSpec,
        network: &NetworkSpec,
        checkpoint: Checkpoint,
        backend: &Backend,
    ) -> Result<Self> {
        let names = spec.names();
        let checkpoint = &checkpoint.under(names.root);
        let mut loader = Loader { spec, names, checkpoint, backend, angles: Vec::new(), bias: Vec::new() };
        for theta in spec.layers.iter().filter_map(|layer| layer.theta) {
            if loader.angles.iter().all(|(base, _)| *base != theta) {
                loader.angles.push((theta, Angles::new(backend, network.max_tokens, spec.head_size, theta)?));
            }
        }
        if spec.family == Family::MpNet {
            loader.bias = loader.bias_by_distance()?;
        }
        let start = match &network.image {
            Some(image) => Start::Patches(Patches::load(spec, image, checkpoint, backend)?.into()),
            None => Start::Tokens {
                words: loader.table(names.first, spec.words)?,
                types: names.types.map(|name| loader.table(name, spec.types)).transpose()?,
                positions: names.positions.map(|name| loader.table(name, spec.positions)).transpose()?,
            },
        };
        Ok(Self {
            start,
            first_norm: names.first_norm.map(|name| loader.norm(name)).transpose()?,
            layers: spec
                .layers
                .iter()
                .enumerate()
                .map(|(index, layer)| loader.layer(index, layer))
                .collect::<Result<_>>()?,
            last_norm: names.last_norm.map(|name| loader.norm(name)).transpose()?,
            // On a GPU, pooled rows have another format than the layers.
            pools_early: !spec.layers.is_empty()
                && matches!(
                    (backend, &network.pooling[..]),
                    (Backend::Cpu(_), [PoolingMode::Cls | PoolingMode::LastToken])
                ),
        })
    }

    /// Those of its layers, on the tuned CPU path.
    pub fn packed_linears(&mut self) -> Vec<&mut PackedLinear> {
        let linears = self.layers.iter_mut().flat_map(|Layer { qkv, mixed, up, down, .. }| [qkv, mixed, up, down]);
        linears.filter_map(Linear::packed_mut).collect()
    }

    /// One row for each text.
    pub fn forward(&self, batch: &Batch, pooling: &Pooling) -> candle_core::Result<Tensor> {
        let mut hidden = self.embed(batch)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let pooling = (self.pools_early && index + 1 == self.layers.len()).then_some(pooling);
            let keep = |rows: Tensor| pooling.map_or(Ok(rows.clone()), |pooling| pooling.forward(&rows, batch));
            hidden = match &self.last_norm {
                Some(_) => {
                    let attended = layer.attend(&normalize(&layer.norms[0], &hidden, None)?, batch)?;
                    layer.normalizing_before(&keep(attended)?, &keep(hidden)?)?
                }
                None => layer.normalizing_after(&keep(layer.attend(&hidden, batch)?)?, &keep(hidden)?)?,
            };
        }
        let hidden = normalize(&self.last_norm, &hidden, None)?;
        if self.pools_early { Ok(hidden) } else { pooling.forward(&hidden, batch) }
    }

    fn embed(&self, batch: &Batch) -> candle_core::Result<Tensor> {
        let (words, types, positions) = match &self.start {
            Start::Patches(patches) => return patches.forward(batch),
            Start::Tokens { words, types, positions } => (words.look_up(&batch.ids, None)?, types, positions),
        };
        let typed = types.as_ref().map_or(Ok(words.clone()), |types| types.look_up(&batch.types, Some(&words)))?;
        let positions = positions.as_ref().map(|positions| positions.look_up(&batch.positions, None)).transpose()?;
        normalize(&self.first_norm, &typed, positions.as_ref())
    }
}

/// Every family that has a residual to add has a norm to add it in.
fn normalize(norm: &Option<LayerNorm>, x: &Tensor, residual: Option<&Tensor>) -> candle_core::Result<Tensor> {
    norm.as_ref().map_or(Ok(x.clone()), |norm| norm.add_and_normalize(x, residual))
}

impl Layer {
    fn attend(&self, x: &Tensor, batch: &Batch) -> candle_core::Result<Tensor> {
        let mut qkv = self.qkv.forward(x)?;
        if let Some(rotary) = &self.rotary {
            qkv = rotary.forward(&qkv, batch)?;
        }
        self.attention.forward(&qkv, batch)
    }

    fn feed_forward(&self, x: &Tensor, residual: Option<&Tensor>) -> candle_core::Result<Tensor> {
        let mut wide = self.up.forward(x)?;
        if let Some(gate) = &self.gate {
            wide = gate.forward(&wide)?;
        }
        self.down.forward_onto(&wide, residual)
    }

    fn normalizing_before(&self, attended: &Tensor, input: &Tensor) -> candle_core::Result<Tensor> {
        let hidden = self.mixed.forward_onto(attended, Some(input))?;
        self.feed_forward(&normalize(&self.norms[1], &hidden, None)?, Some(&hidden))
    }

    fn normalizing_after(&self, attended: &Tensor, input: &Tensor) -> candle_core::Result<Tensor> {
        let hidden = normalize(&self.norms[0], &self.mixed.forward(attended)?, Some(input))?;
        normalize(&self.norms[1], &self.feed_forward(&hidden, None)?, Some(&hidden))
    }
}

//! Self-attention within each sequence of a packed batch.

use candle_core::{Result, Tensor};

use crate::{Backend, Sequences, cpu};

pub struct Attention {
    backend: Backend,
    heads: usize,
}

impl Attention {
    pub fn new(backend: &Backend, heads: usize) -> Self {
        Self { backend: backend.clone(), heads }
    }

    /// A row of `qkv` is a token's query, key and value side by side, each of them head after head.
    pub fn forward(&self, qkv: &Tensor, sequences: &Sequences) -> Result<Tensor> {
        let (tokens, width) = qkv.dims2()?;
        if tokens != sequences.tokens() || width == 0 || !width.is_multiple_of(3 * self.heads) {
            let (heads, expected) = (self.heads, sequences.tokens());
            candle_core::bail!("attention over {expected} tokens and {heads} heads got shape [{tokens}, {width}]");
        }
        if let Backend::Cpu(cpu) = self.backend {
            return cpu::attend(cpu, qkv, sequences, self.heads);
        }
        let attend = |rows: std::ops::Range<usize>| {
            let head_size = width / (3 * self.heads);
            let parts = qkv.narrow(0, rows.start, rows.len())?.reshape((rows.len(), 3, self.heads, head_size))?;
            let parts = parts.permute((1, 2, 0, 3))?.contiguous()?;
            let scores = (parts.get(0)?.matmul(&parts.get(1)?.t()?)? / (head_size as f64).sqrt())?;
            candle_nn::ops::softmax_last_dim(&scores)?.matmul(&parts.get(2)?)?.transpose(0, 1)?.flatten_from(1)
        };
        Tensor::cat(&sequences.iter().map(attend).collect::<Result<Vec<_>>>()?, 0)
    }
}

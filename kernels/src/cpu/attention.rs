//! Fused attention: scores, softmax and the weighted sum for a few queries at a time, in memory linear in the length.
//!
//! Scores are laid out `[key][query]`, with a query in each lane, so the softmax needs no sum across lanes.

use std::ops::Range;

use bytemuck::Zeroable;
use candle_core::{Result, Tensor};
use rayon::prelude::*;
use rten_simd::{
    Isa,
    ops::{BitOps, FloatOps, NumOps},
};

use super::{
    Cpu,
    buffer::{Aligned, CacheLine, Output},
    isa::{Machine, with_machine},
    math::exp2,
    op::{Argument, SliceOp},
    tile::{F32, Product, TILE_ROWS, row_tiles, store_first},
};
use crate::Sequences;

/// The width of both products. Two vectors keep a block's scores in L1 at common lengths.
const VECTORS: usize = 2;

/// The caller has checked that `qkv` is `[sequences.tokens(), 3 * heads * head_size]`.
pub fn attend(cpu: Cpu, qkv: &Tensor, sequences: &Sequences, heads: usize) -> Result<Tensor> {
    let width = qkv.dim(1)? / 3;
    let run = |qkv: Argument| {
        let qkv = qkv.values()?;
        let output = Output::new(sequences.tokens(), width);
        let longest = sequences.iter().map(|rows| rows.len()).max().unwrap_or(0);
        with_machine!(cpu, |machine| {
            let new_worker = || Worker::new(machine, qkv, width, width / heads, longest, &output);
            (0..sequences.count() * heads).into_par_iter().for_each_init(new_worker, |worker, task| {
                machine.run(
                    #[inline(always)]
                    || worker.attend(sequences.rows(task / heads), task % heads),
                );
            });
        });
        // SAFETY: the tasks cover every head of every sequence.
        Ok(unsafe { output.into_values() })
    };
    qkv.contiguous()?.apply_op1_no_bwd(&SliceOp { name: "attention", shape: (sequences.tokens(), width), run })
}

struct Worker<'a, M> {
    machine: M,
    qkv: &'a [f32],
    width: usize,
    head_size: usize,
    output: &'a Output,
    /// Keys, then values, as `[panel of the head][token][column]`; then queries as `[column][query]`; then scores.
    scratch: Aligned,
}

impl<'a, M: Machine> Worker<'a, M> {
    const BLOCK: usize = VECTORS * M::LANES;

    fn new(machine: M, qkv: &'a [f32], width: usize, head_size: usize, longest: usize, output: &'a Output) -> Self {
        let padded = head_size.next_multiple_of(Self::BLOCK);
        let scratch = Aligned::zeroed(2 * longest * padded + (padded + longest) * Self::BLOCK);
        Self { machine, qkv, width, head_size, output, scratch }
    }

    #[inline(always)]
    fn attend(&mut self, rows: Range<usize>, head: usize) {
        let (machine, head_size, length) = (self.machine, self.head_size, rows.len());
        let padded = head_size.next_multiple_of(Self::BLOCK);
        let (keys, rest) = self.scratch.split_at_mut(length * padded);
        let (values, rest) = rest.split_at_mut(length * padded);
        let (queries, scores) = rest.split_at_mut(padded * Self::BLOCK);
        let (qkv, width) = (self.qkv, self.width);
        let part =
            |token: usize, part| &qkv[((rows.start + token) * 3 + part) * width + head * head_size..][..head_size];

        for token in 0..length {
            copy(machine, part(token, 1), &mut keys[token * padded..]);
            for (panel, columns) in part(token, 2).chunks(Self::BLOCK).enumerate() {
                copy(machine, columns, &mut values[(panel * length + token) * Self::BLOCK..]);
            }
        }
        for first in (0..length).step_by(Self::BLOCK) {
            let count = Self::BLOCK.min(length - first);
            let block = Block { machine, head_size, length, count, lanes: count.next_multiple_of(M::LANES) };
            for query in 0..count {
                for (lanes, &value) in queries.chunks_exact_mut(block.lanes).zip(part(first + query, 0)) {
                    lanes[query] = value;
                }
            }
            block.score(keys, queries, scores);
            let shares = block.exponentiate(scores);
            // SAFETY: these rows and this head's columns are this task's alone, and lie inside the output.
            unsafe { block.mix(scores, &shares, values, self.output.at(rows.start + first, head * head_size), width) };
        }
    }
}

/// Copies `from` to the start of `to`, padding it with zeros to whole vectors.
#[inline(always)]
fn copy<M: Machine>(machine: M, from: &[f32], to: &mut [f32]) {
    let ops = machine.isa().f32();
    for (from, to) in from.chunks(M::LANES).zip(to.chunks_exact_mut(M::LANES)) {
        ops.store(if from.len() == M::LANES { ops.load(from) } else { ops.load_pad(from).0 }, to);
    }
}

/// `count` queries of one head. They fill `lanes` lanes; what the spare lanes compute is never read.
struct Block<M> {
    machine: M,
    head_size: usize,
    length: usize,
    count: usize,
    lanes: usize,
}

impl<M: Machine> Block<M> {
    #[inline(always)]
    fn score(&self, keys: &[f32], queries: &[f32], scores: &mut [f32]) {
        let row_stride = self.head_size.next_multiple_of(VECTORS * M::LANES);
        for tile in row_tiles(self.length) {
            let product = Product {
                left: &keys[tile.start * row_stride..],
                rows: tile.len(),
                row_stride,
                step_stride: 1,
                steps: self.head_size,
                panel: queries,
                vectors: if self.lanes > M::LANES { VECTORS } else { 1 },
                prefetch: None,
            };
            product.compute::<M, F32>(self.machine, &mut scores[tile.start * self.lanes..]);
        }
    }

    /// Turns scores into softmax weights that still lack a factor, and returns that factor for each query.
    #[inline(always)]
    fn exponentiate(&self, scores: &mut [f32]) -> [f32; VECTORS * 16] {
        let (isa, scores) = (self.machine.isa(), &mut scores[..self.length * self.lanes]);
        let ops = isa.f32();
        let scale = ops.splat(std::f32::consts::LOG2_E / (self.head_size as f32).sqrt());
        let mut shares = [0.0; VECTORS * 16];
        for lane in (0..self.lanes).step_by(M::LANES) {
            let mut largest = ops.splat(f32::MIN);
            for key in scores.chunks_exact(self.lanes) {
                largest = ops.max(largest, ops.load(&key[lane..]));
            }
            let mut total = ops.zero();
            for key in scores.chunks_exact_mut(self.lanes) {
                let weight = exp2(isa, ops.mul(ops.sub(ops.load(&key[lane..]), largest), scale));
                ops.store(weight, &mut key[lane..]);
                total = ops.add(total, weight);
            }
            ops.store(ops.reciprocal(total), &mut shares[lane..]);
        }
        shares
    }

    /// Writes each query's weighted sum of the values.
    ///
    /// # Safety
    /// `to` must be valid for `count` rows of `head_size` writes, `stride` apart.
    #[inline(always)]
    unsafe fn mix(&self, weights: &[f32], shares: &[f32], values: &[f32], to: *mut f32, stride: usize) {
        let (ops, width) = (self.machine.isa().f32(), VECTORS * M::LANES);
        let mut sums = [CacheLine::zeroed(); TILE_ROWS * VECTORS];
        let sums: &mut [f32] = bytemuck::cast_slice_mut(&mut sums);
        for (index, panel) in values.chunks_exact(self.length * width).enumerate() {
            for tile in row_tiles(self.count) {
                let product = Product {
                    left: &weights[tile.start..],
                    rows: tile.len(),
                    row_stride: 1,
                    step_stride: self.lanes,
                    steps: self.length,
                    panel,
                    vectors: VECTORS,
                    prefetch: None,
                };
                product.compute::<M, F32>(self.machine, sums);
                for (query, sums) in tile.zip(sums.chunks_exact(width)) {
                    for offset in [0, M::LANES] {
                        let mixed = ops.mul(ops.load(&sums[offset..]), ops.splat(shares[query]));
                        let column = index * width + offset;
                        let to = to.wrapping_add(query * stride + column);
                        // SAFETY: `query` is under `count`, and the store stops at the head's end.
                        unsafe { store_first(self.machine, mixed, to, self.head_size.saturating_sub(column)) };
                    }
                }
            }
        }
    }
}

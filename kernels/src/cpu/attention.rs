//! Fused attention: scores, softmax and the weighted sum for a few queries at a time, in memory linear in the length.
//!
//! Scores are laid out `[key][query]`, with a query in each lane, so the softmax needs no sum across lanes. At 16 bits,
//! the queries, the keys and the values of one head of one sequence each have one scale.

use std::{cell::RefCell, marker::PhantomData, ops::Range};

use bytemuck::Zeroable;
use candle_core::{Result, Tensor};
use rten_simd::{
    Isa, Simd,
    ops::{BitOps, FloatOps, IntOps, NumOps},
};

use super::{
    Cpu, Products,
    buffer::{Aligned, CacheLine, Output},
    crew,
    isa::{Floats, Machine, with_machine},
    math::{exp2, largest_lane},
    op::{Argument, SliceOp},
    quantize::{LONGEST_NORM, SMALLEST_UNIT},
    tile::{F32, Format, Int16, Product, TILE_ROWS, row_tiles, store_first},
};
use crate::{Pattern, batch::Sequence};

/// The width of both products. Two vectors keep a block's scores in L1 at common lengths.
const VECTORS: usize = 2;
/// At 16 bits, values are scaled up to this, and a query's weights until they add up to `WEIGHT_TOTAL`. With half a unit
/// of rounding for each key, their product stays within an i32.
const LARGEST_VALUE: f32 = 8191.0;
const WEIGHT_TOTAL: f32 = 260_000.0;
/// Over more keys than this, each weight would get too small a part of that total, so f32 is used.
const LONGEST_AT_16_BITS: usize = 1024;

trait Packing: Format {
    /// How many values a word holds.
    const VALUES: usize;

    /// A vector of words from the first [`Self::VALUES`] of `values`, which must be within the format's range.
    fn pack<M: Machine>(machine: M, values: [Floats<M>; 2]) -> Floats<M>;
}

impl Packing for F32 {
    const VALUES: usize = 1;

    #[inline(always)]
    fn pack<M: Machine>(_: M, values: [Floats<M>; 2]) -> Floats<M> {
        values[0]
    }
}

impl Packing for Int16 {
    const VALUES: usize = 2;

    #[inline(always)]
    fn pack<M: Machine>(machine: M, [low, high]: [Floats<M>; 2]) -> Floats<M> {
        let (ops, ints) = (machine.isa().f32(), machine.isa().i32());
        let low = ints.and(ops.to_int_round(low), ints.splat(0xffff));
        ints.or(low, ints.shift_left::<16>(ops.to_int_round(high))).reinterpret_cast()
    }
}

/// The caller has checked that `qkv` is `[tokens, 3 * heads * head_size]`.
pub fn attend(cpu: Cpu, qkv: &Tensor, sequences: &[Sequence], heads: usize, pattern: &Pattern) -> Result<Tensor> {
    let tokens = qkv.dim(0)?;
    let width = qkv.dim(1)? / 3;
    let run = |qkv: Argument| {
        let output = Output::new(tokens, width);
        let input = Input { qkv: qkv.values()?, width, head_size: width / heads, pattern };
        with_machine!(cpu, |machine| crew::for_each(sequences.len() * heads, |task| {
            let (rows, column) = (sequences[task / heads].rows.clone(), task % heads * input.head_size);
            let most_keys = rows.len().min(pattern.before + pattern.after + 1);
            match cpu.products() == Products::Int16 && most_keys <= LONGEST_AT_16_BITS {
                true => attend_head::<_, Int16>(machine, input, rows, column, &output),
                false => attend_head::<_, F32>(machine, input, rows, column, &output),
            }
        }));
        // SAFETY: the tasks cover every head of every sequence.
        Ok(unsafe { output.into_values() })
    };
    qkv.contiguous()?.apply_op1_no_bwd(&SliceOp { name: "attention", shape: (tokens, width), run })
}

#[derive(Clone, Copy)]
struct Input<'a> {
    qkv: &'a [f32],
    width: usize,
    head_size: usize,
    pattern: &'a Pattern,
}

fn attend_head<M: Machine, F: Packing>(machine: M, input: Input, rows: Range<usize>, column: usize, output: &Output) {
    let needed = Head::<M, F>::scratch_sizes(input.head_size, rows.len()).iter().sum();
    let (length, pattern) = (rows.len() as isize, input.pattern);
    let offset = |lead: isize| pattern.offset(column / input.head_size, -lead) * std::f32::consts::LOG2_E;
    let offsets = if pattern.is_full() {
        Vec::new()
    } else {
        (-length..length + Head::<M, F>::BLOCK as isize).map(offset).collect()
    };
    let head = Head::<M, F> { machine, input, rows, column, output, offsets, format: PhantomData };
    SCRATCH.with_borrow_mut(|scratch| {
        if scratch.len() < needed {
            *scratch = Aligned::zeroed(needed);
        }
        machine.run(
            #[inline(always)]
            || head.attend(scratch),
        );
    });
}

thread_local! {
    static SCRATCH: RefCell<Aligned> = RefCell::new(Aligned::zeroed(0));
}

/// One head of one sequence. Its rectangle of the output is its own.
struct Head<'a, M, F> {
    machine: M,
    input: Input<'a>,
    rows: Range<usize>,
    column: usize,
    output: &'a Output,
    /// The pattern, as powers of two, at the length plus a query's place less its key's. A full one has none.
    offsets: Vec<f32>,
    format: PhantomData<F>,
}

/// A head's keys as `[token][word]`, its values as `[panel][word of tokens][column]`, and the units of all three parts.
struct Packed<'a> {
    keys: &'a [f32],
    values: &'a [f32],
    units: [f32; 3],
}

#[expect(clippy::chunks_exact_to_as_chunks, reason = "an array's length cannot depend on `M`")]
impl<M: Machine, F: Packing> Head<'_, M, F> {
    const BLOCK: usize = VECTORS * M::LANES;

    /// The words in one query or key.
    #[inline(always)]
    fn words(head_size: usize) -> usize {
        head_size.next_multiple_of(F::VALUES * M::LANES) / F::VALUES
    }

    /// Of the queries, keys and values, of a block's transposed queries, and of its scores.
    #[inline(always)]
    fn scratch_sizes(head_size: usize, length: usize) -> [usize; 5] {
        let (words, steps) = (Self::words(head_size), length.div_ceil(F::VALUES));
        let values = steps * head_size.next_multiple_of(Self::BLOCK);
        [length * words, length * words, values, words * Self::BLOCK, steps * F::VALUES * Self::BLOCK]
    }

    /// Each token's query (0), key (1) or value (2).
    #[inline(always)]
    fn part(&self, part: usize) -> impl Iterator<Item = &[f32]> {
        let Input { qkv, width, head_size, .. } = self.input;
        let (tokens, start) =
            (&qkv[self.rows.start * 3 * width..self.rows.end * 3 * width], part * width + self.column);
        tokens.chunks_exact(3 * width).map(move |token| &token[start..start + head_size])
    }

    /// The vector at `offset` of a query, key or value. What lies past its end is zero.
    #[inline(always)]
    fn load(&self, from: &[f32], offset: usize) -> Floats<M> {
        let ops = self.machine.isa().f32();
        match from.get(offset..offset + M::LANES) {
            Some(whole) => ops.load(whole),
            None => ops.load_pad(from.get(offset..).unwrap_or_default()).0,
        }
    }

    /// What one step of the format is worth in a part. It is NaN if the part is not all finite.
    #[inline(always)]
    fn unit(&self, part: usize) -> f32 {
        if F::VALUES == 1 {
            return 1.0;
        }
        let ops = self.machine.isa().f32();
        let (mut largest, mut total) = (ops.zero(), ops.zero());
        for token in self.part(part) {
            for offset in (0..token.len()).step_by(M::LANES) {
                // The rows lie too far apart for the hardware to foresee the next head's.
                self.machine.prefetch(token.as_ptr().wrapping_add(token.len() + offset));
                let size = ops.abs(self.load(token, offset));
                (largest, total) = (ops.max(largest, size), ops.add(total, size));
            }
        }
        let limit = if part == 2 { LARGEST_VALUE } else { LONGEST_NORM / (self.input.head_size.max(2) as f32).sqrt() };
        let unit = (largest_lane(self.machine, largest) / limit).max(SMALLEST_UNIT);
        if ops.sum(total).is_finite() { unit } else { f32::NAN }
    }

    /// Queries and keys may pair their values in any way, so long as it is the same way.
    #[inline(always)]
    fn pack_rows(&self, part: usize, unit: f32, to: &mut [f32]) {
        let ops = self.machine.isa().f32();
        let scale = ops.splat(1.0 / unit);
        for (token, words) in self.part(part).zip(to.chunks_exact_mut(Self::words(self.input.head_size))) {
            for (index, to) in words.chunks_exact_mut(M::LANES).enumerate() {
                let offset = index * F::VALUES * M::LANES;
                let (low, high) = (self.load(token, offset), self.load(token, offset + M::LANES));
                ops.store(F::pack(self.machine, [ops.mul(low, scale), ops.mul(high, scale)]), to);
            }
        }
    }

    #[inline(always)]
    fn pack_values(&self, unit: f32, to: &mut [f32]) {
        let ops = self.machine.isa().f32();
        let scale = ops.splat(1.0 / unit);
        for (panel, to) in to.chunks_exact_mut(self.rows.len().div_ceil(F::VALUES) * Self::BLOCK).enumerate() {
            let mut tokens = self.part(2);
            for to in to.chunks_exact_mut(Self::BLOCK) {
                let first = tokens.next().unwrap_or_default();
                let second = if F::VALUES > 1 { tokens.next().unwrap_or_default() } else { first };
                for lane in [0, M::LANES] {
                    let offset = panel * Self::BLOCK + lane;
                    let (low, high) = (self.load(first, offset), self.load(second, offset));
                    ops.store(F::pack(self.machine, [ops.mul(low, scale), ops.mul(high, scale)]), &mut to[lane..]);
                }
            }
        }
    }

    #[inline(always)]
    fn attend(&self, scratch: &mut [f32]) {
        let (length, words) = (self.rows.len(), Self::words(self.input.head_size));
        let sizes = Self::scratch_sizes(self.input.head_size, length);
        let (queries, rest) = scratch.split_at_mut(sizes[0]);
        let (keys, rest) = rest.split_at_mut(sizes[1]);
        let (values, rest) = rest.split_at_mut(sizes[2]);
        let (transposed, scores) = rest.split_at_mut(sizes[3]);

        let mut units = [0.0; 3];
        for (part, to) in [&mut *queries, &mut *keys].into_iter().enumerate() {
            units[part] = self.unit(part);
            self.pack_rows(part, units[part], to);
        }
        units[2] = self.unit(2);
        self.pack_values(units[2], values);

        let packed = Packed { keys, values, units };
        for first in (0..length).step_by(Self::BLOCK) {
            let block = first..length.min(first + Self::BLOCK);
            let queries = &queries[block.start * words..block.end * words];
            match block.len() > M::LANES {
                true => self.attend_block::<VECTORS>(&packed, block, queries, transposed, scores),
                false => self.attend_block::<1>(&packed, block, queries, transposed, scores),
            }
        }
    }

    /// The queries fill `WIDE` vectors. What the spare lanes compute is never read.
    #[inline(always)]
    fn attend_block<const WIDE: usize>(
        &self,
        packed: &Packed,
        block: Range<usize>,
        queries: &[f32],
        transposed: &mut [f32],
        scores: &mut [f32],
    ) {
        let (length, words, lanes) = (self.rows.len(), Self::words(self.input.head_size), WIDE * M::LANES);
        if block.len() < lanes {
            // What was left here could read as subnormal numbers, which are slow.
            transposed.fill(0.0);
        }
        for (lane, query) in (0..lanes).zip(queries.chunks_exact(words)) {
            for (to, &word) in transposed.chunks_exact_mut(lanes).zip(query) {
                to[lane] = word;
            }
        }
        // The keys that any of these queries sees. They start on a whole word of values.
        let Pattern { before, after, .. } = *self.input.pattern;
        let keys = block.start.saturating_sub(before) / F::VALUES * F::VALUES..length.min(block.end + after);
        for tile in row_tiles(keys.len()) {
            let product = Product {
                left: &packed.keys[(keys.start + tile.start) * words..],
                rows: tile.len(),
                row_stride: words,
                step_stride: 1,
                steps: words,
                panel: transposed,
                origins: None,
                prefetch: None,
            };
            product.compute::<M, F, WIDE>(self.machine, &mut scores[tile.start * lanes..]);
        }
        let [query_unit, key_unit, value_unit] = packed.units;
        let mut scale = query_unit * key_unit * std::f32::consts::LOG2_E / (self.input.head_size as f32).sqrt();
        if !self.offsets.is_empty() {
            let (ops, to_powers) = (self.machine.isa().f32(), std::mem::replace(&mut scale, 1.0));
            for (key, scores) in keys.clone().zip(scores.chunks_exact_mut(lanes)) {
                let offsets = &self.offsets[length + block.start - key..][..lanes];
                for (scores, offsets) in scores.chunks_exact_mut(M::LANES).zip(offsets.chunks_exact(M::LANES)) {
                    ops.store(ops.mul_add(ops.load(scores), ops.splat(to_powers), ops.load(offsets)), scores);
                }
            }
        }
        let weights = &mut scores[..keys.len().next_multiple_of(F::VALUES) * lanes];
        let factors = self.softmax::<WIDE>(weights, keys.len(), scale, value_unit);
        self.mix(packed, block, keys, weights, lanes, &factors);
    }

    /// Turns scores into weights, as `[word of keys][query]`. Returns what each query's weighted sum is worth.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "counted loops unroll, which keeps the arrays in registers")]
    fn softmax<const WIDE: usize>(
        &self,
        scores: &mut [f32],
        keys: usize,
        scale: f32,
        value_unit: f32,
    ) -> [f32; VECTORS * 16] {
        let (isa, ops, lanes) = (self.machine.isa(), self.machine.isa().f32(), WIDE * M::LANES);
        let (scale, (real, padding)) = (ops.splat(scale), scores.split_at_mut(keys * lanes));
        padding.fill(0.0);

        let (mut largest, mut totals) = ([ops.splat(f32::MIN); WIDE], [ops.zero(); WIDE]);
        for key in real.chunks_exact(lanes) {
            for vector in 0..WIDE {
                largest[vector] = ops.max(largest[vector], ops.load(&key[vector * M::LANES..]));
            }
        }
        for key in real.chunks_exact_mut(lanes) {
            for vector in 0..WIDE {
                let place = &mut key[vector * M::LANES..];
                let weight = exp2(isa, ops.mul(ops.sub(ops.load(place), largest[vector]), scale));
                ops.store(weight, place);
                totals[vector] = ops.add(totals[vector], weight);
            }
        }

        let (mut stretches, mut factors) = ([ops.one(); WIDE], [0.0; VECTORS * 16]);
        for vector in 0..WIDE {
            if F::VALUES > 1 {
                stretches[vector] = ops.min(ops.div(ops.splat(WEIGHT_TOTAL), totals[vector]), ops.splat(32_766.0));
            }
            let factor = ops.div(ops.splat(value_unit), ops.mul(totals[vector], stretches[vector]));
            ops.store(factor, &mut factors[vector * M::LANES..]);
        }
        if F::VALUES > 1 {
            // Each word takes the place of the first of its two weights.
            for pair in scores.chunks_exact_mut(2 * lanes) {
                for vector in 0..WIDE {
                    let pair = &mut pair[vector * M::LANES..];
                    let [low, high] = [ops.load(pair), ops.load(&pair[lanes..])];
                    let stretched = [ops.mul(low, stretches[vector]), ops.mul(high, stretches[vector])];
                    ops.store(F::pack(self.machine, stretched), pair);
                }
            }
        }
        factors
    }

    /// Writes each query's weighted sum of the values.
    #[inline(always)]
    fn mix(
        &self,
        packed: &Packed,
        block: Range<usize>,
        keys: Range<usize>,
        weights: &[f32],
        lanes: usize,
        factors: &[f32],
    ) {
        let (ops, steps) = (self.machine.isa().f32(), self.rows.len().div_ceil(F::VALUES));
        let mut sums = [CacheLine::zeroed(); TILE_ROWS * VECTORS];
        let sums: &mut [f32] = bytemuck::cast_slice_mut(&mut sums);
        for (index, panel) in packed.values.chunks_exact(steps * Self::BLOCK).enumerate() {
            for tile in row_tiles(block.len()) {
                let product = Product {
                    left: &weights[tile.start..],
                    rows: tile.len(),
                    row_stride: 1,
                    step_stride: F::VALUES * lanes,
                    steps: keys.len().div_ceil(F::VALUES),
                    panel: &panel[keys.start / F::VALUES * Self::BLOCK..],
                    origins: None,
                    prefetch: None,
                };
                product.compute::<M, F, VECTORS>(self.machine, sums);
                for (query, sums) in tile.zip(sums.chunks_exact(Self::BLOCK)) {
                    for offset in [0, M::LANES] {
                        let mixed = ops.mul(ops.load(&sums[offset..]), ops.splat(factors[query]));
                        let column = index * Self::BLOCK + offset;
                        let to = self.output.at(self.rows.start + block.start + query, self.column + column);
                        // SAFETY: the row is this sequence's, and the store stops at the end of this head.
                        unsafe { store_first(self.machine, mixed, to, self.input.head_size.saturating_sub(column)) };
                    }
                }
            }
        }
    }
}

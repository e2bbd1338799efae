//! Rounding rows to 8 bits.
//!
//! A few channels of a transformer are far larger than the rest, and would take a row's whole range. So each channel is
//! centred and scaled, and each block of a row is turned by a Hadamard matrix, which spreads what is left over all its
//! values. The weights get the inverse of all that, so only the rounding changes a product.

use std::mem::MaybeUninit;

use rten_simd::{
    Isa, Simd,
    ops::{BitOps, FloatOps, NarrowSaturate, NumOps},
};

use super::{
    isa::{Floats, Machine},
    math::largest_lane,
    quantize::{QuantizedRows, SMALLEST_UNIT},
};

const BLOCK: usize = 128;
/// Of a block, on the narrowest instruction set.
const MOST_VECTORS: usize = BLOCK / 4;
/// What is added to each value, since a product's left side is unsigned.
const ZERO: i32 = 128;

/// Sums over the rows that a layer has been given.
pub struct Moments {
    rows: usize,
    sums: Vec<[f64; 2]>,
}

impl Moments {
    pub fn new(width: usize) -> Self {
        Self { rows: 0, sums: vec![[0.0; 2]; width] }
    }

    pub fn add(&mut self, values: &[f32]) {
        for row in values.chunks_exact(self.sums.len()) {
            self.rows += 1;
            for ([sum, squares], &value) in self.sums.iter_mut().zip(row) {
                *sum += f64::from(value);
                *squares += f64::from(value).powi(2);
            }
        }
    }

    fn means_and_variances(&self) -> (Vec<f32>, Vec<f32>) {
        let of_channel = |sums: &[f64; 2]| {
            let [mean, square] = sums.map(|sum| sum / self.rows.max(1) as f64);
            (mean as f32, (square - mean * mean).max(0.0) as f32)
        };
        self.sums.iter().map(of_channel).unzip()
    }
}

/// `x * scale + offset` for each channel, and zeros up to a whole block.
pub struct Balance {
    scales: Vec<f32>,
    offsets: Vec<f32>,
    width: usize,
}

/// Adds a share of their mean to each, so that none is near zero.
fn lifted(values: Vec<f32>, share: f32) -> impl Iterator<Item = f32> {
    let floor = (share * values.iter().sum::<f32>() / values.len() as f32).max(SMALLEST_UNIT);
    values.into_iter().map(move |value| value + floor)
}

impl Balance {
    /// For a layer's inputs, and for its `weights`. The means that the first takes away are added to `bias`.
    ///
    /// Rounding errs by the product of both rows' lengths, which is least where a channel is as large in one as in the
    /// other.
    pub fn pair(inputs: &Moments, weights: &[f32], bias: &mut [f32]) -> [Self; 2] {
        let ((means, variances), width) = (inputs.means_and_variances(), inputs.sums.len());
        let mut squares = vec![0.0; width];
        for (row, bias) in weights.chunks_exact(width).zip(bias) {
            *bias += std::iter::zip(row, &means).map(|(weight, mean)| weight * mean).sum::<f32>();
            squares.iter_mut().zip(row).for_each(|(sum, weight)| *sum += weight * weight);
        }
        // Mixed signs keep a pattern in the channels from lining up with one of the matrix's.
        let mut signs = fastrand::Rng::with_seed(0);
        // A channel that the samples left quiet may be loud in other text.
        let scale =
            |(square, variance): (f32, f32)| (square / variance).powf(0.25) * if signs.bool() { 1.0 } else { -1.0 };
        let scales: Vec<f32> = lifted(squares, 1e-4).zip(lifted(variances, 0.5)).map(scale).collect();
        let offsets = std::iter::zip(&scales, means).map(|(scale, mean)| -scale * mean).collect();
        // Each turn lengthens a row by the root of the block's size.
        let inverse = scales.iter().map(|scale| 1.0 / (scale * BLOCK as f32)).collect();
        [(scales, offsets), (inverse, Vec::new())].map(|(mut scales, mut offsets): (Vec<f32>, Vec<f32>)| {
            scales.resize(width.next_multiple_of(BLOCK), 0.0);
            offsets.resize(scales.len(), 0.0);
            Self { scales, offsets, width }
        })
    }

    /// As unsigned bytes.
    pub fn activations<M: Machine>(&self, machine: M, values: &[f32]) -> QuantizedRows {
        thread_local! {
            static TURNED: std::cell::Cell<Vec<f32>> = const { std::cell::Cell::new(Vec::new()) };
        }
        QuantizedRows::from_fn(
            machine,
            (values.len() / self.width, self.scales.len() / 4),
            2 * self.width,
            false,
            #[inline(always)]
            |row, words| {
                let mut turned = TURNED.take();
                turned.resize(turned.len().max(self.scales.len()), 0.0);
                let unit = self.turn(machine, &values[row * self.width..][..self.width], &mut turned);
                round(machine, &turned, unit, words);
                TURNED.set(turned);
                unit
            },
        )
    }

    /// As signed bytes, with origins that take away what the activations' [`ZERO`] adds.
    pub fn weights<M: Machine>(&self, machine: M, values: &[f32]) -> QuantizedRows {
        let mut rows = self.activations(machine, values);
        for (row, origin) in rows.words.chunks_exact_mut(self.scales.len() / 4).zip(&mut rows.origins) {
            let bytes: &mut [i8] = bytemuck::cast_slice_mut(row);
            bytes.iter_mut().for_each(|byte| *byte ^= i8::MIN);
            *origin = -ZERO * bytes.iter().map(|&byte| i32::from(byte)).sum::<i32>();
        }
        rows
    }

    /// Gives the unit for the turned row. That is NaN if some value of the row is not finite.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "counted loops unroll, which keeps a block in registers")]
    fn turn<M: Machine>(&self, machine: M, row: &[f32], turned: &mut [f32]) -> f32 {
        let (ops, vectors) = (machine.isa().f32(), BLOCK / M::LANES);
        let (mut largest, mut total, mut padded) = ([ops.zero(); 2], ops.zero(), [0.0; BLOCK]);
        let factors = self.scales.as_chunks::<BLOCK>().0.iter().zip(self.offsets.as_chunks::<BLOCK>().0);
        for ((values, (scales, offsets)), turned) in
            row.chunks(BLOCK).zip(factors).zip(turned.as_chunks_mut::<BLOCK>().0)
        {
            let values: &[f32; BLOCK] = values.try_into().unwrap_or_else(|_| {
                padded[..values.len()].copy_from_slice(values);
                &padded
            });
            let mut block = [ops.zero(); MOST_VECTORS];
            for vector in 0..vectors {
                let at = vector * M::LANES;
                let x = ops.mul_add(ops.load(&values[at..]), ops.load(&scales[at..]), ops.load(&offsets[at..]));
                let x = mix_lanes::<M, 2>(machine, mix_lanes::<M, 1>(machine, x));
                block[vector] = mix_lanes::<M, 8>(machine, mix_lanes::<M, 4>(machine, x));
            }
            for stage in 0..vectors.ilog2() {
                for pair in 0..vectors / 2 {
                    let first = (pair >> stage << (stage + 1)) + pair % (1 << stage);
                    let (a, b) = (block[first], block[first + (1 << stage)]);
                    (block[first], block[first + (1 << stage)]) = (ops.add(a, b), ops.sub(a, b));
                }
            }
            // Each turned value holds some of every value of its block.
            total = ops.add(total, block[0]);
            for vector in 0..vectors {
                largest[vector % 2] = ops.max(largest[vector % 2], ops.abs(block[vector]));
                ops.store(block[vector], &mut turned[vector * M::LANES..]);
            }
        }
        let unit = (largest_lane(machine, ops.max(largest[0], largest[1])) / f32::from(i8::MAX)).max(SMALLEST_UNIT);
        if total.to_array()[0].is_finite() { unit } else { f32::NAN }
    }
}

/// The sum and the difference of each two lanes that are `DISTANCE` apart, if a vector has such.
#[inline(always)]
fn mix_lanes<M: Machine, const DISTANCE: usize>(machine: M, x: Floats<M>) -> Floats<M> {
    if DISTANCE >= M::LANES {
        return x;
    }
    let (ops, lanes) = (machine.isa().f32(), x.to_array());
    let (mut partners, mut signs) = ([0.0; 16], [0.0; 16]);
    for lane in 0..M::LANES {
        (partners[lane], signs[lane]) = (lanes[lane ^ DISTANCE], if lane & DISTANCE == 0 { 1.0 } else { -1.0 });
    }
    ops.mul_add(x, ops.load(&signs), ops.load(&partners))
}

#[inline(always)]
fn round<M: Machine>(machine: M, row: &[f32], unit: f32, words: &mut [MaybeUninit<f32>]) {
    let (ops, ints) = (machine.isa().f32(), machine.isa().i32());
    let (scale, zero) = (ops.splat(1.0 / unit), ops.splat(ZERO as f32));
    for (from, to) in row.chunks_exact(4 * M::LANES).zip(words.chunks_exact_mut(M::LANES)) {
        let mut rounded = [ints.zero(); 4];
        for (vector, rounded) in rounded.iter_mut().enumerate() {
            *rounded = ops.to_int_round(ops.mul_add(ops.load(&from[vector * M::LANES..]), scale, zero));
        }
        let (low, high) = (ints.narrow_saturate(rounded[0], rounded[1]), ints.narrow_saturate(rounded[2], rounded[3]));
        ops.store_uninit(machine.isa().i16().narrow_saturate(low, high).reinterpret_cast(), to);
    }
}

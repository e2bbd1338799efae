//! Rows of integers, and rounding them to 16 bits.

use std::mem::MaybeUninit;

use rten_simd::{
    Isa, Simd,
    ops::{BitOps, FloatOps, NarrowSaturate, NumOps},
};

use super::{
    buffer::Output,
    isa::Machine,
    math::{Fold, fold, largest_lane},
    tile::crossing_origin,
    windows::copy_window,
};
use crate::Window;

/// By Cauchy-Schwarz, two rows no longer than this have a product that fits in an i32. The limit is 46,340; the rest
/// is room for rounding, which lengthens a row of up to 400,000 values by less.
pub const LONGEST_NORM: f32 = 46_000.0;
/// Keeps the scale of an all-zero row finite.
pub const SMALLEST_UNIT: f32 = 1e-18;

/// How many words hold a row of `values` integers: whole cache lines, which every instruction set's vectors divide.
pub fn words_for(values: usize) -> usize {
    values.next_multiple_of(32) / 2
}

/// The ranges of a weight and of what it multiplies, whose sum must fit in 16 bits. They are the same on every machine,
/// so that crossing changes no result. Activations have the larger outliers.
pub const LARGEST_WEIGHT: f32 = 12_287.0;
pub const LARGEST_ACTIVATION: f32 = 20_480.0;

/// The finest unit for these values, of which no more than a length of `norm` meet in one product. It is not finite if
/// `norm` is not.
#[inline(always)]
fn unit_for<M: Machine>(machine: M, row: &[f32], norm: f32, range: f32) -> f32 {
    let largest = largest_lane(machine, fold(machine, row, Fold::LargestSize));
    let floor = (largest / range).max(SMALLEST_UNIT);
    if floor > norm / LONGEST_NORM { floor } else { norm / LONGEST_NORM }
}

/// Fills `words` with `row` as pairs of i16, and then zeros.
#[inline(always)]
fn round<M: Machine>(machine: M, row: &[f32], unit: f32, words: &mut [MaybeUninit<f32>]) {
    let (ops, ints) = (machine.isa().f32(), machine.isa().i32());
    assert_eq!(words.len(), words_for(row.len()));

    let scale = ops.splat(1.0 / unit);
    for (index, to) in words.chunks_exact_mut(M::LANES).enumerate() {
        let from = row.get(2 * index * M::LANES..).unwrap_or_default();
        let [low, high] = match from.len() >= 2 * M::LANES {
            true => ops.load_many::<2>(from),
            false => [ops.load_pad(from).0, ops.load_pad(from.get(M::LANES..).unwrap_or_default()).0],
        };
        let (low, high) = (ops.to_int_round(ops.mul(low, scale)), ops.to_int_round(ops.mul(high, scale)));
        ops.store_uninit(ints.narrow_saturate(low, high).reinterpret_cast(), to);
    }
}

/// Rows of integers, each in as many words, and the value of a unit in each.
pub struct QuantizedRows {
    pub words: Vec<f32>,
    pub units: Vec<f32>,
    /// What each row's sums start from.
    pub origins: Vec<i32>,
}

impl QuantizedRows {
    /// `write` fills a row's words, and gives its unit. It reads about `work` values for that.
    #[inline(always)]
    pub fn from_fn<M: Machine>(
        machine: M,
        (rows, stride): (usize, usize),
        work: usize,
        crosses: bool,
        write: impl Fn(usize, &mut [MaybeUninit<f32>]) -> f32 + Sync,
    ) -> Self {
        let (mut words, units, origins) = (Output::new(rows, stride), Output::new(rows, 1), Output::new(rows, 1));
        words.write_rows(
            machine,
            work,
            #[inline(always)]
            |row, words| {
                let unit = write(row, words);
                // SAFETY: `write` has filled the words, and each row is taken by one call.
                unsafe {
                    let origin = if crosses { crossing_origin(machine, words.assume_init_ref()) } else { 0 };
                    units.at(row, 0).write(unit);
                    origins.at(row, 0).cast::<i32>().write(origin);
                }
            },
        );
        // SAFETY: the calls wrote all three for every row.
        let [words, units, origins] = [words, units, origins].map(|output| unsafe { output.into_values() });
        Self { words, units, origins: bytemuck::cast_vec(origins) }
    }

    /// At 16 bits, with no value past `range`.
    pub fn new<M: Machine>(machine: M, values: &[f32], width: usize, range: f32, crosses: bool) -> Self {
        Self::from_fn(
            machine,
            (values.len() / width, words_for(width)),
            width,
            crosses,
            #[inline(always)]
            |row, words| {
                let row = &values[row * width..][..width];
                let norm = machine.isa().f32().sum(fold(machine, row, Fold::SumOfSquares)).sqrt();
                let unit = unit_for(machine, row, norm, range);
                round(machine, row, unit, words);
                unit
            },
        )
    }

    /// The windows of images, at 16 bits. Each image is rounded once, with one unit, and its windows are copied from that.
    pub fn of_windows<M: Machine>(machine: M, images: &[f32], window: &Window, crosses: bool) -> Self {
        let (values, channels) = (window.height * window.width * window.channels, window.channels);
        let Self { words: rounded, units, .. } = Self::from_fn(
            machine,
            (images.len() / values, words_for(values)),
            values,
            false,
            #[inline(always)]
            |index, words| {
                let (image, mut longest) = (&images[index * values..][..values], 0f32);
                for place in image.chunks_exact(channels) {
                    let squares = match channels < M::LANES {
                        true => place.iter().map(|value| value * value).sum(),
                        false => machine.isa().f32().sum(fold(machine, place, Fold::SumOfSquares)),
                    };
                    longest = if squares > longest || squares.is_nan() { squares } else { longest };
                }
                let unit = unit_for(machine, image, window.size as f32 * longest.sqrt(), LARGEST_ACTIVATION);
                round(machine, image, unit, words);
                unit
            },
        );
        let (rounded, rows): (&[i16], _) = (bytemuck::cast_slice(&rounded), window.rows());
        Self::from_fn(
            machine,
            (units.len() * rows, words_for(window.columns())),
            window.columns(),
            crosses,
            #[inline(always)]
            |row, to| {
                // SAFETY: a word is two i16, and neither needs to be initialised.
                let to = unsafe { std::slice::from_raw_parts_mut(to.as_mut_ptr().cast(), 2 * to.len()) };
                copy_window(window, &rounded[row / rows * 2 * words_for(values)..], row % rows, to);
                units[row / rows]
            },
        )
    }
}

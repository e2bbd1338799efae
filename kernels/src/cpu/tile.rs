//! The register tile behind every matrix product.
//!
//! It works on 32-bit words, typed as f32 whatever they hold. A [`Format`] says how two words multiply, and that is all
//! that differs between number formats.

use std::{array, hint::black_box};

use rten_simd::{
    Isa, Simd,
    ops::{BitOps, FloatOps, IntOps, NumOps, ToFloat},
};

use super::isa::{Floats, Machine};

pub const TILE_ROWS: usize = 6;

pub trait Format {
    /// How many values a word holds.
    const VALUES: usize;

    /// A vector of words from the first [`Self::VALUES`] of `values`, which must be within the format's range.
    fn pack<M: Machine>(machine: M, values: [Floats<M>; 2]) -> Floats<M>;

    fn accumulate<M: Machine>(machine: M, sums: Floats<M>, a: Floats<M>, b: Floats<M>) -> Floats<M>;

    fn to_float<M: Machine>(machine: M, sums: Floats<M>) -> Floats<M>;
}

/// One value in a word.
pub struct F32;

impl Format for F32 {
    const VALUES: usize = 1;

    #[inline(always)]
    fn pack<M: Machine>(_: M, values: [Floats<M>; 2]) -> Floats<M> {
        values[0]
    }

    #[inline(always)]
    fn accumulate<M: Machine>(machine: M, sums: Floats<M>, a: Floats<M>, b: Floats<M>) -> Floats<M> {
        machine.isa().f32().mul_add(a, b, sums)
    }

    #[inline(always)]
    fn to_float<M: Machine>(_: M, sums: Floats<M>) -> Floats<M> {
        sums
    }
}

/// Two values in a word.
pub struct Int16;

impl Format for Int16 {
    const VALUES: usize = 2;

    #[inline(always)]
    fn pack<M: Machine>(machine: M, [low, high]: [Floats<M>; 2]) -> Floats<M> {
        let (ops, ints) = (machine.isa().f32(), machine.isa().i32());
        let low = ints.and(ops.to_int_round(low), ints.splat(0xffff));
        ints.or(low, ints.shift_left::<16>(ops.to_int_round(high))).reinterpret_cast()
    }

    #[inline(always)]
    fn accumulate<M: Machine>(machine: M, sums: Floats<M>, a: Floats<M>, b: Floats<M>) -> Floats<M> {
        machine
            .add_pair_products(sums.reinterpret_cast(), a.reinterpret_cast(), b.reinterpret_cast())
            .reinterpret_cast()
    }

    #[inline(always)]
    fn to_float<M: Machine>(machine: M, sums: Floats<M>) -> Floats<M> {
        machine.isa().i32().to_float(sums.reinterpret_cast())
    }
}

/// `out[row][column] = Σ left[row * row_stride + step * step_stride] · panel[step][column]`, for up to [`TILE_ROWS`]
/// rows. The rows of `panel` and of `out` are one, two or four vectors wide.
pub struct Product<'a> {
    pub left: &'a [f32],
    pub rows: usize,
    pub row_stride: usize,
    pub step_stride: usize,
    pub steps: usize,
    pub panel: &'a [f32],
    pub vectors: usize,
    /// Memory to fetch for a later product: where to start, and how many words to move on at each step.
    pub prefetch: Option<(*const f32, usize)>,
}

impl Product<'_> {
    #[inline(always)]
    pub fn compute<M: Machine, F: Format>(&self, machine: M, out: &mut [f32]) {
        match self.vectors {
            1 => self.with_width::<M, F, 1>(machine, out),
            2 => self.with_width::<M, F, 2>(machine, out),
            4 => self.with_width::<M, F, 4>(machine, out),
            vectors => unreachable!("no tile is {vectors} vectors wide"),
        }
    }

    #[inline(always)]
    fn with_width<M: Machine, F: Format, const VECTORS: usize>(&self, machine: M, out: &mut [f32]) {
        match self.rows {
            1 => self.tile::<M, F, 1, VECTORS>(machine, out),
            2 => self.tile::<M, F, 2, VECTORS>(machine, out),
            3 => self.tile::<M, F, 3, VECTORS>(machine, out),
            4 => self.tile::<M, F, 4, VECTORS>(machine, out),
            5 => self.tile::<M, F, 5, VECTORS>(machine, out),
            6 => self.tile::<M, F, 6, VECTORS>(machine, out),
            rows => unreachable!("no tile is {rows} rows high"),
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "counted loops unroll, which keeps the sums in registers")]
    fn tile<M: Machine, F: Format, const ROWS: usize, const VECTORS: usize>(&self, machine: M, out: &mut [f32]) {
        let ops = machine.isa().f32();
        let width = VECTORS * M::LANES;
        assert!(self.steps > 0 && (ROWS - 1) * self.row_stride + (self.steps - 1) * self.step_stride < self.left.len());
        assert!(self.steps * width <= self.panel.len() && ROWS * width <= out.len());

        // Left in sight, the rows' addresses are worked out again at every step.
        let starts: [*const f32; ROWS] =
            black_box(array::from_fn(|row| self.left.as_ptr().wrapping_add(row * self.row_stride)));
        let mut sums = [[ops.zero(); VECTORS]; ROWS];
        for step in 0..self.steps {
            let mut right = [ops.zero(); VECTORS];
            for vector in 0..VECTORS {
                // SAFETY: the second assertion covers `steps` rows of the panel.
                right[vector] = unsafe { ops.load_ptr(self.panel.as_ptr().add(step * width + vector * M::LANES)) };
            }
            if let Some((ahead, pace)) = self.prefetch {
                machine.prefetch(ahead.wrapping_add(step * pace));
            }
            for row in 0..ROWS {
                // SAFETY: the first assertion covers the last row's last step.
                let word = unsafe { *starts[row].add(step * self.step_stride) };
                let left = ops.splat(word);
                for vector in 0..VECTORS {
                    sums[row][vector] = F::accumulate(machine, sums[row][vector], left, right[vector]);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                ops.store(F::to_float(machine, sums[row][vector]), &mut out[row * width + vector * M::LANES..]);
            }
        }
    }
}

/// Cuts `rows` into tiles of nearly equal height, since a low tile cannot keep the multipliers busy.
#[inline(always)]
pub fn row_tiles(rows: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let count = rows.div_ceil(TILE_ROWS).max(1);
    let (height, taller) = (rows / count, rows % count);
    let start = move |tile: usize| tile * height + tile.min(taller);
    (0..count).map(move |tile| start(tile)..start(tile + 1))
}

/// Stores the first `count` lanes of `values`, or all of them if there are fewer.
///
/// # Safety
/// `to` must be valid for that many writes.
#[inline(always)]
pub unsafe fn store_first<M: Machine>(machine: M, values: Floats<M>, to: *mut f32, count: usize) {
    let ops = machine.isa().f32();
    // SAFETY: neither store passes `count` values.
    unsafe {
        if count >= M::LANES {
            ops.store_ptr(values, to);
        } else {
            ops.store_ptr_mask(values, to, ops.first_n_mask(count));
        }
    }
}

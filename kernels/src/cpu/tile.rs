//! The register tile behind every matrix product.
//!
//! It works on 32-bit words, typed as f32 whatever they hold. A [`Format`] says how two words multiply, and that is all
//! that differs between number formats.

use std::{array, hint::black_box};

use rten_simd::{
    Isa, Simd,
    ops::{BitOps, NumOps, ToFloat},
};

use super::isa::{Floats, Machine};

pub const TILE_ROWS: usize = 6;

pub trait Format {
    /// Whether the words of each whole [`RUN`] are multiplied by Winograd's identity.
    const CROSSES: bool = false;

    fn accumulate<M: Machine>(machine: M, sums: Floats<M>, a: Floats<M>, b: Floats<M>) -> Floats<M>;

    #[inline(always)]
    fn to_float<M: Machine>(machine: M, sums: Floats<M>) -> Floats<M> {
        machine.isa().i32().to_float(sums.reinterpret_cast())
    }
}

pub struct F32;

impl Format for F32 {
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
///
/// Winograd's identity, `a₁b₁ + a₂b₂ = (a₁ + b₂)(a₂ + b₁) - a₁a₂ - b₁b₂`, trades a multiplication for two additions, since
/// the last two terms belong to a row or a column alone. With `CROSSES`, two words in three go that way, which keeps
/// two multipliers and two adders full. The sums wrap and come out exact, if `a + b` fits in 16 bits.
pub struct Int16<const CROSSES: bool = false>;

/// Words that are crossed together: the first third is multiplied plainly, and the second is crossed with the last.
pub const RUN: usize = 3 * THIRD;
pub const THIRD: usize = 16;

impl<const CROSSES: bool> Format for Int16<CROSSES> {
    const CROSSES: bool = CROSSES;

    #[inline(always)]
    fn accumulate<M: Machine>(machine: M, sums: Floats<M>, a: Floats<M>, b: Floats<M>) -> Floats<M> {
        machine
            .add_pair_products(sums.reinterpret_cast(), a.reinterpret_cast(), b.reinterpret_cast())
            .reinterpret_cast()
    }
}

/// Four values in a word: unsigned on the left, and signed in the panel.
pub struct Int8;

impl Format for Int8 {
    #[inline(always)]
    fn accumulate<M: Machine>(machine: M, sums: Floats<M>, a: Floats<M>, b: Floats<M>) -> Floats<M> {
        machine
            .add_quad_products(sums.reinterpret_cast(), a.reinterpret_cast(), b.reinterpret_cast())
            .reinterpret_cast()
    }
}

/// What a row's or a column's sums start from, to cancel the term that crossing its words adds.
#[inline(always)]
pub fn crossing_origin<M: Machine>(machine: M, words: &[f32]) -> i32 {
    let (ops, mut sums) = (machine.isa().f32(), machine.isa().f32().zero());
    for run in words.as_chunks::<RUN>().0 {
        for offset in (THIRD..2 * THIRD).step_by(M::LANES) {
            sums = Int16::<true>::accumulate(machine, sums, ops.load(&run[offset..]), ops.load(&run[offset + THIRD..]));
        }
    }
    sums.to_array().into_iter().fold(0, |origin: i32, sum| origin.wrapping_sub(sum.to_bits() as i32))
}

/// Where a panel that is crossed keeps a step, so that it is read from end to end.
pub fn crossed_place(step: usize, steps: usize) -> usize {
    let within = step % RUN;
    if step < steps / RUN * RUN { step - within + within % THIRD * 3 + within / THIRD } else { step }
}

/// `out[row][column] = Σ left[row * row_stride + step * step_stride] · panel[step][column]`, for up to [`TILE_ROWS`]
/// rows. The rows of `panel` and of `out` are one to four vectors wide.
pub struct Product<'a> {
    pub left: &'a [f32],
    pub rows: usize,
    pub row_stride: usize,
    pub step_stride: usize,
    pub steps: usize,
    pub panel: &'a [f32],
    /// For integers, what each row and each column add to their sums.
    pub origins: Option<(&'a [i32], &'a [i32])>,
    /// Memory to fetch for a later product: where to start, and how many words to move on at each step.
    pub prefetch: Option<(*const f32, usize)>,
}

#[allow(clippy::needless_range_loop, reason = "counted loops unroll, which keeps the sums in registers")]
impl Product<'_> {
    #[inline(always)]
    pub fn compute<M: Machine, F: Format, const VECTORS: usize>(&self, machine: M, out: &mut [f32]) {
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
    fn tile<M: Machine, F: Format, const ROWS: usize, const VECTORS: usize>(&self, machine: M, out: &mut [f32]) {
        let (ops, ints) = (machine.isa().f32(), machine.isa().i32());
        let width = VECTORS * M::LANES;
        assert!(self.steps > 0 && (ROWS - 1) * self.row_stride + (self.steps - 1) * self.step_stride < self.left.len());
        assert!(self.steps * width <= self.panel.len() && ROWS * width <= out.len());

        // Left in sight, the rows' addresses are worked out again at every step.
        let starts: [*const f32; ROWS] =
            black_box(array::from_fn(|row| self.left.as_ptr().wrapping_add(row * self.row_stride)));
        let mut sums = [[ops.zero(); VECTORS]; ROWS];
        if let Some((of_rows, of_columns)) = self.origins {
            let (of_rows, of_columns) = (&of_rows[..ROWS], &of_columns[..width]);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let origin = ints.add(ints.splat(of_rows[row]), ints.load(&of_columns[vector * M::LANES..]));
                    sums[row][vector] = origin.reinterpret_cast();
                }
            }
        }
        let crossed = if F::CROSSES { self.steps / RUN * RUN } else { 0 };
        // SAFETY: the assertions cover `steps` steps of each row and of the panel.
        unsafe {
            for run in 0..crossed / RUN {
                for index in 0..THIRD {
                    let (step, place) = (run * RUN + index, run * RUN + 3 * index);
                    self.add_plainly::<M, F, ROWS, VECTORS>(machine, &mut sums, &starts, step, place);
                    self.add_crossed::<M, F, ROWS, VECTORS>(machine, &mut sums, &starts, step + THIRD, place + 1);
                }
            }
            for step in crossed..self.steps {
                self.add_plainly::<M, F, ROWS, VECTORS>(machine, &mut sums, &starts, step, step);
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                ops.store(F::to_float(machine, sums[row][vector]), &mut out[row * width + vector * M::LANES..]);
            }
        }
    }

    /// # Safety
    /// The panel must have this place.
    #[inline(always)]
    unsafe fn right<M: Machine, const VECTORS: usize>(&self, machine: M, place: usize) -> [Floats<M>; VECTORS] {
        let ops = machine.isa().f32();
        let mut right = [ops.zero(); VECTORS];
        for vector in 0..VECTORS {
            // SAFETY: the caller vouches for it.
            right[vector] = unsafe { ops.load_ptr(self.panel.as_ptr().add((place * VECTORS + vector) * M::LANES)) };
        }
        right
    }

    /// # Safety
    /// Each row must have `step`, and the panel `place`.
    #[inline(always)]
    unsafe fn add_plainly<M: Machine, F: Format, const ROWS: usize, const VECTORS: usize>(
        &self,
        machine: M,
        sums: &mut [[Floats<M>; VECTORS]; ROWS],
        starts: &[*const f32; ROWS],
        step: usize,
        place: usize,
    ) {
        // SAFETY: the caller vouches for it.
        let right = unsafe { self.right::<M, VECTORS>(machine, place) };
        if let Some((ahead, pace)) = self.prefetch {
            machine.prefetch(ahead.wrapping_add(place * pace));
        }
        for row in 0..ROWS {
            // SAFETY: the caller vouches for it.
            let left = machine.isa().f32().splat(unsafe { *starts[row].add(step * self.step_stride) });
            for vector in 0..VECTORS {
                sums[row][vector] = F::accumulate(machine, sums[row][vector], left, right[vector]);
            }
        }
    }

    /// # Safety
    /// Each row must have `step` and a [`THIRD`] more, and the panel `place` and the next.
    #[inline(always)]
    unsafe fn add_crossed<M: Machine, F: Format, const ROWS: usize, const VECTORS: usize>(
        &self,
        machine: M,
        sums: &mut [[Floats<M>; VECTORS]; ROWS],
        starts: &[*const f32; ROWS],
        step: usize,
        place: usize,
    ) {
        let (ops, halves) = (machine.isa().f32(), machine.isa().i16());
        // SAFETY: the caller vouches for them.
        let (b1, b2) =
            unsafe { (self.right::<M, VECTORS>(machine, place), self.right::<M, VECTORS>(machine, place + 1)) };
        if let Some((ahead, pace)) = self.prefetch {
            machine.prefetch(ahead.wrapping_add(place * pace + pace / 2));
        }
        for row in 0..ROWS {
            // SAFETY: the caller vouches for them.
            let [a1, a2] = unsafe {
                [*starts[row].add(step * self.step_stride), *starts[row].add((step + THIRD) * self.step_stride)]
            };
            let (a1, a2) = (ops.splat(a1).reinterpret_cast(), ops.splat(a2).reinterpret_cast());
            for vector in 0..VECTORS {
                let first = halves.add(a1, b2[vector].reinterpret_cast()).reinterpret_cast();
                let second = halves.add(a2, b1[vector].reinterpret_cast()).reinterpret_cast();
                sums[row][vector] = F::accumulate(machine, sums[row][vector], first, second);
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

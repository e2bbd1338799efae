//! The two kinds of memory that the kernels write to.

use std::{
    mem::MaybeUninit,
    ops::{Deref, DerefMut},
};

use bytemuck::{Pod, Zeroable};

use super::{crew, isa::Machine};

const LINE_VALUES: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct CacheLine([f32; LINE_VALUES]);

/// Zeroed values that start on a cache line, so that no vector load straddles two.
pub struct Aligned(Vec<CacheLine>);

impl Aligned {
    pub fn zeroed(at_least: usize) -> Self {
        Self(vec![CacheLine::zeroed(); at_least.div_ceil(LINE_VALUES)])
    }
}

impl Deref for Aligned {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Aligned {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// An uninitialised matrix that several threads fill at once, each its own rectangles.
pub struct Output {
    values: Vec<f32>,
    start: *mut f32,
    rows: usize,
    columns: usize,
}

// SAFETY: the only access through `&self` is `at`, whose callers keep to rectangles of their own.
unsafe impl Sync for Output {}

impl Output {
    pub fn new(rows: usize, columns: usize) -> Self {
        let mut values = Vec::with_capacity(rows * columns);
        Self { start: values.as_mut_ptr(), values, rows, columns }
    }

    /// Where to write the value at `row` and `column`, and those to its right.
    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add(row * self.columns + column)
    }

    /// Hands each row to `write`, by its number. `work` is how many values `write` reads for one.
    pub fn write_rows<M: Machine>(
        &mut self,
        machine: M,
        work: usize,
        write: impl Fn(usize, &mut [MaybeUninit<f32>]) + Sync,
    ) {
        // Less than this is not worth another core's while.
        const TASK_VALUES: usize = 12 * 1024;
        let (output, task_rows) = (&*self, TASK_VALUES.div_ceil(work));
        crew::for_each(output.rows.div_ceil(task_rows), |task| {
            machine.run(
                #[inline(always)]
                || {
                    for row in task * task_rows..output.rows.min((task + 1) * task_rows) {
                        // SAFETY: the row is inside the matrix, and belongs to this task alone.
                        write(row, unsafe { std::slice::from_raw_parts_mut(output.at(row, 0).cast(), output.columns) });
                    }
                },
            );
        });
    }

    /// # Safety
    /// Every value must have been written.
    pub unsafe fn into_values(mut self) -> Vec<f32> {
        // SAFETY: `new` reserved this many, and the caller wrote them.
        unsafe { self.values.set_len(self.rows * self.columns) };
        self.values
    }
}

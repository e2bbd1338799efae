//! A matrix that was packed at load, and its product with rows.

use std::ops::Range;

use bytemuck::Zeroable;
use rten_simd::{
    Isa, SimdUnaryOp,
    ops::{BitOps, NumOps},
};

use super::{
    buffer::{Aligned, CacheLine, Output},
    crew,
    isa::Machine,
    math::with_activation,
    quantize::QuantizedRows,
    tile::{F32, Format, Int8, Int16, Product, TILE_ROWS, crossed_place, row_tiles, store_first},
};
use crate::Activation;

/// The input rows that meet every panel before the next rows do. They share L2 with a panel and its successor.
const BLOCK_WORDS: usize = 64 * 1024;

/// The [`Format`] of a matrix, and of the rows that it multiplies.
#[derive(Clone, Copy, PartialEq)]
pub enum Words {
    F32,
    Int16,
    CrossedInt16,
    Int8,
}

/// Rows of words, each with the value of a unit, and what its sums start from.
pub struct Rows<'a> {
    pub words: &'a [f32],
    pub units: &'a [f32],
    pub origins: &'a [i32],
}

impl QuantizedRows {
    pub fn rows(&self) -> Rows<'_> {
        Rows { words: &self.words, units: &self.units, origins: &self.origins }
    }
}

impl Rows<'_> {
    fn stride(&self) -> usize {
        self.words.len() / self.units.len()
    }
}

pub struct Panels {
    pub format: Words,
    /// The words of one output's weights.
    steps: usize,
    /// The outputs in a panel, which is as wide as a tile.
    width: usize,
    /// `[panel][step][column]`. The last is padded with zeros.
    words: Aligned,
    outputs: usize,
    /// For each output, padded like the panels.
    units: Vec<f32>,
    origins: Vec<i32>,
    bias: Vec<f32>,
}

impl Panels {
    /// With room for an output for each bias, which `push` fills.
    pub fn new<M: Machine>(_: M, format: Words, steps: usize, mut bias: Vec<f32>) -> Self {
        // Crossing needs registers for twice the operands. Three vectors are a little faster than two, if few lanes are padding.
        let vectors = match format {
            Words::CrossedInt16 if 25 * bias.len().next_multiple_of(3 * M::LANES) <= 26 * bias.len() => 3,
            Words::CrossedInt16 => 2,
            _ => M::TILE_VECTORS,
        };
        let width = vectors * M::LANES;
        let padded = bias.len().next_multiple_of(width);
        bias.resize(padded, 0.0);
        let (words, units, origins) = (Aligned::zeroed(padded * steps), vec![0.0; padded], vec![0; padded]);
        Self { format, steps, width, words, outputs: 0, units, origins, bias }
    }

    fn places(&self, output: usize) -> impl Iterator<Item = usize> + use<> {
        let Self { format, steps, width, .. } = *self;
        let first = output / width * steps * width + output % width;
        let place = move |step| if format == Words::CrossedInt16 { crossed_place(step, steps) } else { step };
        (0..steps).map(move |step| first + place(step) * width)
    }

    pub fn push(&mut self, weights: &Rows) {
        for (index, row) in weights.words.chunks(weights.stride()).enumerate() {
            self.places(self.outputs).zip(row).for_each(|(place, &word)| self.words[place] = word);
            (self.units[self.outputs], self.origins[self.outputs]) = (weights.units[index], weights.origins[index]);
            self.outputs += 1;
        }
    }

    pub fn bias(&self) -> &[f32] {
        &self.bias[..self.outputs]
    }

    /// The first `inputs` weights of each output, from 16 bits.
    pub fn unpack(&self, inputs: usize) -> Vec<f32> {
        let mut weights = Vec::with_capacity(self.outputs * inputs);
        for output in 0..self.outputs {
            let halves = self.places(output).flat_map(|place| bytemuck::cast::<_, [i16; 2]>(self.words[place]));
            weights.extend(halves.take(inputs).map(|value| f32::from(value) * self.units[output]));
        }
        weights
    }

    pub fn multiply<M: Machine>(
        &self,
        machine: M,
        input: &Rows,
        residual: Option<&[f32]>,
        activation: Activation,
    ) -> Vec<f32> {
        let (rows, panels) = (input.units.len(), self.units.len() / self.width);
        let blocks = (rows * self.steps).div_ceil(BLOCK_WORDS).max(1);
        let block_rows = rows.div_ceil(blocks).next_multiple_of(TILE_ROWS).max(TILE_ROWS);
        let output = Output::new(rows, self.outputs);
        crew::for_each(rows.div_ceil(block_rows) * panels, |task| {
            let first_row = task / panels * block_rows;
            let rows = first_row..rows.min(first_row + block_rows);
            let task = Task {
                matrix: self,
                machine,
                input,
                rows,
                panel: task % panels,
                residual,
                activation,
                output: &output,
            };
            match (self.format, self.width / M::LANES) {
                (Words::CrossedInt16, 3) => task.run::<Int16<true>, 3>(),
                (Words::CrossedInt16, _) => task.run::<Int16<true>, 2>(),
                (Words::Int16, _) => task.run_widest::<Int16>(),
                (Words::Int8, _) => task.run_widest::<Int8>(),
                (Words::F32, _) => task.run_widest::<F32>(),
            }
        });
        // SAFETY: the tasks cover every block of rows against every panel.
        unsafe { output.into_values() }
    }
}

/// One block of rows against one panel. No two tasks share a part of the output.
struct Task<'a, M> {
    matrix: &'a Panels,
    machine: M,
    input: &'a Rows<'a>,
    rows: Range<usize>,
    panel: usize,
    residual: Option<&'a [f32]>,
    activation: Activation,
    output: &'a Output,
}

impl<M: Machine> Task<'_, M> {
    fn run_widest<F: Format>(&self) {
        if M::TILE_VECTORS == 4 { self.run::<F, 4>() } else { self.run::<F, 2>() }
    }

    fn run<F: Format, const VECTORS: usize>(&self) {
        self.machine.run(
            #[inline(always)]
            || self.tiles::<F, VECTORS>(),
        );
    }

    #[inline(always)]
    fn tiles<F: Format, const VECTORS: usize>(&self) {
        let (steps, width, stride) = (self.matrix.steps, VECTORS * M::LANES, self.input.stride());
        let panel = &self.matrix.words[self.panel * steps * width..][..steps * width];
        let origins = &self.matrix.origins[self.panel * width..];
        let mut sums = [CacheLine::zeroed(); TILE_ROWS * 4];
        let sums: &mut [f32] = bytemuck::cast_slice_mut(&mut sums);
        // The tiles fetch the next panel between them, so that its first tile does not wait for memory.
        let pace = width.div_ceil(self.rows.len().div_ceil(TILE_ROWS)).min(if F::CROSSES { 10 } else { 16 });
        for (index, tile) in row_tiles(self.rows.len()).enumerate() {
            let rows = self.rows.start + tile.start..self.rows.start + tile.end;
            let product = Product {
                left: &self.input.words[rows.start * stride..],
                rows: rows.len(),
                row_stride: stride,
                step_stride: 1,
                steps,
                panel,
                origins: Some((&self.input.origins[rows.start..], origins)),
                prefetch: Some((panel.as_ptr().wrapping_add(steps * (width + index * pace)), pace)),
            };
            // These rows lie too far apart for the hardware to foresee.
            for start in self.residual.map(<[f32]>::as_ptr).into_iter().chain([self.output.at(0, 0).cast_const()]) {
                for row in rows.clone() {
                    let start = start.wrapping_add(row * self.matrix.outputs + self.panel * width);
                    (0..VECTORS).for_each(|vector| self.machine.prefetch(start.wrapping_add(vector * M::LANES)));
                }
            }
            product.compute::<M, F, VECTORS>(self.machine, sums);
            with_activation!(self.activation, |function| self.store::<VECTORS>(sums, rows, function));
        }
    }

    /// The epilogue: scales a tile's sums, adds the bias and the residual, activates and stores.
    #[inline(always)]
    fn store<const VECTORS: usize>(&self, sums: &[f32], rows: Range<usize>, activation: impl SimdUnaryOp<f32>) {
        let (matrix, isa) = (self.matrix, self.machine.isa());
        let (ops, width) = (isa.f32(), VECTORS * M::LANES);
        let first_column = self.panel * width;
        let (units, bias) = (&matrix.units[first_column..][..width], &matrix.bias[first_column..][..width]);
        let (columns, row_units) = (matrix.outputs - first_column, &self.input.units[rows.clone()]);
        for ((row, sums), &row_unit) in rows.zip(sums.chunks_exact(width)).zip(row_units) {
            let (row_unit, to) = (ops.splat(row_unit), self.output.at(row, first_column));
            let mut values = [ops.zero(); VECTORS];
            for (vector, values) in values.iter_mut().enumerate() {
                let scaled = ops.mul(ops.load(&sums[vector * M::LANES..]), ops.load(&units[vector * M::LANES..]));
                *values = ops.mul_add(scaled, row_unit, ops.load(&bias[vector * M::LANES..]));
            }
            if let Some(residual) = self.residual {
                let rest = &residual[row * matrix.outputs + first_column..][..columns];
                for (values, rest) in values.iter_mut().zip(rest.chunks(M::LANES)) {
                    *values =
                        ops.add(*values, if rest.len() == M::LANES { ops.load(rest) } else { ops.load_pad(rest).0 });
                }
            }
            for values in &mut values {
                *values = activation.eval(isa, *values);
            }
            for (vector, &values) in values.iter().enumerate() {
                let offset = vector * M::LANES;
                // SAFETY: the row and the panel are this task's, and no store passes the row's end.
                unsafe {
                    match columns >= width {
                        true => ops.store_ptr(values, to.add(offset)),
                        false => {
                            store_first(self.machine, values, to.wrapping_add(offset), columns.saturating_sub(offset))
                        }
                    }
                }
            }
        }
    }
}

//! An embedding table at 16 bits. The vocabulary is most of a small model's memory.

use candle_core::{Result, Tensor};

use super::{
    Cpu,
    isa::with_machine,
    op::{Argument, SliceOp},
    quantize::{QuantizedRows, words_for},
};
use crate::{Weight, weight::matrix_dims};

/// The table is read this many rows at a time, so that it is never in memory as f32.
const READ_ROWS: usize = 1024;

pub struct Int16Table {
    words: Vec<f32>,
    units: Vec<f32>,
    width: usize,
}

impl Int16Table {
    pub fn new(cpu: Cpu, table: &Weight) -> Result<Self> {
        let (count, width) = matrix_dims(table)?;
        let (mut words, mut units) = (Vec::with_capacity(count * words_for(width)), Vec::with_capacity(count));
        for first in (0..count).step_by(READ_ROWS) {
            let values = table.read_rows(first..count.min(first + READ_ROWS))?.flatten_all()?.to_vec1::<f32>()?;
            let part =
                with_machine!(cpu, |machine| QuantizedRows::new(machine, &values, width, i16::MAX.into(), false));
            words.extend(part.words);
            units.extend(part.units);
        }
        Ok(Self { words, units, width })
    }

    pub fn look_up(&self, ids: &Tensor) -> Result<Tensor> {
        let shape = (ids.dims1()?, self.width);
        let run = |ids: Argument| {
            let mut output = Vec::with_capacity(shape.0 * shape.1);
            for &id in ids.values::<u32>()? {
                let Some(unit) = self.units.get(id as usize) else {
                    candle_core::bail!("an ID is past the end of a table of {} rows", self.units.len());
                };
                let row: &[i16] = bytemuck::cast_slice(&self.words[id as usize * words_for(self.width)..]);
                output.extend(row[..self.width].iter().map(|&value| f32::from(value) * unit));
            }
            Ok(output)
        };
        ids.contiguous()?.apply_op1_no_bwd(&SliceOp { name: "look-up", shape, run })
    }
}

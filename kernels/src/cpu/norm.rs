//! The residual sum and layer normalisation, while each row is in L1.

use std::mem::MaybeUninit;

use candle_core::{Result, Tensor};
use rten_simd::{Isa, ops::NumOps};

use super::{
    Cpu,
    buffer::Output,
    isa::{Machine, with_machine},
    math::{Fold, fold},
    op::{Argument, SliceOp},
};

pub struct RowNorm {
    pub cpu: Cpu,
    pub scale: Vec<f32>,
    pub bias: Vec<f32>,
    pub epsilon: f32,
}

impl RowNorm {
    pub fn add_and_normalize(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        if residual.shape() != x.shape() || width != self.scale.len() || width != self.bias.len() {
            candle_core::bail!("a norm of width {} got {:?} and {:?}", self.scale.len(), x.shape(), residual.shape());
        }
        let run = |x: Argument, residual: Argument| {
            let (x, residual, mut output) = (x.values()?, residual.values()?, Output::new(rows, width));
            with_machine!(self.cpu, |machine| output.write_rows(
                machine,
                width,
                #[inline(always)]
                |row, to| self.row(machine, &x[row * width..][..width], &residual[row * width..][..width], to)
            ));
            // SAFETY: `row` wrote every row.
            Ok(unsafe { output.into_values() })
        };
        let op = SliceOp { name: "add-and-normalize", shape: (rows, width), run };
        x.contiguous()?.apply_op2_no_bwd(&residual.contiguous()?, &op)
    }

    #[inline(always)]
    fn row<M: Machine>(&self, machine: M, x: &[f32], residual: &[f32], to: &mut [MaybeUninit<f32>]) {
        for ((to, x), residual) in to.iter_mut().zip(x).zip(residual) {
            to.write(x + residual);
        }
        // SAFETY: the three rows are equally long, so the loop wrote all of `to`.
        let sums = unsafe { to.assume_init_mut() };
        let ops = machine.isa().f32();
        let mean = ops.sum(fold(machine, sums, Fold::Sum)) / sums.len() as f32;
        for x in &mut *sums {
            *x -= mean;
        }
        let variance = ops.sum(fold(machine, sums, Fold::SumOfSquares)) / sums.len() as f32;
        let factor = 1.0 / (variance + self.epsilon).sqrt();
        for ((x, scale), bias) in sums.iter_mut().zip(&self.scale).zip(&self.bias) {
            *x = *x * factor * scale + bias;
        }
    }
}

//! The residual sum and layer normalisation, while each row is in L1.

use std::mem::MaybeUninit;

use candle_core::{Result, Tensor};
use rayon::prelude::*;
use rten_simd::{Isa, ops::NumOps};

use super::{
    Cpu,
    isa::{Machine, with_machine},
    math::{Fold, fold},
    op::{Argument, SliceOp},
};

/// Fewer rows than this are not worth another core's while.
const TASK_ROWS: usize = 32;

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
            let mut output = Vec::with_capacity(rows * width);
            let rows_out = output.spare_capacity_mut()[..rows * width].par_chunks_exact_mut(width);
            let rows_in = x.values()?.par_chunks_exact(width).zip(residual.values()?.par_chunks_exact(width));
            with_machine!(self.cpu, |machine| {
                rows_out.zip(rows_in).with_min_len(TASK_ROWS).for_each(|(to, (x, residual))| {
                    machine.run(
                        #[inline(always)]
                        || self.row(machine, x, residual, to),
                    );
                });
            });
            // SAFETY: `row` wrote every row.
            unsafe { output.set_len(rows * width) };
            Ok(output)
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

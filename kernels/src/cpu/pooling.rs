//! Pooling, as loops that the compiler vectorises.

use candle_core::{Result, Tensor};

use super::{
    Cpu,
    isa::{Machine, with_machine},
    op::{Argument, SliceOp},
};
use crate::pooling::Reduction;

/// One output row for each reduction.
pub fn reduce(cpu: Cpu, hidden: &Tensor, reductions: &[Reduction]) -> Result<Tensor> {
    let (_, width) = hidden.dims2()?;
    let run = |hidden: Argument| {
        let hidden = hidden.values()?;
        let mut output = vec![0.0; reductions.len() * width];
        for (to, reduction) in output.chunks_exact_mut(width).zip(reductions) {
            with_machine!(cpu, |machine| machine.run(
                #[inline(always)]
                || reduce_one(hidden, reduction, to)
            ));
        }
        Ok(output)
    };
    hidden.contiguous()?.apply_op1_no_bwd(&SliceOp { name: "pool", shape: (reductions.len(), width), run })
}

#[inline(always)]
fn reduce_one(hidden: &[f32], reduction: &Reduction, to: &mut [f32]) {
    let width = to.len();
    match reduction {
        Reduction::Max(rows) => {
            to.copy_from_slice(&hidden[rows.start * width..][..width]);
            for row in hidden[rows.start * width..rows.end * width].chunks_exact(width) {
                for (most, &x) in to.iter_mut().zip(row) {
                    *most = if x > *most || x.is_nan() { x } else { *most };
                }
            }
        }
        Reduction::WeightedSum { first_row, weights } => {
            for (row, weight) in hidden[first_row * width..].chunks_exact(width).zip(weights) {
                for (sum, x) in to.iter_mut().zip(row) {
                    *sum += x * weight;
                }
            }
        }
    }
}

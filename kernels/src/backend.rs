//! The choice between the forms of the operations, and how each form likes a batch to be divided.

use std::fmt;

use candle_core::{Device, Result};

use crate::{Cpu, cpu::crew};

/// Enough rows to pay for streaming the weights, and few enough that a group's activations stay near its core.
const GROUP_TOKENS: usize = 256;

#[derive(Debug, Clone)]
pub enum Backend {
    /// Plain candle in f32 on the CPU, reading each matrix when it is used. Slow, and holds next to no memory.
    Reference,
    /// Plain candle in f32, with the weights on the device.
    Plain(Device),
    Cpu(Cpu),
}

impl Backend {
    pub fn device(&self) -> &Device {
        match self {
            Self::Plain(device) => device,
            Self::Reference | Self::Cpu(_) => &Device::Cpu,
        }
    }

    /// Runs `forward` on groups of neighbouring `items`, and returns its outputs in the items' order.
    pub fn run_in_groups<T: Sync, O: Send>(
        &self,
        items: &[T],
        tokens: impl Fn(&T) -> usize,
        forward: impl Fn(&[T]) -> Result<Vec<O>> + Sync,
    ) -> Result<Vec<O>> {
        let outputs: Result<Vec<_>> = match self {
            Self::Reference => return forward(items),
            // candle's products sum in an order that depends on the number of rows.
            Self::Plain(_) => items.chunks(1).map(&forward).collect(),
            // Each core takes its own sequences through the whole model, then helps with what is left of the others'.
            Self::Cpu(_) => crew::map(&groups(items, tokens), |group| forward(group)).into_iter().collect(),
        };
        Ok(outputs?.into_iter().flatten().collect())
    }
}

/// Cuts `items` into groups of about equal size, as many for one core as for another.
fn groups<T>(items: &[T], tokens: impl Fn(&T) -> usize) -> Vec<&[T]> {
    // Below this, waiting for the weights costs more than sharing each operation between the cores does.
    const FEWEST_TOKENS: usize = 48;
    let total: usize = items.iter().map(&tokens).sum();
    let balanced = total.div_ceil(GROUP_TOKENS).next_multiple_of(crew::threads());
    let count = balanced.min(total / FEWEST_TOKENS).max(1);

    let mut before = 0;
    let group_of = |item| {
        let middle = before + tokens(item) / 2;
        before += tokens(item);
        middle * count / total.max(1)
    };
    let numbers: Vec<usize> = items.iter().map(group_of).collect();
    let mut rest = items;
    numbers.chunk_by(|a, b| a == b).filter_map(|group| rest.split_off(..group.len())).collect()
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Reference | Self::Plain(_) => f.write_str("plain f32"),
            Self::Cpu(cpu) => write!(f, "{} {}", cpu.instruction_set(), cpu.products()),
        }
    }
}

//! The check at load: the fastest path that agrees with plain f32 is the one that serves.

use std::fmt;

use anyhow::{Context, Result, ensure};
use batchd_kernels::{Backend, Cpu, InstructionSet, Products};
use candle_core::Device;
use serde::{Deserialize, Serialize};

use crate::{Network, NetworkSpec};

/// The distance to the reference, over the reference's length. It means a cosine of 0.99995, which leaves texts that
/// were not sampled some room above 0.9999, and unlike a cosine it also notices a wrong length.
const LARGEST_ERROR: f32 = 0.01;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    /// The fastest format that passes the check.
    #[default]
    Auto,
    F32,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

pub struct CheckedNetwork {
    pub network: Network,
    /// Why each faster path was passed over.
    pub rejected: Vec<String>,
}

impl CheckedNetwork {
    pub fn load_on_cpu(spec: &NetworkSpec, precision: Precision, instruction_set: InstructionSet) -> Result<Self> {
        let expected = Network::load(spec, Backend::Reference)?.embed(&spec.samples)?;
        let finite = expected.iter().flatten().all(|value| value.is_finite());
        ensure!(finite, "its weights are damaged: ordinary text gives NaN or infinity, even in f32");

        // Without an instruction for pairs, 16-bit products are slower than f32.
        let narrow = precision == Precision::Auto && instruction_set != InstructionSet::Portable;
        let mut rejected = Vec::new();
        for products in narrow.then_some(Products::Int16).into_iter().chain([Products::F32]) {
            let cpu =
                Cpu::new(instruction_set, products).with_context(|| format!("this CPU lacks {instruction_set}"))?;
            let network = Network::load(spec, Backend::Cpu(cpu))?;
            let actual = network.embed(&spec.samples)?;
            let errors = std::iter::zip(&actual, &expected).map(|(actual, expected)| relative_error(actual, expected));
            let error = errors.max_by(f32::total_cmp).unwrap_or(0.0);
            if error <= LARGEST_ERROR {
                return Ok(Self { network, rejected });
            }
            rejected.push(format!("{} is {:.1}% away from plain f32", network.backend(), error * 100.0));
        }
        Ok(Self { network: Network::load(spec, Backend::Plain(Device::Cpu))?, rejected })
    }
}

/// Never negative, so that a NaN orders above every number.
fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let distance: f32 = std::iter::zip(actual, expected).map(|(a, e)| (a - e).powi(2)).sum();
    let length: f32 = expected.iter().map(|e| e.powi(2)).sum();
    (distance / length.max(f32::MIN_POSITIVE)).sqrt().abs()
}

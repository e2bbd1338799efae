//! The check at load: the fastest path that agrees with plain f32 is the one that serves.

use std::fmt;

use anyhow::{Result, bail, ensure};
use batchd_kernels::Backend;
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::{
    Network, NetworkSpec,
    head::StepSpec,
    int8::{self, Narrowed},
};

/// The distance to the reference, over the reference's length. It means a cosine of 0.99995, which leaves texts that
/// were not sampled some room above 0.9999, and unlike a cosine it also notices a wrong length.
const LARGEST_ERROR: f32 = 0.01;
/// The same for a cosine of 0.999, which is the promise for ModernBERT and for images.
const LARGEST_LOOSE_ERROR: f32 = 0.03;
/// Logits may be near zero, and count as at least this long. 1% of it moves a score by 0.005.
const LEAST_LOGITS: f32 = 2.0;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    /// The fastest format that passes the check.
    #[default]
    Auto,
    F32,
    /// 8 bits in the layers that bear it, on a CPU. Otherwise as `Auto`.
    Int8,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

pub struct CheckedNetwork {
    pub network: Network,
    /// The instruction set and the number format.
    pub path: String,
    /// Why each faster path was passed over.
    pub rejected: Vec<String>,
}

impl CheckedNetwork {
    /// Tries `backends` in order. `free_bytes` is asked before each, and none needs less memory than the one before.
    pub fn load(spec: &NetworkSpec, backends: Vec<Backend>, free_bytes: impl Fn() -> Result<u64>) -> Result<Self> {
        let (mut expected, mut rejected) = (Vec::new(), Vec::new());
        for backend in backends {
            let (weights, working) = (spec.weight_bytes(&backend), spec.least_working_bytes(&backend));
            let (path, free) = (backend.to_string(), free_bytes()?);
            if weights + working > free {
                let [weights, working, free] = [weights, working, free].map(ByteSize);
                rejected.push(format!(
                    "{path} needs {weights} for weights and {working} for a batch of {} tokens, and {free} is free",
                    spec.max_tokens
                ));
                break;
            }
            if expected.is_empty() {
                expected = Network::load(spec, Backend::Reference)?.embed(&spec.samples)?;
                let finite = expected.iter().flatten().all(|value| value.is_finite());
                ensure!(finite, "its weights are damaged: ordinary input gives NaN or infinity, even in f32");
            }
            match load_and_compare(spec, backend, &expected) {
                Ok(network) => {
                    rejected.extend(
                        network.runner().graphs().err().map(|why| format!("{path} runs without graphs: {why}")),
                    );
                    return Ok(Self { network, path, rejected });
                }
                Err(error) => rejected.push(format!("{path}: {error:#}")),
            }
        }
        bail!(rejected.join("; "))
    }

    pub fn narrow_to_int8(&mut self, spec: &NetworkSpec) {
        match int8::narrow(&mut self.network, spec) {
            Ok(Narrowed { layers, of }) => {
                if layers > 0 {
                    self.path = self.path.replace("int16", if layers < of { "int8+int16" } else { "int8" });
                }
                if layers < of {
                    self.rejected.push(format!(
                        "int8: {} of {of} linear layers stay at 16 bits, since 8 would change the answers",
                        of - layers
                    ));
                }
            }
            Err(error) => self.rejected.push(format!("int8: {error:#}")),
        }
    }
}

fn load_and_compare(spec: &NetworkSpec, backend: Backend, expected: &[Vec<f32>]) -> Result<Network> {
    let mut network = Network::load(spec, backend)?;
    let actual = network.embed(&spec.samples)?;
    compare(spec, actual.iter(), expected)?;
    // The graph that has just been recorded must also follow lengths other than those that it was recorded with.
    if network.runner().graphs() == Ok(1) {
        let reversed: Vec<_> = spec.samples.iter().rev().cloned().collect();
        compare(spec, network.embed(&reversed)?.iter().rev(), expected)?;
    }
    Ok(network)
}

fn least_length(spec: &NetworkSpec) -> f32 {
    if matches!(spec.head.last(), Some(StepSpec::Classifier { .. })) { LEAST_LOGITS } else { 0.0 }
}

pub(crate) fn errors<'a>(
    spec: &NetworkSpec,
    actual: impl Iterator<Item = &'a Vec<f32>>,
    expected: &[Vec<f32>],
) -> Vec<f32> {
    actual.zip(expected).map(|(actual, expected)| relative_error(actual, expected, least_length(spec))).collect()
}

fn compare<'a>(spec: &NetworkSpec, actual: impl Iterator<Item = &'a Vec<f32>>, expected: &[Vec<f32>]) -> Result<()> {
    let largest = if spec.image.is_some() || (spec.is_modern_bert() && least_length(spec) == 0.0) {
        LARGEST_LOOSE_ERROR
    } else {
        LARGEST_ERROR
    };
    let error = errors(spec, actual, expected).into_iter().max_by(f32::total_cmp).unwrap_or(0.0);
    ensure!(error.is_finite(), "ordinary input overflows it");
    ensure!(error <= largest, "it is {:.1}% away from plain f32", error * 100.0);
    Ok(())
}

/// Never negative, so that a NaN orders above every number.
fn relative_error(actual: &[f32], expected: &[f32], least_length: f32) -> f32 {
    let distance: f32 = std::iter::zip(actual, expected).map(|(a, e)| (a - e).powi(2)).sum();
    let length: f32 = expected.iter().map(|e| e.powi(2)).sum();
    (distance / length.max(least_length.powi(2)).max(f32::MIN_POSITIVE)).sqrt().abs()
}

//! Bringing a network from 16 bits to 8, in as many layers as keep its answers.

use anyhow::{Result, ensure};
use batchd_kernels::Backend;

use crate::{Network, NetworkSpec, check::errors};

/// The promise is a cosine of 0.999, which is an error of 0.045. The rest is room for texts that were not sampled.
const LARGEST_ERROR: f32 = 0.04;
/// Among a thousand texts, the worst errs over twice as much as the median sample.
const LARGEST_MEDIAN: f32 = 0.0175;
/// The layers are given back to 16 bits in this many steps.
const STEPS: usize = 24;

/// A model that needs more than one layer in this many at 16 bits is too sensitive for the samples to vouch for it.
const MOST_KEPT: usize = 2;

/// How many of a network's linear layers are at 8 bits, and how many it has.
pub struct Narrowed {
    pub layers: usize,
    pub of: usize,
}

/// The network has passed the check at load, so its own answers serve as the reference.
pub fn narrow(network: &mut Network, spec: &NetworkSpec) -> Result<Narrowed> {
    let can_narrow = matches!(network.backend(), Backend::Cpu(cpu) if cpu.gains_from_int8());
    ensure!(can_narrow, "it needs a CPU with VNNI, and a model that passes at 16 bits");
    let sizes: Vec<_> = network.packed_linears().iter().map(|linear| linear.weight_count()).collect();
    let (count, samples) = (sizes.len(), &spec.varied_samples);
    ensure!(!samples.is_empty(), "it is for text models");
    ensure!(
        !spec.is_modern_bert(),
        "ModernBERT stays at 16 bits, since at 8 a few texts go far off, too few for a check to meet"
    );

    network.packed_linears().into_iter().for_each(|linear| linear.watch_inputs());
    let one_by_one: candle_core::Result<Vec<_>> = samples.chunks(1).map(|sample| network.embed(sample)).collect();
    let expected = one_by_one?.concat();
    if expected.iter().flatten().any(|value| !value.is_finite()) {
        network.packed_linears().into_iter().for_each(|linear| linear.drop_unused_form());
        anyhow::bail!("a sample gives NaN or infinity");
    }
    network.packed_linears().into_iter().for_each(|linear| linear.make_int8());

    // The errors on the samples, with only those layers at 8 bits.
    let mut errors_with = |layers: &[usize]| {
        network
            .packed_linears()
            .into_iter()
            .enumerate()
            .for_each(|(layer, linear)| linear.use_int8(layers.contains(&layer)));
        anyhow::Ok(errors(spec, network.embed(samples)?.iter(), &expected))
    };
    let passes = |errors: Vec<f32>| {
        errors.iter().all(|&error| error <= LARGEST_ERROR)
            && 2 * errors.iter().filter(|&&error| error > LARGEST_MEDIAN).count() <= errors.len()
    };
    let mut layers: Vec<_> = (0..count).collect();
    if !passes(errors_with(&layers)?) {
        // The fourth power lets the worst samples decide. Each layer's error is weighed against the time that it saves.
        let harm = |&layer: &usize| {
            let powers: f32 = errors_with(&[layer])?.iter().map(|error| error.powi(4)).sum();
            Ok(powers.sqrt() / sizes[layer] as f32)
        };
        let harms: Vec<f32> = layers.iter().map(harm).collect::<Result<_>>()?;
        layers.sort_by(|&a, &b| harms[a].total_cmp(&harms[b]));
        loop {
            layers.truncate(layers.len().saturating_sub(count.div_ceil(STEPS)));
            if layers.len() < count - count / MOST_KEPT {
                layers.clear();
            }
            if passes(errors_with(&layers)?) {
                break;
            }
        }
    }
    network.packed_linears().into_iter().for_each(|linear| linear.drop_unused_form());
    Ok(Narrowed { layers: layers.len(), of: count })
}

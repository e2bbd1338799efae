//! The processor that runs on the CPU.

use std::time::Instant;

use anyhow::{Context, Result};
use batchd_core::{Finished, ModelId, child::DaemonLink, platform, telemetry};
use batchd_kernels::{Backend, Cpu, Flight, InstructionSet, Products};
use batchd_models::{Precision, Tokens};

use crate::{Assignment, Device, Models};

impl Device for InstructionSet {
    fn backends(&self, precision: Precision) -> Vec<Backend> {
        // Without an instruction for pairs, 16-bit products are slower than f32.
        let narrow = precision != Precision::F32 && *self != InstructionSet::Portable;
        let products = narrow.then_some(Products::Int16).into_iter().chain([Products::F32]);
        let tuned = products.filter_map(|products| Cpu::new(*self, products)).map(Backend::Cpu);
        tuned.chain([Backend::Plain(candle_core::Device::Cpu)]).collect()
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(telemetry::free_memory_bytes()?)
    }

    fn is_out_of_memory(&self, _: &candle_core::Error) -> Result<bool> {
        Ok(false)
    }
}

/// Serves until the daemon closes the link. `RAYON_NUM_THREADS` gives the number of compute threads.
pub fn run() -> Result<()> {
    platform::set_process_name(c"batchd-cpu")?;
    platform::allow_huge_pages(true);
    let mut link = DaemonLink::connect()?;
    let Some(assignment) = link.receive::<Assignment>().context("only the daemon can start a processor")? else {
        return Ok(());
    };
    let (mut models, loaded) = Models::load(assignment.instruction_set, assignment.models);
    link.send(&Ok::<_, String>(loaded))?;

    while let Some((model, texts)) = link.receive::<(ModelId, Vec<Tokens>)>()? {
        let started = Instant::now();
        let vectors = models.start(model, &texts).and_then(Flight::finish);
        let outputs = models.settle(model, &texts, vectors)?;
        link.send(&Finished { outputs, took: started.elapsed(), gpu_memory: None })?;
    }
    Ok(())
}

//! Starting the processor that holds the built-in models on the CPU.

use std::{env, os::unix::process::CommandExt, process::Command, sync::Arc};

use batchd_core::{ExecutorSpec, Item, ServedModel, child::ChildProcessor, platform};
use batchd_models::Tokens;
use batchd_processor::{Assignment, LoadedPath, ModelToLoad};
use parking_lot::Mutex;

use crate::{
    catalog::{Catalog, LoadedModel},
    config::{Config, Device},
};

/// No CPU gains from a larger batch.
const MAX_BATCH_TOKENS: u64 = 16_384;
/// The processor sees no other variable, so it inherits no secret.
const INHERITED: [&str; 2] = ["LD_LIBRARY_PATH", "RUST_BACKTRACE"];

/// By model, the path that the latest processor chose.
pub type Paths = Arc<Mutex<Vec<LoadedPath>>>;

pub fn executor(config: &Config, catalog: &Catalog, paths: Paths) -> ExecutorSpec<Tokens, Vec<f32>> {
    let device_ceiling = config.devices.get(&Device::Cpu).and_then(|device| device.max_batch_size);
    let served = |(model, loaded): (usize, &LoadedModel)| ServedModel {
        model,
        example: loaded
            .model
            .network
            .samples
            .last()
            .map(|text| Item { cost: text.ids.len() as u64, input: text.clone() }),
        max_items: device_ceiling.into_iter().chain(loaded.max_batch_size).min().map_or(usize::MAX, usize::from),
        max_cost: MAX_BATCH_TOKENS,
    };
    let to_load = |loaded: &LoadedModel| ModelToLoad {
        name: loaded.names.join(", "),
        network: loaded.model.network.clone(),
        precision: loaded.identity.precision,
    };
    let assignment =
        Assignment { instruction_set: config.cpu_instructions.0, models: catalog.loaded.iter().map(to_load).collect() };
    let threads = config.cpu_threads;

    ExecutorSpec {
        device: Device::Cpu.to_string(),
        models: catalog.loaded.iter().enumerate().map(served).collect(),
        launch: Box::new(move || {
            let mut command = Command::new(platform::own_executable()?);
            command.arg0("batchd").arg("processor").env_clear().env("RAYON_NUM_THREADS", threads.to_string());
            // candle's second pool spins after each use, on cores that the kernels need.
            command.env("CANDLE_NUM_THREADS", "1");
            command.envs(INHERITED.into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
            let (processor, loaded): (_, Vec<LoadedPath>) = ChildProcessor::spawn(command, &assignment)?;
            for (model, LoadedPath { path, rejected }) in assignment.models.iter().zip(&loaded) {
                for reason in rejected {
                    tracing::warn!(model = model.name, reason, "a faster path failed the check at load");
                }
                let pooling: Vec<_> = model.network.pooling.iter().map(ToString::to_string).collect();
                tracing::info!(model = model.name, device = %Device::Cpu, threads, path, pooling = pooling.join("+"), "loaded");
            }
            *paths.lock() = loaded;
            Ok(Box::new(processor))
        }),
    }
}

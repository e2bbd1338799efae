//! Placing the replicas of users' functions.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use batchd_core::DEFAULT_FUNCTION_BATCH;
use batchd_processor::gpus::FoundGpu;

use super::{Placer, Role, discovery, replica};
use crate::{
    catalog::Function,
    config::{Device, Use},
};

impl Placer<'_> {
    pub(super) fn place_functions(&mut self) -> Result<()> {
        let wants: Vec<_> = self.catalog.functions.iter().map(|function| &function.wants).collect();
        let gpus = match self.config.may_use_gpus(&wants).then(discovery::find_gpus_for_functions) {
            Some(found) if self.config.requires_a_gpu(&wants) => found.context("a GPU was asked for")?,
            found => found.and_then(Result::ok).unwrap_or_default(),
        };
        self.config.require_named_gpus(&wants, gpus.len())?;
        self.catalog.functions.iter().try_for_each(|function| self.place_replicas(function, &gpus))
    }

    fn place_replicas(&mut self, function: &Arc<Function>, gpus: &[FoundGpu]) -> Result<()> {
        let (config, wants) = (self.config, &function.wants);
        let mut devices: Vec<_> = (0..gpus.len()).map(Device::Cuda).collect();
        devices.retain(|&device| config.use_of(device, wants) == Use::Always);
        match config.use_of(Device::Cpu, wants) {
            Use::Always => devices.push(Device::Cpu),
            Use::Fallback if devices.is_empty() => devices.push(Device::Cpu),
            Use::Fallback | Use::Never => {}
        }
        ensure!(
            !devices.is_empty(),
            "cannot load the model {}: no visible device is one that it may use",
            function.name
        );

        let chose_devices = !wants.devices.is_empty() || !wants.labels.is_empty();
        let replicas =
            function.replicas.map_or(if chose_devices { devices.len() } else { 1 }, |count| count.get().into());
        for (index, &device) in devices.iter().cycle().take(replicas).enumerate() {
            let gpu = if let Device::Cuda(ordinal) = device { gpus.get(ordinal) } else { None };
            let own_ceiling = function.max_batch_size.map_or(DEFAULT_FUNCTION_BATCH, usize::from);
            let device_ceiling = config.devices.get(&device).and_then(|device| device.max_batch_size);
            let max_items = device_ceiling.map_or(own_ceiling, |ceiling| own_ceiling.min(ceiling.get()));
            let executor = replica::executor(
                function.clone(),
                index,
                device,
                gpu.map(|gpu| gpu.uuid.clone()),
                max_items,
                config.restart_wait,
            );
            let order = format!(
                "replica {:?}",
                (function.id, index, device, gpu.map(|gpu| &gpu.uuid), max_items, config.restart_wait)
            );
            self.keep_or_add(device, Role::Replica(index), order, executor)?;
            self.note(device, gpu.cloned(), None);
        }
        Ok(())
    }
}

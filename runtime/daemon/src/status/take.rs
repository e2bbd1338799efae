//! Reading the status off a node.

use batchd_core::{
    Code, Error, ProcessorId, ProcessorState, ProcessorStatus, nvml::GpuSample, platform, telemetry::Memory,
};
use batchd_processor::LoadedPath;
use serde_json::json;

use super::{
    Gpu, GpuMemory, Machine, Process, Processor, Results, RunningBatch, ShownDevice, Status, Store, Waiting, models,
};
use crate::{
    config::Device,
    devices::{DeviceRecord, Obstacle, Post, Role},
    history::seconds,
    ledger::Ledger,
    node::Node,
    store::Load,
};

impl Status {
    pub fn check_health(node: &Node, ledger: &dyn Ledger) -> Result<(), Error> {
        ledger.check_health()?;
        let Some(model) = node.runtime.first_unhealthy(node.catalog.ids()) else { return Ok(()) };
        let message = format!(
            "{} has no working processor; unless its devices are suspended, batchd is trying again",
            node.catalog.name_of(model)
        );
        Err(Error::new(Code::Unavailable, message))
    }

    pub fn take_with_fleet(node: &Node, ledger: &dyn Ledger) -> Self {
        Self { fleet: ledger.fleet(), ..Self::take(node, ledger) }
    }

    pub fn take(node: &Node, ledger: &dyn Ledger) -> Self {
        let (stored, status, placement) = (ledger.status(), node.runtime.status(), &node.placement);
        let sample = |record: &DeviceRecord| Some(node.gpu_watches[&record.gpu.as_ref()?.uuid].sample());
        let mut devices: Vec<_> =
            placement.devices.iter().map(|record| (record, sample(record).unwrap_or_default())).collect();

        let standby = placement.processors().find(|(_, post)| matches!(post.role, Role::Standby(_)));
        let is_taking_over = standby.is_some_and(|(id, _)| {
            !matches!(status.processors[id].state, ProcessorState::Standby | ProcessorState::Suspended)
        });
        let takeover = is_taking_over.then(|| Obstacle { reason: "a model has lost its last GPU".into(), cure: None });
        let cpu = DeviceRecord { device: Device::Cpu, labels: Vec::new(), gpu: None, unused: None };
        if is_taking_over && !devices.iter().any(|(record, _)| record.device == Device::Cpu) {
            devices.push((&cpu, GpuSample::default()));
        }
        let processors = placement.processors().filter_map(|(id, Post { device, role, .. })| {
            let status = &status.processors[id];
            let (_, sample) = devices.iter().find(|(record, _)| record.device == *device)?;
            (status.state != ProcessorState::Standby).then(|| processor(node, id, *device, role, sample, status))
        });
        let (queues, unstarted) =
            (models::queues(node, &status, &stored), stored.unstarted.values().copied().sum::<Load>());
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_s: node.started.elapsed().as_secs(),
            unhealthy: Self::check_health(node, ledger).err().map(|error| error.message),
            backlog_s: models::longest_backlog_s(&queues, &status),
            daemon: process(node, Some(std::process::id())),
            machine: Machine { cores: platform::usable_cores(), memory: Memory::read().ok() },
            models: models::all(node, &queues),
            devices: devices.iter().map(|(record, sample)| device(record, sample)).collect(),
            cpu_fallback: takeover.or_else(|| placement.fallback.clone()),
            processors: processors.collect(),
            queue: Waiting {
                requests: status.open_jobs as u64 + unstarted.requests,
                items: status.models.iter().map(|model| model.waiting_items as u64).sum::<u64>() + unstarted.items,
                tokens: node.catalog.loaded.keys().map(|&model| status.models[model].waiting_cost).sum(),
                pending_bytes: node.pending.used(),
                transfer_bytes: node.transfers.used(),
            },
            results: Results { stored: stored.results, bytes: stored.bytes },
            store: Store { folder: stored.folder, unfinished: stored.unfinished, fault: stored.fault },
            fleet: None,
        }
    }
}

fn process(node: &Node, pid: Option<u32>) -> Process {
    Process { pid, usage: pid.map(|pid| node.meter.lock().read(pid)).unwrap_or_default() }
}

fn device(record: &DeviceRecord, &GpuSample { readings, .. }: &GpuSample) -> ShownDevice {
    let gpu = record.gpu.as_ref().map(|gpu| Gpu { product: gpu.product.clone(), uuid: gpu.uuid.clone(), readings });
    ShownDevice { name: record.device, labels: record.labels.clone(), unused: record.unused.clone(), gpu }
}

fn processor(
    node: &Node,
    id: ProcessorId,
    device: Device,
    role: &Role,
    sample: &GpuSample,
    status: &ProcessorStatus,
) -> Processor {
    let ProcessorStatus { state, restarts, pid, running, .. } = *status;
    let models = node.catalog.names.values().filter_map(|named| {
        let (id, name) = (named.id()?, named.name.clone());
        let costs = status.batch_costs[id]?;
        let (Role::BuiltIn(paths, _) | Role::Standby(paths)) = role else {
            return Some((name, json!({"batch_size": costs.chosen})));
        };
        let LoadedPath { path, rejected } = paths.lock().get(&id)?.clone();
        let mut served = json!({"batch_tokens": costs.chosen, "path": path, "rejected_paths": rejected});
        costs.bound.into_iter().for_each(|bound| served["max_batch_tokens"] = bound.into());
        Some((name, served))
    });
    let replica = if let Role::Replica(index) = role { Some(*index) } else { None };
    let name = match replica {
        Some(index) => format!("{} #{index}", status.name),
        None if matches!(role, Role::Standby(_)) => format!("{} standby", status.name),
        None => status.name.clone(),
    };
    Processor {
        id,
        name: name.into(),
        device,
        replica,
        state,
        running: running
            .map(|(model, since)| RunningBatch { model: node.catalog.name_of(model), for_s: seconds(since.elapsed()) }),
        restarts,
        process: process(node, pid),
        gpu_memory: gpu_memory(sample, status),
        models: models.collect(),
    }
}

fn gpu_memory(sample: &GpuSample, status: &ProcessorStatus) -> Option<GpuMemory> {
    let family = status.pid.filter(|_| !sample.process_bytes.is_empty()).map(platform::family).unwrap_or_default();
    let listed = family.iter().filter_map(|member| sample.process_bytes.get(member).copied());
    let by_nvml = listed.reduce(|sum, more| (sum.0 + more.0, sum.1 + more.1)).map(|bytes| (bytes, "nvml"));
    let ((now, peak), source) = by_nvml.or(status.gpu_bytes.map(|bytes| (bytes, "processor")))?;
    Some(GpuMemory { gpu_memory_bytes: now, peak_gpu_memory_bytes: peak, gpu_memory_source: source.into() })
}

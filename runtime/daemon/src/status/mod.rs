//! A picture of the node. `/v1/status` is its JSON, and the metrics, the history and `batchd status` are read from it.

mod fleet;
mod models;
mod take;

use std::{collections::BTreeMap, sync::Arc};

use batchd_core::{
    ProcessorId, ProcessorState,
    nvml::GpuReadings,
    telemetry::{Memory, Usage},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::fleet::{FleetNode, FleetQueue, FleetStatus};
use crate::{
    config::Device,
    devices::Obstacle,
    history::{Ended, Summary},
};

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub uptime_s: u64,
    /// Why `/health` fails.
    pub unhealthy: Option<String>,
    /// The predicted time until nothing waits, at the processor that has most to do.
    pub backlog_s: f64,
    pub daemon: Process,
    pub machine: Machine,
    pub models: Vec<Model>,
    pub devices: Vec<ShownDevice>,
    pub cpu_fallback: Option<Obstacle>,
    pub processors: Vec<Processor>,
    pub queue: Waiting,
    pub results: Results,
    pub store: Store,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fleet: Option<FleetStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct Process {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Serialize, Deserialize)]
pub struct Machine {
    pub cores: usize,
    #[serde(flatten)]
    pub memory: Option<Memory>,
}

#[derive(Serialize, Deserialize)]
pub struct Model {
    pub name: Arc<str>,
    pub fingerprint: String,
    pub labels: Arc<[String]>,
    /// Those that have ended since the start.
    pub requests: BTreeMap<Ended, u64>,
    pub recent: Summary,
    /// A pipeline has none.
    #[serde(flatten)]
    pub queue: Option<Queue>,
    /// `kind`, and the keys that go with it.
    #[serde(flatten)]
    pub details: Value,
}

/// Names that share a loaded model share its queue, which has all their names.
#[derive(Clone, Serialize, Deserialize)]
pub struct Queue {
    #[serde(rename = "queue")]
    pub name: Arc<str>,
    /// In the store too.
    pub items_waiting: u64,
    pub items_served: u64,
    pub batches: u64,
    /// It is unknown while items wait and no processor has a measured speed.
    pub backlog_s: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct ShownDevice {
    pub name: Device,
    pub labels: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unused: Option<String>,
    #[serde(flatten)]
    pub gpu: Option<Gpu>,
}

#[derive(Serialize, Deserialize)]
pub struct Gpu {
    pub product: String,
    pub uuid: String,
    #[serde(flatten)]
    pub readings: GpuReadings,
}

#[derive(Serialize, Deserialize)]
pub struct Processor {
    pub id: ProcessorId,
    pub name: Arc<str>,
    pub device: Device,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<usize>,
    pub state: ProcessorState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running: Option<RunningBatch>,
    pub restarts: u64,
    #[serde(flatten)]
    pub process: Process,
    #[serde(flatten)]
    pub gpu_memory: Option<GpuMemory>,
    /// By name.
    pub models: BTreeMap<Arc<str>, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct RunningBatch {
    pub model: String,
    pub for_s: f64,
}

#[derive(Serialize, Deserialize)]
pub struct GpuMemory {
    pub gpu_memory_bytes: u64,
    pub peak_gpu_memory_bytes: u64,
    gpu_memory_source: String,
}

#[derive(Serialize, Deserialize)]
pub struct Waiting {
    pub requests: u64,
    pub items: u64,
    pub tokens: u64,
    pub pending_bytes: u64,
    pub transfer_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub stored: u64,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Store {
    /// A fleet has none.
    pub folder: Option<String>,
    pub unfinished: u64,
    pub fault: Option<String>,
}

impl Status {
    /// Each once, by name.
    pub fn queues(&self) -> BTreeMap<&str, &Queue> {
        self.models.iter().filter_map(|model| model.queue.as_ref()).map(|queue| (&*queue.name, queue)).collect()
    }
}

/// What JSON calls a state or a code.
pub fn word(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

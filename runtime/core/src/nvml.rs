//! What NVML says about GPUs. Its calls can be slow or hang, so only threads of their own make them.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Weak},
    time::{Duration, Instant},
};

use nvml_wrapper::{Device, Nvml, enum_wrappers::device::TemperatureSensor, enums::device::UsedGpuMemory};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use crate::telemetry::SAMPLE_INTERVAL;

/// An older sample is not shown.
const STALE: Duration = Duration::from_secs(5);

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

/// A thread that cannot start leaves its readings absent, as a missing NVML does.
fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) {
    let _ = std::thread::Builder::new().name("nvml".into()).spawn(work);
}

/// A reading that is not available is absent.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct GpuReadings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_total_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_used_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_free_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub utilization_percent: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature_celsius: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power_watts: Option<f64>,
}

#[derive(Debug, Clone, Default)]
pub struct GpuSample {
    pub readings: GpuReadings,
    /// By PID, the memory that a process holds, and the most that any sample has seen it hold.
    pub process_bytes: HashMap<u32, (u64, u64)>,
}

impl GpuSample {
    fn take(gpu: &Device, before: &Self) -> Self {
        let memory = gpu.memory_info().ok();
        let readings = GpuReadings {
            memory_total_bytes: memory.as_ref().map(|memory| memory.total),
            memory_used_bytes: memory.as_ref().map(|memory| memory.used),
            memory_free_bytes: memory.as_ref().map(|memory| memory.free),
            utilization_percent: gpu.utilization_rates().ok().map(|rates| rates.gpu),
            temperature_celsius: gpu.temperature(TemperatureSensor::Gpu).ok(),
            power_watts: gpu.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
        };
        let processes = gpu.running_compute_processes().into_iter().flatten().filter_map(|process| {
            // In a container, some drivers list each process with no memory.
            let UsedGpuMemory::Used(bytes @ 1..) = process.used_gpu_memory else { return None };
            let peak = before.process_bytes.get(&process.pid).map_or(bytes, |&(_, peak)| peak.max(bytes));
            Some((process.pid, (bytes, peak)))
        });
        Self { readings, process_bytes: processes.collect() }
    }
}

#[derive(Default)]
struct Latest {
    sample: Mutex<Option<(Instant, GpuSample)>>,
    arrived: Condvar,
}

/// Samples one GPU until it is dropped.
pub struct GpuWatch(Arc<Latest>);

impl GpuWatch {
    /// NVML numbers GPUs in its own order, and knows nothing of `CUDA_VISIBLE_DEVICES`. Only a UUID is common ground.
    pub fn start(uuid: String) -> Self {
        let latest = Arc::<Latest>::default();
        let watched = Arc::downgrade(&latest);
        in_background(move || watch(&uuid, &watched));
        Self(latest)
    }

    pub fn await_first_sample(&self, until: Instant) {
        self.0.arrived.wait_while_until(&mut self.0.sample.lock(), |sample| sample.is_none(), until);
    }

    /// It is empty while NVML is missing, failing or slow.
    pub fn sample(&self) -> GpuSample {
        let latest = self.0.sample.lock().clone();
        latest.filter(|(taken, _)| taken.elapsed() < STALE).map(|(_, sample)| sample).unwrap_or_default()
    }
}

fn watch(uuid: &str, watched: &Weak<Latest>) {
    let mut sample = GpuSample::default();
    while let Some(latest) = watched.upgrade() {
        let gpu = NVML.as_ref().and_then(|nvml| nvml.device_by_uuid(uuid).ok());
        sample = gpu.map(|gpu| GpuSample::take(&gpu, &sample)).unwrap_or_default();
        *latest.sample.lock() = Some((Instant::now(), sample.clone()));
        latest.arrived.notify_all();
        std::thread::sleep(SAMPLE_INTERVAL);
    }
}

/// The names of all this machine's GPUs, or none if NVML does not give them in time.
pub fn installed_gpus(within: Duration) -> Vec<String> {
    let (answer, names) = flume::bounded(1);
    in_background(move || {
        let nvml = NVML.as_ref()?;
        let name = |index| nvml.device_by_index(index).and_then(|gpu| gpu.name()).ok();
        answer.send((0..nvml.device_count().ok()?).filter_map(name).collect()).ok()
    });
    names.recv_timeout(within).unwrap_or_default()
}

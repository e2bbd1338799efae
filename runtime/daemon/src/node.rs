//! Everything that a serving daemon holds.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use batchd_core::{
    Runtime,
    nvml::GpuWatch,
    telemetry::{Meter, SAMPLE_INTERVAL},
};

use parking_lot::Mutex;

use crate::{
    budget::Budget,
    catalog::Catalog,
    config::Config,
    devices::{self, DeviceRecord, Placement},
    history::History,
    ledger::Ledger,
    status::Status,
    value::{Input, Output},
};

/// So that the first status has NVML's readings, unless NVML is slow.
const FIRST_SAMPLE_WAIT: Duration = Duration::from_millis(500);

pub struct Node {
    pub config: Config,
    /// It outlives the node.
    pub history: Arc<History>,
    pub catalog: Catalog,
    pub placement: Placement,
    /// For each of the placement's devices that is a GPU.
    pub gpu_watches: Vec<Option<GpuWatch>>,
    pub runtime: Arc<Runtime<Input, Output>>,

    /// For prepared requests whose callers are waiting.
    pub pending: Arc<Budget>,
    /// For large bodies on their way in, and for stored results on their way out.
    pub transfers: Arc<Budget>,
    pub meter: Mutex<Meter>,
    pub max_body_bytes: u64,
    /// The most that is set aside for one request on a guess at its outputs.
    pub most_estimated_bytes: u64,
    pub request_timeout: Option<Duration>,
    pub max_queue_time: Duration,
    pub client_timeout: Duration,
    pub started: Instant,
}

impl Node {
    /// Blocks until every model can be served.
    pub fn start(config: &Config, history: Arc<History>) -> Result<Self> {
        let catalog = Catalog::read(config)?;
        let (placement, executors) = devices::place(config, &catalog)?;
        let runtime = Arc::new(Runtime::new(catalog.rules(), Some(history.observer())));
        runtime.add(executors)?;
        let watch = |record: &DeviceRecord| Some(GpuWatch::start(record.gpu.as_ref()?.uuid.clone()));
        let gpu_watches: Vec<_> = placement.devices.iter().map(watch).collect();
        let until = Instant::now() + FIRST_SAMPLE_WAIT;
        gpu_watches.iter().flatten().for_each(|watch| watch.await_first_sample(until));
        let node = Self {
            config: config.clone(),
            history,
            catalog,
            placement,
            gpu_watches,

            runtime,
            pending: Budget::new(config.max_pending_bytes.0),
            // A compressed body is held beside its text for a moment.
            transfers: Budget::new(config.max_pending_bytes.0.max(config.max_body_bytes.0.saturating_mul(2))),
            meter: Mutex::new(Meter::new()?),
            max_body_bytes: config.max_body_bytes.0,
            most_estimated_bytes: config.max_pending_bytes.min(config.max_result_bytes).0 / 4,
            request_timeout: config.request_timeout,
            max_queue_time: config.max_queue_time,
            client_timeout: config.client_timeout,
            started: Instant::now(),
        };
        node.sample_processes();
        Ok(node)
    }

    fn sample_processes(&self) {
        let status = self.runtime.status();
        let processors = status.processors.iter().filter_map(|processor| processor.pid);
        self.meter.lock().sample(processors.chain([std::process::id()]));
    }

    /// Samples the node for its history, and logs each active model's work. It never returns.
    pub async fn keep_house(&self, ledger: &Ledger) {
        let (mut logged_at, mut logged) = (Instant::now(), BTreeMap::<String, (u64, u64)>::new());
        loop {
            let status = Status::take(self, ledger);
            self.history.sample(&status);
            if logged_at.elapsed() >= self.config.log_interval {
                for (model, queue) in status.queues() {
                    let (items, batches) = logged.get(model).copied().unwrap_or_default();
                    let (items_served, items_waiting) = (queue.items_served.saturating_sub(items), queue.items_waiting);
                    if items_served > 0 || items_waiting > 0 {
                        let mean = items_served as f64 / queue.batches.saturating_sub(batches).max(1) as f64;
                        let mean_batch_size = (mean * 10.0).round() / 10.0;
                        tracing::info!(model, items_served, mean_batch_size, items_waiting, "activity");
                    }
                    logged.insert(model.to_owned(), (queue.items_served, queue.batches));
                }
                logged_at = Instant::now();
            }
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            self.sample_processes();
        }
    }
}

//! Everything that a serving daemon holds, for one configuration. A reload makes the next node from it.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use batchd_core::{
    ProcessorId,
    nvml::GpuWatch,
    telemetry::{Meter, SAMPLE_INTERVAL},
};

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::{
    budget::Budget,
    catalog::{Catalog, Reader},
    config::{Config, Device},
    devices::{self, Before, Placement},
    history::History,
    lease::Runtime,
    ledger::Ledger,
    status::Status,
};

/// So that the first status has NVML's readings, unless NVML is slow.
const FIRST_SAMPLE_WAIT: Duration = Duration::from_millis(500);

pub struct Node {
    pub config: Config,
    /// It outlives the node.
    pub history: Arc<History>,
    pub catalog: Catalog,
    pub placement: Placement,
    /// By UUID.
    pub gpu_watches: BTreeMap<String, Arc<GpuWatch>>,
    pub runtime: Arc<Runtime>,

    /// For prepared requests whose callers are waiting.
    pub pending: Arc<Budget>,
    /// For large bodies on their way in, and for stored results on their way out.
    pub transfers: Arc<Budget>,
    pub meter: Arc<Mutex<Meter>>,

    /// The most that is set aside for one request on a guess at its outputs.
    pub most_estimated_bytes: u64,

    pub started: Instant,
    /// It is set once a shutdown waits no longer.
    pub stopped: Arc<SetOnce<()>>,
    /// In its fleet.
    pub name: Option<Arc<str>>,
}

impl Node {
    /// Blocks until every model can be served.
    pub fn start(config: &Config, history: Arc<History>) -> Result<Self> {
        let empty = Self {
            config: config.clone(),
            runtime: Arc::new(Runtime::new(Some(history.observer()))),
            history,
            catalog: Catalog::default(),
            placement: Placement::default(),
            gpu_watches: BTreeMap::new(),
            pending: Budget::new(config.max_pending_bytes.0),
            // A compressed body is held beside its text for a moment.
            transfers: Budget::new(config.max_pending_bytes.0.max(config.max_body_bytes.0.saturating_mul(2))),
            meter: Mutex::new(Meter::new()?).into(),
            most_estimated_bytes: config.max_pending_bytes.min(config.max_result_bytes).0 / 4,
            started: Instant::now(),
            stopped: Arc::default(),
            name: None,
        };
        let mut node = empty.next(config, &[], &[])?;
        node.started = Instant::now();
        node.take_over();
        Ok(node)
    }

    /// Loads what `config` adds or changes, and the models named in `afresh`, beside what this node runs. The two share all else.
    pub fn next(&self, config: &Config, afresh: &[String], suspended: &[Device]) -> Result<Self> {
        let catalog = Reader { config, runtime: &self.runtime, before: &self.catalog, afresh }.read()?;
        let (mut placement, executors) =
            devices::place(config, &catalog, Before { posts: &self.placement.posts, suspended })?;
        placement.staff(&self.runtime, executors)?;

        let uuids = placement.devices.iter().filter_map(|record| Some(record.gpu.as_ref()?.uuid.clone()));
        let watch =
            |uuid: &String| self.gpu_watches.get(uuid).cloned().unwrap_or_else(|| GpuWatch::start(uuid.clone()).into());
        let gpu_watches: BTreeMap<_, _> = uuids.map(|uuid| (uuid.clone(), watch(&uuid))).collect();
        let until = Instant::now() + FIRST_SAMPLE_WAIT;
        gpu_watches.values().for_each(|watch| watch.await_first_sample(until));
        Ok(Self {
            config: config.clone(),
            history: self.history.clone(),
            catalog,
            placement,
            gpu_watches,
            runtime: self.runtime.clone(),
            pending: self.pending.clone(),
            transfers: self.transfers.clone(),
            meter: self.meter.clone(),
            stopped: self.stopped.clone(),
            name: self.name.clone(),
            ..*self
        })
    }

    /// To be called once this is the node that serves.
    pub fn take_over(&self) {
        self.catalog.ids().for_each(|model| self.runtime.rename_model(model, &self.catalog.name_of(model)));
        self.sample_processes();
    }

    /// The processor may be another node's, since nodes share the queues of the models that they have in common.
    pub fn device_of(&self, processor: ProcessorId) -> Device {
        self.runtime.device_of(processor).parse().expect("each executor is given its device's name")
    }

    fn sample_processes(&self) {
        let status = self.runtime.status();
        let processors = status.processors.iter().filter_map(|processor| processor.pid);
        self.meter.lock().sample(processors.chain([std::process::id()]));
    }

    /// Samples the node for its history, and logs each active model's work. It never returns.
    pub async fn keep_house(ledger: &dyn Ledger) {
        let (mut logged_at, mut logged) = (Instant::now(), BTreeMap::<String, (u64, u64)>::new());
        loop {
            let node = ledger.node();
            let status = Status::take(&node, ledger);
            node.history.sample(&status);
            if logged_at.elapsed() >= node.config.log_interval {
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
            drop(node);
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            ledger.node().sample_processes();
        }
    }
}

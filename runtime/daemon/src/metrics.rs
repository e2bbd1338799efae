//! `/metrics`: the status as gauges, and the history's totals. Labels hold only configured names and fixed words.

use std::{collections::BTreeMap, fmt};

use batchd_core::nvml::GpuReadings;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, prometheus_text},
    metrics::{counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

use crate::{
    history::{Ended, History, STAGES, Totals},
    overflow::Fate,
    status::{FleetStatus, Process, Status, word},
};

type Labels<'a> = &'a [(&'static str, &'a str)];
type Series = BTreeMap<Vec<(&'static str, String)>, Box<dyn EncodeMetric + Send + Sync>>;

/// By name, each metric's help and series.
#[derive(Default)]
struct Scrape(BTreeMap<String, (&'static str, Series)>);

pub fn exposition(status: &Status, history: &History) -> String {
    let (mut scrape, totals) = (Scrape::default(), history.totals());
    scrape.add_requests(status, &totals);
    scrape.add_queues(status, &totals);
    scrape.add_node(status);
    scrape.add_processors(status);
    scrape.add_gpus(status);
    status.fleet.iter().for_each(|fleet| scrape.add_fleet(fleet));
    let (mut registry, mut text) = (Registry::default(), String::new());
    registry.register_collector(Box::new(scrape));
    prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

fn real(count: impl Into<Option<u64>>) -> Option<f64> {
    count.into().map(|count| count as f64)
}

impl Scrape {
    /// A model that has had no request has its zeros, so that a rate sees the first.
    fn add_requests(&mut self, status: &Status, totals: &Totals) {
        for model in &status.models {
            let (of_model, totals) =
                (("model", &*model.name), totals.requests.get(&model.name).cloned().unwrap_or_default());
            self.gauge("model_info", "A model's version.", &[of_model, ("fingerprint", &model.fingerprint)], Some(1.0));
            for (state, count) in Ended::ALL.into_iter().zip(totals.by_state) {
                self.counter("requests", "Requests that have ended.", &[of_model, ("outcome", &word(state))], count);
            }
            for (code, count) in totals.errors {
                self.counter(
                    "request_errors",
                    "Requests that did not succeed.",
                    &[of_model, ("code", &word(code))],
                    count,
                );
            }
            for (fate, count) in [(Fate::Succeeded, 0), (Fate::Failed, 0)].into_iter().chain(totals.overflow) {
                let labels = &[of_model, ("outcome", &word(fate))];
                self.counter("overflow_requests", "Requests that the overflow was to take.", labels, count);
            }
            self.add("request_duration_seconds", "The time of requests that succeeded.", &[of_model], totals.duration);
            for (stage, times) in STAGES.into_iter().zip(totals.stages) {
                self.add("request_stage_seconds", "Their time in each stage.", &[of_model, ("stage", stage)], times);
            }
        }
        for (code, &count) in &totals.error_answers {
            self.counter(
                "http_errors",
                "Error answers on any route but the health checks.",
                &[("code", &word(code))],
                count,
            );
        }
    }

    fn add_queues(&mut self, status: &Status, totals: &Totals) {
        for (name, queue) in status.queues() {
            let (labels, totals) = (&[("model", name)], totals.batches.get(name).cloned().unwrap_or_default());
            self.gauge("queue_items", "Items that wait, in the store too.", labels, real(queue.items_waiting));
            self.gauge("queue_backlog_seconds", "The predicted time to serve them.", labels, queue.backlog_s);
            self.counter("items_served", "Items that processors have answered.", labels, queue.items_served);
            self.counter("batches_failed", "Batches in which anything failed.", labels, totals.failed);
            self.add("batch_items", "The size of batches.", labels, totals.size);
            self.add("batch_duration_seconds", "The running time of batches.", labels, totals.duration);
        }
    }

    fn add_node(&mut self, status @ Status { queue, results, store, machine, .. }: &Status) {
        let flag = |is_so: bool| Some(f64::from(is_so));
        self.gauge("build_info", "The daemon's version.", &[("version", &status.version)], Some(1.0));
        self.gauge("uptime_seconds", "The time since it became ready.", &[], real(status.uptime_s));
        self.gauge("healthy", "Whether /health passes.", &[], flag(status.unhealthy.is_none()));
        self.gauge("backlog_seconds", "The predicted time until nothing waits.", &[], Some(status.backlog_s));
        self.gauge("unfinished_requests", "Requests that wait or run.", &[], real(queue.requests));
        self.gauge("pending_bytes", "What counts against max_pending_bytes.", &[], real(queue.pending_bytes));
        self.gauge("transfer_bytes", "Large bodies and results on their way.", &[], real(queue.transfer_bytes));
        self.gauge("store_results", "Results that nobody has taken.", &[], real(results.stored));
        self.gauge("store_bytes", "What counts against max_result_bytes.", &[], real(results.bytes));
        self.gauge("store_writable", "Whether the store can be written.", &[], flag(store.fault.is_none()));
        self.gauge(
            "cpu_fallback",
            "Whether the CPU serves for want of a GPU.",
            &[],
            flag(status.cpu_fallback.is_some()),
        );
        let (total, free) = machine.memory.map(|memory| (memory.memory_total_bytes, memory.memory_free_bytes)).unzip();
        self.gauge("machine_memory_total_bytes", "Memory, within the cgroup's limit.", &[], real(total));
        self.gauge("machine_memory_free_bytes", "The part that could still be taken.", &[], real(free));
        self.add_process("daemon", &[], &status.daemon);
    }

    fn add_fleet(&mut self, fleet: &FleetStatus) {
        self.gauge("fleet_nodes", "Nodes that have been heard lately.", &[], real(fleet.nodes.len() as u64));
        for queue in &fleet.queues {
            let labels = &[("model", &*queue.model)];
            self.gauge("fleet_model_nodes", "Nodes that have a processor for it.", labels, real(queue.nodes as u64));
            self.gauge("fleet_items", "Submitted items that wait or run.", labels, real(queue.items_unfinished));
            self.gauge("fleet_backlog_seconds", "The predicted time to serve them.", labels, queue.backlog_s);
            self.gauge("fleet_work_seconds", "The time that one node would take.", labels, queue.work_s);
        }
    }

    fn add_process(&mut self, prefix: &str, labels: Labels, Process { usage, .. }: &Process) {
        let cores = usage.cpu_percent.map(|percent| percent / 100.0);
        self.gauge(&format!("{prefix}_cpu_cores"), "CPU use over the last one to two seconds.", labels, cores);
        self.gauge(&format!("{prefix}_rss_bytes"), "Resident memory.", labels, real(usage.rss_bytes));
        self.gauge(
            &format!("{prefix}_peak_rss_bytes"),
            "Resident memory at its peak.",
            labels,
            real(usage.peak_rss_bytes),
        );
    }

    fn add_processors(&mut self, status: &Status) {
        for processor in &status.processors {
            let labels @ &[name, device] =
                &[("processor", &*processor.name), ("device", &processor.device.to_string())];
            let state = word(processor.state);
            let running_s = processor.running.as_ref().map_or(0.0, |batch| batch.for_s);
            let (held, peak) =
                processor.gpu_memory.as_ref().map(|gpu| (gpu.gpu_memory_bytes, gpu.peak_gpu_memory_bytes)).unzip();
            self.gauge(
                "processor_state",
                "1 for the state that it is in.",
                &[name, device, ("state", &state)],
                Some(1.0),
            );
            self.counter("processor_restarts", "Starts after the first.", labels, processor.restarts);
            self.gauge("processor_running_seconds", "How long its batch has run so far.", labels, Some(running_s));
            self.gauge("processor_gpu_memory_bytes", "GPU memory that it holds.", labels, real(held));
            self.gauge("processor_peak_gpu_memory_bytes", "GPU memory at its peak.", labels, real(peak));
            self.add_process("processor", labels, &processor.process);
        }
    }

    fn add_gpus(&mut self, status: &Status) {
        for (device, gpu) in
            status.devices.iter().filter_map(|device| Some((device.name.to_string(), device.gpu.as_ref()?)))
        {
            let labels @ &[device] = &[("device", &*device)];
            let GpuReadings { utilization_percent, temperature_celsius, power_watts, .. } = gpu.readings;
            let busy = utilization_percent.map(|percent| f64::from(percent) / 100.0);
            self.gauge(
                "gpu_info",
                "Which GPU it is.",
                &[device, ("product", &gpu.product), ("uuid", &gpu.uuid)],
                Some(1.0),
            );
            self.gauge("gpu_memory_total_bytes", "Its memory.", labels, real(gpu.readings.memory_total_bytes));
            self.gauge(
                "gpu_memory_used_bytes",
                "Its memory that any process uses.",
                labels,
                real(gpu.readings.memory_used_bytes),
            );
            self.gauge("gpu_memory_free_bytes", "Its free memory.", labels, real(gpu.readings.memory_free_bytes));
            self.gauge("gpu_utilization_ratio", "The part of the time in which a kernel ran.", labels, busy);
            self.gauge("gpu_temperature_celsius", "Its temperature.", labels, temperature_celsius.map(f64::from));
            self.gauge("gpu_power_watts", "Its power draw.", labels, power_watts);
        }
    }
}

impl Scrape {
    fn add(
        &mut self,
        name: &str,
        help: &'static str,
        labels: Labels,
        metric: impl EncodeMetric + Send + Sync + 'static,
    ) {
        let (_, series) = self.0.entry(format!("batchd_{name}")).or_insert((help, Series::new()));
        series.insert(labels.iter().map(|&(key, value)| (key, value.to_owned())).collect(), Box::new(metric));
    }

    /// A reading that is not available has no series.
    fn gauge(&mut self, name: &str, help: &'static str, labels: Labels, reading: Option<f64>) {
        reading.into_iter().for_each(|reading| self.add(name, help, labels, ConstGauge::new(reading)));
    }

    fn counter(&mut self, name: &str, help: &'static str, labels: Labels, count: u64) {
        self.add(name, help, labels, ConstCounter::new(count));
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, (help, series)) in &self.0 {
            let kind = series.values().next().expect("a metric comes with its first series").metric_type();
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            series.iter().try_for_each(|(labels, metric)| metric.encode(family.encode_family(labels)?))?;
        }
        Ok(())
    }
}

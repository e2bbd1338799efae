//! `/v1/status`, `/health` and `/health/live`.

use std::collections::BTreeMap;

use axum::response::Response;
use batchd_core::{Code, ProcessorState, ProcessorStatus, Status, telemetry::Usage};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Ready, Refusal, answer::json};
use crate::{catalog::NamedModel, node::Node};

pub async fn live() -> Response {
    json(&json!({"status": "live"}))
}

pub async fn health(Ready(node): Ready) -> Result<Response, Refusal> {
    match node.runtime.is_healthy() {
        true => Ok(json(&json!({"status": "ready"}))),
        false => Err(Refusal::new(Code::Unavailable, "a model has no processor; it is being restarted")),
    }
}

#[derive(Serialize)]
struct Process {
    #[serde(skip_serializing_if = "Option::is_none")]
    pid: Option<u32>,
    #[serde(flatten)]
    usage: Usage,
}

#[derive(Serialize)]
struct Processor<'a> {
    device: &'a str,
    state: ProcessorState,
    restarts: u64,
    #[serde(flatten)]
    process: Process,
    /// By name.
    models: BTreeMap<&'a str, Value>,
}

pub async fn status(Ready(node): Ready) -> Response {
    let status = node.runtime.status();
    let (stored_results, result_bytes) = node.results.size();
    let processors = node.runtime.devices().iter().zip(&status.processors);
    json(&json!({
        "version": env!("CARGO_PKG_VERSION"),
        "uptime_s": node.started.elapsed().as_secs(),
        "daemon": process(&node, Some(std::process::id())),
        "models": node.catalog.names.values().map(|named| model(&node, named, &status)).collect::<Vec<_>>(),
        "devices": node.runtime.devices().iter().map(|name| json!({"name": name})).collect::<Vec<_>>(),
        "processors": processors.map(|(device, status)| processor(&node, device, status)).collect::<Vec<_>>(),
        "queue": {
            "requests": status.open_jobs,
            "items": status.models.iter().map(|model| model.waiting_items).sum::<usize>(),
            "tokens": status.models.iter().map(|model| model.waiting_cost).sum::<u64>(),
            "pending_bytes": node.pending.used(),
            "upload_bytes": node.uploads.used(),
        },
        "results": {"stored": stored_results, "bytes": result_bytes},
    }))
}

fn process(node: &Node, pid: Option<u32>) -> Process {
    Process { pid, usage: pid.map(|pid| node.meter.lock().read(pid)).unwrap_or_default() }
}

fn processor<'a>(node: &'a Node, device: &'a str, status: &ProcessorStatus) -> Processor<'a> {
    let paths = node.paths.lock().clone();
    let models = node.catalog.names.values().filter_map(|named| {
        let (batch_tokens, path) = (status.batch_costs[named.id]?, &paths[named.id]);
        Some((&*named.name, json!({"batch_tokens": batch_tokens, "path": path.path, "rejected_paths": path.rejected})))
    });
    let ProcessorStatus { state, restarts, pid, .. } = *status;
    Processor { device, state, restarts, process: process(node, pid), models: models.collect() }
}

fn model(node: &Node, named: &NamedModel, status: &Status) -> Value {
    let (loaded, counts) = (&node.catalog.loaded[named.id], status.models[named.id]);
    json!({
        "name": named.name,
        "source": loaded.identity.source.to_string(),
        "revision": loaded.revision,
        "fingerprint": named.fingerprint,
        "precision": loaded.identity.precision,
        "dimensions": loaded.model.dimensions,
        "max_tokens": loaded.model.encoder.max_tokens(),
        "pooling": loaded.model.network.pooling,
        "normalized": loaded.model.normalized,
        "prompt": named.default_prompt.text(),
        "prompt_names": loaded.model.prompts.named.keys().collect::<Vec<_>>(),
        "items_waiting": counts.waiting_items,
        "items_served": counts.served_items,
        "batches": counts.batches,
    })
}

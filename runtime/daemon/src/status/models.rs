//! The models' part of the status, with their queues and backlogs.

use std::collections::BTreeMap;

use batchd_core::{ModelId, ProcessorStatus, Status};
use batchd_models::Encoder;
use serde_json::{Value, json};

use super::{Model, Queue};
use crate::{
    catalog::{Kind, NamedModel},
    config::Program,
    history::Ended,
    ledger::LedgerStatus,
    node::Node,
};

pub type Queues = BTreeMap<ModelId, Queue>;

pub fn queues(node: &Node, status: &Status, stored: &LedgerStatus) -> Queues {
    let queue = |id: ModelId| {
        let counts = status.models[id];
        let (mut items_waiting, mut cost) = (counts.waiting_items as u64, counts.waiting_cost as f64);
        for named in node.catalog.names.values() {
            let unstarted = stored.unstarted.get(&named.name).copied().unwrap_or_default();
            let share = stored.shares.get(&named.name).copied().unwrap_or(1.0);
            if named.id() == Some(id) {
                (items_waiting, cost) = (items_waiting + unstarted.items, cost + unstarted.cost as f64 * share);
            } else if let Kind::Pipeline(pipeline) = &named.kind {
                // A step's inputs are yet to be made, so each counts as its model's usual one.
                let steps = pipeline.steps().iter().filter(|step| step.model.id() == Some(id)).count() as u64;
                let usual_cost = counts.served_cost.max(1) as f64 / counts.served_items.max(1) as f64;
                items_waiting += steps * unstarted.items;
                cost += (steps * unstarted.items) as f64 * usual_cost * share;
            }
        }
        Queue {
            name: node.catalog.name_of(id).into(),
            items_waiting,
            items_served: counts.served_items,
            batches: counts.batches,
            backlog_s: status.rates[id].map(|rate| cost / rate).or((items_waiting == 0).then_some(0.0)),
        }
    };
    node.catalog.names.values().filter_map(|named| named.id()).map(|id| (id, queue(id))).collect()
}

/// Models that share a processor take turns on it, and others run side by side.
pub fn longest_backlog_s(queues: &Queues, status: &Status) -> f64 {
    let of_processor = |processor: &ProcessorStatus| {
        let served = queues.iter().filter(|(id, _)| processor.batch_costs[**id].is_some());
        served.filter_map(|(_, queue)| queue.backlog_s).fold(0.0, |sum, backlog| sum + backlog)
    };
    status.processors.iter().map(of_processor).fold(0.0, f64::max)
}

pub fn all(node: &Node, queues: &Queues) -> Vec<Model> {
    let (recent, totals) = (node.history.recent(), node.history.totals().requests);
    let model = |named: &NamedModel| {
        let queue = named.id().map(|id| queues[&id].clone());
        let counts = totals.get(&named.name).map(|totals| totals.by_state).unwrap_or_default();
        Model {
            name: named.name.clone(),
            fingerprint: named.fingerprint.clone(),
            labels: named.labels.clone(),
            requests: Ended::ALL.into_iter().zip(counts).collect(),
            recent: recent.summary(&named.name, queue.as_ref().map(|queue| &*queue.name)),
            queue,
            details: details(node, named),
        }
    };
    node.catalog.names.values().map(|named| model(named)).collect()
}

fn details(node: &Node, named: &NamedModel) -> Value {
    match &named.kind {
        Kind::BuiltIn { id, default_prompt, model } => {
            let loaded = &node.catalog.loaded[id];
            json!({
                "kind": model.task(),
                "takes": if matches!(model.encoder, Encoder::Text(_)) { "text" } else { "images" },
                "source": loaded.identity.source.to_string(),
                "revision": loaded.revision,
                "precision": loaded.identity.precision,
                "dimensions": loaded.model.network.dimensions,
                "max_tokens": model.network.max_tokens,
                "pooling": loaded.model.network.pooling,
                "normalized": loaded.model.normalized,
                "prompt": default_prompt.text(),
                "prompt_names": loaded.model.prompts.named.keys().collect::<Vec<_>>(),
                "refused_by": node.placement.refusals[id],
            })
        }
        // A command's arguments may hold a secret.
        Kind::Function(function) => match &function.program {
            Program::Python { module, name, .. } => json!({"kind": "python", "source": format!("{module}:{name}")}),
            Program::Command { program, .. } => json!({"kind": "command", "source": program}),
        },
        Kind::Pipeline(pipeline) => {
            let steps =
                pipeline.steps().iter().map(|step| (&step.name, json!({"model": step.model.name, "from": step.from})));
            json!({"kind": "pipeline", "steps": BTreeMap::from_iter(steps)})
        }
    }
}

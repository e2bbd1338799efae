//! The fleet's queues, nodes and processors as text.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    cells::{ABSENT, age, bytes, clipped, figure, list, or_absent, percent, table, time},
    processors,
};
use crate::{
    client::printable,
    status::{FleetQueue, FleetStatus, Processor, Status},
};

/// Its status may be of another version, so each part is read alone.
struct Member<'a> {
    name: &'a str,
    is_this_node: bool,
    status: Value,
}

pub fn parts(fleet: &FleetStatus, own: &Status) -> [Option<String>; 4] {
    let members = members(fleet, own);
    let nodes = ["NODE", "HEALTH", "MODELS", "VERSION", "UP", "ITEMS/S", "CPU", "RSS", "FREE MEMORY"];
    [
        Some(heading(fleet, own, members.len())),
        table(&["QUEUE", "NODES", "UNFINISHED ITEMS", "BACKLOG", "ON ONE NODE"], 1, fleet.queues.iter().map(queue)),
        table(&nodes, 4, members.iter().map(node)),
        table(&[&["NODE"], &processors::HEADER[..]].concat(), 4, members.iter().flat_map(processors_of)),
    ]
}

/// This node comes first, and from its own status, since it does not hear itself while the broker is away.
fn members<'a>(fleet: &'a FleetStatus, own: &Status) -> Vec<Member<'a>> {
    let others = fleet.nodes.iter().filter(|node| !node.is_this_node).map(|node| Member {
        name: &node.name,
        is_this_node: false,
        status: serde_json::from_str(node.status.get()).unwrap_or_default(),
    });
    let status = serde_json::to_value(own).unwrap_or_default();
    [Member { name: &fleet.node, is_this_node: true, status }].into_iter().chain(others).collect()
}

fn heading(FleetStatus { name, replicas, .. }: &FleetStatus, own: &Status, nodes: usize) -> String {
    printable(&match own.store.fault {
        Some(_) => format!("Fleet {name}: the broker cannot be used, so nodes may be missing and queues out of date"),
        None => format!("Fleet {name}: nodes {nodes}, copies of each request {}", or_absent(*replicas)),
    })
}

fn queue(FleetQueue { model, nodes, items_unfinished, backlog_s, work_s }: &FleetQueue) -> [String; 5] {
    [clipped(model), nodes.to_string(), items_unfinished.to_string(), time(*backlog_s), time(*work_s)]
}

fn node(Member { name, is_this_node, status }: &Member) -> [String; 9] {
    let health = match (status.get("unhealthy"), status["store"]["fault"].as_str()) {
        (Some(Value::String(why)), _) => format!("NOT HEALTHY: {why}"),
        (Some(Value::Null), Some(_)) => "no broker".into(),
        (Some(Value::Null), None) => "healthy".into(),
        _ => "unknown".into(),
    };
    let models = match status["models"] == json!([]) {
        true => "(gateway)".into(),
        false => list(each(&status["models"]).filter_map(|model| model["name"].as_str())),
    };
    let served = each(&status["models"]).filter_map(|model| model["recent"]["items_per_s"].as_f64());
    [
        clipped(name) + if *is_this_node { " (this)" } else { "" },
        clipped(&health),
        clipped(&models),
        text(&status["version"]),
        or_absent(status["uptime_s"].as_u64().map(age)),
        or_absent(served.reduce(|sum, rate| sum + rate).map(figure)),
        percent(status["daemon"]["cpu_percent"].as_f64()),
        bytes(status["daemon"]["rss_bytes"].as_u64()),
        bytes(status["machine"]["memory_free_bytes"].as_u64()),
    ]
}

fn processors_of<'a>(Member { name, status, .. }: &'a Member) -> impl Iterator<Item = Vec<String>> + 'a {
    each(&status["processors"]).map(|processor| {
        let row = Processor::deserialize(processor).map(|known| processors::row(&known)).unwrap_or_else(|_| {
            let mut row = processors::HEADER.map(|_| ABSENT.to_owned());
            (row[0], row[1]) = (text(&processor["name"]), text(&processor["state"]));
            row
        });
        [clipped(name)].into_iter().chain(row).collect()
    })
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    or_absent(value.as_str().map(clipped))
}

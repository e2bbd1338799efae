//! The whole fleet, as one node sees it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

#[derive(Serialize, Deserialize)]
pub struct FleetStatus {
    pub name: String,
    /// This node's name.
    pub node: Arc<str>,
    /// How many of the broker's servers hold each request. It is unknown until one has been reached.
    pub replicas: Option<usize>,
    /// `max_result_bytes`, or less if the broker has no room for that.
    pub max_bytes: u64,
    pub queues: Vec<FleetQueue>,
    /// Those that have been heard lately, by name.
    pub nodes: Vec<FleetNode>,
}

#[derive(Serialize, Deserialize)]
pub struct FleetQueue {
    pub model: Arc<str>,
    /// Those that have a processor for it.
    pub nodes: usize,
    /// Of submitted requests, whether they wait or run.
    pub items_unfinished: u64,
    /// The predicted time for those nodes to serve them.
    pub backlog_s: Option<f64>,
    /// The predicted time for one node, of their mean speed or of the last that was seen.
    pub work_s: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct FleetNode {
    pub name: Arc<str>,
    pub is_this_node: bool,
    /// Its own status of the last second, without `fleet`. It is kept as text, since the node may be of another version.
    pub status: Box<RawValue>,
}

//! Forwarding what would be refused.

mod exchanges;
mod mock;
mod settings;
mod to_batchd;
mod to_openai;

use std::{thread, time::Duration};

use serde_json::{Value, json};

use crate::support::*;

fn tiny(keys: &str) -> String {
    format!("[models.m]\nsource = {TINY:?}\n{keys}\n")
}

fn origin(daemon: &Daemon) -> String {
    format!("http://{}", daemon.address)
}

fn overflow_to(far: &Daemon) -> String {
    format!("overflow_url = '{}'\n", origin(far))
}

fn suspended(daemon: Daemon) -> Daemon {
    daemon.post("/v1/admin/devices/cpu/suspend", json!({})).expect(200);
    daemon
}

#[track_caller]
fn assert_keeps_its_refusal(reply: Reply) {
    assert_eq!(reply.headers["retry-after"], "1");
    assert_eq!(reply.body.as_object().unwrap().len(), 1, "{}", reply.body);
    reply.expect_error(503, "unavailable", "has no processor");
}

fn counted(daemon: &Daemon, model: &str, outcome: &str) -> u64 {
    let series = format!(r#"batchd_overflow_requests_total{{model="{model}",outcome="{outcome}"}} "#);
    daemon
        .text("/metrics")
        .lines()
        .find_map(|line| line.strip_prefix(&series))
        .map_or(0, |count| count.parse().unwrap())
}

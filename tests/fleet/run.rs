//! `batchd run --server`

use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::*;

fn job(desk: &Scripted, server: &Daemon, rows: usize) -> Command {
    desk.write("in.jsonl", &String::from_iter((0..rows).map(|row| format!("{}\n", json!({"input": row})))));
    let mut command = batchd();
    command.args(["run", "in.jsonl", "-o", "out.jsonl", "--server", &server.address]).current_dir(desk.file(""));
    command.stdout(Stdio::null());
    command
}

#[test]
fn a_job_sent_to_a_gateway_runs_on_every_node_and_outlasts_one() {
    let (nats, scripts, desk) = (Nats::one(), [(); 3].map(|()| Scripted::new()), Scripted::new());
    let ([_first, _second, doomed], gateway) =
        (scripts.each_ref().map(|script| nats.function(script, "")), nats.gateway(&[]));
    gateway.await_nodes(4);
    let mut job = job(&desk, &gateway, 5000).spawn().unwrap();
    eventually("every node had some", || scripts.iter().all(|script| !script.calls().is_empty()));
    drop(doomed);
    assert!(job.wait().unwrap().success());
    let rows = std::fs::read_to_string(desk.file("out.jsonl")).unwrap();
    let outputs = rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["output"].take());
    assert!(outputs.eq((0..5000).map(Value::from)));
    assert_eq!(gateway.status()["results"], json!({"stored": 0, "bytes": 0}));
}

#[test]
fn a_job_that_is_interrupted_leaves_nothing_in_the_fleet() {
    let (nats, script) = (Nats::one(), Scripted::new());
    script.write("hanging", "");
    let node = nats.function(&script, "");
    let mut job = job(&script, &node, 5000).spawn().unwrap();
    eventually("it began", || !script.calls().is_empty());
    kill_process(Pid::from_child(&job), Signal::INT).unwrap();
    assert_eq!(job.wait().unwrap().code(), Some(130));
    assert_eq!(node.status()["results"], json!({"stored": 0, "bytes": 0}));
}

#[test]
fn a_job_refuses_mixed_versions_and_gives_up_on_a_fleet_that_has_lost_its_model() {
    let (nats, scripts) = (Nats::one(), [(); 2].map(|()| Scripted::new()));
    scripts[0].write("hanging", "");
    scripts[1].write("scripted.py", "def run(items): return items");
    let ([node, other], gateway) = (scripts.each_ref().map(|script| nats.function(script, "")), nats.gateway(&[]));
    gateway.await_nodes(3);
    assert_refused(&mut job(&scripts[0], &gateway, 9), &["different versions"]);
    drop(other);
    gateway.await_nodes(2);
    let job = job(&scripts[0], &gateway, 90_000).args(["--retry-for", "1s"]).stderr(Stdio::piped()).spawn().unwrap();
    eventually("it began", || !scripts[0].calls().is_empty());
    let _suspending = node.open("/v1/admin/devices/cpu/suspend", json!({}));
    scripts[0].remove("hanging");
    let ended = job.wait_with_output().unwrap();
    assert!(ended.status.code() == Some(1) && String::from_utf8_lossy(&ended.stderr).contains("no node"), "{ended:?}");
}

//! The daemon and its processor as processes: their lives, their threads and their readings.
#![cfg(target_os = "linux")]

use std::{fs, process::Command};

use rustix::{
    process::{Pid, Signal, getpgid, kill_process},
    thread::{CpuSet, sched_getcpu, sched_setaffinity},
};
use serde_json::json;

use crate::support::*;

#[test]
fn the_processor_ends_when_the_daemon_does_however_it_ends() {
    for signal in [Signal::TERM, Signal::INT, Signal::KILL, Signal::USR1] {
        let mut daemon = Daemon::tiny(&[]);
        let processor = daemon.processor();
        // Frozen, it cannot notice that its link has closed.
        freeze(processor);
        kill_process(daemon.pid(), signal).unwrap();
        assert_eq!(daemon.wait().success(), [Signal::TERM, Signal::INT].contains(&signal));
        eventually("the processor ended", || has_ended(processor));
    }
}

#[test]
fn the_status_shows_the_processor_as_the_system_sees_it() {
    let daemon = Daemon::spawn(Daemon::command().args(["--model", TINY]).env("HF_TOKEN", "secret"));
    let processor = daemon.processor();
    assert!(proc_file(processor, "status").contains(&format!("PPid:\t{}\n", daemon.pid())));
    assert_eq!(getpgid(Some(processor)).unwrap(), processor);
    assert!(proc_file(processor, "environ").contains("RAYON") && !proc_file(processor, "environ").contains("secret"));
    eventually("work showed as CPU use", || {
        daemon.embed(json!({"input": vec!["the cat sat"; 500]}));
        daemon.status()["processors"][0]["cpu_percent"].as_f64().unwrap() > 0.0
    });
    daemon.close_gate();
    eventually("the frozen processor's readings matched", || {
        let shown = daemon.status()["processors"][0].take();
        let pages: usize = proc_file(processor, "statm").split(' ').nth(1).unwrap().parse().unwrap();
        assert!(
            shown["state"] == "busy"
                && shown["device"] == "cpu"
                && shown["peak_rss_bytes"].as_u64() >= shown["rss_bytes"].as_u64()
        );
        shown["rss_bytes"] == pages * rustix::param::page_size() && shown["cpu_percent"] == 0.0
    });
}

#[test]
fn every_pool_obeys_the_affinity_mask() {
    let mut one_core = CpuSet::new();
    one_core.set(sched_getcpu());
    sched_setaffinity(None, &one_core).unwrap();
    let daemon = Daemon::tiny(&[]);
    std::thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| daemon.embed(json!({"input": vec!["the cat sat"; 3000]})))));
    });
    let threads = |pid: Pid, name: &str| {
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        tasks
            .filter(|task| fs::read_to_string(task.as_ref().unwrap().path().join("comm")).unwrap().starts_with(name))
            .count()
    };
    assert!((2..=3).contains(&threads(daemon.pid(), "batchd-http")), "one for connections, and one for each lane");
    assert_eq!(threads(daemon.processor(), "batchd-compute"), 0, "the main thread computes");
    assert!(daemon.log().contains("threads=1"));
}

#[test]
fn the_curl_line_that_is_printed_works() {
    let daemon = Daemon::tiny(&[]);
    let answer = stdout(Command::new("sh").args(["-c", daemon.greeting.lines().last().unwrap()]).env("no_proxy", "*"));
    let answer: serde_json::Value = serde_json::from_str(&answer).unwrap();
    assert_eq!([vector(&answer["data"][0]["embedding"])], *daemon.embed(json!({"input": "Hello, world"})));
}

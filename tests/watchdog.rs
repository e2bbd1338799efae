//! Batches and loads that hang, and functions that take too much memory.

use std::{fs, time::Duration};

use serde_json::{Value, json};

use crate::support::*;

/// Sends `bad` amid good items in one batch, and gives its error.
fn error_amid_others(daemon: &Daemon, bad: &Value) -> Value {
    let answer =
        daemon.post("/v1/infer", json!({"id": "the-culprit", "input": [0, 1, bad, 3], "partial": true})).expect(200);
    assert_eq!((&answer["output"], &answer["errors"][0]["index"]), (&json!([0, 1, null, 3]), &json!(2)));
    daemon.delete("/v1/requests/the-culprit").expect(200);
    answer["errors"][0].clone()
}

#[test]
fn an_item_that_hangs_fails_alone_as_a_timeout_and_all_that_it_started_is_killed() {
    let script = Scripted::new();
    let daemon = script.serve("batch_timeout = '1s'\nmax_wait = '0s'");
    let hang = json!({"hang_with": "sleep 600 & echo $! >>pids; setsid sh -c 'echo $$ >>pids; exec sleep 600'"});
    let error = error_amid_others(&daemon, &hang);
    assert!(
        error["code"] == "timed_out" && error["message"].as_str().unwrap().contains("batch_timeout of 1.0s"),
        "{error}"
    );
    let (pids, log) = (fs::read_to_string(script.file("pids")).unwrap(), daemon.log());
    assert_eq!((script.runs_of(&hang), pids.lines().count()), (3, 6));
    pids.lines().for_each(|pid| eventually("it ended", || has_ended(as_pid(&pid.parse().unwrap()))));
    assert!(log.contains(r#"model="f" items=4 requests=["the-culprit"]"#), "{log}");
    daemon.get("/health").expect(200);
}

#[test]
fn a_program_that_prints_for_ever_is_timed_out_too() {
    let program = r#"read line; echo '{"batch": 0, "output": []}'; read line; exec yes ''"#;
    let daemon =
        Daemon::with_config(&format!("models.f.command = ['sh', '-c', {program:?}]"), &["--batch-timeout", "300ms"]);
    daemon.post("/v1/infer", json!({"input": 1})).expect_error(422, "timed_out", "batch_timeout");
}

#[test]
fn a_built_in_processor_that_freezes_is_replaced_and_its_work_is_done() {
    let daemon = Daemon::tiny(&["--batch-timeout", "1s"]);
    let (frozen, expected) = (daemon.processor(), daemon.embed(json!({"input": ["a", "b"]})));
    freeze(frozen);
    assert_eq!(daemon.embed(json!({"input": ["a", "b"]})), expected);
    assert!(has_ended(frozen) && daemon.log().contains("batch_timeout"));
}

#[test]
fn a_machine_that_freezes_for_longer_than_the_timeout_trips_nothing() {
    let (script, item) = (Scripted::new(), json!({"wait_for": "open"}));
    let daemon = script.serve("batch_timeout = '4s'");
    daemon.submit(json!({"id": "x", "input": item}));
    eventually("it began", || script.was_given(&item));
    freeze(daemon.pid());
    std::thread::sleep(Duration::from_secs(5));
    thaw(daemon.pid());
    assert_eq!(daemon.get("/v1/requests/x?wait=300ms").expect(200)["state"], "running");
    script.write("open", "");
    assert_eq!((&daemon.result("x")["output"], script.runs_of(&item)), (&json!([item]), 1));
}

#[test]
fn a_function_that_hangs_on_everything_fails_readiness_and_one_that_is_only_busy_does_not() {
    let script = Scripted::new();
    let daemon = script.serve("batch_timeout = '1s'\nexample = 0\nmax_batch_size = 1");
    daemon.submit(json!({"id": "busy", "input": vec![json!({"sleep": 0.2}); 10]}));
    eventually("it was done", || {
        daemon.get("/health").expect(200)["status"] == "ready" && daemon.state("busy") == "succeeded"
    });

    script.write("hanging", "");
    daemon.submit(json!({"id": "kept", "input": 1}));
    daemon.post("/v1/infer", json!({"input": 2})).expect_error(503, "unavailable", "every input");
    daemon.get("/health").expect(503);
    daemon.get("/health/live").expect(200);
    script.remove("hanging");
    assert_eq!(daemon.result("kept")["output"], json!([1]));
    daemon.get("/health").expect(200);
}

#[test]
fn an_import_or_a_warm_up_that_hangs_stops_the_start() {
    for fault in ["slow-import", "hanging"] {
        let script = Scripted::new();
        script.write(fault, "");
        let toml = Scripted::model("f") + "load_timeout = '1s'\nexample = 0";
        assert_refused(&mut script.command(&toml), &["cannot load the model f", "load_timeout of 1.0s"]);
    }
    assert_refused(Daemon::command().args(["--model", TINY, "--load-timeout", "1us"]), &["tiny", "load_timeout"]);
}

#[cfg(target_os = "linux")]
#[test]
fn an_item_that_takes_its_replica_or_a_descendant_past_the_memory_limit_fails_alone() {
    let script = Scripted::new();
    let daemon = script.serve("memory_limit = '150MiB'\nmax_wait = '0s'");
    let hog = r#"python3 -c "import time; held = b'x' * (200 << 20); time.sleep(600)""#;
    let own = json!({"evaluate": "[b'x' * (200 << 20), time.sleep(600)]"});
    for bad in [own, json!({"hang_with": hog}), json!({"hang_with": format!("{hog} &")})] {
        let error = error_amid_others(&daemon, &bad);
        assert!(
            error["code"] == "out_of_memory" && error["message"].as_str().unwrap().contains("memory_limit of 150 MiB"),
            "{error}"
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn memory_that_forked_workers_share_counts_once() {
    let script = Scripted::new();
    let daemon = script.serve("memory_limit = '200MiB'");
    let fork = "[held := b'x' * (90 << 20), *(os.fork() or time.sleep(600) for _ in range(4)), time.sleep(1.5)] and 1";
    assert_eq!(daemon.infer(json!({"input": {"evaluate": fork}})), json!([1]));
}

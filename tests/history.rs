//! What the dashboard reads: finished requests, the timeline, and the configuration.

use serde_json::{Value, json};

use crate::support::*;

fn finished(daemon: &Daemon, query: &str) -> Vec<Value> {
    serde_json::from_value(daemon.get(&format!("/v1/history/requests?{query}")).expect(200)).unwrap()
}

fn ids(daemon: &Daemon, query: &str) -> Vec<Value> {
    finished(daemon, query).iter().map(|request| request["id"].clone()).collect()
}

#[test]
fn a_failure_keeps_its_device_and_outlasts_a_flood_of_successes() {
    let script = Scripted::new();
    let daemon = script.serve("labels = ['large']\n[devices.cpu]\nlabels = ['large', 'other']");
    daemon.infer(json!({"id": "first", "input": ["private"]}));
    daemon.post("/v1/infer", json!({"id": "raised", "input": [{"raise": "x".repeat(9000)}]})).expect(422);
    daemon.post("/v1/infer", json!({"id": "crashed", "input": [{"exit": 1}]})).expect(422);
    assert_eq!(ids(&daemon, ""), ["crashed", "raised", "first"]);
    assert_eq!(ids(&daemon, "id=ed&max=1"), ["crashed"]);
    assert!(!json!(finished(&daemon, "")).to_string().contains("private"));

    daemon.submit(json!(vec![json!({"input": [1]}); 1200]));
    daemon.await_status("/models/0/requests/succeeded", 1201);
    assert_eq!(
        (ids(&daemon, "max=5000").len(), ids(&daemon, "").len(), ids(&daemon, "id=first").len()),
        (1002, 100, 0)
    );
    let failures = finished(&daemon, "state=failed");
    assert_eq!([0, 1].map(|place| &failures[place]["error"]["code"]), ["processor_crashed", "function_failed"]);
    for failure in failures {
        assert_eq!((&failure["devices"], &failure["labels"]), (&json!(["cpu"]), &json!(["large"])), "{failure}");
        assert!(failure["error"]["message"].as_str().unwrap().len() < 600);
    }
    for query in ["/requests?state=lost", "/requests?max=-1", "?window=0s", "?window=16m", "?windw=1m"] {
        daemon.get(&format!("/v1/history{query}")).expect_error(400, "invalid_request", "");
    }
}

#[test]
fn a_request_shows_the_peak_of_memory_that_it_caused() {
    let script = Scripted::new();
    let daemon = script.serve("");
    let peak = |id: &str| finished(&daemon, &format!("id={id}"))[0]["peak_rss_bytes"].as_u64().unwrap_or(0) >> 20;
    daemon.infer(json!({"id": "small", "input": [1]}));
    eventually("it was sampled", || daemon.status()["models"][0]["recent"]["p50_s"].is_number());
    daemon.infer(json!({"id": "large", "input": [{"evaluate": "len(b'x' * (200 << 20))"}]}));
    eventually("its peak was seen", || peak("large") > 200);
    assert!((1..100).contains(&peak("small")));
}

#[test]
fn the_timeline_has_every_batch_in_its_processors_lane() {
    let script = Scripted::new();
    let daemon = script.serve(&format!("[models.m]\nsource = {TINY:?}"));
    daemon.infer(json!({"model": "m", "input": vec!["a"; 50]}));
    daemon.infer(json!({"model": "f", "input": [{"sleep": 0.3}]}));
    daemon.post("/v1/infer", json!({"model": "f", "input": [{"refuse": "no good"}]})).expect(422);
    let _caller = daemon.open("/v1/infer", json!({"model": "f", "input": [{"wait_for": "ever"}]}));
    eventually("it began", || script.was_given(&json!({"wait_for": "ever"})));
    daemon.await_status("/processors/1/running/model", "f");

    let history = || daemon.get("/v1/history?window=2m").expect(200);
    let has_point = |point: &Value| point["models"]["m"]["items_per_s"].as_f64() > Some(0.0);
    eventually("it was sampled", || history()["points"].as_array().unwrap().iter().any(has_point));
    let lanes = history()["lanes"].take();
    let spans = |lane: usize| lanes[lane]["spans"].as_array().unwrap();
    assert_eq!([0, 1].map(|lane| &lanes[lane]["name"]), ["cpu", "f on cpu #0"]);
    assert_eq!(spans(0).iter().map(|span| span["items"].as_u64().unwrap()).sum::<u64>(), 50);
    assert!(spans(0).iter().all(|span| span["model"] == "m" && span["error"].is_null()));
    assert!(spans(1)[0]["busy_s"].as_f64() >= Some(0.3) && spans(1)[1]["error"].as_str().unwrap().contains("no good"));
}

#[test]
fn the_configuration_is_shown_without_its_secrets() {
    let script = Scripted::new();
    let toml = "api_key = 'private-key'\nresult_ttl = '3h'\n[models.f]\nenv.TOKEN = 'private-value'\n\
                command = ['sh', '-c', 'sed -u s/input/output/', 'private-argument']";
    let daemon = Daemon::spawn(script.command(toml).args(["--max-queue-time", "7s"]));
    for path in ["/v1/config", "/v1/status", "/v1/history", "/v1/history/requests", "/metrics"] {
        daemon.get(path).expect(401);
        assert!(!daemon.text_with(path, "private-key").contains("private"), "{path}");
    }
    let shown: toml::Table = daemon.text_with("/v1/config", "private-key").parse().unwrap();
    let function = &shown["models"]["f"];
    let values = [&shown["result_ttl"], &shown["max_queue_time"], &function["command"][0], &function["env"]["TOKEN"]];
    assert_eq!(values.map(|value| value.as_str().unwrap()), ["3h", "7s", "sh", "(hidden)"]);
}

#[test]
fn the_dashboards_files_need_no_key_and_nothing_else_is_reached_through_them() {
    let daemon = Daemon::tiny(&["--api-key", "key"]);
    for path in ["/ui", "/ui/"] {
        assert!(daemon.text(path).contains("ui/app.js"));
    }
    assert!(daemon.text("/ui/app.js").contains("Authorization"));
    for path in ["/ui/../v1/status", "/ui/absent.js", "/v1/status?/ui"] {
        daemon.get(path).expect(401);
    }
}

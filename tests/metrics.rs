//! What `/metrics` counts. `ci/dashboard` has promtool check its form.

use std::collections::HashMap;

use serde_json::json;

use crate::support::*;

/// By name and labels, without the prefix.
struct Metrics(HashMap<String, f64>);

impl Metrics {
    fn of(daemon: &Daemon) -> Self {
        let text = daemon.text("/metrics");
        let series = text.lines().filter_map(|line| line.strip_prefix("batchd_")?.rsplit_once(' '));
        Self(series.map(|(name, value)| (name.to_owned(), value.parse().unwrap())).collect())
    }

    #[track_caller]
    fn get(&self, series: &str) -> f64 {
        *self.0.get(series).unwrap_or_else(|| panic!("there is no {series}"))
    }

    /// Succeeded, failed, cancelled and refused.
    fn outcomes(&self, model: &str) -> [f64; 4] {
        ["succeeded", "failed", "cancelled", "refused"]
            .map(|outcome| self.get(&format!(r#"requests_total{{model="{model}",outcome="{outcome}"}}"#)))
    }
}

#[test]
fn each_request_is_counted_once_by_whichever_way_it_came_and_ended() {
    let daemon = Daemon::with_config(&format!("models.m.source = {TINY:?}"), &[]);
    assert_eq!(Metrics::of(&daemon).outcomes("m"), [0.0; 4]);
    daemon.infer(json!({"input": ["a", "b"]}));
    daemon.post("/v1/embeddings", json!({"input": "a"})).expect(200);
    daemon.post("/embed", json!({"inputs": "a"})).expect(200);
    daemon.infer(json!({"input": "a", "group": "g"}));
    for _ in 0..2 {
        daemon.infer(json!({"input": "a", "id": "joined"}));
    }
    daemon.submit(json!({"input": "a", "id": "submitted"}));
    daemon.result("submitted");
    daemon.post("/v1/infer", json!({"input": "a", "timeout_ms": 0})).expect(504);
    assert_eq!(Metrics::of(&daemon).outcomes("m"), [6.0, 0.0, 0.0, 1.0]);

    daemon.close_gate();
    daemon.post("/v1/infer", json!({"input": "a", "timeout_ms": 1000})).expect(504);
    let callers = [json!({"input": "a"}), json!({"input": "a", "id": "left"})].map(|ask| daemon.open("/v1/infer", ask));
    daemon.await_status("/queue/items", 2);
    drop(callers);
    // The last of these never leaves the store.
    daemon.submit(json!(vec![json!({"input": vec!["a"; 1000], "group": "bulk"}); 100]));
    daemon.delete("/v1/requests?group=bulk").expect(200);
    daemon.await_status("/models/0/requests/cancelled", 102);
    daemon.open_gate();
    daemon.await_status("/models/0/requests/succeeded", 8);

    let metrics = Metrics::of(&daemon);
    assert_eq!(metrics.outcomes("m"), [8.0, 1.0, 102.0, 1.0]);
    assert_eq!(metrics.get(r#"request_errors_total{model="m",code="deadline_exceeded"}"#), 2.0);
    assert_eq!(
        [r#"items_served_total{model="m"}"#, r#"batch_items_sum{model="m"}"#].map(|name| metrics.get(name)),
        [9.0; 2]
    );
    let stage = |stage| metrics.get(&format!(r#"request_stage_seconds_sum{{model="m",stage="{stage}"}}"#));
    let (stages, whole) =
        (["prepare", "queue", "batch", "answer"].map(stage), metrics.get(r#"request_duration_seconds_sum{model="m"}"#));
    assert!(
        stages.iter().all(|&time| time > 0.0) && (stages.iter().sum::<f64>() / whole - 1.0).abs() < 0.01,
        "{stages:?} of {whole}"
    );
}

#[test]
fn nothing_that_a_caller_sends_becomes_a_label() {
    let daemon = Daemon::with_config(&format!(r#"models."a\"b\\c\nd".source = {TINY:?}"#), &[]);
    daemon.post("/v1/infer", json!({"model": "private", "input": "private"})).expect(404);
    daemon.get("/private").expect(404);
    daemon.send_with("GET", "/metrics", &[("Origin", "https://private.example")], b"").expect(403);
    daemon.infer(json!({"input": "private", "id": "private", "group": "private"}));
    let metrics = Metrics::of(&daemon);
    assert!(!daemon.text("/metrics").contains("private"));
    assert_eq!(metrics.outcomes(r#"a\"b\\c\nd"#), [1.0, 0.0, 0.0, 0.0]);
    for code in ["unknown_model", "unknown_route", "forbidden"] {
        assert_eq!(metrics.get(&format!(r#"http_errors_total{{code="{code}"}}"#)), 1.0);
    }
}

#[test]
fn a_crash_is_counted_against_its_request_its_batches_and_its_processor() {
    let script = Scripted::new();
    let daemon = script.serve("");
    daemon.infer(json!({"input": [1]}));
    daemon.post("/v1/infer", json!({"input": [{"exit": 3}]})).expect_error(422, "processor_crashed", "");
    daemon.infer(json!({"input": [2]}));
    let (metrics, crashes) = (Metrics::of(&daemon), script.runs_of(&json!({"exit": 3})) as f64);
    let processor = r#"processor="f on cpu #0",device="cpu""#;
    assert_eq!(metrics.outcomes("f"), [2.0, 1.0, 0.0, 0.0]);
    assert_eq!(metrics.get(r#"batches_failed_total{model="f"}"#), crashes);
    assert_eq!(metrics.get(&format!("processor_restarts_total{{{processor}}}")), crashes);
    assert!(metrics.get(&format!("processor_rss_bytes{{{processor}}}")) > 1e6 && metrics.get("healthy") == 1.0);
}

#[test]
fn the_backlog_follows_the_work_that_waits_in_memory_in_the_store_and_for_pipelines() {
    let toml = format!("models.a.source = {TINY:?}\nmodels.b.source = {TINY:?}\npipelines.p.only.model = 'a'");
    let daemon = Daemon::with_config(&toml, &[]);
    assert_eq!(Metrics::of(&daemon).get("backlog_seconds"), 0.0);
    // A stopped processor's predicted speed stays as it is.
    freeze(daemon.processor());
    let mut backlog = 0.0;
    for (round, model) in (1..).zip(["a", "b", "p"]) {
        daemon.submit(json!(vec![json!({"model": model, "input": vec!["a"; 1000]}); 100]));
        let metrics = Metrics::of(&daemon);
        // Some are on their way from the store to the scheduler.
        let waiting = metrics.get(r#"queue_items{model="a, b"}"#) / f64::from(round * 100_000);
        assert!((0.5..=1.0).contains(&waiting) && metrics.get("backlog_seconds") > backlog, "{waiting} of {model}");
        backlog = metrics.get("backlog_seconds");
        assert_eq!(metrics.get(r#"queue_backlog_seconds{model="a, b"}"#), backlog);
    }
}

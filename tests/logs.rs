//! What the log holds, and what it never does.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn the_json_log_reports_active_models_and_holds_no_input() {
    let toml = format!(
        "[models.busy]\nsource = {TINY:?}\nmax_batch_size = 2\n[models.idle]\nsource = {TINY:?}\npooling = 'max'"
    );
    let daemon = Daemon::with_config(&toml, &["--log-format", "json", "--log-level", "debug", "--log-interval", "1s"]);
    daemon.embed(json!({"model": "busy", "input": vec!["private"; 6]}));
    daemon.post("/v1/infer", json!({"model": "busy", "input": "a", "partial": "private"})).expect(400);
    let activity = || -> Vec<Value> {
        let log = daemon.log();
        let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let lines = whole_lines.map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.filter(|line| line["message"] == "activity").collect()
    };
    let served = || activity().iter().map(|line| line["items_served"].as_u64().unwrap()).sum::<u64>();
    eventually("all six items were logged", || served() == 6);
    for line in activity() {
        assert!(line["model"] == "busy" && line["items_waiting"].is_u64(), "{line}");
        assert!(line["items_served"] == 0 || line["mean_batch_size"] == 2.0, "{line}");
    }
    assert!(!daemon.log().contains("private"));
}

//! Changing a running daemon: reloading its file, and suspending a device.

use std::{
    fs,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use rustix::process::{Pid, Signal};
use serde_json::{Value, json};

use crate::support::*;

fn order(daemon: &Daemon, arguments: &[&str]) -> Command {
    let mut command = batchd();
    command.args(arguments).args(["--server", &daemon.address]);
    command
}

fn reload(daemon: &Daemon, script: &Scripted, toml: &str) -> Value {
    script.write_config(toml);
    daemon.post("/v1/admin/reload", json!({})).expect(200)
}

fn pids(daemon: &Daemon) -> Vec<Pid> {
    daemon.status()["processors"].as_array().unwrap().iter().map(|processor| as_pid(&processor["pid"])).collect()
}

/// Gives its version for each item. One that is "hold" waits for the file `go`.
fn write_function(script: &Scripted, version: u32) {
    script.write("version.py", &format!("VERSION = {version}{}", "\n".repeat(version as usize)));
    let code = "import os, time\nfrom version import VERSION\ndef run(items):\n    \
                while 'hold' in items and not os.path.exists('go'): time.sleep(0.01)\n    return [VERSION] * len(items)";
    script.write("f.py", code);
}

const FUNCTION: &str = "[models.f]\npython = 'f.py:run'\n";

#[test]
fn models_and_replicas_come_and_go_under_load_and_no_request_fails_or_mixes_versions() {
    let (script, changed) = (Scripted::new(), TinyModel::copy().edit_rare_word(|row| row.reverse()));
    write_function(&script, 1);
    let file = |round: usize| {
        let source = if round % 4 < 2 { TINY } else { changed.path().to_str().unwrap() };
        let extra = if round % 2 == 1 {
            format!("[models.extra]\nsource = {:?}", fixture_path("families/mpnet"))
        } else {
            String::new()
        };
        format!(
            "{FUNCTION}replicas = {}\n[models.m]\nsource = {source:?}\n[pipelines.p]\nstep.model = 'm'\n{extra}",
            1 + round % 3
        )
    };
    let (daemon, is_over) = (Daemon::spawn(&mut script.command(&file(0))), AtomicBool::new(false));
    let call = |model: &str, submits: bool| {
        let (request, mut seen) =
            (json!({"model": model, "input": vec!["犬 cat"; 40]}), std::collections::BTreeMap::new());
        while !is_over.load(Relaxed) {
            let answer = match submits {
                true => daemon.result(daemon.submit(request.clone())["id"].as_str().unwrap()),
                false => daemon.post("/v1/infer", request.clone()).expect(200),
            };
            let outputs = answer["output"].as_array().unwrap_or_else(|| panic!("{answer}"));
            let first = seen.entry(answer["served_by"]["fingerprint"].to_string()).or_insert(outputs[0].clone());
            assert!(outputs.iter().all(|output| output == first), "{model}");
        }
        seen.len()
    };
    let mut ever = pids(&daemon);
    let versions = std::thread::scope(|scope| {
        let callers = [("m", false), ("m", true), ("p", false), ("f", false), ("f", true)]
            .map(|(model, submits)| scope.spawn(move || call(model, submits)));
        let changes = scope.spawn(|| {
            for round in 1..8 {
                let changes = reload(&daemon, &script, &file(round));
                assert_eq!(changes[if round % 2 == 1 { "added" } else { "removed" }], json!(["extra"]));
                assert_eq!(changes["replaced"], if round % 2 == 0 { json!(["m", "p"]) } else { json!([]) });
                assert_eq!(pids(&daemon).len(), 2 + round % 3);
                assert_eq!(
                    daemon.post("/v1/infer", json!({"model": "extra", "input": "a"})).status,
                    if round % 2 == 1 { 200 } else { 404 }
                );
                daemon.get("/health").expect(200);
                ever.extend(pids(&daemon));
            }
        });
        let changes = changes.join();
        is_over.store(true, Relaxed);
        changes.unwrap();
        callers.map(|caller| caller.join().unwrap())
    });
    assert_eq!(versions, [2, 2, 2, 1, 1]);
    let now = pids(&daemon);
    eventually("the replaced processors ended", || ever.iter().all(|&pid| now.contains(&pid) != has_ended(pid)));
    assert!(now.contains(&ever[1]), "the first replica was never replaced");
    assert!(daemon.status()["processors"].as_array().unwrap().iter().all(|processor| processor["restarts"] == 0));
}

#[test]
fn a_request_ends_on_the_version_that_it_began_on() {
    let script = Scripted::new();
    write_function(&script, 1);
    let daemon = Daemon::spawn(&mut script.command(&format!("{FUNCTION}max_batch_size = 1")));
    let old = daemon.processor();
    daemon.submit(json!({"id": "held", "input": ["hold", "a", "b"]}));
    eventually("it began", || daemon.state("held") == "running");

    write_function(&script, 2);
    assert!(stdout(&mut order(&daemon, &["reload"])).contains("0 started"), "nothing shows that an import has changed");
    assert!(stdout(&mut order(&daemon, &["reload", "--model", "f"])).contains("Replaced: f"));
    assert_eq!(daemon.infer(json!({"input": "a"})), json!([2]));
    assert!(!has_ended(old));
    script.write("go", "");
    assert_eq!(daemon.result("held")["output"], json!([1, 1, 1]));
    eventually("the old replica ended", || has_ended(old));
}

#[test]
fn a_hangup_picks_up_new_weights_and_a_new_key() {
    let (script, model) = (Scripted::new(), TinyModel::copy());
    let toml = format!("[models.m]\nsource = {:?}", model.path());
    let (daemon, request) = (Daemon::spawn(&mut script.command(&toml)), json!({"input": "犬"}));
    let (before, _model) = (daemon.embed(request.clone()), model.edit_rare_word(|row| row.reverse()));
    daemon.signal(Signal::HUP);
    eventually("the answer changed", || daemon.embed(request.clone()) != before);

    script.write_config(&format!("api_key = 'new'\n{toml}"));
    daemon.signal(Signal::HUP);
    eventually("the key was needed", || daemon.get("/v1/status").status == 401);
    assert_refused(&mut order(&daemon, &["reload"]), &["BATCHD_API_KEY"]);
    assert!(stdout(order(&daemon, &["reload"]).env("BATCHD_API_KEY", "new")).contains("0 started"));
}

#[test]
fn a_bad_file_changes_nothing_and_says_why() {
    let script = Scripted::new();
    write_function(&script, 1);
    script.write("broken.py", "import os\nopen('pid', 'w').write(str(os.getpid()))\nraise ValueError('no luck')");
    let daemon = Daemon::spawn(&mut script.command(FUNCTION));
    let (before, config) = (pids(&daemon), fs::read_to_string(script.file("batchd.toml")).unwrap());
    let cases = [
        (format!("{FUNCTION}env.TOKEN = hush"), "line 3"),
        (format!("{FUNCTION}env = 'TOKEN=hush'"), "expected a map"),
        (format!("{FUNCTION}replicas = 3\n[models.g]\npython = 'broken.py:run'"), "no luck"),
        (format!("{FUNCTION}[models.g]\nsource = './absent'"), "absent"),
        (format!("result_ttl = '1h'\n{FUNCTION}replicas = 2"), "`result_ttl` takes a restart"),
        (format!("api_key = ''\n{FUNCTION}"), "empty"),
    ];
    for (toml, words) in cases {
        script.write_config(&toml);
        let message = Daemon::try_spawn(&mut order(&daemon, &["reload"])).err().unwrap();
        assert!(
            message.contains(words) && message.contains("nothing has changed") && !message.contains("hush"),
            "{message}"
        );
        assert_eq!((pids(&daemon), daemon.infer(json!({"input": "a"}))), (before.clone(), json!([1])));
    }
    let children = || batchd_core::platform::family(daemon.pid().as_raw_pid() as u32).len();
    eventually("only the daemon, the replica and its guard were left", || children() == 3);
    script.write_config(&config);
    assert_refused(&mut order(&daemon, &["reload", "--model", "g"]), &["no model is named"]);
}

#[test]
fn a_suspended_device_finishes_its_batch_and_holds_submissions_until_it_is_resumed() {
    let script = Scripted::new();
    write_function(&script, 1);
    let toml = format!("{FUNCTION}[models.m]\nsource = {TINY:?}\n");
    let daemon = Daemon::spawn(&mut script.command(&toml));
    let before = pids(&daemon);
    daemon.submit(json!({"id": "held", "model": "f", "input": "hold"}));
    eventually("it began", || daemon.state("held") == "running");
    let said = std::thread::scope(|scope| {
        let suspending = scope.spawn(|| stdout(&mut order(&daemon, &["suspend", "cpu"])));
        daemon.await_status("/processors/0/state", "suspended");
        let has_waited = !suspending.is_finished() && !has_ended(before[1]);
        script.write("go", "");
        assert!(has_waited);
        suspending.join().unwrap()
    });
    assert!(said.contains("No device serves m, f") && before.iter().all(|&pid| has_ended(pid)), "{said}");
    assert_eq!(daemon.result("held")["output"], json!([1]));
    daemon.get("/health").expect(503);
    for model in ["f", "m"] {
        daemon.post("/v1/infer", json!({"model": model, "input": "a"})).expect_error(503, "unavailable", "suspended");
        daemon.submit(json!({"id": model, "model": model, "input": "a"}));
    }
    assert_eq!(reload(&daemon, &script, &toml)["processors_started"], 0);
    script.write_config(&format!("{toml}precision = 'f32'"));
    assert_refused(&mut order(&daemon, &["reload"]), &["resume it first"]);
    assert_refused(&mut order(&daemon, &["suspend", "cuda:0"]), &["in use: cpu"]);
    assert_eq!(["f", "m"].map(|id| daemon.state(id)), ["queued"; 2]);

    assert_eq!(stdout(&mut order(&daemon, &["resume", "cpu"])), "cpu is in service.\n");
    daemon.get("/health").expect(200);
    assert_eq!(["f", "m"].map(|id| daemon.result(id)["state"].take()), ["succeeded"; 2]);
    assert!(daemon.status()["processors"].as_array().unwrap().iter().all(|processor| processor["restarts"] == 0));
}

#[test]
fn requests_that_the_old_version_cannot_serve_start_again_on_the_new() {
    let script = Scripted::new();
    write_function(&script, 1);
    let daemon = Daemon::spawn(&mut script.command(FUNCTION));
    stdout(&mut order(&daemon, &["suspend", "cpu"]));
    daemon.submit(json!({"id": "stuck", "input": "a"}));
    script.remove("version.py");
    assert_refused(&mut order(&daemon, &["resume", "cpu"]), &["did not start"]);
    script.write("g.py", "def run(items): return [9] * len(items)");
    reload(&daemon, &script, "[models.f]\npython = 'g.py:run'");
    assert_eq!(daemon.result("stuck")["output"], json!([9]));
}

#[test]
fn a_replaced_function_that_hangs_is_ended_once_nobody_waits_for_it() {
    let script = Scripted::new();
    write_function(&script, 1);
    let daemon = Daemon::spawn(&mut script.command(&format!("{FUNCTION}replicas = 2")));
    daemon.submit(json!({"id": "held", "input": "hold"}));
    eventually("it began", || daemon.state("held") == "running");
    let (old, go) = (pids(&daemon), json!({"models": ["f"]}));
    daemon.post("/v1/admin/reload", go).expect(200);
    daemon.delete("/v1/requests/held").expect(200);
    eventually("both ended", || old.iter().all(|&pid| has_ended(pid)));
}

#[test]
fn stored_requests_wait_for_a_model_that_was_removed() {
    let script = Scripted::new();
    write_function(&script, 1);
    let daemon = Daemon::spawn(&mut script.command(&format!("{FUNCTION}max_batch_size = 1")));
    let requests = (0..50).map(|id| json!({"id": id.to_string(), "input": "hold"}));
    daemon.submit(requests.collect());
    eventually("one began", || daemon.state("0") == "running");
    assert!(reload(&daemon, &script, &format!("[models.m]\nsource = {TINY:?}"))["stranded"]["f"].as_u64().unwrap() > 0);
    script.write("go", "");
    assert_eq!((daemon.result("0")["state"].take(), daemon.state("49")), ("succeeded".into(), "queued".into()));
    reload(&daemon, &script, FUNCTION);
    assert!((0..50).all(|id| daemon.result(&id.to_string())["output"] == json!([1])));
}

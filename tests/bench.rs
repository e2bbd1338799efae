//! `batchd bench`: the shape and the arithmetic of its report.

use std::{fs, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn on_the_cpu() -> Command {
    let mut command = batchd();
    command.env("BATCHD_DEVICE", "cpu");
    command
}

#[test]
fn json_has_a_row_for_each_size_measured_on_the_users_text() {
    let folder = TempDir::new().unwrap();
    for (name, content) in
        [("a.jsonl", "{\"id\": 1, \"text\": \"the cat sat\"}\n\n"), ("a.txt", "\u{feff}the cat sat\r\n\r\na b c")]
    {
        fs::write(folder.path().join(name), content).unwrap();
        let flags = ["bench", "--model", TINY, "--json", "--batch-sizes", "8,1", "--input", name];
        let rows: Vec<Value> = serde_json::from_str(&stdout(on_the_cpu().current_dir(&folder).args(flags))).unwrap();
        assert_eq!(rows.iter().map(|row| &row["batch_size"]).collect::<Vec<_>>(), [1, 8]);
        assert_eq!(rows.iter().filter(|row| row["chosen"] == true).count(), 1);
        for row in rows {
            let number = |key: &str| row[key].as_f64().unwrap();
            assert!((number("tokens_per_s") / number("items_per_s") - 5.0).abs() < 1e-6, "{row}");
            assert!(
                number("latency_ms") > 0.0 && (!cfg!(target_os = "linux") || number("peak_rss_bytes") > 0.0),
                "{row}"
            );
        }
    }
}

#[test]
fn every_model_and_precision_is_timed_and_the_advice_is_a_configuration() {
    let script = Scripted::new();
    let reranker = fixture_path("families/bert-reranker");
    let name = "=<b>&\"x";
    let toml = format!(
        "devices.cpu.max_batch_size = 2\nmodels.'{name}'.source = {reranker:?}\n{}example = 1",
        Scripted::model("f")
    );
    let mut command = on_the_cpu();
    command.args(["bench", "--precisions", "f32,auto", "--repeats", "2", "--config"]).arg(script.write_config(&toml));
    for name in ["r.json", "r.CSV", "r.html"] {
        command.arg("--output").arg(script.file(name));
    }
    let (text, read) = (stdout(&mut command), |name| fs::read_to_string(script.file(name)).unwrap());

    let rows: Vec<Value> = serde_json::from_str(&read("r.json")).unwrap();
    let timed = rows.iter().map(|row| json!([row["model"], row["precision"], row["batch_size"]]));
    let expected = json!([
        [name, "f32", 1],
        [name, "f32", 2],
        [name, "auto", 1],
        [name, "auto", 2],
        ["f", null, 1],
        ["f", null, 2]
    ]);
    assert_eq!(Value::from_iter(timed), expected);
    for row in &rows {
        assert!(
            ["least_items_per_s", "items_per_s", "most_items_per_s"].map(|key| row[key].as_f64().unwrap()).is_sorted(),
            "{row}"
        );
    }
    assert!(script.calls().concat().iter().all(|item| item == 1) && rows[4]["tokens_per_s"].is_null());

    let advice: toml::Table = text[text.find("# *").unwrap()..].parse().unwrap();
    let recommended = rows.iter().find(|row| row["recommended"] == true).unwrap();
    assert_eq!(advice["models"][name]["max_batch_size"].as_integer(), recommended["batch_size"].as_i64());
    script.write("advice.toml", &text[text.find("# *").unwrap()..text.find("[models.f]").unwrap()]);
    assert!(stdout(batchd().arg("check").arg(script.file("advice.toml"))).contains("f32"));

    let (csv, html) = (read("r.CSV"), read("r.html"));
    assert!(
        csv.starts_with("model,device,")
            && csv.lines().count() == 7
            && csv.lines().nth(1).unwrap().starts_with("\"'=<b>"),
        "{csv}"
    );
    assert!(
        html.matches("<svg").count() == 4
            && html.contains("&lt;b&gt;")
            && !html.contains("<b>")
            && !html.contains("src=")
    );
}

#[test]
fn a_function_is_given_the_users_input_and_never_invented_input() {
    let script = Scripted::new();
    let bench = || {
        let mut command = on_the_cpu();
        command
            .args(["bench", "--batch-sizes", "2", "--repeats", "1", "--config"])
            .arg(script.write_config(&Scripted::model("f")));
        command
    };
    assert_refused(&mut bench(), &["--input", "`example`"]);
    assert!(script.calls().is_empty());
    script.write("a.txt", "one\ntwo");
    stdout(bench().arg("--input").arg(script.file("a.txt")));
    assert!(script.calls().iter().all(|batch| *batch == ["one", "two"]) && !script.calls().is_empty());
}

fn load(daemon: &Daemon, path: &str, flags: &[&str]) -> Command {
    let mut command = batchd();
    command.args(["bench", "--server", &format!("http://{}{path}", daemon.address)]).args(flags);
    command
}

fn rows_of(command: &mut Command) -> Vec<Value> {
    serde_json::from_str(&stdout(command.args(["--json", "--duration", "300ms"]))).unwrap()
}

#[test]
fn a_server_is_loaded_with_its_key_and_its_refusal_is_shown() {
    let daemon = Daemon::tiny(&["--api-key", "secret"]);
    for path in ["", "/v1/", "/v1/infer"] {
        let rows = rows_of(load(&daemon, path, &["--concurrency", "1,3", "--items-per-request", "4"]).envs([
            ("BATCHD_API_KEY", "secret"),
            ("HTTP_PROXY", "http://127.0.0.1:1"),
            ("NO_PROXY", ""),
            ("no_proxy", ""),
        ]));
        assert_eq!(rows.iter().map(|row| &row["concurrency"]).collect::<Vec<_>>(), [1, 3]);
        for row in rows {
            assert!(row["errors"] == 0 && row["p50_ms"].as_f64() <= row["p99_ms"].as_f64(), "{row}");
            assert!(
                (row["items_per_s"].as_f64().unwrap() / row["requests_per_s"].as_f64().unwrap() - 4.0).abs() < 1e-9
            );
        }
    }
    assert_refused(&mut load(&daemon, "", &[]), &["401"]);
    assert_refused(&mut load(&daemon, "", &["--api-key", "secret", "--model", "other"]), &["no model is named"]);
    assert_refused(
        &mut load(&daemon, "", &["--api-key", "secret", "--p99", "1ns", "--duration", "100ms"]),
        &["by itself takes"],
    );
    assert_refused(batchd().args(["bench", "--server", "localhost:1"]), &["http://"]);
}

/// One request at a time, which sleeps for at least 20 ms, cannot pass 50 a second.
fn slow_server(script: &Scripted) -> Daemon {
    script.write("slow.py", "import time\ndef run(items):\n    time.sleep(0.02)\n    return [[1.0]]");
    Daemon::spawn(&mut script.command("[models.f]\npython = 'slow.py:run'\nmax_batch_size = 1"))
}

#[test]
fn arrivals_do_not_wait_for_a_server_that_is_behind() {
    let script = Scripted::new();
    let row = rows_of(&mut load(&slow_server(&script), "", &["--rates", "200"])).remove(0);
    // About 72 arrive in 360 ms, and the last waits for all the others.
    assert!(
        row["kept_up"] == false
            && row["max_ms"].as_f64().unwrap() > 600.0
            && row["requests_per_s"].as_f64().unwrap() <= 50.0,
        "{row}"
    );
}

#[test]
fn the_search_stops_where_the_server_falls_behind() {
    let script = Scripted::new();
    let rows = rows_of(&mut load(&slow_server(&script), "", &["--p99", "1m"]));
    let (first, last) = (&rows[0], &rows[rows.len() - 1]);
    assert!(first["kept_up"] == true && last["kept_up"] == false, "{rows:?}");
}

#[test]
fn bad_input_is_refused() {
    let folder = TempDir::new().unwrap();
    for (name, content, words) in
        [("a.jsonl", "{\"text\": \"a\"}\n{\"body\": \"b\"}", "line 2"), ("a.txt", "\n", "no rows")]
    {
        fs::write(folder.path().join(name), content).unwrap();
        assert_refused(
            on_the_cpu().current_dir(&folder).args(["bench", "--model", TINY, "--input", name]),
            &["--input", words],
        );
    }
    assert_refused(on_the_cpu().args(["bench", "--batch-sizes", "0"]), &["--batch-sizes"]);
    assert_refused(on_the_cpu().args(["bench", "--output", "a.pdf"]), &[".html"]);
    assert_refused(on_the_cpu().args(["bench", "--output", "nowhere/a.csv"]), &["no folder"]);
    assert_refused(on_the_cpu().args(["bench", "--rates", "5"]), &["--server"]);
}

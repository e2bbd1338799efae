//! `batchd status`

use std::{
    io::{BufRead, BufReader},
    net::TcpListener,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::support::*;

fn status_of(server: &str) -> Command {
    let mut command = batchd();
    command.args(["status", "--server", server]);
    command
}

#[test]
fn the_tables_show_the_status_and_a_callers_text_cannot_steer_the_terminal() {
    let script = Scripted::new();
    let daemon = script.serve(&format!("[models.m]\nsource = {TINY:?}\n[pipelines.p]\nonly.model = 'm'"));
    (0..3).for_each(|_| drop(daemon.infer(json!({"model": "m", "input": "a"}))));
    let hostile = json!({"model": "f", "id": "a\u{1b}[2J\nb", "input": [{"raise": "\u{9b}31m\u{202e}\r"}]});
    daemon.post("/v1/infer", hostile).expect(422);

    let text = stdout(&mut status_of(&daemon.address));
    let row = |start: &str| {
        let row = text
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .find(|row| row.starts_with(start));
        row.unwrap_or_else(|| panic!("no {start} in {text}"))
    };
    assert!(
        row("batchd").ends_with(", healthy")
            && row("m embedding").ends_with(" 3 0")
            && row("f python").ends_with(" 0 1")
    );
    assert!(row("p pipeline").ends_with("- - 0 0") && row("cpu idle m").contains(&daemon.processor().to_string()));
    assert!(row(r"a\u{1b}[2J\nb f").contains(r"function_failed ValueError: \u{9b}31m\u{202e}"), "{text}");
    assert!(text.chars().all(|c| c == '\n' || !c.is_control()));

    let shown: Value = serde_json::from_str(&stdout(status_of(&daemon.address).arg("--json"))).unwrap();
    assert_eq!(shown["models"][1]["requests"]["succeeded"], 3);
}

#[test]
fn a_watch_follows_the_daemon_and_ends_with_its_reader() {
    let daemon = Daemon::tiny(&[]);
    let mut watch = status_of(&daemon.address).args(["--watch", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines().take(60);
    let mut served =
        lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap()["models"][0]["items_served"].take());
    assert_eq!(served.next(), Some(json!(0)));
    daemon.infer(json!({"input": "a"}));
    assert!(served.any(|items| items == 1));
    drop(served);
    eventually("it ended", || watch.try_wait().unwrap().is_some());
}

#[test]
fn it_reaches_a_daemon_behind_a_key_and_tls_or_says_why_not() {
    let (script, own) = (Scripted::new(), rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    script.write("cert.pem", &own.cert.pem());
    script.write("key.pem", &own.signing_key.serialize_pem());
    script.write("key", "right\n");
    let toml = format!("tls_cert = 'cert.pem'\ntls_key = 'key.pem'\napi_key = 'right'\nmodels.m.source = {TINY:?}");
    let daemon = Daemon::spawn(&mut script.command(&toml));
    let url = format!("https://{}/", daemon.address);
    let trusting = || {
        let mut command = status_of(&url);
        command.arg("--ca-cert").arg(script.file("cert.pem"));
        command
    };
    assert!(stdout(trusting().env("BATCHD_API_KEY", "right")).contains("healthy"));
    assert!(stdout(trusting().env("BATCHD_API_KEY_FILE", script.file("key"))).contains("healthy"));
    assert_refused(&mut trusting(), &["set BATCHD_API_KEY"]);
    assert_refused(trusting().env("BATCHD_API_KEY", "wrong"), &["refused the API key"]);
    assert_refused(status_of(&url).env("BATCHD_API_KEY", "right"), &["certificate"]);

    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    assert_refused(batchd().arg("status").env("BATCHD_LISTEN", &closed), &[&closed, "is batchd running"]);
    assert_refused(&mut status_of("ftp://127.0.0.1"), &["must be a URL"]);
}

//! `--server`

use super::*;

/// It listens on the port of an earlier one, if there is one.
fn serve(desk: &Desk, earlier: Option<Daemon>) -> Daemon {
    let address = earlier.map_or("127.0.0.1:0".into(), |daemon| daemon.address.clone());
    let mut command = batchd();
    command.args(["serve", "--device", "cpu", "--model", "f", "--listen", &address]);
    Daemon::spawn(command.arg("--config").arg(desk.script.file("batchd.toml")))
}

fn at_the_gate<'a>(desk: &'a Desk, daemon: &Daemon) -> (String, Running<'a>) {
    desk.write_items("a.jsonl", texts(4).into_iter().chain(with_a_gate()));
    let arguments = format!("a.jsonl -o out.jsonl --server http://{}/", daemon.address);
    let job = desk.start(&arguments);
    eventually("the function reached the gate", || desk.script.was_given(&json!({"wait_for": "go"})));
    (arguments, job)
}

#[test]
fn a_job_outlasts_a_restart_of_the_server() {
    let desk = Desk::new();
    let daemon = serve(&desk, None);
    let (_, job) = at_the_gate(&desk, &daemon);
    let _daemon = serve(&desk, Some(daemon));
    desk.script.write("go", "");
    job.wait().expect(0, &["trying again", "10 rows"]);
    assert_eq!(desk.outputs("out.jsonl"), json!([texts(4), with_a_gate().into()].concat()));
}

#[test]
fn a_model_that_changes_on_the_server_is_never_mixed_in() {
    let desk = Desk::new();
    let daemon = serve(&desk, None);
    let (arguments, job) = at_the_gate(&desk, &daemon);
    desk.script.write("scripted.py", "def run(items): return [1] * len(items)");
    let _daemon = serve(&desk, Some(daemon));
    job.wait().expect(1, &["the server's model has changed"]);
    assert!(!desk.has("out.jsonl"));
    desk.run(&format!("{arguments} --overwrite")).expect(0, &[]);
    assert_eq!(desk.outputs("out.jsonl"), json!(vec![1; 10]));
}

#[test]
fn a_servers_limits_fail_only_the_row_that_is_past_them() {
    let desk = Desk::new();
    let mut items = texts(300);
    items[17] = json!("x".repeat(100_000));
    desk.write_items("a.jsonl", items);
    let daemon = Daemon::tiny(&["--max-body-bytes", "300", "--max-connections", "8"]);
    desk.run(&format!("a.jsonl -o out.jsonl --server {}", daemon.address))
        .expect(3, &["300 rows, 1 failed", "line 18"]);
    desk.run("a.jsonl -o here.jsonl --model tiny").expect(0, &[]);
    let mut expected = desk.outputs("here.jsonl");
    expected[17] = json!("too_large");
    assert_eq!(desk.outputs("out.jsonl"), expected);
}

#[test]
fn it_speaks_tls_with_the_key_and_never_shows_that() {
    let (desk, own) = (Desk::new(), rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    desk.script.write("cert.pem", &own.cert.pem());
    desk.script.write("key.pem", &own.signing_key.serialize_pem());
    desk.script.write("a.txt", "a");
    let keys = "tls_cert = 'cert.pem'\ntls_key = 'key.pem'\napi_key = 's3cret'";
    let daemon = Daemon::spawn(&mut desk.script.command(&format!("{keys}\nmodels.m.source = {TINY:?}")));
    let run = |flags: &str, key: &str| {
        let mut command = desk.command(&format!("a.txt -o out.jsonl --server https://{}{flags}", daemon.address));
        desk.spawn(command.envs([("BATCHD_API_KEY", key), ("BATCHD_LOG_LEVEL", "debug")])).wait()
    };
    run("", "s3cret").expect(1, &["certificate"]);
    run(" --ca-cert cert.pem", "wrong").expect(1, &["BATCHD_API_KEY"]);
    run(" --ca-cert cert.pem --model other", "s3cret").expect(1, &["no model is named \"other\"", "[\"m\"]"]);
    run(" --ca-cert cert.pem --precision f32", "s3cret").expect(2, &["--precision"]);
    assert!(!run(" --ca-cert cert.pem", "s3cret").expect(0, &["1 row"]).log.contains("s3cret"));
}

//! Users' functions and programs, while all goes well.

use std::{path::Path, process::Command};

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn the_examples_answer_the_requests_in_their_first_lines() {
    let run = |example: &str| -> Value {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../examples/{example}/batchd.toml"));
        let daemon = Daemon::spawn(Daemon::command().arg("--config").arg(&file).env("PYTHONDONTWRITEBYTECODE", "1"));
        let text = std::fs::read_to_string(file).unwrap().replace("localhost:8080", &daemon.address);
        let curl = text.lines().nth(1).unwrap().trim_start_matches("# ").to_owned() + " --noproxy '*'";
        let mut answer: Value = serde_json::from_str(&stdout(Command::new("sh").args(["-c", &curl]))).unwrap();
        if let Some(vector) = answer["output"][0].get("vector") {
            assert_eq!(vector, &daemon.infer(json!({"model": "minilm", "input": "Fish & chips"}))[0]);
        }
        answer["output"].take()
    };
    assert_eq!(run("function"), json!([{"cat": 2, "other": 1}]));
    let output = run("pipeline");
    assert_eq!((&output[0]["text"], vector(&output[0]["vector"]).len()), (&json!("Fish & chips"), 384));
}

#[test]
fn any_json_comes_back_whole_and_the_module_is_imported_once_and_given_nothing_invented() {
    let script = Scripted::new();
    let daemon = script.serve("");
    let items = json!([null, true, -1.5, "a\n\"犬\u{2028}😀", [[], {}], {"k": [1]}, "x".repeat(3 << 20)]);
    assert_eq!(daemon.infer(json!({"input": items})), items);
    assert_eq!(daemon.infer(json!({"input": {"one": 1}})), json!([{"one": 1}]));
    let spread_out = b"{\"input\": [{\"evaluate\":\r\n \"str(2 ** 70 + 1)\"},\n{\"a\":\n1}]}";
    assert_eq!(
        daemon.send("POST", "/v1/infer", spread_out).expect(200)["output"],
        json!(["1180591620717411303425", {"a": 1}])
    );

    assert_eq!((script.calls().concat().len(), script.calls()[0].len()), (10, 1));
    assert_eq!(daemon.log().matches("is being imported").count(), 1);
    daemon.post("/v1/infer", json!({"input": []})).expect_error(400, "invalid_request", "empty");
    daemon.post("/v1/infer", json!({"input": vec![0; 16_385]})).expect_error(413, "too_large", "16384");
    daemon.post("/v1/infer", json!({"input": 1, "dimensions": 2})).expect_error(422, "invalid_input", "`dimensions`");
    daemon.post("/v1/infer", json!({"input": 1, "python": "os:system"})).expect_error(400, "invalid_request", "python");
    daemon.post("/v1/infer", json!({"input": 1, "model": "scripted.py:run"})).expect_error(404, "unknown_model", "");
}

#[test]
fn what_it_prints_goes_to_the_log_and_never_into_an_answer() {
    let script = Scripted::new();
    let daemon = Daemon::spawn(script.command(&Scripted::model("f")).args(["--log-format", "json"]));
    let noisy = [r#"print('{"batch": 1, "output": [666]}')"#, r"os.write(1, b'from C \xff\n')", "sys.stdin.read()"];
    let items = noisy.map(|expression| json!({"evaluate": expression}));
    assert_eq!(daemon.infer(json!({"input": items})), json!([null, 9, ""]));
    eventually("it was logged", || daemon.log().contains("666") && daemon.log().contains("from C"));
    let lines: Vec<Value> = daemon.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["model"] == "f" && line["message"] == "from C \u{fffd}"));
}

#[test]
fn it_runs_in_the_files_folder_with_its_env_and_interpreter_and_none_of_the_daemons_secrets() {
    let script = Scripted::new();
    write_script(&script.file("python"), "export CHOSEN=yes; exec python3 \"$@\"");
    script.write("neighbour.py", "VALUE = 7");
    script.write("json.py", "raise SystemExit('this stood in for the standard module')");
    let mut command = script.command(&(Scripted::model("f") + "interpreter = './python'\nenv = { A = 'b c' }"));
    let daemon = Daemon::spawn(command.envs([("HF_TOKEN", "secret"), ("BATCHD_KEY", "secret"), ("OWN_KEY", "kept")]));
    let evaluate = |expression: &str| daemon.infer(json!({"input": {"evaluate": expression}}))[0].take();
    let variables =
        "[os.environ[name] for name in ('CHOSEN', 'A', 'OWN_KEY', 'CUDA_VISIBLE_DEVICES', 'BATCHD_REPLICA')]";
    assert_eq!(evaluate(variables), json!(["yes", "b c", "kept", "", "0"]));
    assert_eq!(evaluate("['secret' in os.environ.values(), __import__('neighbour').VALUE]"), json!([false, 7]));
    assert!(script.file("calls.jsonl").exists());
}

#[test]
fn a_function_may_be_async_a_generator_or_in_a_package() {
    let script = Scripted::new();
    std::fs::create_dir(script.file("package")).unwrap();
    let source = "\u{feff}import asyncio\r\nasync def later(items):\r\n  await asyncio.sleep(0)\r\n  return tuple(items)\r\n\
                  def lazy(items):\r\n  yield from items\r\ndef keyed(items):\r\n  return {item: 1 for item in items}\r\n";
    script.write("package/forms.py", source);
    let toml = "[models]\nlater.python = 'package/forms.py:later'\nlazy.python = 'package.forms:lazy'\nkeyed.python = 'package.forms:keyed'";
    let daemon = Daemon::spawn(&mut script.command(toml));
    for model in ["later", "lazy"] {
        assert_eq!(daemon.infer(json!({"model": model, "input": [1, 2, 3]})), json!([1, 2, 3]));
    }
    daemon.post("/v1/infer", json!({"model": "keyed", "input": "a"})).expect_error(
        422,
        "function_failed",
        "not a dict",
    );
}

#[test]
fn a_function_that_cannot_load_stops_the_start_with_the_cause() {
    let script = Scripted::new();
    script.write("broken.py", "import json\n\nimport no_such_package\n");
    for (keys, causes) in [
        ("python = 'broken.py:f'", &["broken.py\", line 3", "ModuleNotFoundError"][..]),
        ("python = 'scripted.py:absent'", &["no attribute 'absent'"]),
        ("python = 'scripted.py:run'\ninterpreter = 'python0'", &["cannot run python0"]),
        ("command = ['sh', '-c', 'echo no licence >&2; exit 3']", &["no licence", "exit status: 3"]),
        ("command = ['sh', '-c', 'read line; echo []; sleep 600']", &[r#"such as {"batch": 0, "output": [...]}"#]),
        ("command = ['cat']", &["unknown field `input`"]),
    ] {
        assert_refused(
            &mut script.command(&format!("[models.m]\n{keys}")),
            &[&["cannot load the model m"], causes].concat(),
        );
    }
}

#[test]
fn any_program_can_speak_the_line_protocol() {
    let script = Scripted::new();
    let program = r#"echo '[INFO] starting'
        while read -r line; do
          case $line in
            *'"odd"'*) printf '%s\n' "$line" | sed 's/"input":.*/"error": "not even"}/' ;;
            *'"no"]'*) printf '%s\n' "$line" | sed 's/"input"/"errors": {"0": "refused"}, "output"/' ;;
            *) printf '%s\n' "$line" | sed 's/"input"/"output"/; s/cat/dog/g' ;;
          esac
        done"#;
    write_script(&script.file("program"), program);
    let daemon = Daemon::spawn(&mut script.command("[models.m]\ncommand = ['./program']\nmax_batch_size = 1"));
    assert_eq!(daemon.infer(json!({"input": ["cat", 2, {"cat": "a\ncat"}]})), json!(["dog", 2, {"dog": "a\ndog"}]));
    daemon.post("/v1/infer", json!({"input": [1, "odd"]})).expect_error(422, "function_failed", "not even");
    assert_eq!(
        daemon.post("/v1/infer", json!({"input": [1, "no"]})).expect_error(422, "invalid_input", "refused")["index"],
        1
    );
    assert!(daemon.log().contains("[INFO] starting"));
}

#[test]
fn an_example_warms_it_up_and_max_wait_and_max_batch_size_shape_its_batches() {
    let script = Scripted::new();
    let daemon = script.serve("example = { a = [1] }\nmax_batch_size = 4\nmax_wait = '1h'");
    let warm_up = script.calls();
    assert!(!warm_up.is_empty() && warm_up.concat().iter().all(|item| *item == json!({"a": [1]})));
    assert!(daemon.greeting.contains(r#"/v1/infer"#) && daemon.greeting.contains(r#""input": [{"a":[1]}]"#));
    std::thread::scope(|scope| {
        for caller in 0..8 {
            let daemon = &daemon;
            scope.spawn(move || assert_eq!(daemon.infer(json!({"input": caller})), json!([caller])));
        }
    });
    assert_eq!(Vec::from_iter(script.calls()[warm_up.len()..].iter().map(Vec::len)), [4, 4]);
}

#[test]
fn a_slow_batch_holds_up_neither_another_replica_nor_another_model() {
    let script = Scripted::new();
    let toml =
        format!("models.tiny.source = {TINY:?}{}replicas = 2{}", Scripted::model("slow"), Scripted::model("other"));
    let (daemon, slow) = (Daemon::spawn(&mut script.command(&toml)), json!({"wait_for": "open"}));
    daemon.post("/v1/requests", json!({"id": "slow", "model": "slow", "input": slow})).expect(202);
    eventually("it began", || script.was_given(&slow));
    for model in ["slow", "other", "tiny"] {
        daemon.infer(json!({"model": model, "input": ["a", "b", "c"]}));
    }
    assert_eq!(daemon.get("/v1/requests/slow").expect(200)["state"], "running");
    script.write("open", "");
    assert_eq!(daemon.get("/v1/requests/slow?wait=1h").expect(200)["output"], json!([slow]));
}

#[test]
fn a_replicas_children_count_in_its_readings_and_end_with_the_daemon() {
    for signal in [Signal::TERM, Signal::KILL] {
        let script = Scripted::new();
        let mut daemon = script.serve("");
        let (replica, child) = (daemon.processor(), as_pid(&daemon.infer(json!({"input": {"busy_child": 1}}))[0]));
        eventually("the child showed", || {
            let shown = daemon.status()["processors"][0].take();
            let [rss, peak] = ["rss_bytes", "peak_rss_bytes"].map(|key| shown[key].as_u64().unwrap());
            rss > 200 << 20 && peak >= rss && shown["cpu_percent"].as_f64().unwrap() > 10.0 && shown["replica"] == 0
        });
        daemon.infer(json!({"input": {"evaluate": "bool(__import__('atexit').register(Path('bye').touch))"}}));
        kill_process(daemon.pid(), signal).unwrap();
        daemon.wait();
        eventually("both ended", || has_ended(replica) && has_ended(child));
        assert!(signal == Signal::KILL || script.file("bye").exists());
    }
}

#[test]
fn an_id_joins_the_same_value_however_it_is_written_and_outputs_count_at_their_size() {
    let script = Scripted::new();
    let daemon = Daemon::spawn(script.command(&Scripted::model("f")).args(["--max-result-bytes", "1MiB"]));
    let send = |input: &str| daemon.send("POST", "/v1/infer", format!(r#"{{"id": "x", "input": {input}}}"#).as_bytes());
    send(r#"{"a": 1180591620717411303424, "b": "é"}"#).expect(200);
    send(r#"[ {"b":"\u00e9","a":1180591620717411303424} ]"#).expect(200);
    send(r#"{"a": 1180591620717411303425, "b": "é"}"#).expect_error(409, "conflict", "other content");
    assert_eq!(script.calls().len(), 1);

    daemon.infer(json!({"id": "large", "input": {"evaluate": "'x' * 2_000_000"}}));
    daemon.post("/v1/requests", json!({"input": 1})).expect_error(429, "results_full", "");
    daemon.delete("/v1/requests/large").expect(200);
    daemon.post("/v1/requests", json!({"input": vec![1; 100]})).expect(202);
}

#[test]
fn the_openai_route_serves_a_function_that_gives_vectors() {
    let script = Scripted::new();
    let daemon = script.serve("");
    let answer = daemon.post("/v1/embeddings", json!({"input": [[0.5, 2]], "encoding_format": "base64"})).expect(200);
    assert!(answer["data"][0]["embedding"].is_string() && vector(&answer["data"][0]["embedding"]) == [0.5, 2.0]);
    daemon.post("/v1/embeddings", json!({"input": "text"})).expect_error(422, "invalid_input", "no vector");
}

#[test]
fn the_default_timeout_is_the_same_from_the_file_a_flag_or_a_variable_for_every_kind_of_model() {
    let script = Scripted::new();
    let models = format!("pipelines.p.a.model = 'f'\nmodels.tiny.source = {TINY:?}{}", Scripted::model("f"));
    for way in ["file", "flag", "variable"] {
        let mut command =
            script.command(&format!("{}{models}", if way == "file" { "request_timeout = '200ms'\n" } else { "" }));
        command.args((way == "flag").then_some("--request-timeout=200ms"));
        let daemon = Daemon::spawn(command.envs((way == "variable").then_some(("BATCHD_REQUEST_TIMEOUT", "200ms"))));
        freeze(daemon.processor());
        for (model, input) in
            [("f", json!({"wait_for": "never"})), ("p", json!({"wait_for": "never"})), ("tiny", json!("a"))]
        {
            let request = json!({"model": model, "input": input});
            for route in ["/v1/infer", "/v1/embeddings"] {
                daemon.post(route, request.clone()).expect_error(504, "deadline_exceeded", "");
            }
            let id = daemon.post("/v1/requests", request).expect(202)["id"].take();
            let result = daemon.get(&format!("/v1/requests/{}?wait=1h", id.as_str().unwrap())).expect(200);
            assert_eq!(result["error"]["code"], "deadline_exceeded");
        }
        daemon.infer(json!({"model": "f", "input": {"evaluate": "time.sleep(0.3)"}, "timeout_ms": 60_000}));
    }
}

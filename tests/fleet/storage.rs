//! What the broker holds: large items, snapshots, and nothing once it is all taken.

use serde_json::json;

use crate::*;

#[test]
fn an_item_or_a_result_past_the_message_limit_goes_through_the_object_store_and_leaves_nothing() {
    let (nats, script) = (Nats::start(1, "max_payload: 65536"), Scripted::new());
    let (_node, gateway) = (nats.function(&script, ""), nats.gateway(&[]));
    let large = "é".repeat(1 << 20);
    gateway.submit(
        json!([{"id": "item", "input": ["a", large]}, {"id": "result", "input": {"evaluate": "'x' * 3_000_000"}}]),
    );
    assert!(gateway.result("item")["output"] == json!(["a", large]));
    assert!(gateway.result("result")["output"] == json!(["x".repeat(3_000_000)]));
    assert!(nats.stream("OBJ_batchd")["state"]["bytes"].as_u64().unwrap() > 5_000_000);

    // The second stays, so the first cannot go with all that is older.
    gateway.submit(json!({"id": "kept", "input": 1}));
    gateway.result("kept");
    gateway.submit(json!({"id": "small", "input": 2}));
    gateway.post("/v1/results", json!({"ids": ["item", "result", "small"], "wait": "1m", "take": true})).expect(200);
    let held = || ["OBJ_batchd", "batchd-data", "batchd-work"].map(|stream| nats.messages_in(stream));
    eventually("only one result was left", || held() == [0, 1, 0]);
    assert_eq!(gateway.result("kept")["output"], json!([1]));
}

#[test]
fn the_log_is_cut_and_nodes_that_missed_it_catch_up_from_a_snapshot() {
    let nats = Nats::one();
    let (node, frozen) = (nats.tiny(&[]), nats.gateway(&[]));
    freeze(frozen.pid());
    node.submit(json!({"id": "oldest", "group": "g", "input": "a"}));
    let (oldest, cursor) = (node.result("oldest"), node.post("/v1/results", json!({})).expect(200)["cursor"].take());
    // With these IDs, one array is several messages.
    let ids = Vec::from_iter((0..10_000).map(|number| format!("{number:0256}")));
    node.submit(ids.iter().map(|id| json!({"id": id, "input": "a"})).collect());
    node.post("/v1/results", json!({"ids": ids[1..], "wait": "1m", "take": true})).expect(200);
    eventually("the log was cut", || nats.stream("batchd-log")["state"]["first_seq"] != 1);

    thaw(frozen.pid());
    for reader in [joined(frozen), nats.gateway(&[])] {
        eventually("it caught up", || reader.get("/v1/requests/oldest").body == oldest);
        assert_eq!(reader.post("/v1/results", json!({"group": "g"})).expect(200)["results"], json!([oldest]));
        assert_eq!(reader.post("/v1/results", json!({"after": cursor})).expect(200)["results"][0]["id"], ids[0]);
        assert_eq!(reader.status()["results"], node.status()["results"]);
    }
}

#[test]
fn what_the_broker_has_lost_fails_as_damaged() {
    let (nats, script) = (Nats::one(), Scripted::new());
    let (gateway, node) = (nats.gateway(&[]), nats.function(&script, ""));
    node.submit(json!({"id": "result", "input": 1}));
    node.result("result");
    drop(node);
    gateway.await_nodes(1);
    gateway.submit(json!({"id": "input", "input": 2}));
    nats.call("STREAM.PURGE.batchd-data", "");
    let _node = nats.function(&script, "");
    for id in ["input", "result"] {
        let error = gateway.result(id)["error"].take();
        assert!(error["code"] == "store_damaged" && error["message"].as_str().unwrap().contains(id), "{error}");
    }
}

#[test]
fn past_max_requests_submissions_are_refused() {
    let (nats, script) = (Nats::one(), Scripted::new());
    let node = nats.function(&script, "[fleet]\nmax_requests = 2");
    let requests = json!([{"id": "a", "input": 1}, {"id": "b", "input": 2}]);
    node.submit(requests.clone());
    node.submit(requests);
    node.post("/v1/requests", json!({"input": 3})).expect_error(429, "results_full", "max_requests");
    node.post("/v1/results", json!({"ids": ["a"], "wait": "1m", "take": true})).expect(200);
    node.submit(json!({"input": 3}));
}

#[test]
fn a_fleet_refuses_requests_before_its_broker_is_full_and_its_results_can_still_be_taken() {
    let of_account =
        "accounts { a { jetstream { max_file: 40MB }, users: [{ user: u, password: p }] } }\nno_auth_user: u";
    let of_server = "jetstream { max_file_store: 40MB }";
    for (servers, limit) in [(1, of_account), (1, of_server), (3, of_server)] {
        let (nats, script) = (Nats::start(servers, limit), Scripted::new());
        let node = nats.function(&script, "");
        let max_bytes = || node.status()["fleet"]["max_bytes"].as_u64().unwrap();
        eventually("it knew its room", || max_bytes() < 1 << 30);
        assert!((15 << 20..=20 << 20).contains(&max_bytes()), "{}", max_bytes());

        let submit = || node.post("/v1/requests", json!({"input": "x".repeat(500_000)}));
        let refusal = std::iter::repeat_with(submit).take(100).find(|reply| reply.status != 202);
        refusal.unwrap().expect_error(429, "results_full", &max_bytes().to_string());
        node.await_status("/store/unfinished", 0);
        node.post("/v1/results", json!({"take": true, "max": 10})).expect(200);
        submit().expect(202);
    }
}

#[test]
fn the_queue_of_a_model_that_is_gone_is_deleted() {
    let (nats, script) = (Nats::one(), Scripted::new());
    let node = nats.function(&script, "");
    node.submit(json!({"id": "a", "input": 1}));
    node.result("a");
    drop(node);
    let queues = || nats.stream("batchd-work")["state"]["consumer_count"].take();
    assert_eq!(queues(), 1);
    let _gateway = nats.gateway(&[]);
    eventually("it went", || queues() == 0);
}

#[test]
fn a_fleet_of_format_1_opens_whole() {
    let (mut nats, script) = (Nats::one(), Scripted::new());
    nats.kill(0);
    stdout(
        std::process::Command::new("tar")
            .arg("-xzf")
            .arg(fixture_path("fleet-format-1.tar.gz"))
            .arg("-C")
            .arg(nats.store(0)),
    );
    nats.restart(0);
    let node = nats.function(&script, "");
    let requests = json!([
        {"id": "pieces", "input": Vec::from_iter(0..20)},
        {"id": "succeeded", "group": "g", "input": [{"a": "é", "b": [1, 2]}]},
        {"id": "object", "input": ["x".repeat(9000)]},
        {"id": "waiting", "group": "g", "input": [3, 4]},
    ]);
    for request in requests.as_array().unwrap() {
        assert_eq!(node.result(request["id"].as_str().unwrap())["output"], request["input"]);
        assert_eq!(node.submit(request.clone())["state"], "succeeded");
    }
    node.post("/v1/infer", json!({"id": "failed", "input": {"refuse": "no"}})).expect_error(422, "invalid_input", "no");
    assert_eq!(script.calls().concat().len(), 2, "only what waited has run");
}

#[test]
fn a_stream_of_another_format_is_left_alone() {
    let nats = Nats::one();
    let config = json!({"name": "batchd-log", "subjects": ["batchd.log"], "description": "batchd fleet, format 2"});
    nats.call("STREAM.CREATE.batchd-log", &config.to_string());
    let node = Daemon::tiny(&["--nats", &nats.url()]);
    node.post("/v1/requests", json!({"input": "a"})).expect_error(503, "unavailable", "format 2");
    assert_eq!(nats.messages_in("batchd-log"), 0);
}

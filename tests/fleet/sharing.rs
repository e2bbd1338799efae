//! What is asked of one node holds on all, and work goes where it can run.

use serde_json::{Value, json};

use crate::*;

fn items_of(script: &Scripted) -> usize {
    script.calls().concat().len()
}

#[test]
fn a_request_is_submitted_to_one_node_run_on_a_second_and_collected_from_a_third() {
    let nats = Nats::one();
    let (worker, [first, second]) = (nats.tiny(&[]), [(); 2].map(|()| nats.gateway(&[])));
    for number in 0..50 {
        let id = number.to_string();
        first.submit(json!({"id": id, "input": ["a", "the cat"]}));
        assert_ne!(second.state(&id), "unknown");
        let answer = second.result(&id);
        assert_eq!(vectors(&answer["output"]), worker.embed(json!({"input": ["a", "the cat"]})));
        assert_eq!(answer["served_by"]["nodes"], json!([worker.name()]));
        assert_eq!(first.delete(&format!("/v1/requests/{id}")).expect(200)["forgotten"], true);
        second.get(&format!("/v1/requests/{id}")).expect(404);
    }
    first.post("/v1/infer", json!({"input": "a"})).expect_error(404, "unknown_model", "/v1/requests");
    first.get("/health").expect(200);
}

#[test]
fn a_gateway_refuses_what_a_node_with_the_model_refuses() {
    let nats = Nats::one();
    let (worker, gateway) = (nats.tiny(&[]), nats.gateway(&[]));
    let mut many = vec![json!("a b c d e f"); 16_000];
    many[15_000] = json!({"image": ""});
    for bad in [
        json!({"input": 5}),
        json!({"input": []}),
        json!({"input": "a", "id": ""}),
        json!({"input": "a", "colour": "red"}),
        json!({"input": "a", "model": "other"}),
        json!({"input": "a", "dimensions": 9999}),
        json!({"input": "a", "prompt_name": "none"}),
        json!({"input": "a", "outputs": ["step"]}),
        json!({"input": "a", "timeout_ms": 0}),
        json!({"input": ["a", "b ".repeat(999)], "truncate": false}),
        json!({"input": many}),
    ] {
        let [own, relayed] = [&worker, &gateway].map(|node| node.post("/v1/requests", json!([{"input": "a"}, bad])));
        assert!(own.status >= 400, "{own:?}");
        assert_eq!((own.status, own.body), (relayed.status, relayed.body));
    }
    assert_eq!(worker.status()["models"][0]["items_served"], 0);
}

#[test]
fn ids_cancellations_deadlines_and_expiry_hold_across_nodes() {
    let (nats, script) = (Nats::one(), Scripted::new());
    let (worker, first, second) =
        (nats.function(&script, ""), nats.gateway(&["--result-ttl", "1s"]), nats.gateway(&[]));
    let gate = json!({"id": "gate", "input": {"wait_for": "go"}});
    second.submit(gate.clone());
    eventually("it ran", || first.state("gate") == "running");
    assert_eq!(first.submit(gate.clone())["state"], "running");
    first.post("/v1/requests", json!({"id": "gate", "input": 1})).expect_error(409, "conflict", "gate");

    second.submit(json!([{"id": "c", "input": "c"}, {"id": "g", "group": "g", "input": "g"}]));
    second.submit(json!({"id": "t", "input": "t", "timeout_ms": 300}));
    assert_eq!(first.delete("/v1/requests/c").expect(200)["state"], "cancelled");
    assert_eq!(first.delete("/v1/requests?group=g").expect(200)["cancelled"], 1);
    assert_eq!(worker.result("t")["error"]["code"], "deadline_exceeded");
    script.write("go", "");
    assert_eq!(worker.post("/v1/infer", gate).expect(200), first.result("gate"));

    first.submit(json!({"id": "brief", "input": "brief"}));
    eventually("it expired", || second.get("/v1/requests/brief").status == 404);
    assert_eq!(script.calls().concat(), [json!({"wait_for": "go"}), json!("brief")]);
    assert_eq!(second.state("gate"), "succeeded");
}

#[test]
fn callers_at_two_nodes_share_one_run_and_the_second_takes_over_if_the_first_dies() {
    let (nats, scripts) = (Nats::one(), [(); 2].map(|()| Scripted::new()));
    let [first, second] = scripts.each_ref().map(|script| nats.function(script, ""));
    let request = |id: &str| json!({"id": id, "input": {"wait_for": id}});
    let share = |id: &str, then: &dyn Fn()| {
        let _waiting = first.open("/v1/infer", request(id));
        eventually("it ran", || scripts[0].was_given(&json!({"wait_for": id})));
        std::thread::scope(|scope| {
            let joiner = scope.spawn(|| second.post("/v1/infer", request(id)).expect(200));
            eventually("it joined", || second.status()["queue"]["pending_bytes"] != 0);
            then();
            joiner.join().unwrap()["served_by"]["nodes"][0].take()
        })
    };
    assert_eq!(share("a", &|| scripts[0].write("a", "")), first.name());
    assert_eq!(items_of(&scripts[1]), 0);
    scripts[1].write("b", "");
    assert_eq!(share("b", &|| first.signal(rustix::process::Signal::KILL)), second.name());
}

#[test]
fn callers_who_join_a_submission_and_leave_at_once_do_not_hold_it_up() {
    let (nats, script) = (Nats::one(), Scripted::new());
    let node = nats.function(&script, "");
    script.write("hanging", "");
    node.submit((0..100).map(|number| json!({"id": number.to_string(), "input": number})).collect());
    // So they leave between their call and its echo.
    nats.pids().into_iter().for_each(freeze);
    node.post("/v1/infer", json!({"id": "99", "input": 99, "timeout_ms": 50})).expect(504);
    nats.pids().into_iter().for_each(thaw);
    script.remove("hanging");
    node.await_status("/store/unfinished", 0);
    assert_eq!(node.result("99")["output"], json!([99]));
}

#[test]
fn each_result_is_taken_once_whichever_nodes_are_asked() {
    let nats = Nats::one();
    let nodes = [nats.tiny(&[]), nats.gateway(&[]), nats.gateway(&[])];
    nodes[1].submit((0..2000).map(|number| json!({"id": number.to_string(), "input": "a"})).collect());
    let taken = std::sync::Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for node in &nodes {
            scope.spawn(|| {
                eventually("all were taken", || {
                    let drained =
                        node.post("/v1/results", json!({"max": 70, "take": true, "wait": "50ms"})).expect(200);
                    let mut taken = taken.lock().unwrap();
                    taken.extend(
                        drained["results"]
                            .as_array()
                            .unwrap()
                            .iter()
                            .map(|result| result["id"].as_str().unwrap().parse::<u32>().unwrap()),
                    );
                    taken.len() >= 2000
                });
            });
        }
    });
    let mut taken = taken.into_inner().unwrap();
    taken.sort_unstable();
    assert_eq!(taken, Vec::from_iter(0..2000));
}

#[test]
fn a_node_pulls_only_for_its_models_and_work_waits_for_one_that_has_none() {
    let (nats, script) = (Nats::one(), Scripted::new());
    let (tiny, gateway) = (nats.tiny(&[]), nats.gateway(&[]));
    let function = nats.function(&script, "");
    gateway.await_nodes(3);
    gateway.post("/v1/requests", json!({"input": "a"})).expect_error(400, "invalid_request", "several");
    tiny.submit(json!({"id": "f", "model": "f", "input": "a"}));
    function.submit(json!({"id": "tiny", "model": TINY, "input": "a"}));
    assert_eq!(gateway.result("f")["served_by"]["nodes"], json!([function.name()]));
    assert_eq!(gateway.result("tiny")["served_by"]["nodes"], json!([tiny.name()]));

    drop(function);
    gateway.await_nodes(2);
    gateway.submit(
        json!([{"id": "waits", "model": "f", "input": [1, 2]}, {"id": "bad", "model": "f", "input": 1, "top_k": 1}]),
    );
    let queues = gateway.status()["fleet"]["queues"].take();
    let queue = queues.as_array().unwrap().iter().find(|queue| queue["model"] == "f").unwrap();
    assert_eq!((&queue["nodes"], &queue["items_unfinished"]), (&json!(0), &json!(3)));
    let _back = nats.function(&script, "");
    assert_eq!(gateway.result("waits")["output"], json!([1, 2]));
    assert_eq!(gateway.result("bad")["error"]["code"], "invalid_input");
}

#[test]
fn a_stuck_node_holds_only_a_little_and_a_new_one_takes_the_rest() {
    let (nats, scripts) = (Nats::one(), [(); 2].map(|()| Scripted::new()));
    scripts[0].write("hanging", "");
    let stuck = nats.function(&scripts[0], "");
    stuck.submit((0..200).map(|number| json!({"input": number})).collect());
    eventually("it began", || items_of(&scripts[0]) > 0);
    let _new = nats.function(&scripts[1], "");
    eventually("the new node did nearly all", || items_of(&scripts[1]) >= 180);
    scripts[0].remove("hanging");
    stuck.await_status("/results/stored", 200);
    assert_eq!(items_of(&scripts[0]) + items_of(&scripts[1]), 200);
}

#[test]
fn a_large_request_spreads_over_nodes_and_has_the_answer_that_one_node_gives() {
    let (nats, scripts) = (Nats::one(), [(); 2].map(|()| Scripted::new()));
    scripts.iter().for_each(|script| script.write("hanging", ""));
    let nodes = scripts.each_ref().map(|script| nats.function(script, ""));
    let mut input = Vec::from_iter((0..300).map(Value::from));
    (input[7], input[250]) = (json!({"refuse": "early"}), json!({"refuse": "late"}));
    let request = json!({"input": input, "partial": true, "group": "g", "id": "large"});
    nodes[0].submit(request.clone());
    eventually("both had some", || scripts.iter().all(|script| items_of(script) > 0));
    scripts.iter().for_each(|script| script.remove("hanging"));

    let mut whole = nodes[1].result("large");
    assert_eq!(whole["served_by"]["nodes"].as_array().unwrap().len(), 2);
    let mut alone = Scripted::new().serve("").post("/v1/infer", request).expect(200);
    for answer in [&mut whole, &mut alone] {
        answer["timing"].take();
        answer["served_by"].as_object_mut().unwrap().remove("nodes");
    }
    assert_eq!(whole, alone);

    input[7] = json!(7);
    nodes[0].submit(json!({"input": input, "id": "strict"}));
    assert_eq!(nodes[0].result("strict")["error"]["index"], 250);
}

#[test]
fn the_pieces_of_a_built_in_models_request_add_up() {
    let nats = Nats::one();
    let node = nats.tiny(&[]);
    let input = Vec::from_iter((0..9000).map(|number| "the cat sat ".repeat(number % 40 + 1)));
    node.submit(json!({"id": "large", "input": input, "encoding_format": "base64"}));
    let [whole, alone] = [
        node.result("large"),
        node.post("/v1/infer", json!({"input": input, "encoding_format": "base64"})).expect(200),
    ];
    assert!(nats.stream("batchd-work")["state"]["last_seq"].as_u64().unwrap() > 1 && alone["truncated"] != 0);
    for field in ["output", "tokens", "truncated", "served_by"] {
        assert!(whole[field] == alone[field], "{field} differs");
    }
}

#[test]
fn one_version_serves_all_of_a_request_and_another_starts_it_again_when_that_is_gone() {
    let (nats, scripts) = (Nats::one(), [(); 2].map(|()| Scripted::new()));
    let old = nats.function(&scripts[0], "");
    let mut input = Vec::from_iter((0..60).map(Value::from));
    input[40] = json!({"wait_for": "never"});
    old.submit(json!({"id": "large", "input": input}));
    eventually("it was halfway", || scripts[0].was_given(&input[40]));

    scripts[1].write("scripted.py", "def run(items): return ['new'] * len(items)");
    let new = nats.function(&scripts[1], "");
    assert_eq!(new.get("/v1/requests/large?wait=3s").expect(200)["state"], "running");
    assert_eq!(new.status()["models"][0]["items_served"], 0);
    drop(old);
    let answer = new.result("large");
    assert_eq!(answer["output"], json!(vec!["new"; 60]));
    assert_eq!(answer["served_by"]["fingerprint"], new.status()["models"][0]["fingerprint"]);
}

#[test]
fn a_reload_brings_a_pipeline_to_the_fleet_and_a_new_version_to_what_waits() {
    let (nats, script) = (Nats::one(), Scripted::new());
    let (node, gateway) = (nats.function(&script, ""), nats.gateway(&[]));
    let mut input = Vec::from_iter((0..200).map(|number| json!(format!("a {number}"))));
    input[50] = json!({"wait_for": "go"});
    gateway.submit(json!({"id": "large", "input": input}));
    eventually("it had begun", || script.was_given(&input[50]));

    script.write("scripted.py", "def run(items): return ['the cat'] * len(items)");
    let pipeline = "[pipelines.both]\ntext.model = 'f'\nvector = { model = 'tiny', from = 'text' }";
    script.write_config(&format!("models.tiny.source = {TINY:?}\n{}{pipeline}", Scripted::model("f")));
    node.post("/v1/admin/reload", json!({})).expect(200);
    assert_eq!(gateway.result("large")["output"], json!(vec!["the cat"; 200]));

    gateway.submit(json!({"id": "steps", "model": "both", "input": input}));
    let expected = node.embed(json!({"model": "tiny", "input": vec!["the cat"; 200]}));
    assert_eq!(vectors(&gateway.result("steps")["output"]), expected);
    script.write_config(&format!("{}[fleet]\nname = 'other'", Scripted::model("f")));
    node.post("/v1/admin/reload", json!({})).expect_error(422, "invalid_input", "takes a restart");
}

#[test]
fn fleets_of_different_names_share_nothing() {
    let nats = Nats::one();
    let [one, other] = ["one", "other"].map(|name| nats.tiny(&["--fleet-name", name]));
    one.submit(json!({"id": "a", "input": "a"}));
    other.submit(json!({"id": "a", "input": "b"}));
    assert_ne!(one.result("a")["output"], other.result("a")["output"]);
    one.await_nodes(1);
}

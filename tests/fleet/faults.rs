//! Nodes and brokers that die, freeze or lose their network.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::{nats::Cable, *};

/// The first node is running the request `held`, which only the second could finish.
fn held_by_the_first(nats: &Nats, first_url: &str) -> ([Scripted; 2], [Daemon; 2]) {
    let scripts = [(); 2].map(|()| Scripted::new());
    let first = function_at(first_url, &scripts[0], "");
    first.submit(json!({"id": "held", "input": {"wait_for": "go"}}));
    eventually("it ran", || first.state("held") == "running");
    scripts[1].write("go", "");
    let second = nats.function(&scripts[1], "");
    (scripts, [first, second])
}

/// The second node finishes the request, and its result stands though the first comes back with its own.
fn outlives(nats: &Nats, first_url: &str, set_broken: impl Fn(&Daemon, bool)) {
    let (scripts, [first, second]) = held_by_the_first(nats, first_url);
    set_broken(&first, true);
    scripts[0].write("go", "");
    let answer = second.result("held");
    assert_eq!(answer["served_by"]["nodes"], json!([second.name()]));
    second.await_nodes(1);

    set_broken(&first, false);
    second.await_nodes(2);
    eventually("it rejoined", || first.get("/v1/requests/held").body == answer);
    first.await_status("/queue/requests", 0);
    assert_eq!(first.post("/v1/results", json!({})).expect(200)["results"], json!([answer]));
}

#[test]
fn a_frozen_nodes_work_goes_to_another() {
    let nats = Nats::one();
    outlives(&nats, &nats.url(), |node, is_broken| if is_broken { freeze(node.pid()) } else { thaw(node.pid()) });
}

#[test]
fn the_work_of_a_node_that_is_cut_off_goes_to_another() {
    let nats = Nats::one();
    let cable = Cable::to(&nats);
    outlives(&nats, &cable.url, |_, is_broken| cable.set_cut(is_broken));
}

#[test]
fn a_waiting_caller_is_answered_though_its_node_was_given_up_for_a_while() {
    let (nats, script) = (Nats::one(), Scripted::new());
    let cable = Cable::to(&nats);
    let (node, gateway) = (function_at(&cable.url, &script, ""), nats.gateway(&[]));
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| node.infer(json!({"id": "a", "input": {"wait_for": "go"}})));
        gateway.await_status("/store/unfinished", 1);
        cable.set_cut(true);
        gateway.await_status("/store/unfinished", 0);
        cable.set_cut(false);
        eventually("it rejoined", || node.get("/v1/requests/a").status == 404);
        script.write("go", "");
        assert_eq!(caller.join().unwrap(), json!([{"wait_for": "go"}]));
    });
}

#[test]
fn a_node_that_is_stopped_hands_its_work_back() {
    let nats = Nats::one();
    let (scripts, [mut first, second]) = held_by_the_first(&nats, &nats.url());
    first.signal(Signal::TERM);
    // What has begun may finish.
    eventually("it withdrew", || second.status()["fleet"]["queues"][0]["nodes"] == 1);
    scripts[0].write("go", "");
    assert!(first.wait().success());
    assert_eq!((second.state("held"), scripts[1].calls().len()), (json!("succeeded"), 0));
    assert_eq!(second.status()["fleet"]["nodes"].as_array().unwrap().len(), 1);

    let mut hasty = Daemon::spawn(scripts[0].command(&Scripted::model("g")).args([
        "--nats",
        &nats.url(),
        "--shutdown-grace",
        "1ms",
    ]));
    hasty.submit(json!({"id": "left", "model": "g", "input": {"wait_for": "later"}}));
    eventually("it ran", || hasty.state("left") == "running");
    hasty.signal(Signal::TERM);
    assert!(hasty.wait().success());
    assert_eq!((second.state("left"), &second.status()["queue"]["requests"]), (json!("queued"), &json!(1)));
}

#[test]
fn a_node_whose_device_is_suspended_or_whose_function_is_down_leaves_its_work_to_others() {
    let (nats, scripts) = (Nats::one(), [(); 2].map(|()| Scripted::new()));
    let down = nats.function(&scripts[0], "example = 0");
    scripts[0].write("down", "");
    down.submit((0..40).map(|number| json!({"input": number})).collect());
    eventually("its function was down", || down.get("/health").status == 503);
    let sound = nats.function(&scripts[1], "");
    sound.await_status("/store/unfinished", 0);
    let results = sound.post("/v1/results", json!({"take": true})).expect(200)["results"].take();
    assert_eq!(results.as_array().unwrap().iter().filter(|result| result["state"] == "succeeded").count(), 40);

    scripts[0].remove("down");
    sound.post("/v1/admin/devices/cpu/suspend", json!({})).expect(200);
    sound.submit(json!({"id": "later", "input": 1}));
    assert_eq!(sound.result("later")["served_by"]["nodes"], json!([down.name()]));
}

#[test]
fn a_long_batch_is_handed_out_once() {
    let nats = Nats::one();
    let (scripts, [first, second]) = held_by_the_first(&nats, &nats.url());
    assert_eq!(second.get("/v1/requests/held?wait=12s").expect(200)["state"], "running");
    assert_eq!(nats.stream("batchd-work")["consumer_detail"][0]["delivered"]["consumer_seq"], 1);
    scripts[0].write("go", "");
    assert_eq!(second.result("held")["served_by"]["nodes"], json!([first.name()]));
    assert_eq!(scripts.map(|script| script.calls().len()), [1, 0]);
}

#[test]
fn a_request_that_kills_its_nodes_fails_and_its_neighbours_do_not() {
    let (nats, script) = (Nats::one(), Scripted::new());
    let (gateway, mut node) = (nats.gateway(&[]), nats.function(&script, ""));
    gateway.await_nodes(2);
    let poison = json!({"kill_daemon": true});
    gateway.submit(json!([{"id": "a", "input": 1}, {"id": "poison", "input": poison}, {"id": "b", "input": 2}]));
    for _ in 0..5 {
        node.wait();
        node = Daemon::spawn(script.command(&Scripted::model("f")).args(["--nats", &nats.url()]));
    }
    assert_eq!(gateway.result("poison")["error"]["code"], "processor_crashed");
    assert_eq!(["a", "b"].map(|id| gateway.result(id)["output"].take()), [json!([1]), json!([2])]);
    assert_eq!(script.runs_of(&poison), 5);
}

#[test]
fn work_whose_tickets_are_lost_is_queued_again() {
    let (nats, script) = (Nats::one(), Scripted::new());
    let (gateway, node) = (nats.gateway(&[]), nats.function(&script, ""));
    eventually("the fleet knew the model", || {
        gateway.post("/v1/requests", json!({"id": "first", "input": 0})).status == 202
    });
    gateway.result("first");
    drop(node);
    gateway.await_nodes(1);
    gateway.submit(json!({"id": "a", "input": 1}));
    eventually("it had a ticket", || nats.messages_in("batchd-work") == 1);
    assert!(nats.call("STREAM.PURGE.batchd-work", "").contains(r#""purged":1"#));
    let _node = nats.function(&script, "");
    assert_eq!(gateway.result("a")["output"], json!([1]));
}

fn serves_alone(node: &Daemon) {
    eventually("it refused", || node.post("/v1/requests", json!({"id": "maybe", "input": 1})).status == 503);
    let refusal = node.post("/v1/requests", json!({"id": "refused", "input": 1}));
    assert_eq!(refusal.headers["retry-after"], "1");
    refusal.expect_error(503, "unavailable", "NATS");
    node.get("/v1/requests/any").expect_error(503, "unavailable", "NATS");
    for request in [json!({"input": 2}), json!({"input": 2, "id": "called"})] {
        assert_eq!(node.infer(request), json!([2]));
    }
    node.get("/health").expect(200);
}

#[test]
fn while_the_broker_is_away_local_routes_work_and_then_the_node_rejoins() {
    let (mut nats, script) = (Nats::one(), Scripted::new());
    let (node, gateway) = (nats.function(&script, ""), nats.gateway(&[]));
    node.submit(json!([{"id": "done", "input": 0}, {"id": "running", "input": {"wait_for": "go"}}]));
    eventually("it ran", || node.state("running") == "running");
    nats.kill(0);
    script.write("go", "");
    serves_alone(&node);
    eventually("the gateway was unhealthy", || gateway.get("/health").status == 503);
    let late = Daemon::spawn(script.command(&Scripted::model("f")).args(["--nats", &nats.url()]));
    serves_alone(&late);

    nats.restart(0);
    for node in [&node, &gateway, &late] {
        node.await_status("/store/fault", Value::Null);
        assert_eq!(["done", "running"].map(|id| node.result(id)["state"].take()), ["succeeded"; 2]);
        node.get("/v1/requests/refused").expect(404);
    }
    assert_eq!(script.runs_of(&json!({"wait_for": "go"})), 1);

    nats.pids().into_iter().for_each(freeze);
    serves_alone(&node);
    nats.pids().into_iter().for_each(thaw);
    node.await_status("/store/fault", Value::Null);
    node.submit(json!({"id": "after", "input": 3}));
    assert_eq!(node.result("after")["output"], json!([3]));
}

#[test]
fn what_was_accepted_outlives_the_death_of_every_server_at_once() {
    let (mut nats, script) = (Nats::start(3, ""), Scripted::new());
    let node = nats.function(&script, "");
    let inputs = [json!("x".repeat(2 << 20)), json!(1)];
    for id in ["taken", "kept"] {
        inputs
            .iter()
            .enumerate()
            .for_each(|(number, input)| _ = node.submit(json!({"id": format!("{id}-{number}"), "input": input})));
        node.await_status("/store/unfinished", 0);
    }
    // Each stream loses its oldest messages first, since NATS 2.9 replays a purge of some as one of all.
    let long_ids = Vec::from_iter((0..10_000).map(|number| format!("{number:0256}")));
    node.submit(long_ids.iter().map(|id| json!({"id": id, "input": 0})).collect());
    node.post("/v1/results", json!({"ids": long_ids, "wait": "1m", "take": true})).expect(200);
    script.write("hanging", "");
    (0..100).for_each(|number| _ = node.submit(json!({"id": number.to_string(), "input": number})));
    node.post("/v1/results", json!({"ids": ["taken-0", "taken-1"], "take": true})).expect(200);
    for (stream, first) in [("batchd-log", 1), ("batchd-data", 4), ("OBJ_batchd", 12)] {
        eventually(&format!("{stream} was tidied"), || {
            nats.stream(stream)["state"]["first_seq"].as_u64() > Some(first)
        });
    }

    nats.signal(Signal::KILL);
    drop(node);
    script.remove("hanging");
    (0..3).for_each(|server| nats.restart(server));
    let node = nats.function(&script, "");
    let ids =
        Vec::from_iter(["kept-0".into(), "kept-1".into()].into_iter().chain((0..100).map(|number| number.to_string())));
    let results = insist(&node, "/v1/results", &json!({"ids": ids, "wait": "1m"}))["results"].take();
    for (result, input) in results.as_array().unwrap().iter().zip(inputs.into_iter().chain((0..100).map(Value::from))) {
        assert!(result["output"] == json!([input]), "{:.300}", result.to_string());
    }
}

#[test]
fn what_was_accepted_outlives_one_disk_of_three_and_is_copied_to_the_new_one() {
    let (mut nats, script) = (Nats::start(3, ""), Scripted::new());
    let node = nats.function(&script, "");
    let inputs = [json!("x".repeat(2 << 20)), json!(1), json!("y".repeat(2 << 20)), json!(3)];
    let submit = |number: usize| _ = node.submit(json!({"id": number.to_string(), "input": inputs[number]}));
    (0..2).for_each(submit);
    node.await_status("/store/unfinished", 0);
    script.write("hanging", "");
    (2..4).for_each(submit);
    drop(node);
    script.remove("hanging");

    let wiped = nats.leader_of("batchd-log");
    nats.kill(wiped);
    std::fs::remove_dir_all(nats.store(wiped)).unwrap();
    nats.restart(wiped);
    let other = (wiped + 1) % 3;
    eventually("the new disk had every stream", || {
        let [new, old] = [wiped, other].map(|server| nats.jetstream(server));
        new["streams"] == old["streams"] && new["messages"].as_u64() >= old["messages"].as_u64()
    });
    nats.kill(other);

    let node = nats.function(&script, "");
    let results = insist(&node, "/v1/results", &json!({"ids": ["0", "1", "2", "3"], "wait": "1m"}))["results"].take();
    for (number, input) in inputs.iter().enumerate() {
        assert!(results[number]["output"] == json!([input]), "{:.300}", results[number].to_string());
    }
}

#[test]
fn an_idle_gateway_notices_that_its_cluster_has_no_majority() {
    let mut nats = Nats::start(3, "");
    let gateway = joined(Daemon::spawn(Daemon::command().args(["--nats", &nats.address(0), "--gateway"])));
    (1..3).for_each(|server| nats.kill(server));
    eventually("it was unhealthy", || gateway.get("/health").status == 503);
    gateway.get("/v1/requests/any").expect_error(503, "unavailable", "NATS");
    nats.restart(1);
    eventually("it rejoined", || gateway.get("/v1/requests/any").status == 404);
}

#[test]
fn nodes_start_afresh_on_a_broker_that_has_lost_its_disk() {
    let (mut nats, script) = (Nats::one(), Scripted::new());
    let node = nats.function(&script, "");
    node.submit(json!({"id": "a", "input": 1}));
    node.result("a");
    nats.kill(0);
    std::fs::remove_dir_all(nats.store(0)).unwrap();
    nats.restart(0);
    eventually("it took the ID anew", || node.post("/v1/requests", json!({"id": "a", "input": 2})).status == 202);
    assert_eq!(node.result("a")["output"], json!([2]));
}

/// As a client would: it tries again after a 503.
pub fn insist(node: &Daemon, path: &str, body: &Value) -> Value {
    let mut reply = None;
    eventually("the fleet answered", || reply.insert(node.post(path, body.clone())).status != 503);
    reply.unwrap().expect(if path == "/v1/requests" { 202 } else { 200 })
}

#[test]
fn twenty_thousand_requests_outlive_a_node_and_then_a_broker() {
    const REQUESTS: usize = 20_000;
    let mut nats = Nats::start(3, "");
    let [first, second, doomed] = [(); 3].map(|()| nats.tiny(&[]));
    assert_eq!(first.status()["fleet"]["replicas"], 3);
    let mut serving = BTreeSet::new();
    let words = ["a", "b", "c", "d", "e", "f", "the", "cat", "sat"];
    let text = |number: usize| Vec::from_iter([1, 9, 81, 729, 6561].map(|place| words[number / place % 9])).join(" ");
    let texts = Vec::from_iter((0..REQUESTS).map(text));
    let expected = Vec::from_iter(texts.chunks(5000).flat_map(|texts| first.embed(json!({"input": texts}))));

    eventually("every node had served a submission", || {
        first.submit(json!({"input": "a", "group": "first"}));
        let drained = first.post("/v1/results", json!({"group": "first", "take": true, "wait": "1m"})).expect(200);
        serving.insert(drained["results"][0]["served_by"]["nodes"][0].to_string());
        serving.len() == 3
    });

    let (taken, mut results) = (AtomicUsize::new(0), BTreeMap::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for start in (0..REQUESTS).step_by(50) {
                // So each death finds requests at every stage.
                eventually("results were taken", || start < taken.load(SeqCst) + 3000);
                let requests =
                    (start..start + 50).map(|number| json!({"id": number.to_string(), "input": texts[number]}));
                insist(&first, "/v1/requests", &requests.collect());
            }
        });
        let (mut doomed, mut has_killed_a_broker, mut last_news) = (Some(doomed), false, std::time::Instant::now());
        while results.len() < REQUESTS {
            let mut drained = insist(&second, "/v1/results", &json!({"max": 200, "take": true, "wait": "1s"}));
            for result in drained["results"].as_array_mut().unwrap().drain(..) {
                let number: usize = result["id"].as_str().unwrap().parse().unwrap();
                assert!(results.insert(number, result).is_none(), "{number} ended twice");
                last_news = std::time::Instant::now();
            }
            assert!(last_news.elapsed() < Duration::from_secs(90), "only {} came: {}", results.len(), first.log());
            taken.store(results.len(), SeqCst);
            // It dies with work in its hands: its processor is frozen first.
            if let Some(node) = doomed.as_ref().filter(|_| results.len() > REQUESTS / 3) {
                freeze(node.processor());
                doomed.take_if(|node| node.status()["processors"][0]["running"].is_object());
            }
            if doomed.is_none() && results.len() > REQUESTS / 2 && !std::mem::replace(&mut has_killed_a_broker, true) {
                nats.kill(nats.leader_of("batchd-log"));
            }
        }
    });
    assert!(nats.pids().len() == 2, "the requests were done before the deaths");
    for (number, result) in &results {
        assert!(vectors(&result["output"]) == [expected[*number].clone()], "{result}");
    }

    second.await_status("/results", json!({"stored": 0, "bytes": 0}));
    assert_eq!(second.status()["store"]["unfinished"], 0);
}

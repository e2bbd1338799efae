//! The result map, through `/v1/infer`, `/v1/requests` and `/v1/results`. They run on the disk's ledger, and in
//! `fleet/main.rs` on JetStream's.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{support::*, with_a_ledger};

fn field(list: &Value, name: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|entry| entry[name].as_str().unwrap().to_owned()).collect()
}

impl Daemon {
    fn results(&self, body: Value) -> Value {
        self.post("/v1/results", body).expect(200)
    }

    fn items_served(&self) -> Value {
        self.status()["models"][0]["items_served"].take()
    }
}

#[test]
fn a_request_is_queued_runs_succeeds_and_stays_until_it_is_deleted() {
    let daemon = with_a_ledger(&[]);
    daemon.close_gate();
    let receipt = daemon.post("/v1/requests", json!({"input": ["a", "b"]})).expect(202);
    let path = format!("/v1/requests/{}", receipt["id"].as_str().unwrap());
    assert_eq!((&receipt["state"], daemon.state("gate-0")), (&json!("queued"), json!("running")));
    assert_eq!(daemon.get(&format!("{path}?wait=20ms")).expect(200)["state"], "queued");

    let answer = std::thread::scope(|scope| {
        let waiter = scope.spawn(|| daemon.get(&format!("{path}?wait=1h")).expect(200));
        daemon.open_gate();
        waiter.join().unwrap()
    });
    assert_eq!((&answer["state"], &answer["id"]), (&json!("succeeded"), &receipt["id"]));
    assert_eq!(vectors(&answer["output"]), daemon.embed(json!({"input": ["a", "b"]})));
    assert!(answer["timing"]["queue_ms"].as_f64().unwrap() >= 20.0 && answer["served_by"]["devices"] == json!(["cpu"]));
    assert_eq!(daemon.get(&path).expect(200), answer);
    assert_eq!(daemon.delete(&path).expect(200)["forgotten"], true);
    daemon.get(&format!("{path}?wait=1h")).expect_error(404, "unknown_request", "no request");
    daemon.delete(&path).expect(404);
}

#[test]
fn a_synchronous_request_is_remembered_only_under_its_callers_id() {
    let daemon = with_a_ledger(&[]);
    for request in [json!({"input": "a"}), json!({"input": "a", "group": "g"})] {
        let answer = daemon.post("/v1/infer", request).expect(200);
        daemon.get(&format!("/v1/requests/{}", answer["id"].as_str().unwrap())).expect(404);
    }
    assert_eq!(daemon.status()["results"], json!({"stored": 0, "bytes": 0}));
    let answer = daemon.post("/v1/infer", json!({"input": "a", "id": "docs/é 1?"})).expect(200);
    assert_eq!(daemon.get("/v1/requests/docs/%C3%A9%201%3F").expect(200), answer);
}

#[test]
fn a_known_id_joins_its_request_or_conflicts() {
    let daemon = with_a_ledger(&[]);
    daemon.close_gate();
    let request = json!({"id": "x", "input": ["a"]});
    daemon.post("/v1/requests", json!([request, request])).expect(202);
    daemon.post("/v1/requests", json!({"id": "x", "input": "a", "model": TINY, "truncate": true})).expect(202);
    // A caller that joins waits by its own timeout, and leaves the request running.
    daemon.post("/v1/infer", json!({"id": "x", "input": "a", "timeout_ms": 100})).expect(504);
    for (key, value) in
        [("input", json!("b")), ("group", json!("g")), ("dimensions", json!(3)), ("partial", json!(true))]
    {
        let mut other = request.clone();
        other[key] = value;
        daemon.post("/v1/requests", other).expect_error(409, "conflict", "\"x\"");
    }
    daemon.open_gate();
    assert_eq!(daemon.post("/v1/infer", request).expect(200)["state"], "succeeded");
    assert_eq!(daemon.items_served(), 2 + 1);
}

#[test]
fn a_request_runs_until_the_latest_of_its_callers_deadlines() {
    let daemon = with_a_ledger(&[]);
    daemon.close_gate();
    let request = |id, timeout_ms: Option<u64>| json!({"id": id, "input": "a", "timeout_ms": timeout_ms});
    daemon.post("/v1/requests", json!([request("x", Some(300)), request("x", None)])).expect(202);
    let late = daemon.post("/v1/infer", request("y", Some(400))).expect(504);
    assert_eq!(
        (&late["state"], daemon.state("y"), daemon.state("x")),
        (&json!("failed"), json!("failed"), json!("queued"))
    );
    daemon.open_gate();
    assert_eq!(daemon.get("/v1/requests/x?wait=1h").expect(200)["state"], "succeeded");
}

#[test]
fn cancelled_and_expired_requests_never_run_unless_they_are_submitted_again() {
    let daemon = with_a_ledger(&[]);
    daemon.close_gate();
    daemon
        .post("/v1/requests", json!([{"id": "c", "input": "a"}, {"id": "t", "input": "b", "timeout_ms": 200}]))
        .expect(202);
    assert_eq!(
        daemon.delete("/v1/requests/c").expect(200),
        json!({"id": "c", "state": "cancelled", "forgotten": false})
    );
    let failed = daemon.get("/v1/requests/t?wait=1h").expect(200);
    assert!(
        failed["state"] == "failed"
            && failed["error"]["code"] == "deadline_exceeded"
            && failed["error"]["retryable"] == true
    );
    daemon.post("/v1/embeddings", json!({"input": "a", "timeout_ms": 100})).expect_error(
        504,
        "deadline_exceeded",
        "timeout",
    );
    daemon.open_gate();
    assert_eq!((daemon.state("c"), daemon.items_served()), (json!("cancelled"), json!(2)));

    let again = [("c", "a"), ("t", "b")].map(|(id, text)| daemon.embed(json!({"id": id, "input": text})).remove(0));
    assert_eq!(*daemon.embed(json!({"input": ["a", "b"]})), again);
}

#[test]
fn work_whose_callers_have_all_left_never_reaches_the_processor() {
    let daemon = with_a_ledger(&[]);
    daemon.close_gate();
    daemon.post("/v1/requests", json!({"id": "submitted", "input": "a"})).expect(202);
    let pending_bytes = || daemon.status()["queue"]["pending_bytes"].as_u64().unwrap();
    let _staying = daemon.open("/v1/infer", json!({"input": "a", "id": "shared"}));
    eventually("it came", || pending_bytes() > 0);
    let each = pending_bytes();
    let leaving = [
        daemon.open("/v1/embeddings", json!({"input": "a"})),
        daemon.open("/v1/infer", json!({"input": "a"})),
        daemon.open("/v1/infer", json!({"input": "a", "id": "alone"})),
        daemon.open("/v1/infer", json!({"input": "a", "id": "shared"})),
        daemon.open("/v1/infer", json!({"input": "a", "id": "submitted"})),
    ];

    daemon.await_status("/queue/pending_bytes", 6 * each);
    drop(leaving);

    eventually("they left", || pending_bytes() == each);
    daemon.open_gate();
    let results = daemon.results(json!({"ids": ["alone", "shared", "submitted"], "wait": "1h"}));
    assert_eq!(field(&results["results"], "state"), ["cancelled", "succeeded", "succeeded"]);
    assert_eq!(daemon.items_served(), 2 + 2);
}

#[test]
fn an_array_is_accepted_wholly_or_not_at_all() {
    let daemon = with_a_ledger(&["--max-result-bytes", "20KiB"]);
    daemon.post("/v1/infer", json!({"id": "taken", "input": "a"})).expect(200);
    for (bad, status, code, words) in [
        (json!({"input": []}), 400, "invalid_request", "request 1"),
        (json!({"input": "a", "model": "other"}), 404, "unknown_model", "request 1"),
        (json!({"input": "b", "id": "taken"}), 409, "conflict", "taken"),
        (json!({"input": "b", "id": "good"}), 409, "conflict", "good"),
        (json!({"input": vec!["a"; 200]}), 413, "too_large", "max_result_bytes"),
    ] {
        daemon.post("/v1/requests", json!([{"id": "good", "input": "a"}, bad])).expect_error(status, code, words);
        daemon.get("/v1/requests/good").expect(404);
    }
    assert_eq!(daemon.items_served(), 1);
}

#[test]
fn results_are_collected_in_the_order_asked_for() {
    let daemon = with_a_ledger(&[]);
    daemon.close_gate();
    daemon.post("/v1/requests", ["a", "b", "c"].map(|id| json!({"id": id, "input": id})).into()).expect(202);
    let early = daemon.results(json!({"ids": ["b", "nobody"], "wait": "1h", "take": true}));
    assert_eq!(field(&early["results"], "state"), ["queued", "unknown"]);
    daemon.open_gate();

    let results =
        daemon.results(json!({"ids": ["c", "a", "b"], "max": 2, "wait": "1h", "take": true}))["results"].take();
    assert_eq!(field(&results, "id"), ["c", "a"]);
    assert_eq!([0, 1].map(|at| vector(&results[at]["output"][0])), *daemon.embed(json!({"input": ["c", "a"]})));
    let rest = daemon.results(json!({"ids": ["a", "b", "c"]}));
    assert_eq!(field(&rest["results"], "state"), ["unknown", "succeeded", "unknown"]);
}

#[test]
fn a_drain_follows_its_cursor_through_one_group_or_all_and_across_a_restart() {
    let daemon = with_a_ledger(&[]);
    let finish = |daemon: &Daemon, id, group| {
        daemon.post("/v1/infer", json!({"id": id, "group": group, "input": "a"})).expect(200)
    };
    for (id, group) in [("1", "odd"), ("2", "even"), ("3", "odd"), ("4", "even"), ("5", "odd")] {
        finish(&daemon, id, group);
    }
    let first = daemon.results(json!({"max": 2}));
    assert_eq!(field(&first["results"], "id"), ["1", "2"]);
    let odd = daemon.results(json!({"after": first["cursor"], "group": "odd"}));
    assert_eq!(field(&odd["results"], "id"), ["3", "5"]);
    let nothing = daemon.results(json!({"after": odd["cursor"], "wait": "10ms"}));
    assert_eq!(nothing, json!({"results": [], "cursor": odd["cursor"]}));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| daemon.results(json!({"after": odd["cursor"], "group": "odd", "wait": "1h"})));
        finish(&daemon, "6", "even");
        finish(&daemon, "7", "odd");
        assert_eq!(field(&waiter.join().unwrap()["results"], "id"), ["7"]);
    });
    let restarted = with_a_ledger(&[]);
    finish(&restarted, "8", "even");
    assert_eq!(field(&restarted.results(json!({"after": odd["cursor"]}))["results"], "id"), ["8"]);
}

#[test]
fn a_group_is_cancelled_together() {
    let daemon = with_a_ledger(&[]);
    daemon.post("/v1/infer", json!({"id": "done", "group": "g", "input": "a"})).expect(200);
    daemon.close_gate();
    daemon
        .post(
            "/v1/requests",
            json!([{"id": "in", "group": "g", "input": "a"}, {"id": "out", "group": "g2", "input": "a"}]),
        )
        .expect(202);
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| daemon.post("/v1/infer", json!({"group": "g", "input": "a"})));
        daemon.await_status("/queue/items", 3);
        assert_eq!(daemon.delete("/v1/requests?group=g").expect(200)["cancelled"], 2);
        caller.join().unwrap().expect_error(409, "cancelled", "cancelled");
    });
    daemon.open_gate();
    let results = daemon.results(json!({"ids": ["done", "in", "out"], "wait": "1h"}));
    assert_eq!(field(&results["results"], "state"), ["succeeded", "cancelled", "succeeded"]);
}

#[test]
fn at_the_byte_limit_submissions_are_refused_and_no_result_is_evicted() {
    let daemon = with_a_ledger(&["--max-result-bytes", "5KiB"]);
    let submit = |id: &str| daemon.post("/v1/infer", json!({"id": id, "input": "a"}));
    ["a", "b", "c"].into_iter().for_each(|id| _ = submit(id).expect(200));
    daemon.await_status("/results/stored", 3);
    let refusal = submit("d");
    assert_eq!(refusal.headers["retry-after"], "1");
    assert_eq!(refusal.expect_error(429, "results_full", "take or delete")["retryable"], true);
    submit("a").expect(200);
    daemon.embed(json!({"input": "a"}));
    assert_eq!(field(&daemon.results(json!({"take": true}))["results"], "id"), ["a", "b", "c"]);
    submit("d").expect(200);
}

#[test]
fn results_expire_only_after_they_have_finished() {
    let daemon = with_a_ledger(&["--result-ttl", "1ms"]);
    daemon.close_gate();
    assert_eq!(daemon.get("/v1/requests/gate-0?wait=20ms").expect(200)["state"], "running");
    daemon.open_gate();
    daemon.await_status("/results", json!({"stored": 0, "bytes": 0}));
    daemon.get("/v1/requests/gate-0").expect(404);
}

#[test]
fn amid_random_cancellations_each_result_is_taken_once_and_every_counter_returns_to_zero() {
    const REQUESTS: usize = 300;
    let daemon = with_a_ledger(&[]);
    let texts = ["a", "the cat", "sat b c d e f"];
    let expected = daemon.embed(json!({"input": texts}));
    let taken = std::sync::Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                eventually("every result was taken", || {
                    let mut drained = daemon.results(json!({"max": 7, "take": true, "wait": "50ms"}));
                    let mut taken = taken.lock().unwrap();
                    taken.append(drained["results"].as_array_mut().unwrap());
                    taken.len() >= REQUESTS
                });
            });
        }
        let mut rng = fastrand::Rng::with_seed(1);
        for number in 0..REQUESTS {
            let (input, timeout_ms) =
                (vec![texts[number % 3]; rng.usize(1..100)], (rng.u8(..4) == 0).then(|| rng.u64(..20)));
            let mut request = json!({"id": number.to_string(), "group": number.to_string(), "input": input, "timeout_ms": timeout_ms});
            let reply = daemon.post("/v1/requests", request.clone());
            if reply.status != 202 {
                assert!(timeout_ms.is_some() && [429, 504].contains(&reply.status), "{reply:?}");
                request["timeout_ms"] = Value::Null;
                daemon.submit(request);
            }
            match rng.u8(..3) {
                0 => drop(daemon.delete(&format!("/v1/requests?group={number}")).expect(200)),
                1 => drop(daemon.open("/v1/embeddings", json!({"input": input}))),
                _ => {}
            }
        }
    });
    let taken = Value::from(taken.into_inner().unwrap());
    assert_eq!((field(&taken, "id").len(), BTreeSet::from_iter(field(&taken, "id")).len()), (REQUESTS, REQUESTS));
    let succeeded: Vec<_> = taken.as_array().unwrap().iter().filter(|result| result["state"] == "succeeded").collect();
    assert!(succeeded.len() >= REQUESTS / 3);
    for result in succeeded {
        let number: usize = result["id"].as_str().unwrap().parse().unwrap();
        assert!(vectors(&result["output"]).iter().all(|vector| *vector == expected[number % 3]));
    }
    daemon.await_status(
        "/queue",
        json!({"requests": 0, "items": 0, "tokens": 0, "pending_bytes": 0, "transfer_bytes": 0}),
    );
    assert_eq!(daemon.status()["results"], json!({"stored": 0, "bytes": 0}));
}

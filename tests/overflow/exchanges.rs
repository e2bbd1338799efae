//! A request while it is away: IDs, deadlines, shutdown, and a far side that hangs.

use rustix::process::Signal;

use super::{mock::*, *};

#[test]
fn an_id_has_one_run_and_one_answer_and_a_submission_that_joins_it_outlasts_a_failure() {
    let mock = Mock::new();
    let near = mock.behind_a_daemon("");
    let request = |id: &str| json!({"id": id, "input": "a"});
    let call = |id: &str| near.post("/v1/infer", request(id));
    near.submit(request("submitted"));
    let answer = thread::scope(|scope| {
        let first = scope.spawn(|| call("a"));
        let exchange = mock.next();
        let second = scope.spawn(|| call("a"));
        // These wait until a caller is told that there is no processor, so the two above have waited longer.
        [(); 2].map(|()| call("submitted")).into_iter().for_each(assert_keeps_its_refusal);
        exchange.embed();
        let [first, second] = [first, second].map(|caller| caller.join().unwrap().expect(200));
        assert_eq!(first, second);
        first
    });
    assert_eq!(vectors(&answer["output"]), [axis(0, 1.0)]);
    assert_eq!([near.result("a"), call("a").expect(200)], [answer.clone(), answer.clone()]);
    near.post("/v1/infer", json!({"id": "a", "input": "b"})).expect(409);
    assert!(mock.was_left_alone());

    assert_keeps_its_refusal(mock.during(|| call("again"), |exchange| exchange.answer("429 Busy", "")));
    mock.during(|| call("again"), Exchange::embed).expect(200);
    let join_and_fail = |exchange: Exchange| {
        near.submit(request("joined"));
        exchange.answer("500 Oops", "");
    };
    assert_keeps_its_refusal(mock.during(|| call("joined"), join_and_fail));
    near.post("/v1/admin/devices/cpu/resume", json!({})).expect(200);
    assert_eq!(near.result("joined")["output"], near.result("submitted")["output"]);
    assert_eq!((near.state("joined"), call("a").expect(200)), (json!("succeeded"), answer));
}

#[test]
fn a_deadline_a_cancellation_and_a_caller_who_leaves_end_the_exchange_and_free_its_place() {
    let mock = Mock::new();
    let near = mock.behind_a_daemon("overflow_timeout = '1h'\noverflow_max_requests = 1");
    let mut abandoned = 0;
    let mut await_its_end = || {
        abandoned += 1;
        eventually("it was counted", || counted(&near, "m", "abandoned") == abandoned);
    };
    for request in [json!({"input": "a"}), json!({"input": "a", "id": "left"})] {
        let (caller, exchange) = (near.open("/v1/infer", request), mock.next());
        assert_keeps_its_refusal(near.post("/v1/infer", json!({"input": "a"})));
        drop(caller);
        exchange.await_hang_up();
        await_its_end();
    }
    assert_eq!(counted(&near, "m", "full"), 2);

    let cancel = |exchange: Exchange| {
        near.delete("/v1/requests?group=g").expect(200);
        exchange.await_hang_up();
    };
    mock.during(|| near.post("/v1/infer", json!({"input": "a", "group": "g"})), cancel).expect(409);
    await_its_end();
    let call = || near.post("/v1/embeddings", json!({"input": "a", "timeout_ms": 2000}));
    mock.during(call, Exchange::await_hang_up).expect_error(504, "deadline_exceeded", "");
    await_its_end();
    near.await_status("/queue/transfer_bytes", 0);
}

#[test]
fn a_call_that_is_still_away_after_the_shutdown_grace_gets_a_503() {
    let mock = Mock::new();
    let config = tiny(&format!("overflow_url = '{}/v1'", mock.origin()));
    let daemon = suspended(Daemon::with_config(&config, &["--shutdown-grace", "1ms"]));
    let (caller, _unanswered) = (daemon.open("/v1/infer", json!({"input": "a", "normalize": true})), mock.next());
    daemon.signal(Signal::TERM);
    let answer = read_to_close(caller);
    assert!(answer.starts_with("HTTP/1.1 503") && answer.contains("stopping"), "{answer}");
}

#[test]
fn a_far_side_that_hangs_is_left_alone_for_a_while_and_then_tried_again() {
    let mock = Mock::new();
    let near = mock.behind_a_daemon("overflow_timeout = '2s'");
    let call = || near.post("/v1/infer", json!({"input": "a"}));
    eventually("a caller was refused without waiting", || {
        assert_keeps_its_refusal(call());
        counted(&near, "m", "paused") > 0
    });
    while !mock.was_left_alone() {}
    mock.during(|| eventually("it was tried again", || call().status == 200), Exchange::embed);
    assert!(near.log().contains("did not answer in time"));
}

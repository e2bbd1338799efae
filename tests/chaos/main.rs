//! Mixed traffic while processors and the daemon are killed and frozen. Every accepted request must end exactly once,
//! with the right answer, and every counter must return to zero.
//!
//! `CHAOS_SECONDS=60 CHAOS_SEED=1 cargo test --test chaos -- --nocapture`. The seed fixes each thread's choices, and
//! not how the threads interleave.

mod faults;
#[path = "../support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the other tests use the rest")]
mod support;
mod traffic;

use std::time::{Duration, Instant};

use serde_json::json;
use support::*;
use traffic::Traffic;

#[test]
fn every_accepted_request_ends_once_with_the_right_answer() {
    let (time, seed) = (Duration::from_secs(setting("CHAOS_SECONDS", 60)), setting("CHAOS_SEED", 1));
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        traffic::HAS_FAILED.store(true, std::sync::atomic::Ordering::SeqCst);
        report(panic);
    }));
    let (script, mut seeds) = (Scripted::new(), fastrand::Rng::with_seed(seed));
    std::os::unix::fs::symlink("/dev/null", script.file("calls.jsonl")).unwrap();
    let toml = format!(
        "batch_timeout = '1s'\nmodels.tiny.source = {TINY:?}\n{}replicas = 2\nexample = 0\nmemory_limit = '100MiB'\n\
         [pipelines.both]\ntext.model = 'f'\nvector = {{ model = 'tiny', from = 'text' }}",
        Scripted::model("f")
    );
    let start = || Daemon::spawn(&mut script.lasting(&toml));
    let daemon = start();
    let traffic = &Traffic::new(&daemon, &mut seeds, Instant::now() + time);

    let daemon = std::thread::scope(|scope| {
        let mut callers = Vec::new();
        for caller in [Traffic::submit, Traffic::submit, Traffic::call, Traffic::call] {
            let rng = seeds.fork();
            callers.push(scope.spawn(move || caller(traffic, rng)));
        }
        let collector = scope.spawn(|| traffic.collect());
        let daemon = faults::inflict(daemon, start, &script, traffic, seeds.fork(), time);
        callers.into_iter().for_each(|caller| caller.join().unwrap());
        daemon.await_status("/store/unfinished", 0);
        daemon.await_status("/queue/requests", 0);
        traffic.stop_collecting();
        collector.join().unwrap();
        daemon
    });

    traffic.assert_that_all_have_ended();
    let mut left = traffic.untaken();
    while left > 0 {
        let taken = daemon.post("/v1/results", json!({"take": true, "max": 1000})).expect(200)["results"]
            .as_array()
            .unwrap()
            .len();
        assert!((1..=left).contains(&taken), "{taken} were taken where {left} were left");
        left -= taken;
    }
    daemon.await_status(
        "/queue",
        json!({"requests": 0, "items": 0, "tokens": 0, "pending_bytes": 0, "transfer_bytes": 0}),
    );
    assert_eq!(daemon.status()["results"], json!({"stored": 0, "bytes": 0}));
    eventually("it was ready", || daemon.get("/health").status == 200);
    traffic.report();
}

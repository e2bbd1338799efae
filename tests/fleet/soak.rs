//! Mixed traffic while nodes and brokers are killed, frozen and restarted.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, Instant},
};

use fastrand::Rng;
use parking_lot::Mutex;
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::{faults::insist, *};

const MOST_OPEN: usize = 2000;

fn input(rng: &mut Rng) -> Value {
    match rng.u16(..500) {
        0 => json!(["x".repeat(rng.usize(1 << 20..3 << 20))]),
        1..4 => (0..rng.usize(1000..5000)).map(|_| rng.u32(..)).collect(),
        4..10 => json!([{"sleep": 0.05}]),
        _ => json!([rng.u64(..)]),
    }
}

fn strike(rng: &mut Rng, nats: &mut Nats, nodes: &mut [Daemon], start: impl Fn(&Nats) -> Daemon) -> &'static str {
    let (server, node, pause) = (rng.usize(..3), rng.usize(..nodes.len()), Duration::from_millis(rng.u64(..9000)));
    let stall = |pid| {
        freeze(pid);
        std::thread::sleep(pause);
        thaw(pid);
    };
    match rng.u8(..5) {
        0 => (stall(nodes[node].pid()), "nodes frozen").1,
        1 => (stall(nats.pids()[server]), "servers frozen").1,
        2 => {
            nats.kill(server);
            std::thread::sleep(pause);
            nats.restart(server);
            "servers killed"
        }
        choice => {
            nodes[node].signal(if choice == 3 { Signal::KILL } else { Signal::TERM });
            nodes[node].wait();
            nodes[node] = start(nats);
            if choice == 3 { "nodes killed" } else { "nodes stopped" }
        }
    }
}

#[test]
#[ignore = "it takes minutes: CHAOS_SECONDS=600 CHAOS_SEED=1 bash ci/fleet --ignored --nocapture"]
fn every_accepted_request_ends_once_with_the_right_answer() {
    let (time, mut rng) =
        (Duration::from_secs(setting("CHAOS_SECONDS", 120)), Rng::with_seed(setting("CHAOS_SEED", 1)));
    let (mut nats, script) = (Nats::start(3, ""), Scripted::new());
    std::os::unix::fs::symlink("/dev/null", script.file("calls.jsonl")).unwrap();
    let start = |nats: &Nats| nats.function(&script, "example = 0");
    let (mut nodes, [entrance, exit]) = ([(); 3].map(|()| start(&nats)), [(); 2].map(|()| nats.gateway(&[])));
    // These stay to the end, behind all that is deleted.
    let oldest = [json!(["x".repeat(2 << 20)]), json!([1])]
        .map(|input| (entrance.submit(json!({"input": input, "group": "old"})), input));
    let (open, is_over, began) = (Mutex::new(BTreeMap::new()), AtomicBool::new(false), Instant::now());
    let (mut inputs, mut strikes) = (rng.fork(), BTreeMap::<_, u32>::new());
    let ended = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut numbers = 0..;
            while began.elapsed() < time {
                eventually("results were taken", || open.lock().len() < MOST_OPEN);
                let requests = Vec::from_iter(
                    numbers.by_ref().take(inputs.usize(1..40)).map(|id| (id.to_string(), input(&mut inputs))),
                );
                open.lock().extend(requests.clone());
                let body =
                    requests.into_iter().map(|(id, input)| json!({"id": id, "input": input, "group": "g"})).collect();
                insist(&entrance, "/v1/requests", &body);
            }
            is_over.store(true, SeqCst);
        });
        // A result is taken only once its submitter has moved on, since a second try would then run it again.
        let drainer = scope.spawn(|| {
            let (mut cursor, mut ended, mut last_news, mut seen) = (Value::Null, 0, Instant::now(), Vec::new());
            while !is_over.load(SeqCst) || !open.lock().is_empty() {
                let mut drained =
                    insist(&exit, "/v1/results", &json!({"group": "g", "after": cursor, "max": 500, "wait": "1s"}));
                for mut result in drained["results"].as_array_mut().unwrap().drain(..) {
                    let input = open.lock().remove(result["id"].as_str().unwrap());
                    assert!(input.as_ref() == Some(&result["output"]), "{:.500}", result.to_string());
                    (ended, last_news) = (ended + 1, Instant::now());
                    seen.push(result["id"].take());
                }
                cursor = drained["cursor"].take();
                assert!(last_news.elapsed() < Duration::from_secs(90), "{:?} never ended", open.lock().keys().next());
                let safe = if is_over.load(SeqCst) { seen.len() } else { seen.len().saturating_sub(2 * MOST_OPEN) };
                for ids in seen.drain(..safe).as_slice().chunks(500) {
                    insist(&exit, "/v1/results", &json!({"ids": ids, "take": true}));
                }
            }
            insist(&exit, "/v1/results", &json!({"group": "g", "max": 10_000, "take": true}));
            ended
        });
        while began.elapsed() < time && !drainer.is_finished() {
            std::thread::sleep(Duration::from_millis(rng.u64(2000..8000)));
            *strikes.entry(strike(&mut rng, &mut nats, &mut nodes, start)).or_default() += 1;
        }
        drainer.join().unwrap()
    });
    let late = nats.gateway(&[]);
    for (receipt, input) in oldest {
        assert!(
            insist(&late, "/v1/results", &json!({"ids": [receipt["id"]], "take": true}))["results"][0]["output"]
                == input
        );
    }
    exit.await_status("/results", json!({"stored": 0, "bytes": 0}));
    let held = ["batchd-data", "batchd-work", "batchd-log", "OBJ_batchd"].map(|stream| nats.messages_in(stream));
    println!("{ended} requests, {strikes:?}; messages of data, work, log and objects: {held:?}");
}

//! How a fleet scales, and what the broker spends: `cargo bench --bench fleet_speed [-- scaling|cost|lone|backlog|large]`.
//! It needs `nats-server` on PATH.

#[expect(dead_code, reason = "the tests use the rest")]
mod nats;
#[path = "../support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the tests use the rest")]
mod support;

use std::{
    io::{BufRead, Write},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    time::{Duration, Instant},
};

use nats::Nats;
use rustix::process::Pid;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use support::*;

const QUERY: &str = "How many points did the defence give up in the second half?";
const MEASURED: Duration = Duration::from_secs(6);
const WARM_UP: Duration = Duration::from_secs(3);

/// What a stand-in takes for each batch and for each item, and the bytes of an output.
#[derive(Clone, Copy)]
struct Device(f64, f64, usize);

const INSTANT: Device = Device(0.0, 0.0, 1);
/// As a vector of 384 numbers in base64.
const VECTOR_BYTES: usize = 2048;

/// A program that sleeps for as long as its device would take.
fn stand_in(Device(per_batch, per_item, bytes): Device) {
    #[derive(Deserialize)]
    struct Batch<'a> {
        batch: u64,
        #[serde(borrow)]
        input: Vec<&'a RawValue>,
    }
    let output = format!("{:?}", "x".repeat(bytes));
    for line in std::io::stdin().lock().lines().map(Result::unwrap) {
        let Batch { batch, input } = serde_json::from_str(&line).unwrap();
        std::thread::sleep(Duration::from_secs_f64(per_batch + per_item * input.len() as f64));
        let answer = format!("{{\"batch\":{batch},\"output\":[{}]}}\n", vec![&*output; input.len()].join(","));
        std::io::stdout().write_all(answer.as_bytes()).unwrap();
    }
}

/// With no broker, it is alone, and has its store beside the build.
fn node(nats: Option<&Nats>, Device(per_batch, per_item, bytes): Device) -> Daemon {
    let (program, state) =
        (std::env::current_exe().unwrap(), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let command = format!("[{program:?}, 'stand-in', '{per_batch}', '{per_item}', '{bytes}']");
    let toml =
        format!("state_dir = {:?}\n[models.f]\ncommand = {command}\nexample = 0\nmax_batch_size = 64", state.path());
    let url = nats.map(Nats::url);
    let node = Daemon::with_config(&toml, &Vec::from_iter(url.iter().flat_map(|url| ["--nats", url]))).keeping(state);
    node.await_status("/store/fault", Value::Null);
    node
}

fn cpu_seconds(pids: &[Pid]) -> f64 {
    let ticks = |&pid: &Pid| {
        let stat = proc_file(pid, "stat");
        stat.rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap())
            .sum::<f64>()
    };
    pids.iter().map(ticks).sum::<f64>() / rustix::param::clock_ticks_per_second() as f64
}

/// How callers send their work.
#[derive(Clone, Copy)]
struct Traffic {
    callers: usize,
    requests_a_call: usize,
    items_a_request: usize,
    /// The requests that are submitted and not taken.
    most_open: usize,
    /// Then the broker must delete each message by itself.
    leaves_one: bool,
}

/// Requests a second, and the brokers' and the nodes' CPU for each in µs. Callers use the nodes in turn, and one drains.
fn measure(nats: Option<&Nats>, nodes: &[Daemon], traffic: Traffic) -> [f64; 3] {
    #[derive(Deserialize)]
    struct Drained<'a> {
        #[serde(borrow)]
        results: Vec<Taken<'a>>,
    }
    #[derive(Deserialize)]
    struct Taken<'a> {
        state: &'a str,
    }
    let (sent, taken, is_over) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    if traffic.leaves_one {
        nodes[0].infer(json!({"id": "left", "input": 0}));
    }
    let body =
        json!(vec![json!({"group": "g", "input": vec![QUERY; traffic.items_a_request]}); traffic.requests_a_call])
            .to_string();
    let post = |agent: &ureq::Agent, node: &Daemon, path: &str, body: &str| {
        let mut answer = agent.post(format!("http://{}{path}", node.address)).send(body).unwrap();
        answer.body_mut().with_config().read_to_vec().unwrap()
    };
    let agent = || ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
    let pids = [nats.map(Nats::pids).unwrap_or_default(), nodes.iter().map(Daemon::pid).collect()];
    let reading = || (Instant::now(), taken.load(SeqCst) as f64, pids.each_ref().map(|pids| cpu_seconds(pids)));
    std::thread::scope(|scope| {
        for node in nodes.iter().cycle().take(traffic.callers) {
            let (sent, taken, is_over, body, agent) = (&sent, &taken, &is_over, &body, agent());
            scope.spawn(move || {
                while !is_over.load(SeqCst) {
                    if sent.load(SeqCst) >= taken.load(SeqCst) + traffic.most_open {
                        std::thread::sleep(Duration::from_millis(5));
                        continue;
                    }
                    sent.fetch_add(traffic.requests_a_call, SeqCst);
                    post(&agent, node, "/v1/requests", body);
                }
            });
        }
        scope.spawn(|| {
            let agent = agent();
            while !is_over.load(SeqCst) {
                let answer = post(
                    &agent,
                    &nodes[0],
                    "/v1/results",
                    r#"{"group": "g", "max": 5000, "take": true, "wait": "100ms"}"#,
                );
                let Drained { results } = serde_json::from_slice(&answer).unwrap();
                assert!(results.iter().all(|result| result.state == "succeeded"));
                taken.fetch_add(results.len(), SeqCst);
            }
        });
        std::thread::sleep(WARM_UP);
        let before = reading();
        std::thread::sleep(MEASURED);
        let after = reading();
        is_over.store(true, SeqCst);
        let requests = after.1 - before.1;
        let cpu = |of: usize| 1e6 * (after.2[of] - before.2[of]) / requests;
        [requests / (after.0 - before.0).as_secs_f64(), cpu(0), cpu(1)]
    })
}

fn scaling() {
    let arrays = Traffic { callers: 2, requests_a_call: 100, items_a_request: 1, most_open: 8000, leaves_one: false };
    for (name, device, traffic) in [
        ("500 items/s, arrays of 100 requests", Device(0.016, 0.00175, VECTOR_BYTES), arrays),
        (
            "500 items/s, one request a call from 32 callers",
            Device(0.016, 0.00175, VECTOR_BYTES),
            Traffic { callers: 32, requests_a_call: 1, ..arrays },
        ),
        (
            "the same from 256 callers",
            Device(0.016, 0.00175, VECTOR_BYTES),
            Traffic { callers: 256, requests_a_call: 1, ..arrays },
        ),
        (
            "2,000 items/s, requests of 1,000 items",
            Device(0.004, 0.000_437, VECTOR_BYTES),
            Traffic { requests_a_call: 1, items_a_request: 1000, most_open: 16, ..arrays },
        ),
        (
            "10 items/s with no gain from batches",
            Device(0.0, 0.1, VECTOR_BYTES),
            Traffic { callers: 1, requests_a_call: 10, most_open: 200, ..arrays },
        ),
    ] {
        let rate = |servers: usize, count: usize| {
            let nats = (servers > 0).then(|| Nats::start(servers, ""));
            let nodes = Vec::from_iter((0..count).map(|_| node(nats.as_ref(), device)));
            let [requests, brokers, nodes] = measure(nats.as_ref(), &nodes, traffic);
            (requests * traffic.items_a_request as f64, requests * (brokers + nodes) / 1e6)
        };
        let ((alone, _), (one, _), (eight, cores)) = (rate(0, 1), rate(3, 1), rate(3, 8));
        let share = 100.0 * eight / (8.0 * one.max(alone));
        println!(
            "{name}: alone {alone:.0}, one node {one:.0}, eight {eight:.0} items/s; {share:.1}% of eight times the better, on {cores:.1} cores"
        );
    }
}

fn cost() {
    let arrays =
        Traffic { callers: 2, requests_a_call: 1000, items_a_request: 1, most_open: 20_000, leaves_one: false };
    let singles = Traffic { requests_a_call: 1, ..arrays };
    for (name, bytes, traffic) in [
        ("arrays of 1,000, tiny results", 1, arrays),
        ("arrays of 1,000, 2 KiB results", VECTOR_BYTES, arrays),
        ("64 callers, one request a call, 2 KiB results", VECTOR_BYTES, Traffic { callers: 64, ..singles }),
        (
            "the same, past a result that nobody takes",
            VECTOR_BYTES,
            Traffic { callers: 64, leaves_one: true, ..singles },
        ),
        ("one request at a time, 2 KiB results", VECTOR_BYTES, Traffic { callers: 1, most_open: 1, ..singles }),
    ] {
        for servers in [0, 1, 3] {
            let nats = (servers > 0).then(|| Nats::start(servers, ""));
            let nodes = [node(nats.as_ref(), Device(0.0, 0.0, bytes))];
            let [rate, brokers, node] = measure(nats.as_ref(), &nodes, traffic);
            println!(
                "{name}, {servers} servers: {rate:.0} requests/s; each takes {brokers:.0} µs of the servers, {node:.0} of the node"
            );
        }
    }
    for count in [1, 9] {
        let nats = Nats::start(3, "");
        let (nodes, url) = ([node(Some(&nats), Device(0.0, 0.000_1, 1))], nats.url());
        let gateways = Vec::from_iter((1..count).map(|_| Daemon::with_config("", &["--nats", &url, "--gateway"])));
        let pids = Vec::from_iter(gateways.iter().map(Daemon::pid));
        let before = cpu_seconds(&pids);
        let [rate, brokers, _] = measure(Some(&nats), &nodes, Traffic { most_open: 5000, ..arrays });
        let each = 1e6 * (cpu_seconds(&pids) - before)
            / (rate * (WARM_UP + MEASURED).as_secs_f64())
            / pids.len().max(1) as f64;
        println!(
            "{count} nodes follow {rate:.0} requests/s: each takes {brokers:.0} µs of the servers, {each:.1} of a node that looks on"
        );
    }
}

fn lone() {
    for servers in [0, 1, 3] {
        let nats = (servers > 0).then(|| Nats::start(servers, ""));
        let node = node(nats.as_ref(), INSTANT);
        let median = |work: &dyn Fn(String)| {
            let mut times = Vec::from_iter((0..500).map(|_| {
                let began = Instant::now();
                work(fastrand::u64(..).to_string());
                began.elapsed()
            }));
            *times.select_nth_unstable(250).1
        };
        let collected = median(&|id| _ = (node.submit(json!({"id": id, "input": QUERY})), node.result(&id)));
        let [plain, named] = [false, true]
            .map(|has_id| median(&|id| _ = node.infer(json!({"id": has_id.then_some(id), "input": QUERY}))));
        println!(
            "{servers} servers: submit and collect {collected:.2?}; /v1/infer {plain:.2?}, and with an ID {named:.2?}"
        );
    }
}

fn backlog() {
    const REQUESTS: usize = 1_000_000;
    let (nats, rss) =
        (Nats::start(3, ""), |node: &Daemon| node.status()["daemon"]["rss_bytes"].as_f64().unwrap() / 1e6);
    let gateway = || Daemon::with_config("", &["--nats", &nats.url(), "--gateway"]);
    let (first, worker) = (gateway(), node(Some(&nats), INSTANT));
    first.await_status("/store/fault", Value::Null);
    first.submit(json!(vec![json!({"input": 0}); 5000]));
    first.await_status("/store/unfinished", 0);
    std::thread::sleep(Duration::from_secs(12));
    drop(worker);
    let (empty, began, body) = (rss(&first), Instant::now(), json!(vec![json!({"input": QUERY}); 5000]));
    (1..REQUESTS / 5000).for_each(|_| _ = first.submit(body.clone()));
    println!(
        "{REQUESTS} requests queued in {:.1?}; the node went from {empty:.0} to {:.0} MB",
        began.elapsed(),
        rss(&first)
    );

    let began = Instant::now();
    let worker = node(Some(&nats), INSTANT);
    eventually("it served", || worker.status()["models"][0]["items_served"].as_u64() > Some(1));
    println!("a new node was serving after {:.1?}", began.elapsed());
    while worker.status()["store"]["unfinished"] != 0 {
        std::thread::sleep(Duration::from_millis(200));
    }
    println!("it had done all after {:.1?}; the first node has {:.0} MB", began.elapsed(), rss(&first));
    let began = Instant::now();
    let late = gateway();
    late.await_status("/store/fault", Value::Null);
    let joined = began.elapsed();
    std::thread::sleep(Duration::from_secs(2));
    println!("with all results stored, a node joined in {joined:.1?}, and has {:.0} MB", rss(&late));
}

fn large() {
    for servers in [0, 3] {
        let nats = (servers > 0).then(|| Nats::start(servers, ""));
        let node = node(nats.as_ref(), Device(0.0, 0.0, VECTOR_BYTES));
        for (name, input) in
            [("16,384 items", json!(vec![QUERY; 16_384])), ("one item of 50 MB", json!("x".repeat(50_000_000)))]
        {
            let (body, began) = (json!({"id": name.len().to_string(), "input": input}).to_string(), Instant::now());
            node.send("POST", "/v1/requests", body.as_bytes()).expect(202);
            let accepted = began.elapsed();
            assert_eq!(node.result(&name.len().to_string())["state"], "succeeded");
            println!("{servers} servers, {name}: accepted in {accepted:.2?}, collected after {:.2?}", began.elapsed());
        }
    }
}

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    if let [role, per_batch, per_item, bytes] = &arguments[..]
        && role == "stand-in"
    {
        return stand_in(Device(per_batch.parse().unwrap(), per_item.parse().unwrap(), bytes.parse().unwrap()));
    }
    let all: [(&str, fn()); 5] =
        [("scaling", scaling), ("cost", cost), ("lone", lone), ("backlog", backlog), ("large", large)];
    for (name, benchmark) in all {
        if arguments.is_empty() || arguments.iter().any(|wanted| wanted == name) {
            benchmark();
        }
    }
}

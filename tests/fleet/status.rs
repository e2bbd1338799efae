//! What any node shows of the whole fleet, in `batchd status` and in `/metrics`.

use std::{io::Write, net::TcpStream};

use rustix::process::Signal;
use serde_json::json;

use crate::*;

/// The lines of `batchd status`, with single spaces.
struct Picture(Vec<String>);

impl Picture {
    fn of(node: &Daemon) -> Self {
        let text = stdout(batchd().args(["status", "--server", &node.address]));
        assert!(text.chars().all(|c| c == '\n' || !c.is_control() && c != '\u{202e}'), "{text:?}");
        Self(text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect())
    }

    fn count(&self, start: &str) -> usize {
        self.0.iter().filter(|row| row.starts_with(start)).count()
    }

    #[track_caller]
    fn row(&self, start: &str) -> &str {
        assert_eq!(self.count(start), 1, "{start} in\n{}", self.0.join("\n"));
        self.0.iter().find(|row| row.starts_with(start)).unwrap()
    }
}

fn metric(node: &Daemon, series: &str) -> Option<f64> {
    let start = format!("batchd_fleet_{series} ");
    node.text("/metrics").lines().find_map(|line| Some(line.strip_prefix(&start)?.parse().unwrap()))
}

#[test]
fn any_node_shows_every_node_and_its_processors_and_drops_a_frozen_one() {
    let (nats, script) = (Nats::one(), Scripted::new());
    let (gate, worker) = (nats.gateway(&["--node-name", "gate"]), nats.function(&script, "replicas = 2"));
    let frozen = nats.tiny(&["--node-name", "a\u{1b}[2J\n\u{202e}b"]);
    let (worker_name, frozen_name) = (worker.name().as_str().unwrap().to_owned(), r"a\u{1b}[2J\n\u{202e}b");
    worker.submit(json!({"model": "f", "input": [{"wait_for": "go"}]}));
    for (node, own) in [(&gate, "gate"), (&worker, &worker_name), (&frozen, frozen_name)] {
        node.await_nodes(3);
        eventually("it showed the batch", || {
            let picture = Picture::of(node);
            (0..2).any(|replica| picture.count(&format!("{worker_name} f on cpu #{replica} busy")) == 1)
        });
        let picture = Picture::of(node);
        picture.row("Fleet batchd: nodes 3, copies of each request 1");
        picture.row("f 1 1 ");
        assert_eq!(picture.row("Unfinished requests").contains("backlog"), own != "gate");
        let named = |name: &str| if name == own { format!("{name} (this)") } else { name.into() };
        picture.row(&format!("{} healthy (gateway) {}", named("gate"), env!("CARGO_PKG_VERSION")));
        picture.row(&format!("{} healthy f ", named(&worker_name)));
        assert_eq!(picture.count(&format!("{worker_name} f on cpu #")), 2);
        let processor = picture.row(&format!("{frozen_name} cpu idle "));
        assert!(processor.contains(&format!(" {} ", frozen.processor())) && processor.contains(" MiB "), "{processor}");
    }

    freeze(frozen.pid());
    for node in [&gate, &worker] {
        eventually("it dropped the frozen node", || Picture::of(node).count(frozen_name) == 0);
        Picture::of(node).row("Fleet batchd: nodes 2,");
    }
    thaw(frozen.pid());
    eventually("it came back", || Picture::of(&gate).count(frozen_name) == 2);
    script.write("go", "");
}

#[test]
fn with_the_broker_away_a_node_says_so_and_still_shows_itself() {
    let mut nats = Nats::one();
    let (gate, worker) = (nats.gateway(&["--node-name", "gate"]), nats.tiny(&["--node-name", "worker"]));
    gate.await_nodes(2);
    nats.kill(0);
    for (node, own, other) in
        [(&gate, "gate (this) NOT HEALTHY: ", "worker"), (&worker, "worker (this) no broker", "gate")]
    {
        node.await_nodes(0);
        let picture = Picture::of(node);
        picture.row("Fleet batchd: the broker cannot be used");
        picture.row(own);
        assert_eq!(picture.count(other), 0);
    }
    Picture::of(&worker).row("worker cpu idle ");
}

#[test]
fn a_node_of_another_version_is_shown_as_far_as_it_can_be_read() {
    let nats = Nats::one();
    let node = nats.tiny(&["--node-name", "own"]);
    let mut later = node.status();
    later.as_object_mut().unwrap().retain(|key, _| key != "queue" && key != "fleet");
    later["version"] = "9.0.0".into();
    later["processors"].as_array_mut().unwrap().push(json!({"name": "tpu:0", "state": "dozing"}));
    let odd = json!({"unhealthy": 1, "models": {}, "processors": [null], "daemon": []});

    let mut socket = TcpStream::connect(nats.address(0)).unwrap();
    write!(socket, "CONNECT {{\"verbose\":false}}\r\n").unwrap();
    let mut picture = Picture(Vec::new());
    eventually("it heard them", || {
        for (id, (name, status)) in [("later", &later), ("odd", &odd), ("word", &json!("up"))].into_iter().enumerate() {
            let beat = json!({"id": id, "is_on_time": true, "name": name, "status": status, "offers": {}}).to_string();
            write!(socket, "PUB batchd.nodes {}\r\n{beat}\r\n", beat.len()).unwrap();
        }
        picture = Picture::of(&node);
        picture.count("Fleet batchd: nodes 4,") == 1
    });
    assert!(picture.row("later healthy ").contains(" 9.0.0 "));
    for row in ["later cpu idle ", "later tpu:0 dozing - -", "odd unknown - -", "word unknown - -", "own cpu idle "] {
        picture.row(row);
    }
}

#[test]
fn the_metrics_count_nodes_and_items_and_share_the_work_among_the_nodes() {
    let (nats, scripts) = (Nats::one(), [(); 2].map(|()| Scripted::new()));
    let gate = nats.gateway(&[]);
    let of_f = |node: &Daemon, name: &str| metric(node, &format!(r#"{name}{{model="f"}}"#));
    let figures =
        |node: &Daemon| ["model_nodes", "items", "backlog_seconds", "work_seconds"].map(|name| of_f(node, name));
    let workers = scripts.each_ref().map(|script| nats.function(script, ""));
    for worker in &workers {
        // Each measures its speed.
        (0..5).for_each(|_| drop(worker.infer(json!({"input": [{"sleep": 0.01}]}))));
    }
    eventually("both offered it", || figures(&gate) == [2.0, 0.0, 0.0, 0.0].map(Some));
    assert_eq!(metric(&gate, "nodes"), Some(3.0));

    gate.submit((0..4).map(|_| json!({"model": "f", "input": vec![json!({"wait_for": "go"}); 3]})).collect());
    for node in [&gate, &workers[0]] {
        eventually("two nodes took half the time of one", || match figures(node) {
            [Some(2.0), Some(12.0), Some(backlog), Some(work)] => work > 0.0 && (work / backlog - 2.0).abs() < 1e-6,
            _ => false,
        });
    }

    workers.iter().for_each(|worker| worker.signal(Signal::KILL));
    eventually("no node was left", || matches!(figures(&gate), [Some(0.0), Some(12.0), None, _]));
    assert_eq!(metric(&gate, "nodes"), Some(1.0));
    scripts.iter().for_each(|script| script.write("go", ""));
}

#[test]
fn the_work_is_known_with_no_node_left_to_do_it() {
    let nats = Nats::one();
    let config = format!("models.m.source = {TINY:?}");
    let (gate, mut worker) = (nats.gateway(&[]), joined(Daemon::with_config(&config, &["--nats", &nats.url()])));
    let of_m = |name: &str| metric(&gate, &format!(r#"{name}{{model="m"}}"#));
    eventually("it told the fleet of its model", || nats.messages_in("batchd-log") > 0);
    worker.signal(Signal::TERM);
    assert!(worker.wait().success());
    gate.await_nodes(1);

    let work_s = [1.0, 2.0].map(|requests| {
        gate.submit(json!({"model": "m", "input": vec!["the cat"; 10]}));
        eventually("it counted them", || of_m("items") == Some(10.0 * requests));
        assert_eq!((of_m("model_nodes"), of_m("backlog_seconds")), (Some(0.0), None));
        of_m("work_seconds").unwrap()
    });
    assert!((work_s[1] / work_s[0] - 2.0).abs() < 1e-6, "{work_s:?}");
}

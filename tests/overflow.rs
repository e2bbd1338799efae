//! Forwarding what would be refused to a second batchd, or to a mock of an OpenAI-style server.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::support::*;

const DIMENSIONS: usize = 24;

/// A server whose every exchange the test carries out by hand.
struct Mock(TcpListener);

struct Exchange {
    stream: TcpStream,
    /// In lower case.
    head: String,
    body: Value,
}

impl Mock {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    fn origin(&self) -> String {
        format!("http://{}", self.0.local_addr().unwrap())
    }

    /// A suspended daemon whose model `m` overflows to this.
    fn behind_a_daemon(&self, keys: &str) -> Daemon {
        suspended(Daemon::with_config(&tiny(&format!("overflow_url = '{}/v1'\n{keys}", self.origin())), &[]))
    }

    #[track_caller]
    fn next(&self) -> Exchange {
        let mut stream = None;
        eventually("a request was forwarded", || {
            stream = self.0.accept().ok();
            stream.is_some()
        });
        let (mut reader, mut head) = (BufReader::new(stream.unwrap().0), String::new());
        reader.get_ref().set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        while reader.read_line(&mut head).unwrap() > 2 {}
        let head = head.to_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        reader.read_exact(&mut body).unwrap();
        Exchange { stream: reader.into_inner(), head, body: serde_json::from_slice(&body).unwrap() }
    }

    /// What `call` gives, while `serve` has the request that it causes.
    fn during<T: Send>(&self, call: impl FnOnce() -> T + Send, serve: impl FnOnce(Exchange)) -> T {
        thread::scope(|scope| {
            let caller = scope.spawn(call);
            serve(self.next());
            caller.join().unwrap()
        })
    }

    fn was_left_alone(&self) -> bool {
        self.0.accept().is_err()
    }
}

impl Exchange {
    fn answer(mut self, status: &str, body: impl ToString) {
        let body = body.to_string();
        let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}", body.len());
        // The daemon hangs up on an answer that is too long.
        let _ = self.stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes());
    }

    /// Input `i` gets [`axis`]`(i)`, three times as long, and the last comes first.
    fn embed(self) {
        let inputs = 0..self.body["input"].as_array().unwrap().len();
        let data = inputs.rev().map(|index| json!({"index": index, "embedding": axis(index, 3.0)}));
        self.answer("200 OK", json!({"data": Vec::from_iter(data)}));
    }

    fn await_hang_up(self) {
        read_to_close(self.stream);
    }
}

fn axis(index: usize, length: f32) -> Vec<f32> {
    (0..DIMENSIONS).map(|place| if place == index { length } else { 0.0 }).collect()
}

fn tiny(keys: &str) -> String {
    format!("[models.m]\nsource = {TINY:?}\n{keys}\n")
}

fn origin(daemon: &Daemon) -> String {
    format!("http://{}", daemon.address)
}

fn overflow_to(far: &Daemon) -> String {
    format!("overflow_url = '{}'\n", origin(far))
}

fn suspended(daemon: Daemon) -> Daemon {
    daemon.post("/v1/admin/devices/cpu/suspend", json!({})).expect(200);
    daemon
}

#[track_caller]
fn assert_keeps_its_refusal(reply: Reply) {
    assert_eq!(reply.headers["retry-after"], "1");
    assert_eq!(reply.body.as_object().unwrap().len(), 1, "{}", reply.body);
    reply.expect_error(503, "unavailable", "has no processor");
}

fn counted(daemon: &Daemon, model: &str, outcome: &str) -> u64 {
    let series = format!(r#"batchd_overflow_requests_total{{model="{model}",outcome="{outcome}"}} "#);
    daemon
        .text("/metrics")
        .lines()
        .find_map(|line| line.strip_prefix(&series))
        .map_or(0, |count| count.parse().unwrap())
}

#[test]
fn through_another_batchd_every_route_and_option_gives_the_answer_that_it_gives_here() {
    let script = Scripted::new();
    let prompted = TinyModel::copy().edit("modules.json", |modules| drop(modules.as_array_mut().unwrap().pop()));
    let prompted =
        prompted.edit("config_sentence_transformers.json", |config| config["prompts"]["query"] = "b ".into());
    let twins = TinyModel::of_family("distilbert-classifier")
        .edit("config.json", |config| config["id2label"]["1"] = config["id2label"]["0"].clone());
    let family = |name: &str| format!("source = {:?}", fixture_path("families").join(name));
    let models = [
        ("m", format!("source = {:?}\nprompt = 'the '", prompted.path())),
        ("ranker", family("bert-reranker")),
        ("labels", family("mpnet-classifier")),
        ("twins", format!("source = {:?}", twins.path())),
        ("vit", family("vit")),
        ("f", "python = 'scripted.py:run'".into()),
    ];
    let serve = |pipeline: &str, overflow: &str| {
        let tables: String = models.iter().map(|(name, keys)| format!("[models.{name}]\n{keys}\n{overflow}")).collect();
        let steps = "text.model = 'f'\nvector = { model = 'm', from = 'text' }";
        Daemon::spawn(&mut script.command(&format!("{tables}{pipeline}\n{steps}\n{overflow}")))
    };
    let far = serve("[pipelines.theirs]", "");
    let near = serve("[pipelines.p]\noverflow_model = 'theirs'", &overflow_to(&far));

    let (texts, long) = (["the cat", "a b c", "sat"], format!("{}cat", "a ".repeat(200)));
    let calls = [
        ("/v1/infer", json!({"model": "m", "input": texts})),
        ("/v1/infer", json!({"model": "m", "input": texts, "prompt_name": "query", "encoding_format": "base64"})),
        ("/v1/infer", json!({"model": "m", "input": long, "truncation_direction": "left", "group": "g"})),
        ("/v1/infer", json!({"model": "m", "input": ["a", long, ["a", "b"]], "truncate": false, "partial": true})),
        ("/v1/infer", json!({"model": "ranker", "input": [["cat", "sat"]]})),
        ("/v1/infer", json!({"model": "ranker", "input": [["cat", "sat"]], "raw_scores": true})),
        ("/v1/infer", json!({"model": "labels", "input": texts, "top_k": 2})),
        ("/v1/infer", json!({"model": "twins", "input": texts})),
        ("/v1/infer", json!({"model": "vit", "input": as_image(&image_file("plain.png"))})),
        ("/v1/infer", json!({"model": "f", "input": [[1], null, {"refuse": "no"}], "partial": true})),
        ("/v1/embeddings", json!({"model": "m", "input": texts, "dimensions": 5, "normalize": true})),
        ("/v1/infer", json!({"model": "p", "input": ["a", 7], "dimensions": 3, "partial": true})),
        (
            "/v1/infer",
            json!({"model": "p", "input": texts, "outputs": ["text", "vector"], "encoding_format": "base64"}),
        ),
        ("/v1/embeddings", json!({"model": "p", "input": texts, "encoding_format": "base64", "normalize": true})),
        ("/v1/embeddings", json!({"model": "f", "input": [[0.5, 2]], "encoding_format": "base64"})),
        ("/models/m/embed", json!({"inputs": texts})),
        ("/models/m/similarity", json!({"inputs": {"source_sentence": "cat", "sentences": texts}})),
        ("/models/labels/predict", json!({"inputs": ["cat", "sat"], "raw_scores": true})),
        ("/rerank", json!({"query": "cat", "texts": texts, "return_text": true})),
        ("/v2/rerank", json!({"query": "cat", "documents": ["sat", long, "a"], "top_n": 2})),
        ("/v2/rerank", json!({"query": "cat", "documents": texts, "max_tokens_per_doc": 20})),
    ];
    let answers = |near: &Daemon, far_side: Option<String>| {
        calls.clone().map(|(route, body)| {
            let Reply { status, headers, mut body } = near.post(route, body);
            assert_eq!(status, 200, "{route}: {body}");
            if route != "/v1/infer" {
                assert_eq!(headers.get("x-batchd-overflow").map(|url| url.to_str().unwrap()), far_side.as_deref());
            }
            if let Some(fields) = body.as_object_mut() {
                fields.retain(|field, _| field != "id" && field != "timing");
            }
            if let Some(served_by) = body.get_mut("served_by") {
                assert_eq!(served_by["overflow"].as_str(), far_side.as_deref());
                assert_eq!(served_by["devices"] == json!([]), far_side.is_some());
                *served_by = served_by["fingerprint"].take();
            }
            (body, headers.get("x-compute-tokens").cloned())
        })
    };
    let own = answers(&near, None);
    let near = suspended(near);
    std::iter::zip(answers(&near, Some(origin(&far))), own).for_each(|(forwarded, own)| assert_eq!(forwarded, own));

    near.post("/v2/rerank", json!({"query": "cat", "documents": texts, "max_tokens_per_doc": 1})).expect(503);
    near.post("/models/ranker/predict", json!({"inputs": "cat"})).expect(503);
    assert_eq!(["succeeded", "unsuitable"].map(|outcome| counted(&near, "ranker", outcome)), [5, 2]);
    assert_keeps_its_refusal(near.post("/v1/infer", json!({"model": "m", "input": long, "truncate": false})));
    assert_eq!(counted(&near, "m", "refused"), 1);
}

#[test]
fn what_would_be_refused_for_load_is_forwarded_and_counts_as_a_success() {
    let far = Daemon::with_config(&tiny(""), &[]);
    let request = json!({"input": vec!["a ".repeat(100); 10]});
    for flags in [["--max-queue-time", "0s"], ["--max-pending-bytes", "15KB"]] {
        let near = Daemon::with_config(&tiny(&overflow_to(&far)), &flags);
        near.close_gate();
        let _caller = near.open("/v1/infer", request.clone());
        near.await_status("/queue/items", 10);
        assert_eq!(near.embed(request.clone()), far.embed(request.clone()));
        let requests = near.status()["models"][0]["requests"].take();
        assert_eq!((&requests["succeeded"], &requests["refused"]), (&json!(1), &json!(0)));
        assert_eq!(counted(&near, "m", "succeeded"), 1);
        let marked =
            near.send_with("POST", "/v1/infer", &[("X-Batchd-Forwarded", "1")], request.to_string().as_bytes());
        marked.expect_error(429, "overloaded", "");
    }
}

#[test]
fn callers_whose_processor_is_lost_while_they_wait_are_forwarded_and_submissions_stay() {
    let [here, there] = [(); 2].map(|()| Scripted::new());
    let pipeline = "[pipelines.p]\nonly.model = 'f'\n";
    let far = there.serve(pipeline);
    let near = here.serve(&format!("{0}{pipeline}{0}", overflow_to(&far)));
    there.write("go", "");
    let input = json!([{"wait_for": "go"}]);
    thread::scope(|scope| {
        let callers = [("f", None), ("f", Some("named")), ("p", None)]
            .map(|(model, id)| json!({"model": model, "id": id, "input": input}));
        let callers = callers.map(|request| scope.spawn(|| near.post("/v1/infer", request).expect(200)));
        near.await_status("/queue/requests", 3);
        near.submit(json!({"model": "f", "id": "queued", "input": "queued"}));
        here.write("scripted.py", "raise SystemExit(1)");
        kill_process(near.processor(), Signal::KILL).unwrap();
        for answer in callers.map(|caller| caller.join().unwrap()) {
            assert_eq!((&answer["output"], &answer["served_by"]["overflow"]), (&input, &json!(origin(&far))));
        }
    });
    assert!(near.state("queued") != "succeeded" && !there.was_given(&json!("queued")));
}

#[test]
fn a_request_is_forwarded_only_once() {
    let last = Daemon::with_config(&tiny(""), &[]);
    let middle = suspended(Daemon::with_config(&tiny(&overflow_to(&last)), &[]));
    let first = suspended(Daemon::with_config(&tiny(&overflow_to(&middle)), &[]));
    let openai = format!("overflow_url = '{}/v1'", origin(&middle));
    for first in [first, suspended(Daemon::with_config(&tiny(&openai), &[]))] {
        assert_keeps_its_refusal(first.post("/v1/infer", json!({"input": "a"})));
        assert_eq!(first.status()["models"][0]["requests"]["refused"], 1);
    }
    assert_eq!(middle.status()["models"][0]["requests"]["refused"], 2);
    assert_eq!(last.status()["models"][0]["requests"]["succeeded"], 0);
    middle.embed(json!({"input": "a"}));
}

#[test]
fn another_version_of_the_model_is_used_only_if_its_fingerprint_is_accepted() {
    let (script, far) = (Scripted::new(), Daemon::with_config(&tiny("prompt = 'the '"), &[]));
    let fingerprint = far.status()["models"][0]["fingerprint"].take();
    let near = suspended(Daemon::spawn(&mut script.command(&tiny(&overflow_to(&far)))));
    assert_keeps_its_refusal(near.post("/v1/infer", json!({"input": "a"})));
    assert!(near.log().contains(fingerprint.as_str().unwrap()));

    script.write_config(&tiny(&format!("{}overflow_fingerprint = {fingerprint}", overflow_to(&far))));
    near.post("/v1/admin/reload", json!({})).expect(200);
    script.write("rows.txt", "a\nb\n");
    let mut run = batchd();
    run.args(["run", "--server", &near.address]).arg(script.file("rows.txt"));
    stdout(run.arg("--output").arg(script.file("out.jsonl")));
    assert!(counted(&near, "m", "succeeded") > 0);

    // At its OpenAI route, it would put its prompt before the one that it is sent.
    let near = tiny(&format!("prompt = 'the '\noverflow_url = '{}/v1'", origin(&far)));
    let near = suspended(Daemon::with_config(&near, &[]));
    assert_keeps_its_refusal(near.post("/v1/infer", json!({"input": "a"})));
    assert!(near.log().contains("a second time"));
}

#[test]
fn an_openai_style_server_gets_the_prompted_texts_and_its_own_key_and_nothing_of_the_callers() {
    let (script, mock, proxy) = (Scripted::new(), Mock::new(), Mock::new());
    let keys = format!(
        "prompt = 'the '\noverflow_url = '{}/v1/?token=secret-query'\noverflow_model = 'theirs'\n\
         overflow_key_env = 'BATCHD_FAR_KEY'",
        mock.origin()
    );
    let mut command = script.command(&tiny(&keys));
    command.env("BATCHD_FAR_KEY", "secret-key").env("BATCHD_LOG_LEVEL", "debug");
    command.env("http_proxy", proxy.origin()).env("HTTP_PROXY", proxy.origin()).env("no_proxy", "").env("NO_PROXY", "");
    let near = Daemon::spawn(&mut command);
    let request = json!({"input": ["a", "b c"], "dimensions": 2, "encoding_format": "base64", "user": "private"});
    let tokens = near.post("/v1/embeddings", request.clone()).expect(200)["usage"].take();
    let near = suspended(near);

    let headers = [("Authorization", "Bearer private"), ("Cookie", "private")];
    let call = || near.send_with("POST", "/v1/embeddings", &headers, request.to_string().as_bytes());
    let answer = mock.during(call, |exchange| {
        let Exchange { head, body, .. } = &exchange;
        assert!(head.starts_with("post /v1/embeddings?token=secret-query ") && !head.contains("private"), "{head}");
        assert!(head.contains("authorization: bearer secret-key\r") && head.contains("x-batchd-forwarded"), "{head}");
        assert_eq!(*body, json!({"model": "theirs", "input": ["the a", "the b c"], "encoding_format": "float"}));
        exchange.embed();
    });
    let answer = answer.expect(200);
    assert_eq!([0, 1].map(|index| vector(&answer["data"][index]["embedding"])), [[1.0, 0.0], [0.0, 1.0]]);
    assert_eq!((&answer["served_by"]["overflow"], &answer["usage"]), (&json!(mock.origin()), &tokens));

    let quoting = |exchange: Exchange| exchange.answer("401 No", json!({"error": {"message": "not secret-key"}}));
    assert_keeps_its_refusal(mock.during(call, quoting));
    let checked = stdout(batchd().arg("check").arg(script.file("batchd.toml")));
    assert!(near.log().contains("401") && checked.contains(&mock.origin()) && proxy.was_left_alone());
    let shown = ["/v1/config", "/v1/status", "/v1/history/requests", "/metrics"].map(|route| near.text(route));
    for text in shown.into_iter().chain([near.log(), checked]) {
        assert!(!text.contains("secret"), "{text}");
    }
}

#[test]
fn what_an_openai_style_server_could_answer_differently_is_not_sent() {
    let mock = Mock::new();
    let raw = TinyModel::copy().edit("modules.json", |modules| drop(modules.as_array_mut().unwrap().pop()));
    let unpooled = TinyModel::copy().edit("1_Pooling/config.json", |pooling| pooling["include_prompt"] = false.into());
    let url = format!("overflow_url = '{}/v1'\n", mock.origin());
    let others = format!(
        "[models.raw]\nsource = {:?}\n{url}[models.unpooled]\nsource = {:?}\nprompt = 'the '\n{url}",
        raw.path(),
        unpooled.path()
    );
    let near = mock.behind_a_daemon(&others);
    for (model, input) in [("m", "a ".repeat(200)), ("raw", "a".into()), ("unpooled", "a".into())] {
        assert_keeps_its_refusal(near.post("/v1/infer", json!({"model": model, "input": ["a", input]})));
        assert!(counted(&near, model, "unsuitable") == 1 && mock.was_left_alone());
    }
    let call = || near.embed(json!({"model": "raw", "input": "a", "normalize": true}));
    assert_eq!(mock.during(call, Exchange::embed), [axis(0, 1.0)]);
}

#[test]
fn a_bad_answer_leaves_the_caller_its_refusal() {
    let (mock, elsewhere) = (Mock::new(), Mock::new());
    let toml = format!("max_body_bytes = '100KB'\n{}", tiny(&format!("overflow_url = '{}/v1'", mock.origin())));
    let near = suspended(Daemon::with_config(&toml, &[]));
    let call = || near.post("/v1/infer", json!({"input": ["a", "b"]}));
    let with_second = |index: usize, embedding: Value| {
        json!({"data": [{"index": 0, "embedding": axis(0, 1.0)}, {"index": index, "embedding": embedding}]}).to_string()
    };
    let in_base64 = |vector: Vec<f32>| json!(STANDARD.encode(bytemuck::cast_slice(&vector)));
    let (good, redirect) =
        (with_second(1, in_base64(axis(1, 1.0))), format!("307 There\r\nLocation: {}", elsewhere.origin()));
    let bad = [
        ("200 OK", "<html>".into()),
        ("200 OK", json!({"data": [{"index": 0, "embedding": axis(0, 1.0)}]}).to_string()),
        ("200 OK", with_second(0, json!(axis(1, 1.0)))),
        ("200 OK", with_second(2, json!(axis(1, 1.0)))),
        ("200 OK", with_second(1, json!([1.0]))),
        ("200 OK", with_second(1, json!(axis(1, 0.0)))),
        ("200 OK", with_second(1, json!(vec![1e300; DIMENSIONS]))),
        ("200 OK", with_second(1, in_base64(axis(1, f32::NAN)))),
        ("200 OK", format!("{good}{}", " ".repeat(200_000))),
        ("500 Oops", good.clone()),
        (&redirect, good.clone()),
    ];
    for (status, body) in &bad {
        assert_keeps_its_refusal(mock.during(call, |exchange| exchange.answer(status, body)));
        mock.during(call, |exchange| exchange.answer("200 OK", &good)).expect(200);
    }
    assert!(counted(&near, "m", "failed") == bad.len() as u64 && elsewhere.was_left_alone());
    near.await_status("/queue/transfer_bytes", 0);
}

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

#[test]
fn a_private_certificate_and_a_key_file_are_read_again_at_a_reload() {
    let script = Scripted::new();
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    script.write("cert.pem", &own.cert.pem());
    script.write("key.pem", &own.signing_key.serialize_pem());
    let far = format!("tls_cert = 'cert.pem'\ntls_key = 'key.pem'\napi_key = 'right'\n{}", tiny(""));
    let far = Daemon::spawn(&mut script.command(&far));
    let near = suspended(Daemon::spawn(&mut script.command(&tiny(""))));
    let url = far.address.replace("127.0.0.1", "https://localhost");
    script.write_config(&tiny(&format!("overflow_url = '{url}'\noverflow_ca_cert = 'ca'\noverflow_key_file = 'key'")));
    for (certificate, key, status) in [(&other, "right", 503), (&own, "wrong", 503), (&own, "right\n", 200)] {
        script.write("ca", &certificate.cert.pem());
        script.write("key", key);
        near.post("/v1/admin/reload", json!({})).expect(200);
        near.post("/v1/infer", json!({"input": "a"})).expect(status);
    }
}

#[test]
fn settings_that_cannot_work_are_refused_without_showing_a_secret() {
    let (script, url) = (Scripted::new(), "overflow_url = 'http://127.0.0.1:1/v1'");
    let cases = [
        (tiny("overflow_model = 'm'"), "needs `overflow_url`"),
        (tiny("overflow_url = 'user:secret@127.0.0.1'"), "must be a URL"),
        (tiny("overflow_url = 'http://user:secret@127.0.0.1"), "line 3"),
        (tiny("overflow_url = 'http://user:secret@127.0.0.1'\noverflow_key_file = 'key'"), "only one of"),
        (tiny(&format!("{url}\noverflow_key = 'secret'")), "overflow_key_file"),
        (tiny(&format!("{url}\noverflow_key_env = 'secret'")), "starts with BATCHD_"),
        (tiny(&format!("{url}\noverflow_key_env = 'BATCHD_UNSET'")), "is empty"),
        (tiny(&format!("{url}\noverflow_ca_cert = 'ca'")), "https"),
        (tiny(&format!("{url}\noverflow_timeout = '0s'")), "more than zero"),
        (Scripted::model("f") + url, "embeds text"),
        (tiny(&format!("[pipelines.p]\nonly.model = 'm'\n{url}\noverflow_key = 'secret'")), "overflow_key_file"),
    ];
    for (toml, words) in cases {
        let Err(message) = Daemon::try_spawn(&mut script.command(&toml)) else { panic!("{toml} was taken") };
        assert!(message.contains(words) && !message.contains("secret"), "{message}");
    }
    let url = "overflow_url = 'http://user:secret@127.0.0.1:1/?secret'";
    let file = script.write_config(&tiny(&format!("{url}\n[pipelines.p]\nonly.model = 'm'\n{url}")));
    let printed = stdout(batchd().arg("check").arg(file));
    assert_eq!(printed.matches("overflow_url = \"http://127.0.0.1:1\"\n").count(), 2, "{printed}");
}

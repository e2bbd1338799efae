//! What is forwarded, and how another batchd answers it.

use rustix::process::{Signal, kill_process};

use super::*;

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

//! The vectors: against sentence-transformers, and against themselves in other company.

use batchd_models::InstructionSet;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn every_layout_pooling_casing_limit_module_and_prompt_matches_the_library_on_every_instruction_set() {
    const F32_TOLERANCE: f64 = 5e-6;
    let references = fixture("tiny.json");
    let [exact, tanh] = ["new-layout", "gelu-tanh"].map(|name| vectors(&references[name]["vectors"]));
    assert!(worst_error(&exact, &tanh) > 5.0 * F32_TOLERANCE, "the tolerance must tell the two GELUs apart");

    for set in InstructionSet::available() {
        let narrow = if set == InstructionSet::Portable { "f32" } else { "int16" };
        for (precision, products, tolerance) in [("f32", "f32", F32_TOLERANCE), ("auto", narrow, 2e-3)] {
            let flags = ["--cpu-instructions", &set.to_string(), "--precision", precision];
            assert_tiny_cases(&flags, &format!("{set} {products}"), tolerance);
        }
    }
}

#[test]
fn published_models_match_the_library() {
    let references = fixture("published.json");
    let cases: Vec<_> = references.iter().map(|(name, case)| (name, case, name.clone())).collect();
    assert_cases(&cases, &["--precision", "f32"], 1e-5);
    let status = assert_cases(&cases, &[], PROMISED_ERROR / 3.0).status();
    assert_eq!([0, 1].map(|model| status["models"][model]["max_tokens"].clone()), [512, 256]);
    assert_eq!(status["processors"][0]["models"][MINILM]["rejected_paths"], json!([]));
}

#[test]
fn int8_keeps_its_promise_and_the_status_says_which_layers_it_left() {
    let references = fixture("published.json");
    let cases: Vec<_> = references.iter().map(|(name, case)| (name, case, name.clone())).collect();
    // A cosine of 0.999.
    let status = assert_cases(&cases, &["--precision", "int8"], 0.044).status();
    let served = &status["processors"][0]["models"][MINILM];
    let (path, note) = (served["path"].as_str().unwrap(), served["rejected_paths"][0].as_str().unwrap());
    match path.split_once("-vnni ") {
        Some((_, format)) => {
            assert!(format == "int8+int16" && note.contains("of 24 linear layers stay at 16 bits"), "{served}")
        }
        None => assert!(note.contains("VNNI"), "{served}"),
    }

    let daemon = Daemon::tiny(&["--precision", "int8", "--cpu-instructions", "portable"]);
    let served = daemon.status()["processors"][0]["models"][TINY].take();
    assert!(
        served["path"] == "portable f32" && served["rejected_paths"][0].as_str().unwrap().contains("VNNI"),
        "{served}"
    );
}

/// Compares each text alone on one thread with the same text among others on three.
fn assert_same_bits(model: &str, flags: &[&str], longest: usize) {
    let rng = &mut fastrand::Rng::with_seed(1);
    let lengths = [7, 7, 7, 7, 0, 1, longest, 14, 15, longest / 2, 31, 5];
    let texts = lengths.map(|words| random_text(rng, words));
    let serve =
        |threads| Daemon::spawn(Daemon::command().args(["--model", model, "--cpu-threads", threads]).args(flags));
    let daemon = serve("1");
    let alone: Vec<_> = texts.iter().flat_map(|text| daemon.embed(json!({"input": text}))).collect();
    let daemon = serve("3");
    for range in [0..4, 0..12, 5..8, 6..7] {
        assert!(daemon.embed(json!({"input": texts[range.clone()]})) == alone[range], "{model} {flags:?}");
    }
}

#[test]
fn a_text_gives_the_same_bits_alone_and_in_any_batch_on_any_number_of_threads() {
    assert_same_bits(MINILM, &[], 250);
    assert_same_bits(MINILM, &["--precision", "int8"], 250);
    assert_same_bits(MINILM, &["--precision", "f32"], 250);
    let references = fixture("tiny.json");
    for set in InstructionSet::available() {
        for case in ["prompt-not-pooled", "dense"] {
            let model = TinyModel::of_case(&references[case]);
            assert_same_bits(model.path().to_str().unwrap(), &["--cpu-instructions", &set.to_string()], 14);
        }
    }
}

#[test]
fn the_openai_route_answers_2048_inputs_in_order_as_floats_or_base64() {
    let daemon = Daemon::tiny(&[]);
    let rng = &mut fastrand::Rng::with_seed(2);
    let texts: Vec<_> = (0..2048).map(|index| random_text(rng, 4 + index % 12)).collect();
    let floats = daemon.post("/v1/embeddings", json!({"input": texts, "user": "ignored"})).expect(200);
    let reply = daemon.post("/v1/embeddings", json!({"model": TINY, "input": texts, "encoding_format": "base64"}));
    assert!(reply.headers.contains_key("x-request-id"));
    let encoded = reply.expect(200);
    for index in 0..2048 {
        let (float, base64) = (&floats["data"][index], &encoded["data"][index]);
        assert_eq!((&base64["index"], &base64["object"]), (&json!(index), &json!("embedding")));
        assert!(base64["embedding"].is_string() && vector(&base64["embedding"]) == vector(&float["embedding"]));
        if index % 89 == 0 {
            assert_eq!(daemon.embed(json!({"input": texts[index]})), [vector(&float["embedding"])]);
        }
    }
    let tokens: usize = (0..2048).map(|index| 16.min(6 + index % 12)).sum();
    assert_eq!(floats["usage"], json!({"prompt_tokens": tokens, "total_tokens": tokens}));
    assert_eq!(
        (&floats["object"], &floats["model"], &floats["truncated"]),
        (&json!("list"), &json!(TINY), &json!(170))
    );
    assert_eq!(floats["served_by"]["devices"], json!(["cpu"]));
    assert!(floats["timing"]["batch_ms"].as_f64().unwrap() > 0.0 && floats["timing"]["queue_ms"].is_f64());
    assert_eq!(daemon.get("/v1/models").expect(200)["data"][0]["id"], TINY);
}

#[test]
fn over_long_text_is_cut_or_refused() {
    let daemon = Daemon::tiny(&[]);
    let (fits, over) = ("a ".repeat(14), "a ".repeat(15));
    let sparse = format!("{}{over}", " ".repeat(100_000));
    let expected = daemon.embed(json!({"input": fits, "truncate": false}));
    for text in [&over, &sparse, &"a ".repeat(5_000_000)] {
        assert_eq!(daemon.embed(json!({"input": text})), expected);
    }
    for route in ["/v1/infer", "/v1/embeddings", "/v1/requests"] {
        let reply = daemon.post(route, json!({"input": [fits, over], "truncate": false}));
        assert_eq!(reply.expect_error(422, "input_too_long", "16 tokens")["index"], 1);
    }
    let answer =
        daemon.post("/v1/infer", json!({"input": [over, fits], "truncate": false, "partial": true})).expect(200);
    assert_eq!((&answer["output"][0], vector(&answer["output"][1])), (&Value::Null, expected[0].clone()));
    assert_eq!((&answer["errors"][0]["index"], &answer["errors"][0]["code"]), (&json!(0), &json!("input_too_long")));
}

#[test]
fn vectors_are_normalised_and_cut_only_as_asked() {
    let model = TinyModel::of_case(&fixture("tiny.json")["no-normalize"]);
    let daemon =
        Daemon::with_config(&format!("models.raw.source = {:?}\nmodels.unit.source = {TINY:?}", model.path()), &[]);
    let embed = |model, normalize: Option<bool>, dimensions: Option<usize>| {
        daemon
            .embed(json!({"model": model, "input": "the cat", "normalize": normalize, "dimensions": dimensions}))
            .remove(0)
    };
    let raw = embed("raw", None, None);
    let unit = |vector: &[f32]| vector.iter().map(|value| value / length(vector) as f32).collect::<Vec<_>>();
    assert!(length(&raw) > 2.0 && embed("raw", Some(false), None) == raw && embed("raw", None, Some(5)) == raw[..5]);
    assert!(
        worst_error(&[embed("raw", Some(true), None), embed("unit", None, Some(5))], &[unit(&raw), unit(&raw[..5])])
            < 1e-6
    );
}

#[test]
fn interleaved_models_and_options_each_get_their_own_answer() {
    let references = fixture("tiny.json");
    let [dense, prompted] = ["dense", "named-prompt"].map(|case| TinyModel::of_case(&references[case]));
    let (dense, prompted) = (dense.path(), prompted.path());
    let toml = format!(
        "[models]\na.source = {dense:?}\nb.source = {prompted:?}\nc = {{ source = {prompted:?}, prompt = 'The ' }}"
    );
    let daemon = Daemon::with_config(&toml, &[]);
    let requests = [("a", None), ("b", None), ("b", Some("cat")), ("c", None)]
        .map(|(model, prompt)| json!({"model": model, "prompt_name": prompt, "input": ["sat", "the cat"]}));
    let expected = requests.clone().map(|request| daemon.embed(request));
    assert!((1..4).all(|index| !expected[..index].contains(&expected[index])));
    std::thread::scope(|scope| {
        for caller in 0..8 {
            let (daemon, request, expected) = (&daemon, &requests[caller % 4], &expected[caller % 4]);
            scope.spawn(move || (0..30).for_each(|_| assert_eq!(&daemon.embed(request.clone()), expected)));
        }
    });
    assert_eq!(daemon.log().matches("loaded").count(), 2, "b and c share one loaded model");
    let models = daemon.status()["models"].take();
    assert_ne!(models[1]["fingerprint"], models[2]["fingerprint"]);
    daemon.post("/v1/infer", json!({"input": "a"})).expect_error(400, "invalid_request", r#"["a", "b", "c"]"#);
}

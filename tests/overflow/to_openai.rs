//! What an OpenAI-style server is sent, and which of its answers count.

use base64::{Engine, engine::general_purpose::STANDARD};

use super::{mock::*, *};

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

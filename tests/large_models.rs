//! Large published models against the library's answers, at the default precision. `ci/large-models` runs it.

#[expect(dead_code, unused_imports, reason = "the other suites use the rest")]
mod support;

use serde_json::json;
use support::*;

#[test]
fn large_models_give_the_answers_of_the_library() {
    let mut too_far = Vec::new();
    for (name, case) in fixture("large.json") {
        let daemon = Daemon::spawn(Daemon::command().args(["--model", &name]));
        let (takes_images, has_vectors) = (case.get("images").is_some(), case.get("vectors").is_some());
        let allowed = match (has_vectors, takes_images) {
            // The distance at a cosine of 0.999.
            (true, _) if takes_images || name.contains("modernbert") => 0.044,
            (true, _) => PROMISED_ERROR,
            (false, true) => 0.02,
            (false, false) => 0.005,
        };
        let distance = distance_to_reference(&daemon, &name, &case, 0.0);
        let served = daemon.status()["processors"][0]["models"][&name].take();
        println!("{name}: {distance:.5} away, of {allowed} allowed, on {}", served["path"]);
        if distance > allowed || served["rejected_paths"] != json!([]) {
            too_far.push((name, distance, served));
        }
    }
    assert!(too_far.is_empty(), "{too_far:?}");
}

#[test]
fn int8_keeps_a_cosine_of_0_999_or_is_left_out() {
    for (name, case) in fixture("large.json").into_iter().filter(|(_, case)| case.get("texts").is_some()) {
        let daemon = Daemon::spawn(Daemon::command().args(["--model", &name, "--precision", "int8"]));
        let (distance, served) = (
            distance_to_reference(&daemon, &name, &case, 0.0),
            daemon.status()["processors"][0]["models"][&name].take(),
        );
        println!("{name}: {distance:.5} away, on {served}");
        assert!(distance < if case.get("vectors").is_some() { 0.044 } else { 0.02 }, "{name}: {distance}");
        assert!(!name.contains("modernbert") || !served["path"].as_str().unwrap().contains("int8"));
    }
}

//! Each kind of model gives in a job what it gives at `/v1/infer`.

use super::*;

#[test]
fn each_task_gives_the_daemons_answers_here_and_through_it() {
    let (desk, names) = (Desk::new(), ["roberta", "bert-reranker", "distilbert-classifier", "vit-classifier"]);
    let tables = names.map(|name| format!("[models.{name}]\nsource = {:?}\n", fixture_path("families").join(name)));
    let daemon = Daemon::spawn(&mut desk.script.command(&desk.configure(&tables.concat())));
    desk.script.write("a.csv", "Query;Text\nwhat is it;a cat\nwho;\"the dog; or not\"\n");
    fs::create_dir(desk.script.file("photos")).unwrap();
    let photos = ["plain.png", "wide.jpg"];
    photos.iter().for_each(|name| fs::write(desk.script.file("photos").join(name), image_file(name)).unwrap());
    let (texts, pairs) =
        (json!(["a cat", "the dog; or not"]), json!([["what is it", "a cat"], ["who", "the dog; or not"]]));
    let images = photos.map(|name| as_image(&image_file(name)));
    for (flags, request) in [
        (
            "a.csv --dimensions 3 --normalize",
            json!({"model": "roberta", "input": texts, "dimensions": 3, "normalize": true}),
        ),
        ("a.csv --raw-scores", json!({"model": "bert-reranker", "input": pairs, "raw_scores": true})),
        ("a.csv --top-k 1", json!({"model": "distilbert-classifier", "input": texts, "top_k": 1})),
        ("a.csv --column query --column text", json!({"model": "distilbert-classifier", "input": pairs})),
        ("photos", json!({"model": "vit-classifier", "input": images})),
        ("a.csv", json!({"model": "f", "input": texts})),
        ("a.csv", json!({"model": "both", "input": texts})),
        ("a.csv --outputs text,vector", json!({"model": "both", "input": texts, "outputs": ["text", "vector"]})),
    ] {
        let job = format!("--model {} {flags} --overwrite", request["model"].as_str().unwrap());
        let expected = daemon.infer(request);
        for extension in ["jsonl", "parquet"] {
            desk.run(&format!("{job} -o here.{extension}")).expect(0, &["2 rows"]);
            desk.run(&format!("{job} -o there.{extension} --server {}", daemon.address)).expect(0, &["2 rows"]);
            assert!(desk.bytes(&format!("here.{extension}")) == desk.bytes(&format!("there.{extension}")), "{job}");
        }
        assert_eq!(desk.outputs("here.jsonl"), expected, "{job}");
    }
}

#[test]
fn a_row_that_fails_keeps_its_place_and_sets_the_exit_status() {
    let desk = Desk::new();
    let deep = (0..101).fold(json!(1), |inner, _| json!([inner]));
    desk.write_items(
        "a.jsonl",
        [json!("a"), json!({"raise": "no"}), json!({"refuse": "no"}), json!({"exit": 1}), deep, json!("z")],
    );
    desk.run("--model f a.jsonl -o out.jsonl")
        .expect(3, &["6 rows, 4 failed", "a.jsonl, line 2: ", "a.jsonl, line 5: "]);
    let expected = json!(["a", "function_failed", "invalid_input", "processor_crashed", "too_large", "z"]);
    assert_eq!(desk.outputs("out.jsonl"), expected);
    assert_eq!((&desk.rows("out.jsonl")[3]["id"], &desk.rows("out.jsonl")[3]["error"]["line"]), (&json!(3), &json!(4)));
}

#[test]
fn bad_rows_at_the_start_do_not_stop_a_function_that_has_not_worked_yet() {
    let desk = Desk::new();
    desk.write_items("a.jsonl", (0..40).map(|number| json!({"raise": number})).chain(texts(200)));
    desk.run("--model f a.jsonl -o out.jsonl").expect(3, &["240 rows, 40 failed", "more rows have failed"]);
}

#[test]
fn long_texts_are_cut_and_counted_or_fail() {
    let desk = Desk::new();
    desk.script.write("a.txt", &format!("short\n{}", "the cat ".repeat(2000)));
    desk.run("--model tiny a.txt -o cut.jsonl").expect(0, &["2 rows, 1 cut to fit the model"]);
    desk.run("--model tiny a.txt -o whole.jsonl --truncate false").expect(3, &["1 failed", "line 2"]);
    assert_eq!(desk.outputs("whole.jsonl")[1], "input_too_long");
}

#[test]
fn a_prompt_goes_before_each_text() {
    let desk = Desk::new();
    desk.script.write("a.txt", "cat");
    desk.script.write("b.txt", "the:cat");
    desk.run("--model tiny a.txt -o a.jsonl --prompt the:").expect(0, &[]);
    desk.run("--model tiny b.txt -o b.jsonl").expect(0, &[]);
    assert_eq!(desk.outputs("a.jsonl"), desk.outputs("b.jsonl"));
}

#[test]
fn a_job_that_cannot_be_done_says_why_and_leaves_nothing() {
    let desk = Desk::new();
    desk.script.write("a.jsonl", "[\"a\", \"b\"]");
    desk.script.write("a.txt", "a");
    let reranker = fixture_path("families/bert-reranker");
    for (arguments, words) in [
        ("a.txt -o out.jsonl", "pick one of"),
        ("--model tiny a.txt -o out.csv", ".jsonl, .parquet or .npy"),
        ("--model tiny b.txt -o out.jsonl", "b.txt"),
        ("--model tiny a.txt -o out.jsonl --dimensions 9999", "`dimensions` is 9999"),
        ("--model f a.txt -o out.jsonl --prompt x", "built-in"),
        (&format!("--model {} a.jsonl -o out.npy", reranker.display()), "for vectors"),
        (&format!("--model {} a.txt -o out.jsonl", reranker.display()), "two texts"),
    ] {
        desk.run(arguments).expect(1, &[words]);
        let mut left = fs::read_dir(desk.script.file("")).unwrap().map(|entry| entry.unwrap().file_name());
        assert!(!left.any(|name| name.to_string_lossy().starts_with("out")), "{arguments}");
    }
}

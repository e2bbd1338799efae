//! The same command carries on after a signal, a full disk, or a function's outage.

use std::io::Write;

use super::*;

const JOB: &str = "--model f a.jsonl -o out.jsonl";

fn at_the_gate(desk: &Desk) -> Running<'_> {
    desk.write_items("a.jsonl", with_a_gate());
    let job = desk.start(JOB);
    job.await_log("3 of 6 rows, ");
    job
}

#[test]
fn after_a_signal_no_finished_row_is_run_again() {
    for (signal, status) in [(Signal::INT, Some(130)), (Signal::TERM, Some(143)), (Signal::KILL, None)] {
        let desk = Desk::new();
        let ended = at_the_gate(&desk).signal(signal);
        assert!(ended.status == status && !desk.has("out.jsonl"), "{}", ended.log);
        assert!(ended.log.contains(" rows/s, ") && ended.log.contains(" left"), "{}", ended.log);
        assert_eq!(ended.log.contains("the same command carries on"), status.is_some());

        desk.script.write("go", "");
        desk.run(JOB).expect(0, &["carrying on after 3 of 6 rows", "out.jsonl: 6 rows."]);
        assert_eq!(desk.outputs("out.jsonl"), json!(with_a_gate()));
        assert_eq!(["a", "b", "c"].map(|item| desk.script.runs_of(&json!(item))), [1; 3]);
        assert!(!desk.has("out.jsonl.partial"));
    }
}

#[test]
fn a_changed_function_or_setting_is_refused() {
    let desk = Desk::new();
    at_the_gate(&desk).signal(Signal::KILL);
    desk.script.write("go", "");
    desk.configure("env = { MODE = 'secret' }");
    assert!(!desk.run(JOB).expect(1, &["`env` was not set"]).log.contains("secret"));
    desk.configure("working_dir = '..'");
    desk.run(JOB).expect(1, &["programs and folders"]);
    desk.configure("");
    desk.script.write("scripted.py", "def run(items): return [1] * len(items)");
    desk.run(JOB).expect(1, &["fingerprint was", "--overwrite"]);
    desk.run(&format!("{JOB} --overwrite")).expect(0, &[]);
    assert_eq!(desk.outputs("out.jsonl"), json!([1, 1, 1, 1, 1, 1]));
}

#[test]
fn a_job_with_only_bad_rows_left_is_finished() {
    let desk = Desk::new();
    let bad = (0..20).map(|number| json!({"raise": number}));
    desk.write_items(
        "a.jsonl",
        [
            json!("a"),
            json!("b"),
            json!({"evaluate": "exec('while not os.path.exists(\"go\"): time.sleep(0.01)') or 1 / 0"}),
        ]
        .into_iter()
        .chain(bad),
    );
    let job = desk.start(JOB);
    job.await_log("2 of 23 rows, ");
    job.signal(Signal::KILL);
    desk.script.write("go", "");
    desk.run(JOB).expect(3, &["23 rows, 21 failed"]);
}

/// No file can grow past this many blocks of 512 bytes, and a write that would is an error.
fn with_room_for(desk: &Desk, blocks: u32, arguments: &str) -> Ended {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" run {arguments} --device cpu")]);
    desk.spawn(shell.arg(executable()).env("BATCHD_CONFIG", "batchd.toml")).wait()
}

#[test]
fn after_a_full_disk_the_output_has_the_same_bytes_as_one_that_was_never_stopped() {
    let desk = Desk::new();
    desk.write_items("a.jsonl", texts(1500));
    for name in ["out.jsonl", "out.parquet", "out.npy"] {
        let job = format!("--model tiny a.jsonl --keep input -o {name}");
        desk.run(&format!("--model tiny a.jsonl --keep input -o whole-{name} --cpu-threads 1")).expect(0, &[]);
        for blocks in [16, 40] {
            with_room_for(&desk, blocks, &job).expect(1, &["cannot write", "the same command carries on"]);
            assert!(!desk.has(name));
        }
        desk.run(&format!("{job} --dimensions 2")).expect(1, &["--dimensions was not set, and is 2"]);
        desk.run(&format!("{job} --precision f32")).expect(1, &["fingerprint was"]);
        desk.run(&job).expect(0, &["carrying on after", "1,500 rows"]);
        assert!(desk.bytes(name) == desk.bytes(&format!("whole-{name}")), "{name}");
    }
    assert_eq!(desk.bytes("out.ids.jsonl"), desk.bytes("whole-out.ids.jsonl"));
}

#[test]
fn an_outage_is_waited_out_and_marks_no_row_as_failed() {
    let desk = Desk::new();
    desk.write_items("a.jsonl", texts(20));
    desk.script.write("down", "");
    desk.run(&format!("{JOB} --retry-for 1s")).expect(1, &["gave up after 1s", "fails on every input"]);
    assert!(!desk.has("out.jsonl"));

    let job = desk.start(JOB);
    job.await_log("the database is down");
    desk.script.remove("down");
    job.wait().expect(0, &[]);
    assert_eq!(desk.outputs("out.jsonl"), json!(texts(20)));
}

#[test]
fn standard_input_is_read_and_is_never_resumed() {
    let desk = Desk::new();
    let piped = |text: &str| {
        let mut job = desk.spawn(desk.command("--model f - -o out.jsonl").stdin(Stdio::piped()));
        job.child.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
        job
    };
    let job =
        piped(&with_a_gate().map(|item| item.to_string()).map(|item| format!("{{\"input\": {item}}}\n")).concat());
    job.await_log("3 of 6 rows");
    job.signal(Signal::KILL);
    piped("id,text\n007,other\n").wait().expect(0, &["1 row."]);
    assert_eq!(desk.rows("out.jsonl"), [json!({"id": "007", "output": "other"})]);
}

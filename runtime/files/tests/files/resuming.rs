//! The journal, and the files that a job may and may not replace.

use std::fs;

use batchd_files::Takes;
use serde_json::json;

use crate::Folder;

const JOURNAL: &str = "out.jsonl.partial/journal";

impl Folder {
    /// Stops after this many chunks of one row.
    fn begin(&self, command: &str, chunks: usize) {
        let mut sizes = std::iter::repeat_n(1, chunks);
        assert_eq!(self.run(command, || sizes.next()).unwrap(), chunks);
    }
}

#[test]
fn a_job_that_is_stopped_and_damaged_at_random_ends_with_the_same_bytes() {
    let row = |number: usize| match number % 97 {
        0 => "{\"id\": null}\n".to_owned(),
        _ => format!("{{\"id\": {number}, \"input\": [{number}, 0.5], \"note\": \"n{number}\"}}\n"),
    };
    let folder = Folder::new(Takes::Anything);
    folder.write("a.jsonl", (0..2500).map(row).collect::<String>());
    for (seed, extension) in (0..9).zip(["jsonl", "parquet", "npy"].iter().cycle()) {
        let (mut random, name) = (fastrand::Rng::with_seed(seed), format!("{seed}.{extension}"));
        folder.finish(&format!("a.jsonl --keep note --output whole-{name}")).unwrap();
        let (journal, mut runs) = (folder.path(&format!("{name}.partial/journal")), 0);
        while !folder.path(&name).exists() {
            if let Ok(mut bytes) = fs::read(&journal) {
                let place = bytes.len() - random.usize(1..=(bytes.len() - 17) / 4);
                if random.bool() {
                    bytes.truncate(place)
                } else {
                    bytes[place] ^= 1 << random.u8(..8)
                }
                fs::write(&journal, bytes).unwrap();
            }
            let mut sizes = Vec::from_iter((0..8).map(|_| random.usize(1..300))).into_iter();
            folder.run(&format!("a.jsonl --keep note --output {name}"), || sizes.next()).unwrap();
            runs += 1;
        }
        let read = |name: &str| fs::read(folder.path(name)).ok();
        for name in [name.clone(), name.replace("npy", "ids.jsonl")] {
            assert!(runs > 1 && read(&name) == read(&format!("whole-{name}")), "{name}");
        }
        assert!(!journal.parent().unwrap().exists());
    }
}

#[test]
fn another_job_is_never_mixed_in() {
    let folder = Folder::new(Takes::Text);
    folder.write("a.csv", "text,body\na,a\nb,b\nc,c\n").begin("a.csv", 2);
    folder.assert_refused("a.csv --column body", &["--column was text, and is body", "--overwrite"]);
    folder.assert_refused("a.csv --shard 1/2", &["--shard was 1/1, and is 1/2"]);
    folder.write("a.csv", "text,body\na,a\nb,b\nd,d\n").assert_refused("a.csv", &["the input's rows differ"]);
    // The same rows are the same job, however they are saved, and with --overwrite too.
    assert_eq!(folder.write("b.csv", "text;body\r\na;a\r\nb;b\r\nc;c").finish("b.csv --overwrite").unwrap(), 1);

    folder.begin("b.csv --overwrite", 2);
    assert_eq!(folder.finish("a.csv --overwrite").unwrap(), 3);
    assert_eq!(folder.output("out.jsonl")[2]["output"], "d");
}

#[test]
fn an_input_that_changes_during_a_run_gives_no_output() {
    let folder = Folder::new(Takes::Text);
    folder.write("a.txt", "a\nb").write("b.txt", "c");
    let error = folder.run("a.txt b.txt", || folder.write("b.txt", "d").path("").exists().then_some(1));
    assert!(error.unwrap_err().to_string().contains("changed while it was being read"));
    assert!(!folder.path("out.jsonl").exists());
    assert_eq!(folder.write("b.txt", "c").finish("a.txt b.txt").unwrap(), 1);
    assert_eq!(folder.output("out.jsonl")[2]["output"], "c");
}

#[test]
fn a_changed_image_is_run_again() {
    let folder = Folder::new(Takes::Image);
    folder.write("in/1.png", "a").write("in/2.png", "a").write("in/3.png", "a").begin("in", 3);
    assert_eq!(folder.write("in/2.png", "b").finish("in").unwrap(), 2);
    assert_eq!(folder.output("out.jsonl")[1]["output"], json!({"image": "Yg=="}));
    folder.write("in/2.png", "longer").assert_refused("in", &["exists", "--overwrite"]);
}

#[test]
fn only_its_own_files_are_replaced_unasked() {
    let folder = Folder::new(Takes::Anything);
    folder.write("a.jsonl", "[1]\n[2]");
    for (name, output) in [
        ("x.jsonl", "x.jsonl"),
        ("y.ids.jsonl", "y.npy"),
        ("z.npy.partial/notes", "z.npy"),
        ("w.npy.partial/journal", "w.npy"),
    ] {
        folder
            .write(name, "Dear diary")
            .assert_refused(&format!("a.jsonl --output {output}"), &[name.split('/').next().unwrap()]);
        assert_eq!(fs::read(folder.path(name)).unwrap(), b"Dear diary");
    }
    let appears = || folder.write("out.jsonl", "Dear diary").path("").exists().then_some(2);
    assert!(format!("{:#}", folder.run("a.jsonl", appears).unwrap_err()).contains("appeared meanwhile"));
    assert_eq!(folder.finish("a.jsonl --overwrite").unwrap(), 0);

    if rustix::fs::setxattr(folder.path("a.jsonl"), "user.test", b"", rustix::fs::XattrFlags::empty()).is_ok() {
        assert_eq!(folder.finish("a.jsonl").unwrap(), 0);
    }
    folder.assert_refused("a.jsonl --keep text", &["exists", "--overwrite"]);
    folder.write("out.jsonl", "edited").assert_refused("a.jsonl", &["exists", "--overwrite"]);
}

#[test]
fn one_output_has_one_writer() {
    let folder = Folder::new(Takes::Text);
    folder.write("a.txt", "a");
    let rival = || {
        folder.assert_refused("a.txt --overwrite", &["another batchd"]);
        Some(1)
    };
    assert_eq!(folder.run("a.txt", rival).unwrap(), 1);
    assert_eq!(folder.output("out.jsonl"), [json!({"id": 0, "output": "a"})]);
}

#[test]
fn a_journal_of_format_1_is_resumed_and_a_later_one_is_left_alone() {
    let folder = Folder::new(Takes::Text);
    folder.write("a.csv", "id,text\n1,a\n2,\n3,c\n").write(JOURNAL, include_bytes!("journal-format-1"));
    assert_eq!(folder.finish("a.csv").unwrap(), 1);
    assert_eq!(json!(folder.output("out.jsonl")), folder.rows("a.csv"));
    folder.write(JOURNAL, "batchd journal 2\n").assert_refused("a.csv --overwrite", &["a later batchd"]);
    assert!(folder.path(JOURNAL).exists());
}

#[test]
fn npy_takes_only_vectors_of_one_length() {
    let folder = Folder::new(Takes::Anything);
    folder.write("a.jsonl", "[1, 2.5]\n[3]\n[16777217, 0]").finish("a.jsonl --output a.npy").unwrap();
    let numbers: Vec<f32> = bytemuck::pod_collect_to_vec(&fs::read(folder.path("a.npy")).unwrap()[128..]);
    assert!(numbers.len() == 6 && numbers[..2] == [1.0, 2.5] && numbers[2..].iter().all(|number| number.is_nan()));
    assert_eq!(folder.output("a.ids.jsonl")[1]["error"]["code"], "not_a_vector");
    folder.write("b.txt", "a").assert_refused("b.txt --output b.npy", &["for vectors", ".parquet"]);
}

//! Files as people save them.

use std::io::Write;

use batchd_files::Takes;
use serde_json::{Value, json};

use crate::Folder;

const CLEAN: &str = "id,text\n007,\"Hello, world\"\n008,\"Café\nsaid \"\"no\"\"\"\n009,5\" nail\n";

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_way_of_saving_a_table_gives_the_same_rows() {
    let expected = json!([
        {"id": "007", "output": "Hello, world"},
        {"id": "008", "output": "Café\nsaid \"no\""},
        {"id": "009", "output": "5\" nail"},
    ]);
    let with = |delimiter: &str| {
        ["id", "007", "008", "009"]
            .iter()
            .fold(CLEAN.to_owned(), |text, id| text.replace(&format!("{id},"), &format!("{id}{delimiter}")))
    };
    let lines = "{\"id\":\"007\",\"text\":\"Hello, world\",\"x\":NaN}\r\n \r\n{\"Text\":\"Caf\\u00e9\\nsaid \\\"no\\\"\",\"id\":\"008\"}\n\u{feff}{\"id\":\"009\",\"text\":\"5\\\" nail\"}";
    let files: [(&str, Vec<u8>); 20] = [
        ("a.csv", CLEAN.into()),
        ("a.CSV", format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into()),
        ("a.csv", CLEAN.trim_end().replace('\n', "\r").into()),
        ("a.csv", with(";").into()),
        ("a.csv", with(" , ").into()),
        ("a.csv", format!("sep=|\n{}", with("|")).into()),
        ("a.tsv", with("\t").into()),
        ("a.txt", utf16(&format!("\u{feff}{}", with("\t").replace('\n', "\r\n")), u16::to_le_bytes)),
        ("a.csv", utf16(&format!("\u{feff}{CLEAN}"), u16::to_be_bytes)),
        ("a.csv", CLEAN.replace("id,text", " ID ,\"Text \"").into()),
        ("a.csv", format!("Sales, by month,\n,\n{CLEAN}").into()),
        ("a.csv", format!("Query,\"a\nb\"\nOwner,me\n{CLEAN}").into()),
        ("a.csv", format!("\n\n{}\n,\n\"\",\"\"\n", CLEAN.replace("\n009", "\n\n  \n009")).into()),
        ("a.csv", CLEAN.replace("\n0", ",\n0").replace("nail", "nail,").into()),
        ("a.csv", CLEAN.replace("\"\n0", "\",\n0").replace("nail", "nail,").into()),
        ("a.csv.gz", gzip(CLEAN)),
        ("a", CLEAN.into()),
        ("a.jsonl", lines.into()),
        ("a.json.gz", gzip(lines)),
        ("a", lines.into()),
    ];
    for (name, content) in files {
        let shown = String::from_utf8_lossy(&content).into_owned();
        assert_eq!(Folder::new(Takes::Text).write(name, content).rows(name), expected, "{name}: {shown}");
    }
}

#[test]
fn what_a_csv_writer_writes_is_read_back() {
    let pieces = ["a", "é", "007", ",", ";", "\t", "|", "\"", "\"\"", "\n", "\n\n", " ", "text", "\\", "😀"];
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut writer = csv::WriterBuilder::new();
        writer.delimiter(random.choice(*b",;\t|").unwrap());
        writer.terminator(if random.bool() { csv::Terminator::CRLF } else { csv::Terminator::Any(b'\n') });
        writer.quote_style(if random.bool() { csv::QuoteStyle::Always } else { csv::QuoteStyle::Necessary });
        let (mut writer, mut expected) = (writer.from_writer(Vec::new()), Vec::new());
        writer.write_record(["id", "text", "note"]).unwrap();
        for _ in 0..random.usize(1..12) {
            let [id, text, note] = [(); 3].map(|()| {
                let cell: String = (0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()).collect();
                if cell.trim().is_empty() { "x".to_owned() } else { cell.trim().to_owned() }
            });
            writer.write_record([&id, &text, &note]).unwrap();
            expected.push(json!({"id": id, "output": text, "note": note}));
        }
        let folder = Folder::new(Takes::Text);
        let rows = folder.write("a.csv", writer.into_inner().unwrap()).rows("a.csv --keep note --quotes true");
        assert_eq!(rows, Value::from(expected), "seed {seed}");
    }
}

#[test]
fn any_bytes_give_valid_json_or_a_refusal() {
    let pieces: [&[u8]; 16] = [
        b"id",
        b"text",
        b",",
        b";",
        b"\t",
        b"\"",
        b"\n",
        b"\r",
        b" ",
        b"{",
        b"}",
        b"\"text\":",
        b"[1]",
        b"\\",
        b"\xff",
        "é".as_bytes(),
    ];
    let mut finished = 0;
    for seed in 0..600 {
        let (mut random, folder) = (fastrand::Rng::with_seed(seed), Folder::new(Takes::Text));
        let mut content =
            random.choice(["", "id,text\n1,a\n", "text\n", "{\"text\":\"a\"}\n"]).unwrap().as_bytes().to_vec();
        content.extend((0..random.usize(..24)).flat_map(|_| random.choice(pieces).unwrap()));
        let name = random.choice(["a.csv", "a.jsonl", "a.txt"]).unwrap();
        let flags =
            random.choice(["", "--encoding utf-8", "--no-header", "--header-line 2", "--quotes false"]).unwrap();
        if let Ok(rows) = folder.write(name, content).finish(&format!("{name} {flags}")) {
            assert_eq!(folder.output("out.jsonl").len(), rows, "seed {seed}");
            finished += 1;
        }
    }
    assert!(finished > 100, "only {finished} were read");
}

#[test]
fn a_row_that_cannot_be_read_keeps_its_place_and_has_its_line() {
    let folder = Folder::new(Takes::Text);
    let table = "id,text,note\r\n1,\"two\r\nlines\",\r\n\r\n2,un,quoted,\r\n3,short\r\n4,\"stray\" quote,\r\n5,,\r\nid,text,note\r\n6,last,\r\n";
    assert_eq!(folder.write("a.csv", table).items("a.csv"), json!(["two\nlines", 5, 6, 7, 8, 9, "last"]));
    assert_eq!(folder.rows("a.csv")[1]["id"], "2");

    let lines = [
        "{\"text\":\"NaN\",\"x\":-Infinity}",
        "{\"text\":",
        "",
        "{\"text\":null}",
        "{\"text\":7}",
        "{}",
        "[]",
        "{\"text\":\"\\ud800\"}",
        "{\"text\":\"\"}",
    ];
    assert_eq!(folder.write("a.jsonl", lines.join("\n")).items("a.jsonl"), json!(["NaN", 2, 4, 5, 6, 7, 8, ""]));
    assert_eq!(folder.write("one.csv", "text\na, b\n\"\"\n\nc\n").items("one.csv"), json!(["a, b", 3, "c"]));
    let error = &folder.rows("one.csv a.csv")[4]["error"];
    assert_eq!((&error["file"], &error["line"]), (&json!(folder.path("a.csv")), &json!(5)));
}

#[test]
fn what_is_ambiguous_is_refused_with_the_flag_that_settles_it() {
    let cases: [(&str, &[u8], &str, &str, Value); 12] = [
        ("a.csv", b"text\ncaf\xe9\n", "line 2", "--encoding windows-1252", json!(["café"])),
        ("a.txt", b"one\ncaf\xe9\n", "line 2", "--encoding utf-8", json!(["one", 2])),
        ("a.txt", b"a\0\n\0b\0", "zero bytes", "--encoding utf-16le", json!(["a", "b"])),
        ("a.csv", b"id,text\n1,\"a\n2,b\n", "line 2", "--quotes false", json!(["\"a", "b"])),
        ("a.tsv", b"id\ttext\n1\t\"a\" b\n", "line 2", "--quotes false", json!(["\"a\" b"])),
        ("a.tsv", b"id\ttext\n1\t\"a\n2\tb\"\n", "lines 2 to 3", "--quotes false", json!(["\"a", "b\""])),
        ("a.csv", b"hello\nworld\n", "line 1", "--no-header", json!(["hello", "world"])),
        ("a.csv", b"Review\ntext,n\na,1\nb,2\n", "line 1 or line 2", "--header-line 2", json!(["a", "b"])),
        ("a.csv", b"sku,kind,blurb\nx,text,a\n", "\"sku\", \"kind\", \"blurb\"", "--column blurb", json!(["a"])),
        ("a.csv", b"1,review,a\n2,review,b\n", "line 1", "--no-header --column 3", json!(["a", "b"])),
        ("a.txt", b"x,y\n1,2\n3,4\n", "may be a table", "--format lines", json!(["x,y", "1,2", "3,4"])),
        ("a.log", b"one\n", "a.log", "--format lines", json!(["one"])),
    ];
    for (name, content, cause, flags, expected) in cases {
        let folder = Folder::new(Takes::Text);
        folder.write(name, content).assert_refused(name, &[cause, flags.split(' ').next().unwrap()]);
        assert_eq!(folder.items(&format!("{name} {flags}")), expected);
    }
    let folder = Folder::new(Takes::Text);
    folder.write("a.csv", "a,b;c\nd,e;f\n").assert_refused("a.csv --no-header", &["--delimiter"]);
    assert_eq!(folder.items("a.csv --no-header --delimiter ; --column 1"), json!(["a,b", "d,e"]));
}

#[test]
fn an_input_without_usable_rows_is_refused_and_leaves_nothing() {
    let cases = [
        ("a.csv", "", "no rows"),
        ("a.csv", "id,text\n", "no rows"),
        ("a.jsonl", "{\"text\": 1}\n", "line 1: \"text\" is a number"),
        ("a.json", "[\n {\"text\": \"a\"}\n]", "one JSON document"),
        ("a.json", "[{\"text\": \"a\"}]", "one JSON document"),
        ("a.parquet", "text\nhello\n", "a.parquet"),
        ("a.png", "", "the model takes text"),
        ("a.txt", &"x".repeat((64 << 20) + 1), "line 1 is over 64 MiB"),
    ];
    for (name, content, words) in cases {
        let folder = Folder::new(Takes::Text);
        folder.write(name, content).assert_refused(name, &[words]);
        assert_eq!(folder.path("").read_dir().unwrap().count(), 1);
    }
    let (folder, whole) = (Folder::new(Takes::Text), gzip(&"a line\n".repeat(1000)));
    folder.write("a.txt.gz", &whole[..whole.len() - 9]).assert_refused("a.txt.gz", &["a.txt.gz"]);
}

#[test]
fn plain_lines_are_never_taken_for_a_table() {
    let folder = Folder::new(Takes::Text);
    for lines in [
        &["text", "review"][..],
        &["Hello, world", "Bye, now"],
        &["\"Stop", "well, review", "a, b"],
        &["[1] A note"],
        &["Text, and more", "a, b, c", "d"],
    ] {
        assert_eq!(folder.write("a.txt", lines.join(" \r\n\r\n")).items("a.txt"), json!(lines));
    }
    assert_eq!(folder.write("a.csv", "A title\n\ntext\nfirst\n").items("a.csv"), json!(["first"]));
}

//! The configuration, through `batchd check`.

use std::{fs, process::Command};

use tempfile::TempDir;
use toml::Table;

use crate::support::*;

const EXAMPLE: &str = include_str!("../batchd.example.toml");

fn check(folder: &TempDir, content: impl AsRef<[u8]>) -> Command {
    fs::write(folder.path().join("batchd.toml"), content).unwrap();
    let mut command = batchd();
    command.arg("check").arg(folder.path().join("batchd.toml"));
    command
}

fn printed(command: &mut Command) -> Table {
    stdout(command).parse().unwrap()
}

#[test]
fn the_example_shows_every_setting_at_its_default_and_what_is_printed_reads_back() {
    let folder = TempDir::new().unwrap();
    let (defaults, example) = (printed(&mut check(&folder, "")), printed(&mut check(&folder, EXAMPLE)));
    for (key, value) in defaults.iter().filter(|(key, _)| *key != "models") {
        assert!(example[key] == *value && EXAMPLE.contains(&format!("{key} = ")), "{key}");
    }
    assert_eq!(defaults["listen"].as_str(), Some("127.0.0.1:8080"));
    assert!(defaults["models"].get("sentence-transformers/all-MiniLM-L6-v2").is_some());
    assert_eq!(printed(&mut check(&folder, example.to_string())), example);
}

#[test]
fn flags_override_variables_which_override_the_file() {
    let folder = TempDir::new().unwrap();
    let file = "listen = 'file:1'\nresult_ttl = '1h'\nlog_format = 'json'\n\
                [models]\na = { source = 'x/a', prompt = 'p', precision = 'f32' }\nb.source = 'x/b'";
    let variables = [
        ("BATCHD_LISTEN", "variable:2"),
        ("BATCHD_RESULT_TTL", "2h"),
        ("BATCHD_MODEL", ""),
        ("BATCHD_LOG_FORMAT", ""),
        ("BATCHD_PORT", "tcp://kubernetes"),
    ];
    let config = printed(check(&folder, file).envs(variables).args(["--listen", "flag:3"]));
    assert_eq!(
        ["listen", "result_ttl", "log_format"].map(|key| config[key].as_str().unwrap()),
        ["flag:3", "2h", "json"]
    );
    assert_eq!(["a", "b"].map(|name| config["models"][name]["precision"].as_str().unwrap()), ["f32", "auto"]);

    let config = printed(check(&folder, file).args(["--model", "a", "--model", "y/c", "--precision", "auto"]));
    let expected =
        "a = { source = 'x/a', prompt = 'p', precision = 'auto' }\n'y/c' = { source = 'y/c', precision = 'auto' }";
    assert_eq!(config["models"].as_table(), Some(&expected.parse().unwrap()));
}

#[test]
fn an_unknown_key_or_a_bad_value_is_refused_with_its_place_and_what_was_expected() {
    let folder = TempDir::new().unwrap();
    for (content, place, expected) in [
        ("\nlisen = 'a:1'", "line 2, column 1", "`listen`"),
        ("listen = 8080", "line 1, column 10", "expected a string"),
        ("listen = 'http://localhost:80'", "line 1", "127.0.0.1:8080"),
        ("precision = 'fp16'", "line 1", "`auto`, `f32`, `int8`"),
        ("result_ttl = 60", "line 1", "duration"),
        ("max_body_bytes = 'big'", "line 1", "big"),
        ("cpu_threads = 0", "line 1", "nonzero"),
        ("[devices.gpu]", "line 1", "`cuda:0`"),
        ("device = 'auto,cpu'", "line 1", "`cuda:N`"),
        ("[models.m]\nsource = 'a/b'\ndevices = ['cuda']", "line 3", "`cuda:0`"),
        ("[models.m]\nsource = 'a/b'\npromt = 'x'", "line 3", "`prompt`"),
        ("[models.m]\nprompt = 'x'", "[models.m]", "one of `source`, `python` and `command`"),
        ("[models.m]\nsource = 'a/b'\npython = 'f:g'", "[models.m]", "one of `source`"),
        ("[models.m]\nsource = 'a/b'\nreplicas = 2", "[models.m]", "`replicas` is only for"),
        ("[models.m]\npython = 'f:g'\nprompt = 'x'", "[models.m]", "`prompt` is only for"),
        ("[models.m]\ncommand = ['f']\ninterpreter = 'p'", "[models.m]", "`interpreter` is only for"),
        ("[models.m]\npython = 'f.py'", "[models.m]", "file.py:function"),
        ("[models.m]\npython = 'absent.py:f'", "[models.m]", "there is no file"),
        ("[models.m]\ncommand = []", "[models.m]", "`command` is empty"),
        ("[models.m]\ncommand = 'ls -l'", "line 2", "expected a sequence"),
        ("[models.m]\ncommand = ['./absent']", "[models.m]", "there is no file"),
        ("[models.m]\npython = 'f:g'\nenv.CUDA_VISIBLE_DEVICES = '1'", "[models.m]", "use `devices`"),
        ("[models.m]\nsource = './absent'", "[models.m]", "a folder or a Hub ID"),
        ("[models.m]\nsource = '.'\nrevision = 'v1'", "[models.m]", "`revision` is for a Hub ID"),
    ] {
        assert_refused(&mut check(&folder, content), &["batchd.toml", place, expected]);
    }
    assert_refused(check(&folder, "").env("BATCHD_PRECISION", "fp16"), &["BATCHD_PRECISION", "`auto`, `f32`, `int8`"]);
    assert_refused(check(&folder, "").args(["--device", "gpu"]), &["--device", "`cuda:N`"]);
    assert_refused(batchd().args(["check", "absent.toml"]), &["absent.toml", "No such file"]);
}

#[test]
fn a_pipeline_that_could_not_run_is_refused_with_the_cause() {
    let (folder, models) =
        (TempDir::new().unwrap(), "models.f.python = 'f:g'\nmodels.e.source = 'a/b'\n[pipelines.p]\n");
    for (steps, cause) in [
        ("", "no step"),
        ("a = { model = 'g' }", r#"step a: no model is named "g"; there are ["e", "f"]"#),
        ("a = { model = 'p' }", "no model is named"),
        ("a = { model = 'f', from = 'b' }", r#"no step is named "b""#),
        ("a = { model = 'f', from = 'a' }", "cycle: a is fed by a"),
        (
            "a.model = 'f'\nb = { model = 'f', from = ['a', 'c'] }\nc = { model = 'f', from = 'b' }",
            "b is fed by c is fed by b",
        ),
        ("a = { model = 'f', from = [] }", "`from` is empty"),
        ("a = { model = 'f', from = ['input', 'input'] }", "twice"),
        ("input.model = 'f'", "the request's own item"),
        ("a.model = 'e'\nb = { model = 'e', from = 'a' }", "gives vectors"),
        ("a = { model = 'e', from = ['input'] }", "gives objects"),
        ("a = 'f'", "a step, such as"),
        ("a.model = 'f'\n[pipelines.f]\na.model = 'f'", "both a model and a pipeline"),
    ] {
        assert_refused(&mut check(&folder, format!("{models}{steps}")), &["batchd.toml", cause]);
    }
    let chosen = printed(check(&folder, format!("{models}a.model = 'f'")).args(["--model", "p"]));
    assert_eq!(Vec::from_iter(chosen["models"].as_table().unwrap().keys()), ["f"]);
    assert_eq!(printed(&mut check(&folder, chosen.to_string())), chosen);
}

#[test]
fn a_model_that_no_device_could_take_is_refused_before_any_is_opened() {
    let folder = TempDir::new().unwrap();
    let file = |wants| format!("devices.'cuda:1'.labels = ['large', 'new']\n[models.m]\nsource = 'a/b'\n{wants}");
    for (wants, device, is_possible) in [
        ("labels = ['new', 'large']", "auto", true),
        ("labels = ['large']", "cpu, cuda", true),
        ("devices = ['cuda:7']", "auto", true),
        ("labels = ['large', 'old']", "auto", false),
        ("labels = ['large']", "cuda:0,cpu", false),
        ("labels = ['large']\ndevices = ['cpu']", "auto", false),
        ("devices = ['cuda:0']", "cpu", false),
    ] {
        let mut command = check(&folder, file(wants));
        command.args(["--device", device]);
        match is_possible {
            true => {
                let config = printed(&mut command);
                assert_eq!(printed(&mut check(&folder, config.to_string())), config);
            }
            false => assert_refused(&mut command, &["[models.m]", "no device"]),
        }
    }
}

#[test]
fn a_file_saved_on_windows_reads_the_same_and_its_paths_are_relative_to_it() {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("modèle")).unwrap();
    let clean = "[models.m]\nsource = 'modèle'\n";
    let expected = printed(&mut check(&folder, clean));
    assert_eq!(
        expected["models"]["m"]["source"].as_str(),
        folder.path().join("modèle").canonicalize().unwrap().to_str()
    );
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    assert_eq!(printed(&mut check(&folder, &windows)), expected);
    assert_eq!(
        printed(&mut check(&folder, windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())),
        expected
    );
    assert_refused(&mut check(&folder, b"[models.m]\nsource = 'mod\xe8le'"), &["UTF-8"]);
}

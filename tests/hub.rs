//! Downloading, against a stand-in for the Hub that serves one folder.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex},
};

use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

struct Hub {
    endpoint: String,
    requests: Arc<Mutex<Vec<String>>>,
    home: TempDir,
}

impl Hub {
    /// Serves `folder` as `team/tiny` at the revision `v2`, to the token `secret`. It fails on the file `broken`.
    fn start(folder: &Path, broken: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { endpoint, requests: Arc::default(), home: TempDir::new().unwrap() };
        let (folder, requests) = (folder.to_owned(), hub.requests.clone());
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| answer(stream.unwrap(), &folder, broken, &requests))
        });
        fs::write(hub.home.path().join("batchd.toml"), "[models.m]\nsource = 'team/tiny'\nrevision = 'v2'").unwrap();
        hub
    }

    fn adopt(&self, mut command: Command) -> Command {
        command
            .env_clear()
            .env("HF_ENDPOINT", &self.endpoint)
            .env("HF_HOME", self.home.path())
            .env("HF_TOKEN", "secret");
        command
    }

    fn serve(&self) -> Command {
        let mut command = self.adopt(Daemon::command());
        command.arg("--config").arg(self.home.path().join("batchd.toml"));
        command
    }

    fn pull(&self, to: &Path) -> Command {
        let mut command = self.adopt(batchd());
        command.args(["pull", "team/tiny", "--revision", "v2", "--to"]).arg(to);
        command
    }

    fn cache(&self) -> PathBuf {
        self.home.path().join("hub/models--team--tiny")
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn answer(mut stream: TcpStream, folder: &Path, broken: &str, requests: &Mutex<Vec<String>>) {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{head:?}") };
    requests.lock().unwrap().push(path.to_owned());
    let file = ["v2", COMMIT].iter().find_map(|revision| path.strip_prefix(&format!("/team/tiny/resolve/{revision}/")));
    let (status, body) = match file.and_then(|file| fs::read(folder.join(file)).ok()) {
        _ if !head.iter().any(|line| line.ends_with("Bearer secret")) => (401, vec![]),
        _ if file == Some(broken) => (503, vec![]),
        Some(body) => (200, body),
        None => (404, vec![]),
    };
    let identity = format!("ETag: \"{}\"\r\nX-Repo-Commit: {COMMIT}\r\n", blake3::hash(&body));
    let identity = if status == 200 { &identity } else { "" };
    write!(stream, "HTTP/1.1 {status} -\r\n{identity}Connection: close\r\nContent-Length: {}\r\n\r\n", body.len())
        .unwrap();
    stream.write_all(if method == "GET" { &body } else { &[] }).unwrap();
}

#[test]
fn a_download_gives_the_folders_vectors_and_is_then_served_with_no_network() {
    let model = TinyModel::of_case(&fixture("tiny.json")["dense"]);
    let hub = Hub::start(model.path(), "");
    let served = |command: &mut Command| {
        let mut answer = Daemon::spawn(command).post("/v1/infer", json!({"input": ["The Cat", ""]})).expect(200);
        (answer["output"].take(), answer["served_by"].take())
    };
    let expected = served(&mut model.serve());
    assert_eq!(served(&mut hub.serve()), expected);
    assert!(
        !hub.take_requests().is_empty() && hub.cache().join("snapshots").join(COMMIT).join("modules.json").exists()
    );

    assert_eq!(served(&mut hub.serve()), expected);
    // Other tools leave no note of the files that a model lacks.
    fs::remove_dir_all(hub.cache().join(".no_exist")).unwrap();
    assert_eq!(served(hub.serve().env("HF_HUB_OFFLINE", "1")), expected);
    assert_eq!(hub.take_requests(), [""; 0]);
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    assert_eq!(served(hub.serve().env("HF_ENDPOINT", format!("http://{closed}"))), expected);

    let unwell = Hub::start(model.path(), "4_Normalize/config.json");
    assert_eq!(served(hub.serve().env("HF_ENDPOINT", &unwell.endpoint)), expected);
    // This is the cache as plain transformers leaves it. Serving it would skip the model's modules.
    fs::remove_file(hub.cache().join("snapshots").join(COMMIT).join("modules.json")).unwrap();
    assert_refused(hub.serve().env("HF_HUB_OFFLINE", "1"), &["modules.json"]);

    let daemon = Daemon::spawn(&mut hub.serve());
    assert_eq!(daemon.status()["models"][0]["revision"], COMMIT);
    assert!(!daemon.log().contains("secret") && !daemon.status().to_string().contains("secret"));
}

#[test]
fn shards_pickles_and_image_settings_are_downloaded_and_then_served_with_no_network() {
    let references = fixture("families.json");
    for name in ["sharded-f16", "pickle-and-vocab", "resnet-classifier"] {
        let hub = Hub::start(&fixture_path("families").join(name), "");
        for offline in ["0", "1"] {
            let daemon = Daemon::spawn(hub.serve().env("HF_HUB_OFFLINE", offline));
            assert!(distance_to_reference(&daemon, "m", &references[name], 0.0) < 0.004, "{name}");
        }
    }
}

#[test]
fn a_download_that_cannot_be_made_says_why() {
    let hub = Hub::start(Path::new(TINY), "sentence_bert_config.json");
    assert_refused(hub.serve().env("HF_HUB_OFFLINE", "1"), &["not in the cache", "HF_HUB_OFFLINE"]);
    assert_refused(hub.serve().env_remove("HF_TOKEN"), &["team/tiny", "HF_TOKEN"]);
    assert_refused(hub.serve().args(["--model", "team/tiyn"]), &["team/tiyn", "spelling"]);
    assert_refused(&mut Hub::start(Path::new(TINY), "config.json").serve(), &["the download failed", "503"]);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let variables =
        [("HF_ENDPOINT", format!("http://{}", silent.local_addr().unwrap())), ("HF_HUB_DOWNLOAD_TIMEOUT", "1".into())];
    assert_refused(Hub::start(Path::new(TINY), "").serve().envs(variables), &["sent nothing for 1 s"]);
    // A file of settings that failed to arrive must not pass for one that does not exist.
    assert_refused(&mut hub.serve(), &["cannot download sentence_bert_config.json"]);
    assert_refused(hub.serve().env("HF_HUB_OFFLINE", "1"), &["sentence_bert_config.json"]);
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let model = TinyModel::copy().edit("config.json", |config| config["model_type"] = "t5".into());
    let hub = Hub::start(model.path(), "");
    assert_refused(&mut hub.serve(), &["t5", "python ="]);
    assert!(hub.take_requests().iter().all(|path| !path.ends_with("safetensors")));
}

#[test]
fn a_pulled_folder_serves_as_the_original_does_with_no_hub_and_no_cache() {
    let (dense, scratch) = (TinyModel::of_case(&fixture("tiny.json")["dense"]), TempDir::new().unwrap());
    let families = ["sharded-f16", "pickle-and-vocab", "resnet-classifier", "old-multilingual", "qwen3"];
    let originals = families.map(|name| fixture_path("families").join(name)).into_iter().chain([dense.path().into()]);
    for (number, original) in originals.enumerate() {
        let (hub, pulled) = (Hub::start(&original, ""), scratch.path().join(format!("new/{number}")));
        assert!(stdout(&mut hub.pull(&pulled)).contains(COMMIT));
        assert!(stdout(&mut hub.pull(&pulled)).contains("already holds"));
        drop(hub);
        let toml = format!("models.original.source = {original:?}\nmodels.pulled.source = {pulled:?}");
        let models = Daemon::with_config(&toml, &[]).status()["models"].take();
        assert_eq!(models[0]["fingerprint"].as_str().unwrap(), models[1]["fingerprint"], "{original:?}");
    }
}

#[test]
fn a_pull_that_fails_leaves_nothing_and_none_touches_what_is_there() {
    let (scratch, hub) = (TempDir::new().unwrap(), Hub::start(Path::new(TINY), ""));
    let (to, entries) = (scratch.path().join("model"), || fs::read_dir(scratch.path()).unwrap().count());
    assert_refused(&mut Hub::start(Path::new(TINY), "model.safetensors").pull(&to), &["model.safetensors"]);
    assert_refused(batchd().args(["pull", "../absent", "--to"]).arg(&to), &["a folder or a Hub ID"]);
    assert_eq!(entries(), 0);

    fs::write(&to, "kept").unwrap();
    assert_refused(&mut hub.pull(&to), &["new or empty folder"]);
    assert_refused(&mut hub.pull(scratch.path()), &["holds something else"]);
    assert_eq!((entries(), fs::read_to_string(&to).unwrap()), (1, "kept".into()));

    fs::remove_file(&to).and_then(|()| fs::create_dir(&to)).unwrap();
    stdout(&mut hub.pull(&to));
    let prompted =
        TinyModel::copy().edit("config_sentence_transformers.json", |config| config["prompts"]["new"] = "a ".into());
    assert_refused(&mut Hub::start(prompted.path(), "").pull(&to), &["holds something else"]);
}

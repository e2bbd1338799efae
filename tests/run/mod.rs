//! `batchd run`

mod interruptions;
mod models;
mod server;

use std::{
    fs::{self, File},
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::*;

/// A folder with a configuration: the function `f`, the tiny model, and `both`, a pipeline of the two.
struct Desk {
    script: Scripted,
}

/// A job that is running. It is killed if the test fails first.
struct Running<'a> {
    desk: &'a Desk,
    child: Child,
}

struct Ended {
    status: Option<i32>,
    summary: String,
    log: String,
}

impl Ended {
    /// Asserts the exit status, and that the summary or the log has each of `words`.
    #[track_caller]
    fn expect(self, status: i32, words: &[&str]) -> Self {
        let said = format!("{}{}", self.log, self.summary);
        assert!(
            self.status == Some(status) && words.iter().all(|word| said.contains(word)),
            "{:?}, or no {words:?}: {said}",
            self.status
        );
        self
    }
}

impl Desk {
    fn new() -> Self {
        let desk = Self { script: Scripted::new() };
        desk.configure("");
        desk
    }

    /// With more `keys` for the function.
    fn configure(&self, keys: &str) -> String {
        let pipeline = "[pipelines.both]\ntext = { model = 'f' }\nvector = { model = 'tiny', from = 'text' }";
        let toml =
            format!("{}max_batch_size = 1\n{keys}\n[models.tiny]\nsource = {TINY:?}\n{pipeline}", Scripted::model("f"));
        self.script.write_config(&toml);
        toml
    }

    fn write_items(&self, name: &str, items: impl IntoIterator<Item = Value>) {
        self.script
            .write(name, &items.into_iter().map(|item| format!("{}\n", json!({"input": item}))).collect::<String>());
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = batchd();
        command
            .arg("run")
            .args(arguments.split(' '))
            .envs([("BATCHD_DEVICE", "cpu"), ("BATCHD_CONFIG", "batchd.toml")]);
        command.stdin(Stdio::null());
        command
    }

    fn spawn(&self, command: &mut Command) -> Running<'_> {
        let [summary, log] = ["summary", "log"].map(|name| File::create(self.script.file(name)).unwrap());
        Running {
            desk: self,
            child: command.current_dir(self.script.file("")).stdout(summary).stderr(log).spawn().unwrap(),
        }
    }

    fn start(&self, arguments: &str) -> Running<'_> {
        self.spawn(&mut self.command(arguments))
    }

    fn run(&self, arguments: &str) -> Ended {
        self.start(arguments).wait()
    }

    fn has(&self, name: &str) -> bool {
        self.script.file(name).exists()
    }

    fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.script.file(name)).unwrap()
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    fn rows(&self, name: &str) -> Vec<Value> {
        self.text(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Each row's output, or its error's code.
    fn outputs(&self, name: &str) -> Value {
        self.rows(name).iter().map(|row| row.get("output").unwrap_or(&row["error"]["code"]).clone()).collect()
    }
}

impl Running<'_> {
    #[track_caller]
    fn await_log(&self, words: &str) {
        eventually(&format!("the log had {words:?}"), || self.desk.text("log").contains(words));
    }

    fn signal(self, signal: Signal) -> Ended {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self.wait()
    }

    fn wait(mut self) -> Ended {
        eventually("the job ended", || self.child.try_wait().unwrap().is_some());
        Ended {
            status: self.child.wait().unwrap().code(),
            summary: self.desk.text("summary"),
            log: self.desk.text("log"),
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

/// Of many lengths, and no two alike.
fn texts(count: usize) -> Vec<Value> {
    (0..count).map(|number| json!(format!("{}{number}", "the cat sat ".repeat(number % 7)))).collect()
}

/// Six items, of which the fourth is held until there is a file called `go`.
fn with_a_gate() -> [Value; 6] {
    [json!("a"), json!("b"), json!("c"), json!({"wait_for": "go"}), json!("e"), json!("f")]
}

//! A running `batchd serve`, on a port of its own.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use super::{TINY, as_pid, batchd, eventually, freeze, thaw, vectors};

pub struct Daemon {
    child: Child,
    log: NamedTempFile,
    agent: ureq::Agent,
    /// What must last as long as it does.
    kept: Vec<Box<dyn Send + Sync>>,
    pub address: String,
    pub greeting: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: Value,
}

impl Reply {
    #[track_caller]
    pub fn expect(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        self.body
    }

    /// Asserts the status, the error's code, and some words of its message.
    #[track_caller]
    pub fn expect_error(self, status: u16, code: &str, words: &str) -> Value {
        let error = self.expect(status)["error"].take();
        assert!(error["code"] == code && error["message"].as_str().unwrap().contains(words), "{error}");
        error
    }
}

impl Daemon {
    pub const SERVE: [&str; 3] = ["serve", "--listen", "127.0.0.1:0"];

    /// It uses the CPU, even on a machine with a GPU, unless it is given `--device`.
    pub fn command() -> Command {
        let mut command = batchd();
        command.args(Self::SERVE).env("BATCHD_DEVICE", "cpu");
        command
    }

    /// Serves the tiny model, with more `flags`.
    pub fn tiny(flags: &[&str]) -> Self {
        Self::spawn(Self::command().args(["--model", TINY]).args(flags))
    }

    pub fn with_config(toml: &str, flags: &[&str]) -> Self {
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(toml.as_bytes()).unwrap();
        Self::spawn(Self::command().arg("--config").arg(file.path()).args(flags))
    }

    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::try_spawn(command).unwrap_or_else(|log| panic!("batchd did not start: {log}"))
    }

    /// The error is what a command that failed wrote to standard error.
    pub fn try_spawn(command: &mut Command) -> Result<Self, String> {
        let (log, state_home) = (NamedTempFile::new().unwrap(), TempDir::new().unwrap());
        if !command.get_envs().any(|(name, _)| name == "XDG_STATE_HOME") {
            command.env("XDG_STATE_HOME", state_home.path());
        }
        let mut child = command.stdout(Stdio::piped()).stderr(log.reopen().unwrap()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().take(3);
        let greeting = lines.map(Result::unwrap).collect::<Vec<_>>().join("\n");
        let address =
            greeting.split_once("://").and_then(|(_, rest)| rest.split_once(". ")).unwrap_or_default().0.to_owned();
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let mut daemon = Self { child, log, agent, kept: vec![Box::new(state_home)], address, greeting };
        if daemon.address.is_empty() && !daemon.wait().success() { Err(daemon.log()) } else { Ok(daemon) }
    }

    #[allow(dead_code, reason = "only a fleet needs it")]
    pub fn keeping(mut self, needed: impl Send + Sync + 'static) -> Self {
        self.kept.push(Box::new(needed));
        self
    }

    pub fn send(&self, method: &str, path: &str, body: &[u8]) -> Reply {
        self.send_with(method, path, &[], body)
    }

    pub fn send_with(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        let request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let (head, mut body) = self.agent.run(request.body(body).unwrap()).unwrap().into_parts();
        Reply { status: head.status.as_u16(), headers: head.headers, body: body.with_config().read_json().unwrap() }
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send("POST", path, body.to_string().as_bytes())
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, b"")
    }

    /// The body of an answer that need not be JSON.
    pub fn text(&self, path: &str) -> String {
        self.text_with(path, "")
    }

    #[track_caller]
    pub fn text_with(&self, path: &str, key: &str) -> String {
        let request = self.agent.get(format!("http://{}{path}", self.address));
        let mut answer = request.header("Authorization", key).call().unwrap();
        assert_eq!(answer.status(), 200);
        answer.body_mut().read_to_string().unwrap()
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, b"")
    }

    /// Sends a request and does not read its answer. Dropping the stream is the caller leaving.
    pub fn open(&self, path: &str, body: Value) -> TcpStream {
        let (mut stream, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        let head = format!("POST {path} HTTP/1.1\r\nHost: {}\r\nContent-Length: {}", self.address, body.len());
        // In one write, since a daemon that refuses the first bytes would break the pipe for the rest.
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        stream
    }

    #[track_caller]
    pub fn embed(&self, body: Value) -> Vec<Vec<f32>> {
        vectors(&self.post("/v1/infer", body).expect(200)["output"])
    }

    #[track_caller]
    pub fn infer(&self, body: Value) -> Value {
        self.post("/v1/infer", body).expect(200)["output"].take()
    }

    #[track_caller]
    pub fn submit(&self, body: Value) -> Value {
        self.post("/v1/requests", body).expect(202)
    }

    #[track_caller]
    pub fn state(&self, id: &str) -> Value {
        self.get(&format!("/v1/requests/{id}")).expect(200)["state"].take()
    }

    /// Waits for it to end.
    #[track_caller]
    pub fn result(&self, id: &str) -> Value {
        self.get(&format!("/v1/requests/{id}?wait=1m")).expect(200)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn status(&self) -> Value {
        self.get("/v1/status").expect(200)
    }

    #[track_caller]
    pub fn await_status(&self, pointer: &str, expected: impl Into<Value>) {
        let expected = expected.into();
        eventually(&format!("{pointer} became {expected}"), || self.status().pointer(pointer) == Some(&expected));
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn processor(&self) -> Pid {
        as_pid(&self.status()["processors"][0]["pid"])
    }

    /// Freezes the processor and gives it the two batches that it has room for, so that all later work stays queued.
    /// They are the one-item requests `gate-0` and `gate-1`.
    pub fn close_gate(&self) {
        freeze(self.processor());
        for id in ["gate-0", "gate-1"] {
            self.post("/v1/requests", json!({"id": id, "input": "gate"})).expect(202);
            eventually("it began", || self.state(id) == "running");
        }
    }

    pub fn open_gate(&self) {
        thaw(self.processor());
        self.await_status("/queue/requests", 0);
        self.await_status("/store/unfinished", 0);
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("batchd ended", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

/// All that the daemon sends until it closes the connection.
pub fn read_to_close(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let ending = stream.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert!(matches!(ending, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "it stayed open");
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

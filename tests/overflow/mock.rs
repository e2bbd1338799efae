//! A mock of an OpenAI-style server.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
};

use super::*;

pub const DIMENSIONS: usize = 24;

/// A server whose every exchange the test carries out step by step.
pub struct Mock(TcpListener);

pub struct Exchange {
    stream: TcpStream,
    /// In lower case.
    pub head: String,
    pub body: Value,
}

impl Mock {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    pub fn origin(&self) -> String {
        format!("http://{}", self.0.local_addr().unwrap())
    }

    /// A suspended daemon whose model `m` overflows to this.
    pub fn behind_a_daemon(&self, keys: &str) -> Daemon {
        suspended(Daemon::with_config(&tiny(&format!("overflow_url = '{}/v1'\n{keys}", self.origin())), &[]))
    }

    #[track_caller]
    pub fn next(&self) -> Exchange {
        let mut stream = None;
        eventually("a request was forwarded", || {
            stream = self.0.accept().ok();
            stream.is_some()
        });
        let (mut reader, mut head) = (BufReader::new(stream.unwrap().0), String::new());
        reader.get_ref().set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        while reader.read_line(&mut head).unwrap() > 2 {}
        let head = head.to_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        reader.read_exact(&mut body).unwrap();
        Exchange { stream: reader.into_inner(), head, body: serde_json::from_slice(&body).unwrap() }
    }

    /// What `call` gives, while `serve` has the request that it causes.
    pub fn during<T: Send>(&self, call: impl FnOnce() -> T + Send, serve: impl FnOnce(Exchange)) -> T {
        thread::scope(|scope| {
            let caller = scope.spawn(call);
            serve(self.next());
            caller.join().unwrap()
        })
    }

    pub fn was_left_alone(&self) -> bool {
        self.0.accept().is_err()
    }
}

impl Exchange {
    pub fn answer(mut self, status: &str, body: impl ToString) {
        let body = body.to_string();
        let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}", body.len());
        // The daemon hangs up on an answer that is too long.
        let _ = self.stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes());
    }

    /// Input `i` gets [`axis`]`(i)`, three times as long, and the last comes first.
    pub fn embed(self) {
        let inputs = 0..self.body["input"].as_array().unwrap().len();
        let data = inputs.rev().map(|index| json!({"index": index, "embedding": axis(index, 3.0)}));
        self.answer("200 OK", json!({"data": Vec::from_iter(data)}));
    }

    pub fn await_hang_up(self) {
        read_to_close(self.stream);
    }
}

pub fn axis(index: usize, length: f32) -> Vec<f32> {
    (0..DIMENSIONS).map(|place| if place == index { length } else { 0.0 }).collect()
}

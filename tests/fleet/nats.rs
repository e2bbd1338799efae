//! NATS servers on loopback, and a connection to them that can be cut.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::{Child, Command},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU16, Ordering::SeqCst},
    },
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::eventually;

pub struct Nats {
    folder: TempDir,
    servers: Vec<Server>,
}

struct Server {
    port: u16,
    monitor_port: u16,
    child: Option<Child>,
}

/// A server must get its port again when it restarts, so this is below those that the system hands out.
fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let next = || 10_000 + ((std::process::id() * 61 + u32::from(TAKEN.fetch_add(1, SeqCst))) % 20_000) as u16;
    std::iter::repeat_with(next).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

impl Nats {
    pub fn one() -> Self {
        Self::start(1, "")
    }

    /// `settings` go in each one's file.
    pub fn start(count: usize, settings: &str) -> Self {
        let ports = Vec::from_iter((0..count).map(|_| [(); 3].map(|()| free_port())));
        let routes = Vec::from_iter(ports.iter().map(|[.., port]| format!("nats://127.0.0.1:{port}")));
        let mut nats = Self { folder: TempDir::new().unwrap(), servers: Vec::new() };
        for (number, &[port, monitor_port, route_port]) in ports.iter().enumerate() {
            let mut config =
                format!("server_name: s{number}\nlisten: 127.0.0.1:{port}\nhttp: 127.0.0.1:{monitor_port}\n");
            if count > 1 {
                config += &format!("cluster {{ name: test, listen: 127.0.0.1:{route_port}, routes: {routes:?} }}\n");
            }
            fs::write(nats.folder.path().join(format!("{number}.conf")), config + settings).unwrap();
            nats.servers.push(Server { port, monitor_port, child: None });
            nats.restart(number);
        }
        eventually("the cluster had a leader", || {
            count == 1 || nats.jetstream(0)["meta_cluster"]["leader"].is_string()
        });
        nats
    }

    pub fn url(&self) -> String {
        Vec::from_iter((0..self.servers.len()).map(|number| format!("nats://{}", self.address(number)))).join(",")
    }

    pub fn address(&self, number: usize) -> String {
        format!("127.0.0.1:{}", self.servers[number].port)
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.servers.iter().filter_map(|server| server.child.as_ref()).map(Pid::from_child).collect()
    }

    pub fn signal(&self, signal: Signal) {
        self.pids().into_iter().for_each(|pid| kill_process(pid, signal).unwrap());
    }

    pub fn kill(&mut self, number: usize) {
        if let Some(mut child) = self.servers[number].child.take() {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }

    pub fn store(&self, number: usize) -> std::path::PathBuf {
        self.folder.path().join(format!("store-{number}"))
    }

    pub fn restart(&mut self, number: usize) {
        self.kill(number);
        let log = File::options().create(true).append(true).open(self.folder.path().join(format!("{number}.log")));
        let mut command = Command::new("nats-server");
        command.arg("-js").arg("-sd").arg(self.store(number)).arg("-c").arg(format!("{number}.conf"));
        let child = command.current_dir(&self.folder).stderr(log.unwrap()).spawn();
        self.servers[number].child = Some(child.expect("nats-server is on PATH"));
        eventually("nats-server listened", || TcpStream::connect(self.address(number)).is_ok());
    }

    /// What a server says of its JetStream.
    pub fn jetstream(&self, number: usize) -> Value {
        let url = format!(
            "http://127.0.0.1:{}/jsz?streams=true&consumers=true&config=true",
            self.servers[number].monitor_port
        );
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
        agent.get(url).call().unwrap().body_mut().read_json().unwrap()
    }

    /// As the first server that runs has it.
    pub fn stream(&self, name: &str) -> Value {
        let mut all = self.jetstream(self.servers.iter().position(|server| server.child.is_some()).unwrap());
        let streams = all["account_details"][0]["stream_detail"].take();
        streams.as_array().into_iter().flatten().find(|stream| stream["name"] == name).cloned().unwrap_or_default()
    }

    pub fn messages_in(&self, stream: &str) -> u64 {
        self.stream(stream)["state"]["messages"].as_u64().unwrap()
    }

    pub fn leader_of(&self, stream: &str) -> usize {
        self.stream(stream)["cluster"]["leader"].as_str().unwrap()[1..].parse().unwrap()
    }

    /// Calls the JetStream API as an operator's tool would, and gives the answer's first lines.
    pub fn call(&self, subject: &str, body: &str) -> String {
        let mut socket = TcpStream::connect(self.address(0)).unwrap();
        write!(socket, "CONNECT {{}}\r\nSUB reply 1\r\nPUB $JS.API.{subject} reply {}\r\n{body}\r\n", body.len())
            .unwrap();
        let lines = std::io::BufRead::lines(std::io::BufReader::new(socket)).map(Result::unwrap);
        lines.skip_while(|line| !line.starts_with("MSG")).nth(1).unwrap()
    }
}

impl Drop for Nats {
    fn drop(&mut self) {
        for number in 0..self.servers.len() {
            self.kill(number);
            if std::thread::panicking() {
                let log = fs::read_to_string(self.folder.path().join(format!("{number}.log"))).unwrap();
                log.lines()
                    .filter(|line| !line.contains("[INF]") && !line.contains("route"))
                    .for_each(|line| eprintln!("{line}"));
            }
        }
    }
}

/// While it is cut, bytes vanish and nothing says so, as in a real network.
pub struct Cable {
    pub url: String,
    is_cut: Arc<AtomicBool>,
}

impl Cable {
    pub fn to(nats: &Nats) -> Self {
        let (listener, server, is_cut) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), nats.address(0), Arc::<AtomicBool>::default());
        let cable = Self { url: format!("nats://{}", listener.local_addr().unwrap()), is_cut: is_cut.clone() };
        let carry = move |mut from: TcpStream, mut to: TcpStream| {
            let (is_cut, mut bytes, mut has_lost_any) = (is_cut.clone(), [0; 4096], false);
            std::thread::spawn(move || {
                while let Ok(count @ 1..) = from.read(&mut bytes) {
                    has_lost_any |= is_cut.load(SeqCst);
                    if !has_lost_any && to.write_all(&bytes[..count]).is_err() {
                        break;
                    }
                }
                to.shutdown(Shutdown::Both)
            });
        };
        std::thread::spawn(move || {
            for (near, far) in
                listener.incoming().flatten().map_while(|near| Some((near, TcpStream::connect(&server).ok()?)))
            {
                carry(near.try_clone().unwrap(), far.try_clone().unwrap());
                carry(far, near);
            }
        });
        cable
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.store(is_cut, SeqCst);
    }
}

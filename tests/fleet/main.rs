//! Fleets of the built `batchd` on real NATS servers. It needs `nats-server` on PATH; `ci/fleet` installs it.

mod access;
mod faults;
mod nats;
#[path = "../requests.rs"]
mod requests;
mod run;
mod sharing;
mod soak;
mod status;
mod storage;
#[path = "../support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the other tests use the rest")]
mod support;

use nats::Nats;
use serde_json::Value;
use support::*;

/// The daemon for the tests that both ledgers pass.
fn with_a_ledger(flags: &[&str]) -> Daemon {
    let nats = Nats::one();
    nats.tiny(flags).keeping(nats)
}

impl Nats {
    fn tiny(&self, flags: &[&str]) -> Daemon {
        joined(Daemon::tiny(&[&["--nats", &self.url()], flags].concat()))
    }

    fn gateway(&self, flags: &[&str]) -> Daemon {
        joined(Daemon::spawn(Daemon::command().args(["--nats", &self.url(), "--gateway"]).args(flags)))
    }

    /// A node that serves the script as `f`, with more `keys`.
    fn function(&self, script: &Scripted, keys: &str) -> Daemon {
        function_at(&self.url(), script, keys)
    }
}

fn function_at(url: &str, script: &Scripted, keys: &str) -> Daemon {
    joined(Daemon::spawn(script.command(&(Scripted::model("f") + keys)).args(["--nats", url])))
}

fn joined(daemon: Daemon) -> Daemon {
    daemon.await_status("/store/fault", Value::Null);
    daemon
}

impl Daemon {
    fn name(&self) -> Value {
        self.status()["fleet"]["node"].take()
    }

    #[track_caller]
    fn await_nodes(&self, count: usize) {
        eventually(&format!("it saw {count} nodes"), || {
            self.status()["fleet"]["nodes"].as_array().unwrap().len() == count
        });
    }
}

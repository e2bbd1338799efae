//! Whether the broker can be reached, and how long callers wait to find out.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use batchd_core::{Code, Error};

use super::{Fleet, format::Command};

/// NATS 2.9 takes 4 to 9 s to replace a leader that has died, and callers wait that out.
const ELECTION_TIME: Duration = Duration::from_secs(12);
/// Another of the cluster's servers is reached within this.
const RECONNECT_TIME: Duration = Duration::from_secs(1);
/// A server that answers pings and nothing else may be cut off from its cluster.
const TIME_FOR_A_SERVER: Duration = Duration::from_secs(15);
/// A node that has nothing to write tries an empty batch this often, so that its health and its clock stay true.
const QUIET_TIME: Duration = Duration::from_secs(5);
pub const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub enum Link {
    Up,
    /// Something has failed, and no batch has gone through since.
    Troubled {
        since: Instant,
        cause: String,
    },
    Away {
        cause: String,
    },
}

impl Link {
    pub fn fault(&self) -> Option<Error> {
        let Self::Away { cause } = self else { return None };
        Some(Error::new(Code::Unavailable, format!("the fleet's NATS servers cannot be used: {cause}")))
    }
}

impl Fleet {
    pub(super) fn note_trouble(&self, cause: &anyhow::Error) {
        // The library's errors have their causes in their own words.
        let cause = cause.to_string();
        tracing::debug!(cause, "a call to NATS has failed");
        self.link.send_modify(|link| match link {
            Link::Up => *link = Link::Troubled { since: Instant::now(), cause },
            Link::Troubled { cause: latest, .. } | Link::Away { cause: latest } => *latest = cause,
        });
    }

    pub(super) fn note_success(&self) {
        self.link.send_if_modified(|link| match std::mem::replace(link, Link::Up) {
            Link::Up => false,
            Link::Troubled { .. } => true,
            Link::Away { .. } => {
                tracing::info!(node = &*self.name, "joined the fleet");
                true
            }
        });
    }

    pub(super) async fn watch_link(self: Arc<Self>) {
        let (mut last_connected, mut last_up, mut probe) = (Instant::now(), Instant::now(), None);
        loop {
            tokio::time::sleep(RETRY_PAUSE).await;
            match self.broker.is_connected() {
                true => last_connected = Instant::now(),
                false => self.note_trouble(&anyhow::anyhow!("there is no connection")),
            }
            let link = self.link.borrow().clone();
            match link {
                Link::Up if self.clock.lock().1.elapsed() < QUIET_TIME => last_up = Instant::now(),
                Link::Troubled { since, cause }
                    if since.elapsed() > ELECTION_TIME || last_connected.elapsed() > RECONNECT_TIME =>
                {
                    tracing::error!(cause, "NATS is away; submissions are refused until it is back");
                    self.link.send_replace(Link::Away { cause });
                }
                _ if self.is_rebuilding.load(Relaxed) => last_up = Instant::now(),
                Link::Troubled { .. } | Link::Away { .. }
                    if last_up.elapsed() > TIME_FOR_A_SERVER && self.broker.is_connected() =>
                {
                    let _ = self.broker.client.force_reconnect().await;
                    last_up = Instant::now();
                }
                _ if probe.as_ref().is_none_or(tokio::task::JoinHandle::is_finished) => {
                    probe = Some(tokio::spawn(self.commit(Command::Nothing)));
                }
                _ => {}
            }
        }
    }

    /// For a caller, who gets a 503 once the broker counts as away.
    pub(super) async fn unless_away<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        let mut link = self.link.subscribe();
        let away = async { link.wait_for(|link| matches!(link, Link::Away { .. })).await.ok()?.fault() };
        tokio::select! {
            biased;
            Some(fault) = away => Err(fault),
            done = work => Ok(done),
        }
    }

    /// For a caller whom this node can serve alone.
    pub(super) async fn unless_troubled<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut link = self.link.subscribe();
        tokio::select! {
            biased;
            true = async { link.wait_for(|link| !matches!(link, Link::Up)).await.is_ok() } => None,
            done = work => Some(done),
        }
    }

    /// Tries until it works, or for as long as an election may take.
    pub(super) async fn persist<T, F>(&self, work: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let began = Instant::now();
        loop {
            match self.unless_away(work()).await? {
                Ok(done) => return Ok(done),
                Err(_) if began.elapsed() < ELECTION_TIME => tokio::time::sleep(RETRY_PAUSE).await,
                Err(cause) => {
                    return Err(Error::new(Code::Unavailable, format!("a call to NATS keeps failing: {cause}")));
                }
            }
        }
    }
}

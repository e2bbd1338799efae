//! A job's requests, submitted to a fleet's queue so that all its nodes work on them.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use batchd_core::{Code, Error};
use parking_lot::Mutex;
use reqwest::Method;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json, value::RawValue};

use super::{
    backend::Failure,
    model::Described,
    remote::{Status, send},
};
use crate::{client::Client, prepare::new_id};

/// How often the nodes are counted, and so the longest that one call waits.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
const TIDYING_TIME: Duration = Duration::from_secs(2);

/// `fleet` in a node's status.
#[derive(Deserialize)]
pub struct Overview {
    nodes: Vec<Member>,
    queues: Vec<Queue>,
}

#[derive(Deserialize)]
struct Queue {
    model: String,
    nodes: usize,
}

#[derive(Deserialize)]
struct Member {
    status: Status,
}

impl Overview {
    /// Each as often as nodes serve it.
    pub fn models(&self) -> impl Iterator<Item = &Described> {
        self.nodes.iter().flat_map(|node| &node.status.models)
    }
}

pub struct Fleet {
    model: String,
    /// Of this run's requests, and the start of their IDs.
    group: String,
    nodes: AtomicUsize,
    counted: Mutex<Instant>,
}

#[derive(Deserialize)]
struct Collected {
    results: [Box<RawValue>; 1],
}

#[derive(Deserialize)]
struct Progress {
    state: String,
    error: Option<Error>,
}

impl Fleet {
    pub fn new(overview: &Overview, model: &Described) -> Result<Self> {
        let served = Vec::from_iter(overview.models().filter(|other| other.name == model.name));
        ensure!(
            served.iter().all(|other| other.fingerprint == model.fingerprint),
            "the fleet's nodes have different versions of {:?}, and a job takes one; `batchd status` shows them",
            model.name
        );
        let (group, nodes) = (format!("run-{}", new_id()), served.len().into());
        Ok(Self { model: model.name.clone(), group, nodes, counted: Instant::now().into() })
    }

    /// Those that have a processor for the model.
    pub fn nodes(&self) -> usize {
        self.nodes.load(Relaxed)
    }

    fn count_nodes(&self, client: &Client) -> Result<(), Failure> {
        if let Some(mut counted) = self.counted.try_lock().filter(|counted| counted.elapsed() >= LOOK_INTERVAL) {
            let queues = Status::of(client)?.fleet.into_iter().flat_map(|overview| overview.queues);
            self.nodes.store(queues.filter(|queue| queue.model == self.model).map(|queue| queue.nodes).sum(), Relaxed);
            *counted = Instant::now();
        }
        Ok(())
    }

    /// A second try under the same `number` joins the first. `body` is an object, and the answer is that of `/v1/infer`.
    pub fn infer(&self, client: &Client, number: u64, body: &str) -> Result<Box<RawValue>, Failure> {
        let (group, post) = (&self.group, |path| client.request(Method::POST, path));
        let id = format!("{group}-{number}");
        send::<IgnoredAny>(
            client,
            post("/v1/requests").body(format!(r#"{{"id":"{id}","group":"{group}",{}"#, &body[1..])),
        )?;
        let collect = json!({"ids": [id], "take": true, "wait": humantime::format_duration(LOOK_INTERVAL).to_string()});
        let mut has_waited = false;
        loop {
            match self.look(client, &collect) {
                Ok(Some(ending)) => return ending.map_err(Into::into),
                Ok(None) => has_waited = true,
                Err(failure @ (Failure::Unanswered(_) | Failure::Retryable(_))) if has_waited => {
                    return Err(Failure::Afresh(failure.into()));
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    /// `None` means that the fleet is working on it.
    fn look(&self, client: &Client, collect: &Value) -> Result<Option<Result<Box<RawValue>, Error>>, Failure> {
        self.count_nodes(client)?;
        let Collected { results: [answer] } = send(client, client.request(Method::POST, "/v1/results").json(collect))?;
        let Progress { state, error } =
            serde_json::from_str(answer.get()).map_err(|error| Failure::Fatal(error.into()))?;
        let unavailable = |message: &str| Err(Error::new(Code::Unavailable, message).into());
        match error {
            Some(error) if error.code == Code::UnknownRequest => unavailable("someone else has taken a result"),
            Some(error) => Ok(Some(Err(error))),
            None if state == "succeeded" => Ok(Some(Ok(answer))),
            None if self.nodes() == 0 => unavailable("no node of the fleet can serve the model"),
            None => Ok(None),
        }
    }

    /// Withdraws what a job that has stopped early leaves there. What this misses ends at `result_ttl`.
    pub fn tidy(&self, client: &Client) {
        let cancel = client.request(Method::DELETE, &format!("/v1/requests?group={}", self.group));
        let take = client
            .request(Method::POST, "/v1/results")
            .json(&json!({"group": self.group, "max": 10_000, "take": true}));
        let _ = [cancel, take]
            .into_iter()
            .try_for_each(|call| send::<IgnoredAny>(client, call.timeout(TIDYING_TIME)).map(drop));
    }
}

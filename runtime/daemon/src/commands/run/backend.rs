//! From a chunk's items to their results, here or on a server: what is tried again, what is halved, and what ends the job.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use batchd_core::{Code, Error};
use batchd_files::{Fault, Results};
use parking_lot::Mutex;

use super::{local::Local, model::Model, options::Asked, remote::Remote};

const DEFAULT_RETRY_FOR: Duration = Duration::from_mins(10);
/// What has never worked is more likely broken than down.
const UNPROVEN_RETRY_FOR: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Of a whole request.
pub enum Failure {
    Retryable(Error),
    Unanswered(anyhow::Error),
    TooLarge(Error),
    Fatal(anyhow::Error),
    /// The server had been working until then, so the wait for it begins anew.
    Afresh(Box<Failure>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.code {
            Code::TooLarge => Self::TooLarge(error),
            code if code.retryable() => Self::Retryable(error),
            _ => Self::Fatal(error.into()),
        }
    }
}

/// An item's error is its row's, unless it may pass.
pub fn fault(error: &Error) -> Result<Fault, Failure> {
    match error.code.retryable() {
        true => Err(Failure::Retryable(error.clone())),
        false => Ok(Fault { code: super::word(error.code), message: error.message.clone() }),
    }
}

/// How long a job waits for its model.
pub struct Patience {
    retry_for: Option<Duration>,
    has_worked: AtomicBool,
    warned: Mutex<Option<Instant>>,
}

/// Those of one request.
pub struct Retries<'a> {
    patience: &'a Patience,
    first_failure: Option<Instant>,
    pause: Duration,
}

impl Patience {
    pub fn new(retry_for: Option<Duration>) -> Self {
        Self { retry_for, has_worked: false.into(), warned: Mutex::default() }
    }

    pub fn limit(&self) -> Duration {
        self.retry_for.unwrap_or(if self.has_worked.load(Relaxed) { DEFAULT_RETRY_FOR } else { UNPROVEN_RETRY_FOR })
    }

    pub fn spent(&self, cause: anyhow::Error) -> anyhow::Error {
        cause.context(format!("gave up after {} (--retry-for)", humantime::format_duration(self.limit())))
    }

    pub fn retries(&self) -> Retries<'_> {
        Retries { patience: self, first_failure: None, pause: FIRST_PAUSE }
    }
}

impl Retries<'_> {
    /// How long to wait before the next try. It is an error if there should be none.
    pub fn pause_after(&mut self, failure: Failure) -> Result<Duration> {
        let (cause, asked_s) = match failure {
            Failure::Afresh(failure) => {
                (self.first_failure, self.pause) = (None, FIRST_PAUSE);
                return self.pause_after(*failure);
            }
            Failure::Fatal(error) => return Err(error),
            Failure::TooLarge(error) => return Err(error.into()),
            Failure::Unanswered(error) => (error, None),
            Failure::Retryable(error) => {
                // A server that is busy is working.
                self.patience.has_worked.fetch_or(error.code == Code::Overloaded, Relaxed);
                (error.clone().into(), error.retry_after_s)
            }
        };
        let waited = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        let Some(left) = self.patience.limit().checked_sub(waited) else { return Err(self.patience.spent(cause)) };
        let mut warned = self.patience.warned.lock();
        if warned.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            tracing::warn!("trying again: {cause:#}");
            *warned = Some(Instant::now());
        }
        let pause = asked_s.map_or(self.pause, |seconds| self.pause.max(Duration::from_secs(seconds.into())));
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        Ok(pause.min(left))
    }
}

pub enum Place {
    Local(Local),
    Remote(Arc<Remote>),
}

pub struct Backend {
    pub place: Place,
    patience: Patience,
    /// A request's JSON, up to its first item.
    opening: String,
    requests: AtomicU64,
}

impl Backend {
    pub fn new(place: Place, patience: Patience, model: &Model, asked: &Asked) -> Result<Self> {
        let mut fields = asked.fields();
        fields.extend([("model".into(), model.own.name.clone().into()), ("partial".into(), true.into())]);
        if matches!(&place, Place::Remote(remote) if remote.takes_base64) {
            fields.insert("encoding_format".into(), "base64".into());
        }
        let mut opening = serde_json::to_string(&fields)?;
        opening.pop();
        Ok(Self { place, patience, requests: 0.into(), opening: opening + r#","input":["# })
    }

    pub fn nodes(&self) -> usize {
        if let Place::Remote(remote) = &self.place { remote.nodes() } else { 1 }
    }

    /// Each item is JSON.
    pub async fn results(&self, items: &[&str]) -> Result<Results> {
        let (mut retries, number) = (self.patience.retries(), self.requests.fetch_add(1, Relaxed));
        while !items.is_empty() {
            match (self.infer(number, items).await, items) {
                (Ok(results), _) => {
                    self.patience.has_worked.fetch_or(results.outcomes.iter().any(Result::is_ok), Relaxed);
                    return Ok(results);
                }
                (Err(Failure::TooLarge(Error { code, message, .. })), [_]) => {
                    return Ok(Results {
                        outcomes: vec![Err(Fault { code: super::word(code), message })],
                        truncated: 0,
                    });
                }
                (Err(Failure::TooLarge(_)), _) => {
                    let (first, second) = items.split_at(items.len() / 2);
                    let (mut first, second) =
                        (Box::pin(self.results(first)).await?, Box::pin(self.results(second)).await?);
                    first.outcomes.extend(second.outcomes);
                    return Ok(Results { truncated: first.truncated + second.truncated, ..first });
                }
                (Err(failure), _) => tokio::time::sleep(retries.pause_after(failure)?).await,
            }
        }
        Ok(Results::default())
    }

    async fn infer(&self, number: u64, items: &[&str]) -> Result<Results, Failure> {
        let body = [&self.opening, &*items.join(","), "]}"].concat();
        match &self.place {
            Place::Local(local) => local.infer(body, &self.patience).await,
            Place::Remote(remote) => {
                let remote = remote.clone();
                let sent = tokio::task::spawn_blocking(move || remote.infer(number, body)).await;
                sent.unwrap_or_else(|error| Err(Failure::Fatal(error.into())))
            }
        }
    }
}

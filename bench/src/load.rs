//! Loads a server over HTTP: with callers who each wait for their answer, or with arrivals that wait for nothing.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::{Url, header::CONTENT_TYPE, redirect};
use serde::{Deserialize, Serialize};
use tokio::{runtime::Runtime, sync::Semaphore, task::JoinSet};

use crate::stats::{milliseconds, percentile, progress};

const TIMEOUT: Duration = Duration::from_secs(60);
/// An arrival that finds this many requests open fails, so that a server that is behind is not buried.
const MOST_OPEN: usize = 4096;
/// The part of a run that comes before it, and is not counted.
const WARM_UP_SHARE: f64 = 0.2;
/// The search ends when a rate that passes is this near to one that does not.
const NEAR_ENOUGH: f64 = 0.95;
/// A server is behind if its backlog grows by more than this share of the arrivals, and a few requests of chance.
const GROWTH_SHARE: f64 = 0.02;
const LEAST_GROWTH: f64 = 3.0;
/// After an error, since a server that is down refuses at once.
const PAUSE: Duration = Duration::from_millis(10);
const MOST_TRIES: usize = 12;

#[derive(Debug, Clone, Copy)]
pub enum Pace {
    Concurrency(usize),
    /// Poisson arrivals, in requests a second.
    Rate(f64),
}

#[derive(Debug, Clone, Serialize)]
pub struct LoadRow {
    pub concurrency: Option<usize>,
    pub offered_per_s: Option<f64>,
    /// Those that succeeded.
    pub requests_per_s: f64,
    pub items_per_s: f64,
    /// If the server counts them.
    pub tokens_per_s: Option<f64>,
    /// Of those that succeeded, from when each was meant to be sent.
    pub p50_ms: Option<f64>,
    pub p90_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub max_ms: Option<f64>,
    /// For arrivals, whether the answers kept pace with them. If not, the times would have gone on growing.
    pub kept_up: Option<bool>,
    pub errors: usize,
    pub first_error: Option<String>,
}

impl LoadRow {
    pub fn meets(&self, p99: Duration) -> bool {
        self.errors == 0 && self.kept_up != Some(false) && self.p99_ms.is_some_and(|time| time <= milliseconds(p99))
    }
}

pub struct Client {
    runtime: Runtime,
    caller: Arc<Caller>,
    items_per_request: usize,
    duration: Duration,
}

struct Caller {
    http: reqwest::Client,
    url: Url,
    key: Option<String>,
    bodies: Vec<Bytes>,
    sent: AtomicUsize,
    /// How many, and the first.
    errors: Mutex<(usize, Option<String>)>,
}

/// One that succeeded.
struct Call {
    due: Instant,
    ended: Instant,
    tokens: Option<u64>,
}

impl Caller {
    async fn post(&self) -> Result<Option<u64>> {
        #[derive(Deserialize)]
        struct Answer {
            usage: Option<Usage>,
        }
        #[derive(Deserialize)]
        struct Usage {
            total_tokens: Option<u64>,
        }

        let body = self.bodies[self.sent.fetch_add(1, Relaxed) % self.bodies.len()].clone();
        let request = self.http.post(self.url.clone()).header(CONTENT_TYPE, "application/json").body(body);
        let response = self.key.iter().fold(request, |request, key| request.bearer_auth(key)).send().await?;
        let (status, body) = (response.status(), response.bytes().await?);
        ensure!(
            status.is_success(),
            "{status}: {:.300}",
            String::from_utf8_lossy(&body).replace(char::is_control, " ")
        );
        let answer: Answer = serde_json::from_slice(&body).context("the answer is not a JSON object")?;
        Ok(answer.usage.and_then(|usage| usage.total_tokens))
    }

    fn count_error(&self, error: impl FnOnce() -> String) {
        let (count, first) = &mut *self.errors.lock();
        *count += 1;
        first.get_or_insert_with(error);
    }

    async fn call(&self, due: Instant) -> Option<Call> {
        let answer = self.post().await.inspect_err(|error| self.count_error(|| format!("{error:#}")));
        answer.ok().map(|tokens| Call { due, ended: Instant::now(), tokens })
    }
}

impl Client {
    /// `server` with no path, or with `/v1`, stands for its `/v1/embeddings`. One request must succeed.
    pub fn connect(
        server: &str,
        key: Option<String>,
        bodies: Vec<Vec<u8>>,
        items_per_request: usize,
        duration: Duration,
    ) -> Result<Self> {
        let url = Url::parse(server).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.context("--server takes a URL such as http://127.0.0.1:8080")?;
        let path = url.path().trim_end_matches('/').to_owned();
        if path.is_empty() || path.ends_with("/v1") {
            url.set_path(&format!("{}/v1/embeddings", path.trim_end_matches("/v1")));
        }
        batchd_core::platform::raise_open_file_limit();
        // The key goes to that server alone, and the time is its own. Plain HTTP needs no certificates.
        let http = reqwest::Client::builder().no_proxy().redirect(redirect::Policy::none()).timeout(TIMEOUT);
        let http = if url.scheme() == "http" { http.tls_certs_only([]) } else { http }.build()?;
        let bodies = bodies.into_iter().map(Bytes::from).collect();
        let (runtime, caller) =
            (Runtime::new()?, Arc::new(Caller { http, url, key, bodies, sent: 0.into(), errors: Mutex::default() }));
        runtime.block_on(caller.post()).context("the first request failed")?;
        Ok(Self { runtime, caller, items_per_request, duration })
    }

    pub fn run(&self, pace: Pace) -> LoadRow {
        let (concurrency, offered_per_s, task) = match pace {
            Pace::Concurrency(callers) => (Some(callers), None, format!("{callers} at a time")),
            Pace::Rate(rate) => (None, Some(rate), format!("{rate:.1} requests a second")),
        };
        let (began, bar) = (Instant::now(), progress(task, 100));
        let start = began + self.duration.mul_f64(WARM_UP_SHARE);
        let end = start + self.duration;
        let ticker = self.runtime.spawn(async move {
            loop {
                bar.set_position((100.0 * began.elapsed().div_duration_f64(end - began)) as u64);
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        });
        let calls = match pace {
            Pace::Concurrency(callers) => self.in_turns(callers, end),
            Pace::Rate(rate) => self.as_they_arrive(rate, end),
        };
        ticker.abort();
        let _ = self.runtime.block_on(ticker);

        // Counting from one answer to another keeps slow requests from being lost at either end.
        let first = calls.iter().map(|call| call.ended).filter(|&ended| ended <= start).max().unwrap_or(began);
        let last = calls.iter().map(|call| call.ended).filter(|&ended| ended >= end).min().unwrap_or(end);
        let counted = || calls.iter().filter(|call| first < call.ended && call.ended <= last);
        let per_second = |count: f64| count / (last - first).as_secs_f64();
        let requests_per_s = per_second(counted().count() as f64);
        let tokens: Option<u64> = counted().map(|call| call.tokens).sum();

        let mut times: Vec<_> =
            calls.iter().filter(|call| call.ended > start).map(|call| milliseconds(call.ended - call.due)).collect();
        let [p50_ms, p90_ms, p99_ms, max_ms] = [0.5, 0.9, 0.99, 1.0].map(|share| percentile(&mut times, share));
        let (errors, first_error) = std::mem::take(&mut *self.caller.errors.lock());
        // The open requests, as a mean over each half of the run.
        let middle = start + self.duration / 2;
        let [early, late] = [(start, middle), (middle, end)].map(|(from, to)| {
            calls
                .iter()
                .map(|call| call.ended.min(to) - call.due.max(from))
                .sum::<Duration>()
                .div_duration_f64(to - from)
        });
        let kept_up =
            late - early <= LEAST_GROWTH + GROWTH_SHARE * calls.iter().filter(|call| call.due >= middle).count() as f64;
        LoadRow {
            concurrency,
            offered_per_s,
            requests_per_s,
            items_per_s: requests_per_s * self.items_per_request as f64,
            tokens_per_s: tokens.map(|tokens| per_second(tokens as f64)),
            p50_ms,
            p90_ms,
            p99_ms,
            max_ms,
            kept_up: offered_per_s.map(|_| kept_up),
            errors,
            first_error,
        }
    }

    fn in_turns(&self, callers: usize, end: Instant) -> Vec<Call> {
        let _context = self.runtime.enter();
        let keep_calling = |caller: Arc<Caller>| async move {
            let mut calls = Vec::new();
            while Instant::now() < end {
                match caller.call(Instant::now()).await {
                    Some(call) => calls.push(call),
                    None => tokio::time::sleep(PAUSE).await,
                }
            }
            calls
        };
        let callers: JoinSet<_> = std::iter::repeat_n(self.caller.clone(), callers).map(keep_calling).collect();
        self.runtime.block_on(callers.join_all()).into_iter().flatten().collect()
    }

    /// This thread keeps the time, since tokio's timers are a millisecond coarse.
    fn as_they_arrive(&self, rate: f64, end: Instant) -> Vec<Call> {
        let (mut rng, mut due, open) =
            (fastrand::Rng::with_seed(0), Instant::now(), Arc::new(Semaphore::new(MOST_OPEN)));
        let (mut running, mut calls) = (JoinSet::new(), Vec::new());
        while due.max(Instant::now()) < end {
            std::thread::sleep(due - Instant::now());
            if let Ok(permit) = open.clone().try_acquire_owned() {
                let caller = self.caller.clone();
                running.spawn_on(async move { (caller.call(due).await, drop(permit)).0 }, self.runtime.handle());
            } else {
                self.caller.count_error(|| format!("{MOST_OPEN} requests were open, so another was not sent"));
            }
            calls.extend(std::iter::from_fn(|| running.try_join_next()).flatten().flatten());
            due += Duration::from_secs_f64((-(1.0 - rng.f64()).ln() / rate).min((end - due).as_secs_f64() + 1.0));
        }
        calls.extend(self.runtime.block_on(running.join_all()).into_iter().flatten());
        calls
    }

    /// Tries rates until it has the highest that meets `p99` with no errors. The rows are in order of rate.
    pub fn search(&self, p99: Duration) -> Result<Vec<LoadRow>> {
        let alone = self.run(Pace::Concurrency(1));
        if alone.p50_ms.is_none_or(|time| time > milliseconds(p99)) {
            bail!(
                "no rate can meet a p99 of {p99:?}: a request by itself takes {:.2} ms",
                alone.p50_ms.unwrap_or(f64::NAN)
            );
        }
        let (mut passed, mut failed, mut rows) = (0.0, None, Vec::new());
        let mut rate = 0.8 * self.run(Pace::Concurrency(32)).requests_per_s.max(alone.requests_per_s);
        while rows.len() < MOST_TRIES && failed.is_none_or(|failed| passed < NEAR_ENOUGH * failed) {
            let row = self.run(Pace::Rate(rate));
            if row.meets(p99) {
                passed = rate
            } else {
                failed = Some(rate)
            }
            rate = failed.map_or(1.4 * passed, |failed| (passed + failed) / 2.0);
            rows.push(row);
        }
        rows.sort_by(|a, b| a.offered_per_s.unwrap_or_default().total_cmp(&b.offered_per_s.unwrap_or_default()));
        Ok(rows)
    }
}

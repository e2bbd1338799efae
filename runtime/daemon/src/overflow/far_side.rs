//! The server that a model overflows to, and one HTTP exchange with it.

use std::{
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use axum::http::{HeaderValue, header::CONTENT_TYPE};
use batchd_core::{Code, Error};
use batchd_models::{Encoder, Task};
use parking_lot::Mutex;
use reqwest::{Certificate, Client, StatusCode, Url, redirect};
use serde::Deserialize;

use super::{Address, Dialect, FORWARDED_HEADER, Fault, ServedBy, circuit::Circuit, lookup::OnOwnThreads};
use crate::{
    budget::{Budget, Reservation},
    catalog::Kind,
    config::{ModelConfig, read_text},
};

const USUAL_TIMEOUT: Duration = Duration::from_secs(30);
const USUAL_MAX_REQUESTS: usize = 256;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Shorter than the time after which batchd and the usual load balancers close an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub struct FarSide {
    /// Its scheme, host and port, which is all that callers and the log are shown.
    pub origin: String,
    pub(super) dialect: Dialect,
    /// The model's name there.
    pub(super) model: String,
    pub(super) timeout: Duration,
    pub(super) circuit: Mutex<Circuit>,
    /// The IDs of the requests that it has been sent, until their answers are written.
    pub(super) away: Mutex<Vec<Arc<str>>>,
    accepted_fingerprint: Option<String>,
    http: Client,
    endpoint: Url,
    key: Option<String>,
    warned_at: Mutex<Option<Instant>>,
}

/// The body of an answer.
#[derive(Default)]
pub(super) struct Received {
    bytes: Vec<u8>,
    reservations: Vec<Reservation>,
}

impl Received {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl FarSide {
    /// It reads the key and the certificate, and connects to nothing.
    pub fn new(address: &Address, name: &str, kind: &Kind, config: &ModelConfig) -> Result<Self> {
        let (endpoint, dialect) = address.endpoint()?;
        let embeds_text = matches!(kind, Kind::BuiltIn { model, .. }
            if model.task() == Task::Embedding && matches!(model.encoder, Encoder::Text(_)));
        ensure!(
            dialect == Dialect::Batchd || embeds_text,
            "an OpenAI-style `overflow_url` is for a built-in model that embeds text; give a batchd's URL with no /v1"
        );

        // The key and the inputs go to this server alone. Plain HTTP needs no certificates, and an image may have none.
        let http = Client::builder().no_proxy().redirect(redirect::Policy::none());
        let http = match &config.overflow_ca_cert {
            Some(file) => {
                let read = || {
                    let certificates = Certificate::from_pem_bundle(read_text(file)?.as_bytes())?;
                    ensure!(!certificates.is_empty(), "it holds no certificate in PEM");
                    Ok(certificates)
                };
                http.tls_certs_only(read().with_context(|| format!("`overflow_ca_cert` {}", file.display()))?)
            }
            None if endpoint.scheme() == "http" => http.tls_certs_only([]),
            None => http,
        };
        let http = http.dns_resolver(OnOwnThreads).user_agent(concat!("batchd/", env!("CARGO_PKG_VERSION")));
        let timeout = config.overflow_timeout.unwrap_or(USUAL_TIMEOUT);
        let room = config.overflow_max_requests.map_or(USUAL_MAX_REQUESTS, NonZeroUsize::get);
        Ok(Self {
            origin: endpoint.origin().ascii_serialization(),
            dialect,
            model: config.overflow_model.clone().unwrap_or_else(|| name.to_owned()),
            timeout,
            circuit: Circuit::new(room, timeout).into(),
            away: Mutex::default(),
            accepted_fingerprint: config.overflow_fingerprint.clone(),
            http: http.connect_timeout(CONNECT_TIMEOUT).timeout(timeout).pool_idle_timeout(IDLE_TIMEOUT).build()?,
            endpoint,
            key: config.overflow_key()?,
            warned_at: Mutex::default(),
        })
    }

    /// The answer counts against `budget` as it arrives.
    pub(super) async fn post(&self, body: Vec<u8>, most_bytes: u64, budget: &Arc<Budget>) -> Result<Received, Fault> {
        let request = self.http.post(self.endpoint.clone()).header(FORWARDED_HEADER, HeaderValue::from_static("1"));
        let request = self.key.iter().fold(request, reqwest::RequestBuilder::bearer_auth);
        let mut response = request.header(CONTENT_TYPE, "application/json").body(body).send().await?;
        let (mut received, mut reserved) = (Received::default(), 0);
        while let Some(chunk) = response.chunk().await? {
            let length = (received.bytes.len() + chunk.len()) as u64;
            if length > most_bytes {
                return Err(Fault::bad_answer(&format!("is over {most_bytes} bytes")));
            }
            if length > reserved {
                let covered = length.max(2 * reserved).min(most_bytes);
                received.reservations.push(budget.reserve(None, covered - reserved).map_err(|_| Fault::NoRoom)?);
                reserved = covered;
            }
            received.bytes.extend_from_slice(&chunk);
        }
        match response.status() {
            StatusCode::OK => Ok(received),
            status if is_about_the_request(status, &received.bytes) => Err(Fault::Refusal(status)),
            status => Err(Fault::Failure(format!("it answered {status}"))),
        }
    }

    /// `own` is the fingerprint that needs no word from the operator.
    pub(super) fn check_version(&self, ServedBy { fingerprint }: &ServedBy, own: Option<&str>) -> Result<(), Fault> {
        if [own, self.accepted_fingerprint.as_deref()].contains(&Some(fingerprint)) {
            return Ok(());
        }
        let shown: String = fingerprint.chars().take_while(char::is_ascii_hexdigit).take(16).collect();
        Err(Fault::Failure(match own {
            Some(own) => format!(
                "its model has the fingerprint {shown}, and this one {own}; serve the same weights, prompt and \
                 precision there, or accept the difference with `overflow_fingerprint`"
            ),
            None => "it is a batchd, which may add the prompt a second time; give its URL with no /v1".into(),
        }))
    }

    pub(super) fn warn(&self, model: &str, fault: &Fault) {
        let mut warned_at = self.warned_at.lock();
        if warned_at.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            *warned_at = Some(Instant::now());
            tracing::warn!(model, overflow = self.origin, "the overflow gave no outputs: {fault}");
        }
    }
}

/// Whether the far side may well take the next request, so that this is no reason for a pause.
fn is_about_the_request(status: StatusCode, body: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Refusal {
        error: Error,
    }
    match status.as_u16() {
        400 | 413 | 422 | 429 => true,
        504 => serde_json::from_slice(body).is_ok_and(|Refusal { error }| error.code == Code::DeadlineExceeded),
        _ => false,
    }
}

impl From<reqwest::Error> for Fault {
    fn from(error: reqwest::Error) -> Self {
        match error.is_timeout() {
            true => Self::Silence,
            false => Self::Failure(anyhow::Error::from(error.without_url()).root_cause().to_string()),
        }
    }
}

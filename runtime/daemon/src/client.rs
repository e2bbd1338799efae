//! How a command calls a running daemon.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use reqwest::{
    Certificate, Method, StatusCode, Url,
    blocking::{self, RequestBuilder},
    redirect,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::{Listen, read_text};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Target {
    /// The daemon's URL; its key is read from BATCHD_API_KEY or BATCHD_API_KEY_FILE
    /// [default: BATCHD_LISTEN, or http://127.0.0.1:8080]
    #[arg(long, env = "BATCHD_SERVER", value_name = "URL", hide_env_values = true)]
    server: Option<String>,
    /// A certificate in PEM to trust, for a daemon that serves HTTPS
    #[arg(long, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
}

pub struct Client {
    http: blocking::Client,
    /// It has no slash at its end.
    pub url: String,
    key: Option<String>,
}

/// Deployment templates leave a variable empty to mean that it is not set.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn key() -> Result<Option<String>> {
    let read = |file: String| read_text(file.as_ref()).with_context(|| format!("BATCHD_API_KEY_FILE {file}"));
    let key = variable("BATCHD_API_KEY").map(Ok).or_else(|| variable("BATCHD_API_KEY_FILE").map(read));
    Ok(key.transpose()?.map(|key| key.trim().to_owned()))
}

impl Client {
    pub fn new(Target { server, ca_cert }: &Target) -> Result<Self> {
        let server = server.clone().filter(|server| !server.is_empty()).or_else(|| variable("BATCHD_LISTEN"));
        Self::to(&server.unwrap_or(Listen::default().0), ca_cert.as_deref())
    }

    pub fn to(server: &str, ca_cert: Option<&Path>) -> Result<Self> {
        let url = if server.contains("://") { server.to_owned() } else { format!("http://{server}") };
        let url =
            Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https") && url.password().is_none());
        let url = url.context("--server must be a URL such as http://127.0.0.1:8080, with no password")?;

        // The key goes to the daemon alone. Plain HTTP needs no certificates, and a small image may have none.
        let http = blocking::Client::builder().no_proxy().redirect(redirect::Policy::none());
        let http = match ca_cert {
            Some(file) => {
                let read = || anyhow::Ok(Certificate::from_pem_bundle(read_text(file)?.as_bytes())?);
                http.tls_certs_only(read().with_context(|| format!("--ca-cert {}", file.display()))?)
            }
            None if url.scheme() == "http" => http.tls_certs_only([]),
            None => http,
        };
        let http = http.connect_timeout(CONNECT_TIMEOUT).timeout(None).build()?;
        Ok(Self { http, url: url.as_str().trim_end_matches('/').to_owned(), key: key()? })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send(self.request(Method::GET, path).timeout(READ_TIMEOUT))
    }

    /// It has the key, and no timeout.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        self.key.iter().fold(request, RequestBuilder::bearer_auth)
    }

    pub fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let url = &self.url;
        let unanswered = |error: reqwest::Error| {
            let cause = anyhow::Error::from(error).root_cause().to_string();
            anyhow!("no answer from {url}: {cause}; is batchd running there? --server gives another URL")
        };
        let response = request.send().map_err(unanswered)?;
        let (status, body) = (response.status(), response.bytes().map_err(unanswered)?);
        if status.is_success() {
            return serde_json::from_slice(&body)
                .with_context(|| format!("{url} is not batchd, or is another version"));
        }
        match serde_json::from_slice::<Value>(&body).unwrap_or_default()["error"]["message"].as_str() {
            _ if status == StatusCode::UNAUTHORIZED && self.key.is_some() => bail!("{url} refused the API key"),
            _ if status == StatusCode::UNAUTHORIZED => bail!("{url} needs its API key; set BATCHD_API_KEY"),
            Some(message) => bail!("{}", message.lines().map(printable).collect::<Vec<_>>().join("\n")),
            None => bail!("{url} answered {status}, and may not be batchd"),
        }
    }
}

/// With escapes for what a terminal would obey, and for what would reorder a line.
pub fn printable(text: &str) -> String {
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

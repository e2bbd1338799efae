//! The connection to a server, and its key.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use reqwest::{
    Certificate, Method, Url,
    blocking::{self, RequestBuilder},
    redirect,
};

use crate::config::read_text;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Client {
    http: blocking::Client,
    /// It has no slash at its end.
    pub url: String,
    key: Option<String>,
}

fn key() -> Result<Option<String>> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let read = |file: String| read_text(file.as_ref()).with_context(|| format!("BATCHD_API_KEY_FILE {file}"));
    let key = variable("BATCHD_API_KEY").map(Ok).or_else(|| variable("BATCHD_API_KEY_FILE").map(read));
    Ok(key.transpose()?.map(|key| key.trim().to_owned()))
}

impl Client {
    pub fn new(server: &str, ca_cert: Option<&Path>) -> Result<Self> {
        let url = Url::parse(&if server.contains("://") { server.into() } else { format!("http://{server}") });
        let url = url.ok().filter(|url| matches!(url.scheme(), "http" | "https") && url.password().is_none());
        let url = url.context("--server must be a URL such as http://127.0.0.1:8080, with no password")?;

        // The key and the rows go to that server alone. Plain HTTP needs no certificates, and a machine may have none.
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

    /// It has the key, and no timeout.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        self.key.iter().fold(request, RequestBuilder::bearer_auth)
    }
}

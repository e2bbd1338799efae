//! Who may call: those with the key, or without one, any program but a web page in the operator's browser.

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use axum::http::{HeaderMap, header, uri::Authority};
use batchd_core::{Code, Error};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs},
};

use crate::{config::Config, pem, routes::ADMIN_PREFIX};

pub struct Access {
    key: Option<blake3::Hash>,
    allow_unauthenticated: bool,
    allowed_hosts: Vec<String>,
    pub tls: Option<TlsAcceptor>,
}

impl Access {
    pub fn new(config: &Config) -> Result<Self> {
        let tls = match (&config.tls_cert, &config.tls_key) {
            (Some(chain), Some(key)) => Some(tls_acceptor(chain, key)?),
            (None, None) => None,
            _ => bail!("TLS needs both `tls_cert` and `tls_key`"),
        };
        let host_of = |name: &String| {
            let authority = name.trim().parse::<Authority>().ok();
            authority.map(|name| name.host().to_owned()).with_context(|| format!("{name:?} is not a host name"))
        };
        let allowed_hosts = config.allowed_hosts.iter().map(host_of).chain(host_of(&config.listen.0).ok().map(Ok));
        let allowed_hosts = allowed_hosts.collect::<Result<_>>().context("`allowed_hosts`")?;
        Ok(Self { key: config.key_digest()?, allow_unauthenticated: config.allow_unauthenticated, allowed_hosts, tls })
    }

    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    pub fn allow_listening_on(&self, address: SocketAddr) -> Result<()> {
        ensure!(
            is_loopback(address) || self.has_key() || self.allow_unauthenticated,
            "other machines could reach {address}; set `api_key` (BATCHD_API_KEY, or `api_key_file`), or to let anyone \
             call, `allow_unauthenticated = true`"
        );
        Ok(())
    }

    /// `address` is the one that is listened on.
    pub fn check(&self, headers: &HeaderMap, address: SocketAddr) -> Result<(), Error> {
        let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        if let Some(key) = self.key {
            // LlamaIndex's TEI reranker sends the key with no scheme.
            let given =
                text(header::AUTHORIZATION.as_str()).map(|value| value.split_once(' ').unwrap_or(("bearer", value)));
            let is_right = |(scheme, given): (&str, &str)| {
                scheme.eq_ignore_ascii_case("bearer") && blake3::hash(given.trim().as_bytes()) == key
            };
            let refusal =
                || Error::new(Code::Unauthorized, "the API key is missing or wrong; send `Authorization: Bearer KEY`");
            return given.is_some_and(is_right).then_some(()).ok_or_else(refusal);
        }

        // A page can make its own name resolve to this machine, and is then no longer cross-site.
        let host = text("host");
        if is_loopback(address) && host.is_some_and(|host| !self.is_own_name(host)) {
            let message = "with no API key, batchd must be called as localhost or by its address; to allow this Host, add it to `allowed_hosts`";
            return Err(Error::new(Code::Forbidden, message));
        }
        let is_foreign = |origin: &str| {
            origin.split_once("://").zip(host).is_none_or(|((_, origin), host)| !origin.eq_ignore_ascii_case(host))
        };
        if text("origin").is_some_and(is_foreign) || matches!(text("sec-fetch-site"), Some("cross-site" | "same-site"))
        {
            return Err(Error::new(
                Code::Forbidden,
                "with no API key, batchd takes no request from another site's page",
            ));
        }
        Ok(())
    }

    /// `allow_unauthenticated` lets anyone call the models, and not switch them off.
    pub fn check_operator(&self, path: &str, peer: SocketAddr) -> Result<(), Error> {
        let is_allowed = !path.starts_with(ADMIN_PREFIX) || self.has_key() || is_loopback(peer);
        is_allowed.then_some(()).ok_or_else(|| {
            Error::new(Code::Forbidden, "with no API key, batchd is changed only from its own machine, over loopback")
        })
    }

    fn is_own_name(&self, authority: &str) -> bool {
        let host = authority.rsplit_once(':').filter(|_| !authority.ends_with(']')).map_or(authority, |(host, _)| host);
        let host = host.trim_end_matches('.').to_ascii_lowercase();
        host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || host.rsplit('.').next() == Some("localhost")
            || self.allowed_hosts.iter().any(|name| name.eq_ignore_ascii_case(&host))
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

fn tls_acceptor(chain_file: &Path, key_file: &Path) -> Result<TlsAcceptor> {
    let (chain, key) = (pem::certificates("tls_cert", chain_file)?, pem::key("tls_key", key_file)?);
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?;
    let config =
        builder.with_no_client_auth().with_single_cert(chain, key).context("`tls_key` does not go with `tls_cert`")?;
    Ok(Arc::new(config).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_no_key_only_loopback_may_change_the_daemon() {
        let open = Access::new(&Config::default()).unwrap();
        let keyed = Access { key: Some(blake3::hash(b"k")), ..Access::new(&Config::default()).unwrap() };
        let allows = |access: &Access, path, peer: &str| access.check_operator(path, peer.parse().unwrap()).is_ok();
        assert!(!allows(&open, "/v1/admin/reload", "192.0.2.1:1") && allows(&open, "/v1/infer", "192.0.2.1:1"));
        assert!(allows(&open, "/v1/admin/reload", "[::1]:1") && allows(&keyed, "/v1/admin/reload", "192.0.2.1:1"));
    }
}

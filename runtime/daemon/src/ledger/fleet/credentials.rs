//! How a node and its broker know each other.

use std::path::Path;

use anyhow::{Context, Result};
use async_nats::{ConnectOptions, ServerAddr};
use percent_encoding::percent_decode_str;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs};

use crate::{
    config::{FleetConfig, read_text},
    pem,
};

fn secret(file: &Path) -> Result<String> {
    read_text(file).map(|text| text.trim().to_owned()).with_context(|| file.display().to_string())
}

pub fn options(config: &FleetConfig, addresses: &[ServerAddr]) -> Result<ConnectOptions> {
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut options = match addresses.iter().find_map(|address| Some((address.username()?, address.password()))) {
        Some((user, Some(password))) => ConnectOptions::with_user_and_password(decoded(user), decoded(password)),
        Some((token, None)) => ConnectOptions::with_token(decoded(token)),
        None => ConnectOptions::new(),
    };
    if let Some((user, file)) = config.user.clone().zip(config.password_file.as_ref()) {
        options = options.user_and_password(user, secret(file)?);
    }
    if let Some(file) = &config.token_file {
        options = options.token(secret(file)?);
    }
    if let Some(file) = &config.credentials_file {
        options = match secret(file)? {
            seed if seed.starts_with("SU") => options.nkey(seed),
            text => options.credentials(&(text + "\n")).with_context(|| file.display().to_string())?,
        };
    }
    if config.ca_cert.is_some() || config.client_cert.is_some() {
        options = options.require_tls(true).tls_client_config(tls(config)?);
    }
    Ok(options)
}

fn tls(config: &FleetConfig) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &config.ca_cert {
        Some(file) => pem::certificates("ca_cert", file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    Ok(match config.client_cert.as_ref().zip(config.client_key.as_ref()) {
        Some((chain, key)) => builder
            .with_client_auth_cert(pem::certificates("client_cert", chain)?, pem::key("client_key", key)?)
            .context("`client_key` does not go with `client_cert`")?,
        None => builder.with_no_client_auth(),
    })
}

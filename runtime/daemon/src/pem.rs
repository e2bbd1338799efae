//! Certificates and keys, from the file that a `setting` names.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use crate::config::read_text;

pub fn certificates(setting: &str, file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = || {
        let chain = CertificateDer::pem_slice_iter(read_text(file)?.as_bytes()).collect::<Result<Vec<_>, _>>()?;
        ensure!(!chain.is_empty(), "it holds no certificate in PEM");
        Ok(chain)
    };
    read().with_context(|| format!("`{setting}` {}", file.display()))
}

pub fn key(setting: &str, file: &Path) -> Result<PrivateKeyDer<'static>> {
    // The parser's own message could quote the key.
    let read = || {
        PrivateKeyDer::from_pem_slice(read_text(file)?.as_bytes())
            .ok()
            .context("it holds no unencrypted private key in PEM")
    };
    read().with_context(|| format!("`{setting}` {}", file.display()))
}

//! An `overflow_url`: where requests go, and in whose form.

use std::fmt;

use anyhow::{Context, Result};
use reqwest::Url;
use serde::{Deserialize, Serialize, Serializer};

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Batchd,
    OpenAi,
}

/// It may hold a password or a query with a key, so it is checked only when it is used, and shown without those.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct Address(String);

impl Address {
    fn url(&self) -> Result<Url> {
        let url = Url::parse(&self.0).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.context("`overflow_url` must be a URL such as http://host:8080 or https://host/v1")
    }

    /// The URL to post to.
    pub fn endpoint(&self) -> Result<(Url, Dialect)> {
        let mut url = self.url()?;
        let path = url.path().trim_end_matches('/');
        let (rest, dialect) = match path {
            _ if path.ends_with("/embeddings") => ("", Dialect::OpenAi),
            _ if path.ends_with("/v1") => ("/embeddings", Dialect::OpenAi),
            _ if path.ends_with("/v1/infer") => ("", Dialect::Batchd),
            _ => ("/v1/infer", Dialect::Batchd),
        };
        url.set_path(&[path, rest].concat());
        Ok((url, dialect))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Ok(url) = self.url() else { return f.write_str("(hidden)") };
        write!(f, "{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'))
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{self:?}"))
    }
}

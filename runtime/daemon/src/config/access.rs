//! The API key and other secrets, which no message, log or printed configuration may show.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::{Config, ModelConfig, read_text};

/// It is checked only when it is used, since a parser's refusal would quote it.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct ApiKey(String);

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

impl Config {
    /// As TOML for a caller's eyes. A function's variables and arguments may hold secrets.
    pub fn without_secrets(&self) -> String {
        let mut shown = self.clone();
        shown.models.values_mut().for_each(ModelConfig::hide_secrets);
        // Only a path that is not UTF-8 cannot be written.
        toml::to_string(&shown).unwrap_or_else(|error| format!("# It cannot be shown: {error}\n"))
    }

    /// The digest of the key, if there is one. Digests are compared in constant time.
    pub fn key_digest(&self) -> Result<Option<blake3::Hash>> {
        Ok(self.key()?.map(|key| blake3::hash(key.as_bytes())))
    }

    pub fn key(&self) -> Result<Option<String>> {
        let (key, source) = match (&self.api_key, &self.api_key_file) {
            (Some(_), Some(_)) => bail!("give `api_key` or `api_key_file`, and not both"),
            (Some(ApiKey(key)), None) => (key.clone(), "`api_key`".to_owned()),
            (None, Some(file)) => {
                let source = format!("`api_key_file` {}", file.display());
                (read_text(file).context(source.clone())?, source)
            }
            (None, None) => return Ok(None),
        };
        let key = key.trim();
        ensure!(!key.is_empty(), "{source} is empty");
        ensure!(key.bytes().all(|byte| byte.is_ascii_graphic()), "{source} must be one word of printable ASCII");
        Ok(Some(key.to_owned()))
    }
}

/// A parser's error quotes its line, and that may be an attempt at the key, or lie in a string that one has left open.
pub fn without_the_key(error: toml::de::Error, text: &str) -> anyhow::Error {
    let number = error.span().map_or(0, |span| text[..text.floor_char_boundary(span.start)].matches('\n').count());
    let names_key = |line: &str| line.to_lowercase().replace(['_', '-', ' '], "").contains("apikey");
    match text
        .lines()
        .take(number + 1)
        .enumerate()
        .filter(|&(at, line)| names_key(line) && (at == number || !line.trim_start().starts_with('#')))
        .last()
    {
        Some((at, _)) if at == number => anyhow!(
            "line {} is not valid, and is not shown since it may hold a key; expected api_key = \"...\" or \
             api_key_file = \"...\", once, above the first table",
            number + 1
        ),
        Some(_) => anyhow!("line {} (not shown, since it follows an api_key): {}", number + 1, error.message()),
        None => error.into(),
    }
}

//! The API key and other secrets, which no message, log or printed configuration may show.

use std::{env, fmt, path::Path};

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
        match (&self.api_key, &self.api_key_file) {
            (Some(_), Some(_)) => bail!("give `api_key` or `api_key_file`, and not both"),
            (Some(ApiKey(key)), None) => checked_key(key, "`api_key`").map(Some),
            (None, Some(file)) => read_key("api_key_file", file).map(Some),
            (None, None) => Ok(None),
        }
    }
}

impl ModelConfig {
    pub fn overflow_key(&self) -> Result<Option<String>> {
        let from_variable =
            |name| checked_key(&env::var(name).unwrap_or_default(), &format!("`overflow_key_env` {name}"));
        let from_file = self.overflow_key_file.as_ref().map(|file| read_key("overflow_key_file", file));
        from_file.or_else(|| self.overflow_key_env.as_ref().map(from_variable)).transpose()
    }
}

fn read_key(setting: &str, file: &Path) -> Result<String> {
    let source = format!("`{setting}` {}", file.display());
    checked_key(&read_text(file).context(source.clone())?, &source)
}

fn checked_key(key: &str, source: &str) -> Result<String> {
    let key = key.trim();
    ensure!(!key.is_empty(), "{source} is empty");
    ensure!(key.bytes().all(|byte| byte.is_ascii_graphic()), "{source} must be one word of printable ASCII");
    Ok(key.to_owned())
}

/// A parser's error quotes its line, and that may be an attempt at the key, or lie in a string that one has left open.
pub fn without_the_key(error: toml::de::Error, text: &str) -> anyhow::Error {
    let number = error.span().map_or(0, |span| text[..text.floor_char_boundary(span.start)].matches('\n').count());
    let last_line_with = |word: &str| {
        let has_word = |line: &str| line.to_lowercase().replace(['_', '-', ' '], "").contains(word);
        let lines = text.lines().take(number + 1).enumerate();
        let lines = lines.filter(|&(at, line)| has_word(line) && (at == number || !line.trim_start().starts_with('#')));
        lines.last().map(|(at, _)| at)
    };
    let has_password = |line: &str| ["nats", "tls://"].iter().any(|word| line.contains(word)) && line.contains('@');
    if text.lines().take(number + 1).any(has_password) {
        return anyhow!("line {} (not shown, since a NATS URL holds a password): {}", number + 1, error.message());
    }
    let overflow = ["overflowurl", "overflowkey", "overflowapikey"].map(last_line_with).into_iter().max().flatten();
    match (last_line_with("apikey"), overflow) {
        (key, Some(at)) if key <= Some(at) => {
            anyhow!("line {} (not shown, since an overflow's settings may hold a key): {}", number + 1, error.message())
        }
        (Some(at), _) if at == number => anyhow!(
            "line {} is not valid, and is not shown since it may hold a key; expected api_key = \"...\" or \
             api_key_file = \"...\", once, above the first table",
            number + 1
        ),
        (Some(_), _) => anyhow!("line {} (not shown, since it follows an api_key): {}", number + 1, error.message()),
        (None, _) => error.into(),
    }
}

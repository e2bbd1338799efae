//! A tokenizer, and a way round BERT's normaliser for plain ASCII.
//!
//! That normaliser looks every character up in Unicode's tables, which takes three quarters of the time. To plain ASCII
//! it does nothing but lower the case, and no token spans a space. So such words go to a copy that has no normaliser.

use anyhow::{Result, anyhow};
use serde_json::Value;
use tokenizers::{EncodeOptions, Tokenizer};

use crate::tokenizer::longest_word;

pub struct Shortcut {
    pub whole: Tokenizer,
    /// With whether to lower the case.
    bare: Option<(Tokenizer, bool)>,
}

fn build(definition: &Value) -> Result<Tokenizer> {
    tokenizers::from_str(&definition.to_string()).map_err(|error| anyhow!("cannot read tokenizer.json: {error}"))
}

/// Every added token starts with one of these two brackets, or there is no shortcut.
fn is_plain(byte: u8) -> bool {
    matches!(byte, b' '..=b'~' | b'\t' | b'\n' | b'\r') && !matches!(byte, b'[' | b'<')
}

impl Shortcut {
    pub fn new(mut definition: Value) -> Result<Self> {
        let (whole, applies) = (build(&definition)?, longest_word(&definition).is_some());
        let lowers = definition["normalizer"].take()["lowercase"] == true;
        Ok(Self { whole, bare: applies.then(|| build(&definition)).transpose()?.map(|bare| (bare, lowers)) })
    }

    pub fn encode(&self, mut text: &str, options: &EncodeOptions) -> Result<Vec<u32>> {
        let mut tokens = Vec::with_capacity(text.len() / 4);
        let mut add = |tokenizer: &Tokenizer, text: &str| {
            tokenizer.encode_into(text, options, &mut tokens).map_err(|error| anyhow!(error))
        };
        while !text.is_empty() {
            let mut end = text.len();
            if let Some((bare, lowers)) = &self.bare {
                let odd = text.bytes().position(|byte| !is_plain(byte));
                let plain_end = odd.map_or(end, |odd| text[..odd].rfind(' ').unwrap_or(0));
                let plain = &text[..plain_end];
                add(bare, &if *lowers { plain.to_ascii_lowercase() } else { plain.to_owned() })?;
                // Words in another script go on together.
                let starts_plain = |pair: &[u8]| pair[0] == b' ' && pair[1].is_ascii_alphanumeric();
                end = odd
                    .and_then(|odd| Some(odd + text.as_bytes()[odd..].windows(2).position(starts_plain)?))
                    .unwrap_or(end);
                (text, end) = (&text[plain_end..], end - plain_end);
            }
            add(&self.whole, &text[..end])?;
            text = &text[end..];
        }
        Ok(tokens.iter().map(|token| token.id()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortcut_changes_no_token() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/tiny/tokenizer.json");
        let mut definition: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let pieces = [
            " ", " ", " ", "the", "The", "CAT", "s", "1", ".", "\t", "\r\n", "\u{b}", "\0", "\u{7f}", "é", "\u{301}",
            "\u{a0}", "東", "Σ", "[SEP]", "[sep]", "[", "<", "≮",
        ];
        let (mut rng, options) =
            (fastrand::Rng::with_seed(1), EncodeOptions::no_specials().without_padding().without_truncation());
        for lowers in [true, false] {
            definition["normalizer"]["lowercase"] = lowers.into();
            let (short, long) = (
                Shortcut::new(definition.clone()).unwrap(),
                Shortcut { whole: build(&definition).unwrap(), bare: None },
            );
            assert!(short.bare.is_some());
            for _ in 0..5000 {
                let text: String = (0..rng.usize(..12)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
                assert_eq!(short.encode(&text, &options).unwrap(), long.encode(&text, &options).unwrap(), "{text:?}");
            }
        }
    }
}

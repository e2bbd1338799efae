//! Telling whether two requests under one ID ask for the same.

use std::collections::BTreeSet;

use serde_json::value::RawValue;

use crate::{items::List, prepare::Ask};

/// Parsing takes up to 32 times a value's size.
const MOST_PARSED_BYTES: usize = 1 << 20;

/// What two ways of writing a value have in common: callers differ in spacing, escapes and the order of keys. Parsing
/// would round long numbers, so those also count as written, as does a value that is too large to parse.
pub fn content_of(value: &RawValue) -> Result<(serde_json::Value, Vec<&str>), &str> {
    let text = Some(value.get()).filter(|text| text.len() <= MOST_PARSED_BYTES).ok_or(value.get())?;
    let numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.');
    let long_numbers = numbers.filter(|number| number.len() > f64::DIGITS as usize).collect();
    serde_json::from_str(text).map(|parsed| (parsed, long_numbers)).map_err(|_| text)
}

pub fn note(hasher: &mut blake3::Hasher, content: impl serde::Serialize) {
    serde_json::to_writer(hasher, &content).expect("strings and numbers serialise, and hashing cannot fail");
}

impl Ask<'_> {
    /// It needs no model, since a gateway has none. A fleet stores digests, so changing this changes its format.
    pub fn digest_in_fleet(&self, model: &str, items: &[&RawValue]) -> [u8; 32] {
        let hasher = &mut blake3::Hasher::new();
        let outputs = self.outputs.as_ref().map(|List(steps)| BTreeSet::from_iter(steps));
        let are_set = [self.partial, self.normalize, self.raw_scores].map(|flag| flag == Some(true));
        note(hasher, (model, &self.group, outputs, are_set, self.encoding_format.unwrap_or_default()));
        note(hasher, (self.truncate != Some(false), self.truncation_direction, &self.prompt_name));
        note(hasher, (self.dimensions, self.top_k));
        items.iter().for_each(|item| note(hasher, content_of(item)));
        hasher.finalize().into()
    }
}

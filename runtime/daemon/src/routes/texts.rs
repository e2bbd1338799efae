//! A request's `input`: one text or a list of them. Both forms are the same from here on.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{Error, SeqAccess, Visitor},
};

pub const MAX_ITEMS: usize = 16_384;
const TOKEN_IDS: &str = "token IDs are not accepted, since another tokenizer's IDs mean something else to this model; \
                         send text (in LangChain, set check_embedding_ctx_length=False)";

/// Never empty.
pub struct Texts(pub Vec<String>);

impl<'de> Deserialize<'de> for Texts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextsVisitor)
    }
}

struct TextsVisitor;

impl<'de> Visitor<'de> for TextsVisitor {
    type Value = Texts;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string or a list of strings")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Texts, E> {
        Ok(Texts(vec![text.to_owned()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Texts, A::Error> {
        let mut texts = Vec::new();
        while let Some(Text(text)) = list.next_element()? {
            // One too many is enough for a refusal, and the rest would only take memory.
            if texts.len() <= MAX_ITEMS {
                texts.push(text);
            }
        }
        if texts.is_empty() {
            Err(Error::custom("the list is empty; send at least one input"))
        } else {
            Ok(Texts(texts))
        }
    }
}

/// A string, with advice for a client that sent token IDs in its place.
struct Text(String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextVisitor)
    }
}

struct TextVisitor;

impl<'de> Visitor<'de> for TextVisitor {
    type Value = Text;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Text, E> {
        Ok(Text(text.to_owned()))
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<Text, E> {
        Err(E::custom(format!("expected a string: {TOKEN_IDS}")))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Text, A::Error> {
        match list.next_element::<u64>() {
            Ok(Some(id)) => self.visit_u64(id),
            _ => Err(Error::invalid_type(serde::de::Unexpected::Seq, &self)),
        }
    }
}

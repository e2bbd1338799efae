//! A request's `input`: one item or a list of them. Both forms are the same from here on.

use std::{borrow::Cow, fmt, marker::PhantomData};

use batchd_core::Code;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor, value::MapAccessDeserializer},
};
use serde_json::value::RawValue;

use crate::json::parse_field;

pub const MAX_ITEMS: usize = 16_384;
/// Parsers that functions use, such as serde_json, give up a little deeper than this.
const MAX_DEPTH: usize = 100;
const TOKEN_IDS: &str = "token IDs are not accepted, since another tokenizer's IDs mean something else to this model; \
                         send text (in LangChain, set check_embedding_ctx_length=False)";

/// An item for a built-in model.
#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Given<'a> {
    Text(Cow<'a, str>),
    Pair(Cow<'a, str>, Cow<'a, str>),
    Image { image: Cow<'a, str> },
}

impl Given<'_> {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Text(text) | Self::Image { image: text } => text.len(),
            Self::Pair(first, second) => first.len() + second.len(),
        }
    }

    pub fn into_owned(self) -> Given<'static> {
        let owned = |text: Cow<str>| text.into_owned().into();
        match self {
            Self::Text(text) => Given::Text(owned(text)),
            Self::Pair(first, second) => Given::Pair(owned(first), owned(second)),
            Self::Image { image } => Given::Image { image: owned(image) },
        }
    }
}

/// A request's items, which other servers' routes put together themselves.
pub enum Inputs<'a> {
    Json(&'a RawValue),
    Given(Vec<Given<'a>>),
}

impl Default for Inputs<'_> {
    fn default() -> Self {
        Self::Given(Vec::new())
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Inputs<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(deserializer).map(Self::Json)
    }
}

impl<'a> Inputs<'a> {
    pub fn for_built_in(self) -> Result<Vec<Given<'a>>, batchd_core::Error> {
        match self {
            Self::Given(items) => counted(items),
            Self::Json(input) if input.get().starts_with(['"', '[', '{']) => read(input),
            Self::Json(_) => Err(batchd_core::Error::new(Code::InvalidRequest, "input: expected a string or a list")),
        }
    }

    pub fn as_json(&self) -> Result<&'a RawValue, batchd_core::Error> {
        let Self::Json(input) = self else {
            return Err(batchd_core::Error::new(Code::WrongTask, "this route needs a built-in model"));
        };
        Ok(input)
    }
}

pub fn read_values(input: &RawValue) -> Result<Vec<&RawValue>, batchd_core::Error> {
    let values: Vec<&RawValue> = read(input)?;
    match values.iter().position(|value| is_too_deep(value.get())) {
        Some(index) => {
            let message = format!("an input may nest lists and objects at most {MAX_DEPTH} deep");
            Err(batchd_core::Error::new(Code::TooLarge, message).at(index))
        }
        None => Ok(values),
    }
}

/// `json` is known to be valid.
fn is_too_deep(json: &str) -> bool {
    let (mut depth, mut in_string, mut bytes) = (0, false, json.bytes());
    while let Some(byte) = bytes.next().filter(|_| json.starts_with(['[', '{']) && depth <= MAX_DEPTH) {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
    }
    depth > MAX_DEPTH
}

/// There is at least one.
fn read<'a, T: Deserialize<'a>>(input: &'a RawValue) -> Result<Vec<T>, batchd_core::Error> {
    if !input.get().starts_with('[') {
        return Ok(vec![parse_field("input", input)?]);
    }
    counted(parse_field::<List<T>>("input", input)?.0)
}

fn counted<T>(items: Vec<T>) -> Result<Vec<T>, batchd_core::Error> {
    match items {
        items if items.is_empty() => {
            Err(batchd_core::Error::new(Code::InvalidRequest, "input: the list is empty; send at least one input"))
        }
        items if items.len() <= MAX_ITEMS => Ok(items),
        _ => Err(batchd_core::Error::new(Code::TooLarge, format!("a request holds at most {MAX_ITEMS} inputs"))),
    }
}

/// A list that is cut short just past the most that any request may hold.
pub struct List<T>(pub Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(ListVisitor(PhantomData))
    }
}

struct ListVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = List<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<List<T>, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            items.push(item);
            // One too many is enough for a refusal, and the rest would only take memory.
            if items.len() > MAX_ITEMS {
                while list.next_element::<IgnoredAny>()?.is_some() {}
                break;
            }
        }
        Ok(List(items))
    }
}

/// A string, with advice for a client that sent token IDs in its place.
pub struct Text<'a>(pub Cow<'a, str>);

impl<'de: 'a, 'a> Deserialize<'de> for Text<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextVisitor)
    }
}

struct TextVisitor;

impl<'de> Visitor<'de> for TextVisitor {
    type Value = Text<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_borrowed_str<E: Error>(self, text: &'de str) -> Result<Text<'de>, E> {
        Ok(Text(text.into()))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Text<'de>, E> {
        Ok(Text(text.to_owned().into()))
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<Text<'de>, E> {
        Err(E::custom(format!("expected a string: {TOKEN_IDS}")))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Text<'de>, A::Error> {
        match list.next_element::<u64>() {
            Ok(Some(id)) => self.visit_u64(id),
            _ => Err(Error::invalid_type(serde::de::Unexpected::Seq, &self)),
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Given<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(GivenVisitor)
    }
}

struct GivenVisitor;

impl<'de> Visitor<'de> for GivenVisitor {
    type Value = Given<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string, a pair of strings, or an object with `image`")
    }

    fn visit_borrowed_str<E: Error>(self, text: &'de str) -> Result<Given<'de>, E> {
        Ok(Given::Text(text.into()))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Given<'de>, E> {
        Ok(Given::Text(text.to_owned().into()))
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<Given<'de>, E> {
        TextVisitor.visit_u64(id).map(|Text(text)| Given::Text(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Given<'de>, A::Error> {
        let Some(Text(first)) = list.next_element()? else { return Err(Error::invalid_length(0, &self)) };
        match list.next_element()? {
            None => Ok(Given::Text(first)),
            Some(Text(second)) if list.next_element::<IgnoredAny>()?.is_none() => Ok(Given::Pair(first, second)),
            Some(_) => Err(Error::custom("a pair is two strings, and this has more")),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Given<'de>, A::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Picture<'a> {
            #[serde(borrow)]
            image: Text<'a>,
        }
        Ok(Given::Image { image: Picture::deserialize(MapAccessDeserializer::new(map))?.image.0 })
    }
}

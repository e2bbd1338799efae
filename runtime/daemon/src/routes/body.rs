//! Reading a request's JSON, whatever its Content-Type says.

use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use batchd_core::{Code, Error};
use http_body_util::BodyExt;
use serde::Deserialize;

use super::by_size;

/// A client that sends its whole body before it reads would see a reset, and not our refusal, if we stopped reading.
const DISCARD_TIME: Duration = Duration::from_secs(10);
const LONGEST_MESSAGE: usize = 600;

/// Reads the body, and gives its text and the time of its arrival to `work`, on the pool if it is large.
pub async fn with_text<T: Send + 'static>(
    mut body: Body,
    limit: u64,
    work: impl FnOnce(&str, Instant) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let mut bytes = Vec::new();
    loop {
        if (bytes.len() as u64).saturating_add(body.size_hint().lower()) > limit {
            tokio::spawn(tokio::time::timeout(
                DISCARD_TIME,
                async move { while let Some(Ok(_)) = body.frame().await {} },
            ));
            return Err(Error::new(Code::TooLarge, format!("the body is over max_body_bytes ({limit})")));
        }
        let Some(frame) = body.frame().await else { break };
        let frame =
            frame.map_err(|error| Error::new(Code::InvalidRequest, format!("cannot read the body: {error}")))?;
        bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
    }
    let received = Instant::now();
    by_size(bytes.len(), move || match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => work(&text, received),
        (.., true) => Err(Error::new(Code::InvalidRequest, "the body is not UTF-8 text")),
    })
    .await
}

/// serde would also take a list for a struct, by the order of its fields.
pub fn parse_object<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, Error> {
    match json.trim_start().starts_with('[') {
        true => Err(Error::new(Code::InvalidRequest, "expected an object, found a list")),
        false => parse(json),
    }
}

pub fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, Error> {
    serde_json::from_str(json).map_err(|error| {
        // Tracking the path costs time, so it is done only for a body that is known to be bad.
        let tracked = serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(json));
        let mut message = match tracked {
            Err(tracked) if error.is_data() => tracked.to_string(),
            _ => format!("the body is not valid JSON: {error}"),
        };
        // It may quote a long value. What was expected, and where, comes after that.
        if message.len() > LONGEST_MESSAGE {
            let [start, end] =
                [LONGEST_MESSAGE / 2, message.len() - LONGEST_MESSAGE / 2].map(|at| message.floor_char_boundary(at));
            message.replace_range(start..end, "…");
        }
        Error::new(Code::InvalidRequest, message)
    })
}

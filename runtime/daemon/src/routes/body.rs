//! Reading a request's body as text, whatever its Content-Type says.

use std::{
    borrow::Cow,
    io::Read,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::{Body, HttpBody},
    extract::Request,
    http::header,
};
use batchd_core::{Code, Error, by_deadline};
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http_body_util::BodyExt;

use crate::{
    budget::Reservation,
    node::Node,
    overflow::FORWARDED_HEADER,
    pool::{INLINE_BYTES, MEDIUM_BYTES, by_size},
    prepare::Arrival,
    server::LEAST_BYTES_PER_SECOND,
};

/// A body no larger than a connection's own buffers is not counted.
const UNCOUNTED_BYTES: u64 = 64 << 10;

/// What a body leaves beside its text.
pub struct Upload {
    pub received: Instant,
    /// Whoever keeps a copy of the text keeps these too.
    pub reservations: Vec<Reservation>,
    was_forwarded: bool,
}

impl Upload {
    pub fn arrival(&self) -> Arrival {
        Arrival { received: self.received, may_forward: !self.was_forwarded }
    }
}

#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    reservations: Vec<Reservation>,
    reserved: u64,
}

impl Buffer {
    fn make_room(&mut self, more: u64, node: &Node) -> Result<(), Error> {
        let (expected, limit) = ((self.bytes.len() as u64).saturating_add(more), node.config.max_body_bytes.0);
        if expected > limit {
            return Err(Error::new(Code::TooLarge, format!("the body is over max_body_bytes ({limit})")));
        }
        if expected > self.reserved + UNCOUNTED_BYTES {
            // Doubling keeps the reservations of a body of unknown length few.
            let covered = expected.max(2 * self.reserved).min(limit);
            self.reservations.push(node.transfers.reserve(None, covered - self.reserved)?);
            self.reserved = covered;
        }
        self.bytes.reserve(more as usize);
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    Deflate,
}

fn compression_of(request: &Request) -> Result<Option<Compression>, Error> {
    match request.headers().get(header::CONTENT_ENCODING).map(|name| name.as_bytes().to_ascii_lowercase()).as_deref() {
        None | Some(b"" | b"identity") => Ok(None),
        Some(b"gzip" | b"x-gzip") => Ok(Some(Compression::Gzip)),
        Some(b"deflate") => Ok(Some(Compression::Deflate)),
        Some(_) => Err(Error::new(Code::InvalidRequest, "Content-Encoding must be gzip or deflate, or be left out")),
    }
}

pub fn as_text(bytes: &[u8]) -> Result<Cow<'_, str>, Error> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (.., true) => Err(Error::new(Code::InvalidRequest, "the body is not UTF-8 text")),
    }
}

pub async fn with_text<T: Send + 'static>(
    request: Request,
    node: Arc<Node>,
    work: impl FnOnce(&Arc<Node>, &str, &mut Upload) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    with_bytes(request, node, |node, bytes, upload| work(node, &as_text(bytes)?, upload)).await
}

/// Reads the body, and gives it to `work`, on the pool if it is large.
pub async fn with_bytes<T: Send + 'static>(
    request: Request,
    node: Arc<Node>,
    work: impl FnOnce(&Arc<Node>, &[u8], &mut Upload) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let was_forwarded = request.headers().contains_key(FORWARDED_HEADER);
    let (compression, mut buffer) = (compression_of(&request)?, read(&mut request.into_body(), &node).await?);
    let received = Instant::now();
    if let Some(compression) = compression {
        // Its size is known only afterwards, and a small one must not wait among the large.
        let packed = Arc::new(std::mem::take(&mut buffer));
        for most in [INLINE_BYTES, MEDIUM_BYTES, usize::MAX].into_iter().filter(|&most| most >= packed.bytes.len()) {
            let (packed, node) = (packed.clone(), node.clone());
            buffer = by_size(most, move || expand(&packed, compression, most, &node)).await?;
            if buffer.bytes.len() <= most {
                break;
            }
        }
    }
    let Buffer { bytes, reservations, .. } = buffer;
    by_size(bytes.len(), move || work(&node, &bytes, &mut Upload { received, reservations, was_forwarded })).await
}

fn unreadable(problem: impl std::fmt::Display) -> Error {
    Error::new(Code::InvalidRequest, format!("cannot read the body: {problem}"))
}

async fn read(body: &mut Body, node: &Node) -> Result<Buffer, Error> {
    let (mut buffer, started) = (Buffer::default(), Instant::now());
    buffer.make_room(body.size_hint().lower(), node)?;
    while !body.is_end_stream() {
        let earned = Duration::from_secs(buffer.bytes.len() as u64 / LEAST_BYTES_PER_SECOND);
        let deadline = Instant::now().min(started + earned).checked_add(node.config.client_timeout);
        let too_slow =
            || unreadable(format!("it came too slowly for client_timeout ({:?})", node.config.client_timeout));
        let Some(frame) = by_deadline(deadline, body.frame()).await.ok_or_else(too_slow)? else { break };
        let data = frame.map_err(unreadable)?.into_data().unwrap_or_default();
        buffer.make_room(data.len() as u64, node)?;
        buffer.bytes.extend_from_slice(&data);
    }
    Ok(buffer)
}

/// It stops once it has over `most` bytes.
fn expand(packed: &Buffer, compression: Compression, most: usize, node: &Node) -> Result<Buffer, Error> {
    let mut decoder: Box<dyn Read> = match compression {
        Compression::Gzip => Box::new(MultiGzDecoder::new(&packed.bytes[..])),
        Compression::Deflate => Box::new(ZlibDecoder::new(&packed.bytes[..])),
    };
    let (mut buffer, mut piece) = (Buffer::default(), [0; 32 << 10]);
    while buffer.bytes.len() <= most
        && let count @ 1.. = decoder.read(&mut piece).map_err(unreadable)?
    {
        buffer.make_room(count as u64, node)?;
        buffer.bytes.extend_from_slice(&piece[..count]);
    }
    Ok(buffer)
}

//! Bytes in the broker: messages of the data stream, and objects for what is too large for those.
//!
//! Nothing here is purged. Before NATS 2.9.18, a server of a cluster that restarts replays a purge of some of a stream's
//! messages as one of all.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use async_nats::header::NATS_ROLLUP;
use async_nats::jetstream::{
    ErrorCode,
    message::{PublishMessage, StreamMessage},
    object_store::{ObjectInfo, ObjectMetadata},
    response::Response,
    stream::{RawMessageError, RawMessageErrorKind, Stream},
};
use axum::body::Bytes;
use base64::{Engine, engine::general_purpose::URL_SAFE};
use futures_util::TryStreamExt;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    broker::Broker,
    format::{Blob, BlobId},
};

/// Calls to the broker that one job has on their way.
pub const AT_ONCE: usize = 32;
/// A replica that is catching up lacks what the others have, so a blob is looked for this often before it counts as lost.
const LOOKS: u32 = 5;
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const CHUNK_BYTES: usize = 512 << 10;
/// An object whose upload has stood still for this long has lost its writer.
const ABANDONED_AFTER: Duration = Duration::from_hours(1);

fn if_found(message: Result<StreamMessage, RawMessageError>) -> Result<Option<StreamMessage>> {
    match message {
        Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
        message => Ok(Some(message?)),
    }
}

impl Broker {
    pub async fn put_blob(&self, bytes: Bytes) -> Result<Blob> {
        let (checksum, is_object) = (crc32fast::hash(&bytes), bytes.len() > self.most_message_bytes());
        let id = self.store(self.subject("data"), if is_object { Bytes::new() } else { bytes.clone() }).await?;
        if is_object {
            self.put_object(id.to_string(), &bytes).await?;
        }
        Ok(Blob { id, bytes: bytes.len() as u64, checksum, is_object })
    }

    /// `None` means that it is gone or damaged.
    pub async fn get_blob(&self, Blob { id, checksum, is_object, .. }: Blob) -> Result<Option<Bytes>> {
        let (data, is_whole) = (&self.streams()?.data, |bytes: &Bytes| crc32fast::hash(bytes) == checksum);
        for _ in 0..LOOKS {
            let bytes = if is_object {
                self.get_object(&id.to_string()).await?
            } else if let Some(message) = data.direct_get(id).await.ok().filter(|message| is_whole(&message.payload)) {
                // Any replica answers that, and only the leader the next.
                return Ok(Some(message.payload));
            } else {
                if_found(data.get_raw_message(id).await)?.map(|message| message.payload)
            };
            if bytes.as_ref().is_some_and(is_whole) {
                return Ok(bytes);
            }
            ensure!(data.get_info().await?.state.last_sequence >= id, "the data stream's leader is behind");
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
        Ok(None)
    }

    pub async fn delete_blob(&self, id: BlobId, is_object: bool) -> Result<()> {
        if is_object {
            self.delete_object(&id.to_string()).await?;
        }
        self.delete_message(&self.streams()?.data, id).await
    }

    /// The library's own call has the server overwrite the bytes first, which rewrites a whole block of its file.
    pub async fn delete_message(&self, stream: &Stream, id: u64) -> Result<()> {
        let subject = format!("STREAM.MSG.DELETE.{}", stream.cached_info().config.name);
        let is_gone = |code| [ErrorCode::SEQUENCE_NOT_FOUND, ErrorCode::STREAM_MESSAGE_DELETE_FAILED].contains(&code);
        match self.jetstream.request(subject, &json!({"seq": id, "no_erase": true})).await? {
            Response::Err { error } if !is_gone(error.error_code()) => bail!(error),
            Response::<IgnoredAny>::Ok(_) | Response::Err { .. } => Ok(()),
        }
    }

    /// The name must be new, or the library would purge.
    pub async fn put_object(&self, name: String, mut bytes: &[u8]) -> Result<()> {
        let chunk_size = Some(CHUNK_BYTES.min(self.most_message_bytes()));
        self.streams()?.objects.put(ObjectMetadata { name, chunk_size, ..Default::default() }, &mut bytes).await?;
        Ok(())
    }

    /// With the number of the message that holds it.
    async fn object_info(&self, name: &str) -> Result<Option<(ObjectInfo, u64)>> {
        let subject = format!("$O.{}.M.{}", self.bucket(), URL_SAFE.encode(name));
        let message = if_found(self.streams()?.chunks.get_last_raw_message_by_subject(&subject).await)?;
        message.map(|message| Ok((serde_json::from_slice(&message.payload)?, message.sequence))).transpose()
    }

    /// It asks the leader. The library's own call may ask a replica that is behind, and makes a consumer for each object.
    pub async fn get_object(&self, name: &str) -> Result<Option<Bytes>> {
        let Some((info, _)) = self.object_info(name).await? else { return Ok(None) };
        let (streams, subject) = (self.streams()?, format!("$O.{}.C.{}", self.bucket(), info.nuid));
        let (mut bytes, mut next) = (Vec::with_capacity(info.size), 1);
        for _ in 0..info.chunks {
            let chunk = streams.chunks.raw_message_builder().sequence(next).next_by_subject(&subject).send();
            let Some(chunk) = if_found(chunk.await)? else {
                return Ok(None);
            };
            bytes.extend_from_slice(&chunk.payload);
            next = chunk.sequence + 1;
        }
        Ok(Some(bytes.into()))
    }

    /// The library's own call purges, and leaves a marker for ever.
    pub async fn delete_object(&self, name: &str) -> Result<()> {
        let Some((info, sequence)) = self.object_info(name).await? else { return Ok(()) };
        self.delete_chunks(&info.nuid).await?;
        self.delete_message(&self.streams()?.chunks, sequence).await
    }

    /// An empty message takes the place of them all, and is then deleted.
    async fn delete_chunks(&self, upload: &str) -> Result<()> {
        let rollup = PublishMessage::build().header(NATS_ROLLUP, "sub");
        let stored = self.jetstream.send_publish(format!("$O.{}.C.{upload}", self.bucket()), rollup).await?.await?;
        self.delete_message(&self.streams()?.chunks, stored.sequence).await
    }

    /// The last words of the object store's subjects for names (`M`) or for chunks (`C`).
    async fn object_subjects(&self, kind: char) -> Result<Vec<String>> {
        let (streams, prefix) = (self.streams()?, format!("$O.{}.{kind}.", self.bucket()));
        let subjects = streams.chunks.info_with_subjects(format!("{prefix}*")).await?;
        Ok(subjects.map_ok(|(subject, _)| subject[prefix.len()..].to_owned()).try_collect().await?)
    }

    pub async fn object_names(&self) -> Result<Vec<String>> {
        let name = |word: &String| String::from_utf8(URL_SAFE.decode(word).ok()?).ok();
        Ok(self.object_subjects('M').await?.iter().filter_map(name).collect())
    }

    /// An object gets its name last, so a writer that dies leaves chunks with none.
    pub async fn delete_abandoned_chunks(&self, now: Duration) -> Result<()> {
        let (streams, mut uploads) = (self.streams()?, self.object_subjects('C').await?);
        let names = self.object_names().await?;
        if uploads.len() <= names.len() {
            return Ok(());
        }
        for name in names {
            let upload = self.object_info(&name).await?.map(|(info, _)| info.nuid);
            uploads.retain(|other| Some(other) != upload.as_ref());
        }
        for upload in uploads {
            let subject = format!("$O.{}.C.{upload}", self.bucket());
            let written = streams.chunks.get_last_raw_message_by_subject(&subject).await?.time.unix_timestamp();
            if Duration::from_secs(written as u64) + ABANDONED_AFTER < now {
                self.delete_chunks(&upload).await?;
            }
        }
        Ok(())
    }
}

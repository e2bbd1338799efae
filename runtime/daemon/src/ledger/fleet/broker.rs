//! The connection to NATS, and the streams and subjects that a fleet has there.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use async_nats::{
    Client, ConnectErrorKind, Event,
    jetstream::{
        self, ErrorCode,
        context::{ContextBuilder, CreateStreamErrorKind},
        object_store::{self, ObjectStore},
        stream::{self, RetentionPolicy, Stream},
    },
};
use parking_lot::RwLock;

use tokio::sync::Notify;

use super::{
    credentials,
    format::{FORMAT, Holds, Lane},
};
use crate::config::FleetConfig;

pub const ANSWER_TIME: Duration = Duration::from_secs(3);
/// A server that leaves two of these unanswered is given up for another.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_RECONNECT_PAUSE: Duration = Duration::from_millis(500);
const USUAL_REPLICAS: usize = 3;
/// A message leaves this much of the broker's limit to what goes with it.
const ENVELOPE_BYTES: usize = 1024;
/// Larger messages hold up all others, whatever the broker allows.
const MOST_MESSAGE_BYTES: usize = 1 << 20;

pub struct Broker {
    pub client: Client,
    pub jetstream: jetstream::Context,
    name: String,
    replicas: Option<usize>,
    streams: RwLock<Option<Arc<Streams>>>,
    /// That messages may have been missed.
    pub interrupted: Arc<Notify>,
}

pub struct Streams {
    /// Commands, in the one order that all nodes see.
    pub log: Stream,
    /// Inputs and answers.
    pub data: Stream,
    /// A ticket for each parcel that has work left.
    pub work: Stream,
    /// Blobs that are too large for a message, and snapshots.
    pub objects: ObjectStore,
    pub chunks: Stream,
}

impl Broker {
    /// A server that refuses this node is an error. One that cannot be reached is tried for ever.
    pub async fn connect(config: &FleetConfig) -> Result<Self> {
        let servers = config.nats.as_ref().context("no NATS server is named")?;
        let (addresses, interrupted) = (servers.addresses()?, Arc::new(Notify::new()));
        let options = || {
            let interrupted = interrupted.clone();
            let on_event = move |event| {
                if matches!(event, Event::Connected | Event::SlowConsumer(_)) {
                    interrupted.notify_waiters();
                }
                std::future::ready(())
            };
            let pause = |tries: usize| {
                LONGEST_RECONNECT_PAUSE.min(Duration::from_millis(50) * (tries.min(100) as u32).saturating_sub(1))
            };
            let options = credentials::options(config, &addresses)?.name("batchd").ping_interval(PING_INTERVAL);
            anyhow::Ok(options.connection_timeout(ANSWER_TIME).event_callback(on_event).reconnect_delay_callback(pause))
        };
        let client = match options()?.connect(&addresses).await {
            Err(error) if is_passing(&error) => {
                tracing::warn!(?servers, "cannot reach NATS, and will keep trying: {error}");
                options()?.retry_on_initial_connect().connect(&addresses).await
            }
            connected => connected,
        };
        let client = client.map_err(|error| anyhow::anyhow!("cannot join the fleet at {servers:?}: {error}"))?;
        Ok(Self {
            jetstream: ContextBuilder::new().timeout(ANSWER_TIME).ack_timeout(ANSWER_TIME).build(client.clone()),
            client,
            name: config.name.clone(),
            replicas: config.replicas.map(|replicas| replicas.get().into()),
            streams: RwLock::default(),
            interrupted,
        })
    }

    /// The most bytes, up to `wanted`, that JetStream would set aside. Only such a try tells a client the servers' limits.
    pub async fn capacity(&self, wanted: u64) -> Result<u64> {
        let (name, num_replicas) =
            (format!("{}-probe", self.name), self.streams()?.log.cached_info().config.num_replicas);
        // A node may have died in the middle of this.
        let _ = self.jetstream.delete_stream(&name).await;
        let mut bytes = wanted.min(1 << 50);
        loop {
            let config =
                stream::Config { name: name.clone(), max_bytes: bytes as i64, num_replicas, ..Default::default() };
            match self.jetstream.create_stream(config).await {
                Ok(_) => return Ok(self.jetstream.delete_stream(&name).await.map(|_| bytes)?),
                Err(error) if is_for_room(&error.kind()) && bytes > 1 << 20 => bytes -= bytes / 4,
                Err(error) => return Err(error.into()),
            }
        }
    }

    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == async_nats::connection::State::Connected
    }

    pub fn most_message_bytes(&self) -> usize {
        self.client.max_payload().min(MOST_MESSAGE_BYTES).saturating_sub(ENVELOPE_BYTES).max(1)
    }

    pub fn subject(&self, rest: &str) -> String {
        format!("{}.{rest}", self.name)
    }

    /// A model's name is the user's text, and may have the dots and stars that NATS reads.
    pub fn queue_of(Lane { model, holds }: &Lane) -> String {
        let model = &blake3::hash(model.as_bytes()).to_hex()[..16];
        match holds {
            Holds::Requests { size_class } => format!("{model}-{size_class}"),
            Holds::Pieces { fingerprint } => format!("{model}-{fingerprint}"),
        }
    }

    pub fn tickets_of(&self, lane: &Lane) -> String {
        self.subject(&format!("work.{}", Self::queue_of(lane)))
    }

    /// It gives the message's number, once a majority of the replicas have it.
    pub async fn store(&self, subject: String, bytes: axum::body::Bytes) -> Result<u64> {
        Ok(self.jetstream.publish(subject, bytes).await?.await?.sequence)
    }

    /// As they were last opened.
    pub fn streams(&self) -> Result<Arc<Streams>> {
        self.streams.read().clone().context("its streams have not been opened")
    }

    pub fn bucket(&self) -> &str {
        &self.name
    }

    /// It makes those that are missing.
    pub async fn open_streams(&self) -> Result<Arc<Streams>> {
        ensure!(self.is_connected(), "there is no connection");
        let config = |role: &str, subjects, num_replicas| stream::Config {
            name: format!("{}-{role}", self.name),
            description: Some(FORMAT.into()),
            subjects: vec![self.subject(subjects)],
            num_replicas,
            ..Default::default()
        };
        let log = match self
            .jetstream
            .get_or_create_stream(config("log", "log", self.replicas.unwrap_or(USUAL_REPLICAS)))
            .await
        {
            Err(error) if self.replicas.is_none() && is_one_server(&error.kind()) => {
                self.jetstream.get_or_create_stream(config("log", "log", 1)).await
            }
            opened => opened,
        };
        let log = log.map_err(|error| {
            let advice = match error.kind() {
                CreateStreamErrorKind::JetStream(cause)
                    if cause.code() < 500 || cause.error_code() == ErrorCode::INSUFFICIENT_RESOURCES =>
                {
                    "; a cluster of under three servers needs `replicas` in [fleet]"
                }
                CreateStreamErrorKind::JetStreamUnavailable => "; is nats-server running with -js?",
                _ => "",
            };
            anyhow::anyhow!("{error}{advice}")
        })?;
        let stream::Config { name, description, num_replicas, .. } = &log.cached_info().config;
        if description.as_deref() != Some(FORMAT) {
            *self.streams.write() = None;
            bail!(
                "the stream {name} is {:?}, and this batchd needs {FORMAT:?}",
                description.as_deref().unwrap_or_default()
            );
        }

        let data = stream::Config { allow_direct: true, ..config("data", "data", *num_replicas) };
        let work = stream::Config { retention: RetentionPolicy::WorkQueue, ..config("work", "work.*", *num_replicas) };
        let (data, work) =
            tokio::try_join!(self.jetstream.get_or_create_stream(data), self.jetstream.get_or_create_stream(work))?;
        let bucket =
            object_store::Config { bucket: self.name.clone(), num_replicas: *num_replicas, ..Default::default() };
        let objects = match self.jetstream.get_object_store(&self.name).await {
            Ok(objects) => objects,
            Err(_) => self.jetstream.create_object_store(bucket).await?,
        };
        let chunks = self.jetstream.get_stream(format!("OBJ_{}", self.name)).await?;
        Ok(self.streams.write().insert(Arc::new(Streams { log, data, work, objects, chunks })).clone())
    }
}

fn is_for_room(refusal: &CreateStreamErrorKind) -> bool {
    let codes = [ErrorCode::INSUFFICIENT_RESOURCES, ErrorCode::STORAGE_RESOURCES_EXCEEDED, ErrorCode::CLUSTER_NO_PEERS];
    matches!(refusal, CreateStreamErrorKind::JetStream(cause) if codes.contains(&cause.error_code()))
}

fn is_one_server(refusal: &CreateStreamErrorKind) -> bool {
    matches!(refusal, CreateStreamErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED)
}

/// A certificate that is not trusted comes as invalid data.
fn is_passing(error: &async_nats::ConnectError) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
    matches!(error.kind(), ConnectErrorKind::Dns | ConnectErrorKind::TimedOut | ConnectErrorKind::Io)
        && cause.is_none_or(|cause| cause.kind() != std::io::ErrorKind::InvalidData)
}

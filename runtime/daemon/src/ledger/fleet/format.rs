//! What a fleet stores, in postcard. Fields and variants go by position, so changing this file changes the format, and so
//! does changing what the index makes of a command.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::store::Load;

pub const FORMAT: &str = "batchd fleet, format 1";

/// Drawn at random by each run of the daemon.
pub type NodeId = u64;
/// A message's number in the data stream.
pub type BlobId = u64;
/// By the broker's clock, so that no node's own matters.
pub type Millis = u64;
pub type Digest = [u8; 16];
pub type Id = Arc<str>;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("these types know their lengths")
}

/// A message of the log: a batch, or a part of one that is too large for a message.
#[derive(Serialize, Deserialize)]
pub struct Frame<'a> {
    pub writer: NodeId,
    /// A writer sends a batch until it sees it, and only then the next. So any other number is a repeat.
    pub number: u64,
    pub offset: usize,
    pub is_last: bool,
    #[serde(with = "serde_bytes")]
    pub bytes: &'a [u8],
}

#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub limits: Limits,
    /// They were stored just before. One with a lane is a parcel.
    pub blobs: Vec<(Blob, Option<Lane>)>,
    pub commands: Vec<Command>,
}

/// The writer's own.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub max_bytes: u64,
    pub max_requests: u32,
    pub time_to_live: Millis,
}

/// A parcel of inputs, or a bundle of answers.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    pub id: BlobId,
    pub bytes: u64,
    pub checksum: u32,
    /// Its message is empty, and the object store has its bytes.
    pub is_object: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Slice {
    pub blob: BlobId,
    pub start: u32,
    pub bytes: u32,
}

/// A parcel is a list of these: whole requests, or one piece of a request.
#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub id: Id,
    pub first_item: usize,
    pub body: Arc<str>,
}

/// One of the work queues. Its parcels start in order of arrival.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lane {
    pub model: Arc<str>,
    pub holds: Holds,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holds {
    Requests { size_class: usize },
    Pieces { fingerprint: Arc<str> },
}

/// What a node that lacks a model needs, to take requests for it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Card {
    pub fingerprint: Arc<str>,
    pub is_built_in: bool,
    /// Of an item.
    pub least_cost: u64,
    pub most_cost: u64,
    pub output_bytes: u64,
    pub appetite: u64,
    /// The cost that the node is likely to serve in a second.
    pub rate: Option<f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub id: Id,
    pub model: Arc<str>,
    pub group: Option<Arc<str>>,
    /// With none, it has only a group of its caller's, and its result is not kept.
    pub digest: Option<Digest>,
    /// What counts against `max_result_bytes`.
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Piece {
    pub parcel: BlobId,
    pub items: u64,
    pub cost: u64,
    pub answer: Option<Slice>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Submission {
    pub request: Request,
    pub timeout: Option<Millis>,
    /// It could not be done in time. That does not matter if it only joins another.
    pub is_hopeless: bool,
    pub pieces: Vec<Piece>,
}

/// One who waits at a node.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    pub node: NodeId,
    pub number: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Maker {
    Caller(Caller),
    /// The checksum tells it from a parcel that had its number before the broker lost its data.
    Parcel {
        id: BlobId,
        checksum: u32,
        holds: Holds,
    },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Departure {
    Disconnected,
    Late,
    /// It is served without the ledger, or its node has fallen silent.
    Alone,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Command {
    /// Once its writer sees it, that has seen all that came before. It also moves the time on.
    Nothing,
    Offer {
        model: Arc<str>,
        card: Card,
    },
    /// The broker has been found to have room for this many bytes of requests.
    Room(u64),
    Submit(Vec<Submission>),
    Call {
        request: Request,
        timeout: Option<Millis>,
        caller: Caller,
    },
    /// A caller runs its request, unless a node that is not `silent` does.
    TakeOver {
        id: Id,
        caller: Caller,
        silent: Vec<NodeId>,
    },
    Leave {
        id: Id,
        caller: Caller,
        why: Departure,
        /// It goes on if others want the request.
        has_a_run: bool,
    },
    /// The writer will run a parcel, if that is still in `lane` and held by `from`.
    Claim {
        parcel: BlobId,
        lane: Lane,
        from: Option<NodeId>,
    },
    /// This one of a suspect parcel's requests runs now, alone.
    Try {
        parcel: BlobId,
        id: Id,
    },
    Mark {
        ids: Vec<Id>,
        has_begun: bool,
    },
    Finish {
        id: Id,
        maker: Maker,
        stage: Stage,
        answer: Option<Slice>,
    },
    Release {
        parcel: BlobId,
        saw_death: bool,
    },
    Damaged(BlobId),
    /// These parcels get new tickets, unless they have had some since `before`.
    Requeue {
        parcels: Vec<BlobId>,
        before: Millis,
    },
    /// No node has the lane's fingerprint, so its requests start again under this one.
    Repin {
        lane: Lane,
        fingerprint: Arc<str>,
    },
    Delete(Id),
    CancelGroup(Arc<str>),
    /// Results by their places. A batch that is held up for long takes none, since its caller may have given up.
    Take {
        places: Vec<u64>,
        not_after: Millis,
    },
    /// A node is gone, and its callers with it.
    Forget(NodeId),
    Swept(Vec<BlobId>),
    /// A snapshot up to this message has been stored.
    Snapshotted(u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    Queued,
    Running,
    Succeeded,
    Failed,
    FailedRetryably,
    Cancelled,
}

/// What came of a command.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// Its blobs were not stored, so it is to be sent again.
    Void,
    Done,
    /// What it was about has gone or changed.
    Missed,
    /// The writer is to run it. A suspect's requests run one at a time.
    Granted {
        is_suspect: bool,
    },
    /// The command has ended its request.
    Ended(Stage),
    Forgotten(Stage),
    Accepted(Vec<Stage>),
    Refused(Refusal),
    Count(usize),
    /// The places that were taken, or the parcels that need tickets.
    Numbers(Vec<u64>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Refusal {
    Conflict(Id),
    Hopeless { position: usize },
    TooLarge { needed: u64, limit: u64 },
    Full { held: u64, limit: u64 },
    TooMany,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub request: Request,
    pub phase: Phase,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Phase {
    Open(Box<Open>),
    Ended(Ended),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Open {
    pub deadline: Option<Millis>,
    pub time_to_live: Millis,
    /// It has none unless it was submitted.
    pub pieces: Vec<Piece>,
    pub callers: Vec<Caller>,
    /// Whose node runs it, whole. That goes on if the caller leaves while others want it.
    pub runner: Option<Caller>,
    pub has_begun: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ended {
    pub place: u64,
    pub expiry: Millis,
    pub answer: Answer,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Answer {
    /// Several are those of its pieces.
    Stored(Stage, Box<[Slice]>),
    Cancelled,
    Late,
    KeptDying,
    Damaged,
}

/// With the entries, this is a snapshot.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Facts {
    pub position: Position,
    pub now: Millis,
    pub last_place: u64,
    pub room: Option<u64>,
    /// The log is not needed before this message.
    pub snapshotted: u64,
    pub writers: BTreeMap<NodeId, Writer>,
    /// With the time of the last offer.
    pub cards: BTreeMap<Arc<str>, (Card, Millis)>,
    pub blobs: BTreeMap<BlobId, Kept>,
    pub last_blob: BlobId,
    /// The numbers below that which no batch has named, and since when. Their writers may have died.
    pub unnamed: BTreeMap<BlobId, Millis>,
    /// Since when each has been of no use.
    pub garbage: BTreeMap<BlobId, Millis>,
    pub objects: BTreeSet<BlobId>,
}

/// The last message of the log that has been applied. The stamp tells one log from another.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub sequence: u64,
    pub stamp_ns: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Writer {
    pub number: u64,
    /// Of that batch. They are here so that a writer which catches up by a snapshot still finds them.
    pub outcomes: Arc<[Outcome]>,
    /// Of the next.
    #[serde(with = "serde_bytes")]
    pub first_frames: Vec<u8>,
    pub seen: Millis,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Kept {
    pub blob: Blob,
    pub parcel: Option<Parcel>,
    #[serde(skip)]
    pub uses: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Parcel {
    pub lane: Lane,
    /// When it last got a ticket, or changed hands.
    pub queued: Millis,
    pub holder: Option<NodeId>,
    pub deaths: u32,
    pub trial: Option<Trial>,
    /// Of its tasks that have no answer.
    #[serde(skip)]
    pub load: Load,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    pub id: Id,
    pub deaths: u32,
    pub is_running: bool,
}

//! Seeded logs of every command, from writers that repeat themselves.

use std::collections::HashSet;

use fastrand::Rng;

use super::*;
use crate::ledger::fleet::format::*;

const LIMITS: Limits = Limits { max_bytes: 60_000, max_requests: 20, time_to_live: 4000 };

/// It looks at the index, so that most of its commands apply.
struct Author {
    rng: Rng,
    numbers: [u64; 3],
    last_id: u8,
    last_blob: BlobId,
    blobs: Vec<(Blob, Option<Lane>)>,
}

impl Author {
    fn id(&mut self) -> Id {
        self.last_id = if self.rng.u8(..4) == 0 { self.rng.u8(..30) } else { self.last_id };
        self.last_id.to_string().into()
    }

    fn request(&mut self) -> Request {
        let (id, group) = (self.id(), self.rng.bool().then(|| "g".into()));
        Request { id, model: "m".into(), group, digest: Some([u8::from(self.rng.u8(..20) == 0); 16]), bytes: 2000 }
    }

    fn holds(&mut self, pieces: usize) -> Holds {
        let fingerprint = self.rng.char('a'..='b').to_string().into();
        if pieces == 1 { Holds::Requests { size_class: 0 } } else { Holds::Pieces { fingerprint } }
    }

    fn blob(&mut self, holds: Option<Holds>) -> BlobId {
        self.last_blob += self.rng.u64(1..3);
        let blob = Blob { id: self.last_blob, bytes: 100, checksum: 0, is_object: self.rng.bool() };
        self.blobs.push((blob, holds.map(|holds| Lane { model: "m".into(), holds })));
        blob.id
    }

    fn command(&mut self, index: &Index, node: NodeId) -> Command {
        let (id, timeout) = (self.id(), self.rng.bool().then(|| self.rng.u64(..9000)));
        let caller = Caller { node, number: self.rng.u64(..2) };
        let open = index.open(&id).cloned().unwrap_or_default();
        let parcel = self.rng.choice(&open.pieces).map_or(0, |piece| piece.parcel);
        let any_lane = Lane { model: "m".into(), holds: self.holds(2) };
        let (lane, from) = index.parcel(parcel).map_or((any_lane, None), |parcel| (parcel.lane.clone(), parcel.holder));
        match self.rng.u8(..90) {
            0..8 => {
                let count = self.rng.usize(1..4);
                let holds = self.holds(count);
                let piece = |_| Piece { parcel: self.blob(Some(holds.clone())), items: 2, cost: 3, answer: None };
                let pieces = (0..count).map(piece).collect();
                Command::Submit(vec![Submission {
                    request: self.request(),
                    timeout,
                    is_hopeless: self.rng.u8(..9) == 0,
                    pieces,
                }])
            }
            8..18 => {
                let maker = match open.runner {
                    Some(runner) => Maker::Caller(runner),
                    None => Maker::Parcel { id: parcel, checksum: 0, holds: lane.holds },
                };
                let stages =
                    [Stage::Succeeded, Stage::Succeeded, Stage::Succeeded, Stage::Failed, Stage::FailedRetryably];
                let answer = Some(Slice { blob: self.blob(None), start: 0, bytes: 50 });
                Command::Finish { id, maker, stage: self.rng.choice(stages).unwrap(), answer }
            }
            18..33 | 48.. if from == Some(node) => Command::Try { parcel, id },
            18..33 | 48.. => Command::Claim { parcel, lane, from },
            33 => Command::Release { parcel, saw_death: self.rng.bool() },
            34 | 35 => Command::Call { request: self.request(), timeout, caller },
            36 => Command::TakeOver { id, caller, silent: vec![0, 1] },
            37 => {
                let why = self.rng.choice([Departure::Disconnected, Departure::Late, Departure::Alone]).unwrap();
                Command::Leave {
                    id,
                    caller: open.callers.first().copied().unwrap_or(caller),
                    why,
                    has_a_run: self.rng.bool(),
                }
            }
            38 => Command::Mark { ids: vec![id], has_begun: self.rng.bool() },
            39 => Command::Requeue { parcels: vec![parcel], before: index.facts.now },
            40 => Command::Repin { lane, fingerprint: "b".into() },
            41 => Command::Delete(id),
            42 => {
                let places = index.results_after(0, None).take(2).map(|entry| entry.place()).collect();
                Command::Take { places, not_after: index.facts.now + self.rng.u64(..99) }
            }
            43 => Command::Forget(node),
            44 => Command::Swept(index.facts.garbage.keys().copied().collect()),
            45 if self.rng.u8(..4) == 0 => Command::CancelGroup("g".into()),
            46 if self.rng.u8(..4) == 0 => Command::Damaged(parcel),
            46 if self.rng.bool() => Command::Room(self.rng.u64(20_000..50_000)),
            45 => Command::Snapshotted(self.rng.u64(..=index.facts.position.sequence)),
            47 => {
                let (fingerprint, rate) = ("a".into(), Some(1.5));
                let card = Card {
                    fingerprint,
                    is_built_in: true,
                    least_cost: 2,
                    most_cost: 9,
                    output_bytes: 7,
                    appetite: 8,
                    rate,
                };
                Command::Offer { model: "m".into(), card }
            }
            _ => Command::Nothing,
        }
    }

    /// One batch's frames. Some of them may come first, from a try that failed, and all may come again.
    fn messages(&mut self, index: &Index) -> Vec<Vec<u8>> {
        let writer = self.rng.u64(..3);
        let commands = (0..self.rng.u8(1..4)).map(|_| self.command(index, writer)).collect();
        let batch = encode(&Batch { limits: LIMITS, blobs: std::mem::take(&mut self.blobs), commands });
        self.numbers[writer as usize] += 1;
        let (number, size) = (self.numbers[writer as usize], self.rng.usize(20..200));
        let frame =
            |(offset, bytes)| encode(&Frame { writer, number, offset, is_last: offset + size >= batch.len(), bytes });
        let frames = Vec::from_iter((0..).step_by(size).zip(batch.chunks(size)).map(frame));
        [&frames[..self.rng.usize(..frames.len())], &frames, &frames[..self.rng.usize(..=frames.len())]].concat()
    }
}

/// All that it holds, be that stored or worked out.
fn picture(index: &Index) -> Vec<u8> {
    let (facts, mut entries) = index.snapshot();
    entries.sort_by(|a, b| a.request.id.cmp(&b.request.id));
    let uses = Vec::from_iter(facts.blobs.values().map(|kept| kept.uses));
    let lanes = index
        .lanes
        .iter()
        .map(|(lane, backlog)| format!("{lane:?} {:?}", (backlog.unfinished, backlog.held, &backlog.parcels)));
    let orders = (&index.due, &index.results, &index.groups, &index.called, Vec::from_iter(lanes));
    encode(&(facts, entries, uses, orders, [index.bytes, index.result_bytes, index.blob_bytes]))
}

fn reloaded(index: &Index) -> Index {
    Index::restore(postcard::from_bytes(&encode(&index.snapshot())).unwrap())
}

/// It calls `check` after each message.
fn random_log(seed: u64, batches: usize, mut check: impl FnMut(&mut Index, Position, &[u8])) -> Index {
    let (mut author, mut index) = (
        Author { rng: Rng::with_seed(seed), numbers: [0; 3], last_id: 0, last_blob: 0, blobs: Vec::new() },
        Index::default(),
    );
    for _ in 0..batches {
        let mut applied = 0;
        for message in author.messages(&index) {
            // The clock may step back.
            let stamp_ns = (index.facts.now + author.rng.u64(..20)).saturating_sub(5) * 1_000_000;
            let position = Position { sequence: index.facts.position.sequence + 1, stamp_ns };
            applied += usize::from(index.apply(position, &message).is_some());
            check(&mut index, position, &message);
        }
        assert_eq!(applied, 1);
    }
    index
}

#[test]
fn a_node_that_starts_from_any_snapshot_has_the_index_of_one_that_read_the_whole_log() {
    for seed in 0..8 {
        let mut other = Index::default();
        random_log(seed, 300, |index, position, message| {
            other.apply(position, message);
            assert!(picture(&other) == picture(index), "seed {seed}, {position:?}");
            other = reloaded(&other);
        });
    }
}

#[test]
fn an_ending_stands_no_blob_in_use_is_garbage_and_in_the_end_nothing_is_left() {
    let mut answers = HashSet::new();
    for seed in 0..20 {
        let mut endings = HashMap::<u64, Vec<u8>>::new();
        let mut index = random_log(seed, 1000, |index, _, _| {
            for entry in std::mem::take(&mut index.endings) {
                let Some(ended) = entry.ended() else { continue };
                answers.insert(std::mem::discriminant(&ended.answer));
                assert!(endings.insert(entry.place(), encode(&entry)).is_none());
            }
            assert!(index.requests() <= LIMITS.max_requests as usize);
            for entry in index.entries.values() {
                assert!(entry.ended().is_none() || endings[&entry.place()] == encode(entry));
                assert!(entry.blobs().all(|id| index.blob(id).is_some() && !index.facts.garbage.contains_key(&id)));
                assert!(entry.open().is_none_or(|open| !open.callers.is_empty() || entry.loads().count() > 0));
            }
        });
        for id in Vec::from_iter(index.entries.keys().cloned()) {
            index.end(&id, Answer::Cancelled);
        }
        index.apply(Position { sequence: 0, stamp_ns: (index.facts.now + 3_600_000) * 1_000_000 }, &[]);
        let counts = [index.requests(), index.due.len(), index.groups.len(), index.called.len(), index.lanes.len()];
        assert_eq!((counts, [index.bytes, index.result_bytes, index.blob_bytes]), ([0; 5], [0; 3]));
        assert!(index.facts.blobs.is_empty() && index.facts.unnamed.is_empty());
    }
    assert_eq!(answers.len(), 5, "every kind of ending was met");
}

/// The fixture is a log with a digest of the index after each message, and a snapshot of its end.
#[test]
fn a_log_of_format_1_means_what_it_did() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/fleet-log-format-1");
    let digest = |index: &Index| {
        let (facts, mut entries) = index.snapshot();
        entries.sort_by(|a, b| a.request.id.cmp(&b.request.id));
        crc32fast::hash(&encode(&(facts, entries)))
    };
    let fixture = std::fs::read(path).unwrap();
    let (log, snapshot): (Vec<(Position, Vec<u8>, u32)>, Snapshot) = postcard::from_bytes(&fixture).unwrap();
    let mut index = Index::default();
    for (position, message, expected) in log {
        index.apply(position, &message);
        assert_eq!(digest(&index), expected, "{position:?}");
    }
    assert!(index.requests() > 0 && picture(&Index::restore(snapshot)) == picture(&index));
}

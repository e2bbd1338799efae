//! The state of every request, which each node works out for itself from the fleet's log.
//!
//! It has no threads, clock or I/O. The same messages give every node the same index, so the log's order settles each
//! race: two submissions of one ID, a result against a cancellation, two callers who take one result.

mod blobs;
mod log;
mod parcels;
mod requests;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use batchd_core::{Code, Error, State};

use super::format::{
    Answer, BlobId, Ended, Entry, Facts, Id, Lane, Limits, Millis, NodeId, Open, Phase, Piece, Request, Slice, Stage,
};
use crate::{answer::Names, ledger::rules, store::Load};

pub type Snapshot = (Facts, Vec<Arc<Entry>>);

#[derive(Default)]
pub struct Index {
    pub facts: Facts,
    entries: HashMap<Id, Arc<Entry>>,
    /// Deadlines and expiries.
    due: BTreeSet<(Millis, Id)>,
    results: BTreeMap<u64, Id>,
    /// By group and place. What has not ended has the place 0.
    groups: BTreeSet<(Arc<str>, u64, Id)>,
    /// The requests that have callers or a runner.
    called: BTreeSet<Id>,
    /// None is empty.
    pub lanes: BTreeMap<Lane, Backlog>,
    pub bytes: u64,
    pub result_bytes: u64,
    blob_bytes: u64,
    /// Before the batch that is being applied.
    earlier_blob_bytes: u64,
    /// The blobs that may have lost their last use.
    let_go: Vec<BlobId>,
    /// The requests that have ended, or gone without an ending, since the caller last emptied this.
    pub endings: Vec<Arc<Entry>>,
}

#[derive(Default)]
pub struct Backlog {
    pub unfinished: Load,
    /// The part of that which nodes have claimed.
    pub held: Load,
    pub parcels: BTreeSet<(Millis, BlobId)>,
}

impl Index {
    pub fn snapshot(&self) -> Snapshot {
        (self.facts.clone(), self.entries.values().cloned().collect())
    }

    pub fn restore((facts, entries): Snapshot) -> Self {
        let blob_bytes = facts.blobs.values().map(|kept| kept.blob.bytes).sum();
        let mut index = Self { facts, blob_bytes, ..Self::default() };
        entries.into_iter().for_each(|entry| index.insert(entry));
        index
    }

    pub fn entry(&self, id: &str) -> Option<&Arc<Entry>> {
        self.entries.get(id)
    }

    pub fn open(&self, id: &str) -> Option<&Open> {
        self.entries.get(id)?.open()
    }

    pub fn requests(&self) -> usize {
        self.entries.len()
    }

    pub fn results(&self) -> usize {
        self.results.len()
    }

    /// A broker that is full takes no command, not even one that would free room. So the fleet stops well before that.
    pub fn byte_limit(&self, limits: Limits) -> u64 {
        limits.max_bytes.min(self.facts.room.unwrap_or(u64::MAX))
    }

    pub fn next_due(&self) -> Option<Millis> {
        self.due.first().map(|(due, _)| *due)
    }

    pub fn results_after(&self, place: u64, group: Option<&Arc<str>>) -> impl Iterator<Item = &Arc<Entry>> {
        let of_all = group.is_none().then(|| self.results.range(place + 1..).map(|(_, id)| id));
        let of_group = group.map(|group| self.members(group, place + 1).map(|(_, id)| id));
        of_all.into_iter().flatten().chain(of_group.into_iter().flatten()).map(|id| &self.entries[id])
    }

    fn members(&self, group: &Arc<str>, first_place: u64) -> impl Iterator<Item = (u64, &Id)> {
        let members = self.groups.range((group.clone(), first_place, Id::default())..);
        members.take_while(move |(other, ..)| other == group).map(|(_, place, id)| (*place, id))
    }

    /// The nodes that have callers.
    pub fn calling_nodes(&self) -> BTreeSet<NodeId> {
        let open = self.called.iter().filter_map(|id| self.open(id));
        open.flat_map(|open| open.callers.iter().chain(&open.runner)).map(|caller| caller.node).collect()
    }

    /// What is counted or ordered changes here and in `remove`, so an entry changes by going out and in again.
    fn insert(&mut self, entry: Arc<Entry>) {
        let Request { id, group, bytes, .. } = &entry.request;
        self.bytes += bytes;
        self.due.extend(entry.due().map(|due| (due, id.clone())));
        self.groups.extend(group.clone().map(|group| (group, entry.place(), id.clone())));
        match &entry.phase {
            Phase::Ended(ended) => {
                self.result_bytes += bytes;
                self.results.insert(ended.place, id.clone());
            }
            Phase::Open(open) => self.called.extend(open.is_called().then(|| id.clone())),
        }
        entry.blobs().for_each(|blob| self.use_blob(blob));
        entry.loads().for_each(|(id, load)| _ = self.change_parcel(id, |parcel| parcel.load = parcel.load + load));
        self.entries.insert(id.clone(), entry);
    }

    fn remove(&mut self, id: &str) -> Option<Entry> {
        let entry = Arc::unwrap_or_clone(self.entries.remove(id)?);
        let Request { id, group, bytes, .. } = &entry.request;
        self.bytes -= bytes;
        entry.due().map(|due| self.due.remove(&(due, id.clone())));
        group.clone().map(|group| self.groups.remove(&(group, entry.place(), id.clone())));
        match &entry.phase {
            Phase::Ended(ended) => {
                self.result_bytes -= bytes;
                self.results.remove(&ended.place);
            }
            Phase::Open(_) => _ = self.called.remove(id),
        }
        entry.blobs().for_each(|blob| self.let_go_of(blob));
        entry.loads().for_each(|(id, load)| _ = self.change_parcel(id, |parcel| parcel.load = parcel.load - load));
        Some(entry)
    }

    /// For a change to nothing that is counted or ordered. `change` would take time for each piece.
    fn open_mut(&mut self, id: &str) -> Option<&mut Open> {
        if let Phase::Open(open) = &mut Arc::make_mut(self.entries.get_mut(id)?).phase { Some(open) } else { None }
    }

    /// It gives the answers of all the pieces, once there are all.
    fn answer_piece(&mut self, id: &str, parcel: BlobId, answer: Slice) -> Option<Box<[Slice]>> {
        let (_, load) = self.entries.get(id)?.loads().find(|(other, _)| *other == parcel)?;
        self.change_parcel(parcel, |parcel| parcel.load = parcel.load - load);
        self.use_blob(answer.blob);
        let open = self.open_mut(id)?;
        open.pieces.iter_mut().find(|piece| piece.parcel == parcel)?.answer = Some(answer);
        open.has_begun = true;
        open.pieces.iter().map(|piece| piece.answer).collect()
    }

    /// `None` means that it is not open.
    fn change<T>(&mut self, id: &str, change: impl FnOnce(&mut Open) -> T) -> Option<T> {
        self.open(id)?;
        let mut entry = self.remove(id)?;
        let Phase::Open(open) = &mut entry.phase else { unreachable!("it was open just now") };
        let changed = change(open);
        self.insert(entry.into());
        Some(changed)
    }
}

impl Entry {
    pub fn open(&self) -> Option<&Open> {
        if let Phase::Open(open) = &self.phase { Some(open) } else { None }
    }

    pub fn ended(&self) -> Option<&Ended> {
        if let Phase::Ended(ended) = &self.phase { Some(ended) } else { None }
    }

    pub fn names(&self) -> Names {
        let Request { id, model, group, .. } = self.request.clone();
        Names { id, model, group }
    }

    pub fn stage(&self) -> Stage {
        match &self.phase {
            Phase::Open(open) if open.has_begun => Stage::Running,
            Phase::Open(_) => Stage::Queued,
            Phase::Ended(ended) => ended.answer.stage(),
        }
    }

    pub fn place(&self) -> u64 {
        self.ended().map_or(0, |ended| ended.place)
    }

    fn due(&self) -> Option<Millis> {
        match &self.phase {
            Phase::Open(open) => open.deadline,
            Phase::Ended(ended) => Some(ended.expiry),
        }
    }

    fn pieces(&self) -> &[Piece] {
        self.open().map_or(&[], |open| &open.pieces)
    }

    pub fn slices(&self) -> &[Slice] {
        self.ended().map_or(&[], |ended| ended.answer.slices())
    }

    /// A piece keeps its parcel until the whole request has ended, since it may have to run again under another fingerprint.
    fn blobs(&self) -> impl Iterator<Item = BlobId> {
        let answers = self.pieces().iter().filter_map(|piece| piece.answer).chain(self.slices().iter().copied());
        self.pieces().iter().map(|piece| piece.parcel).chain(answers.map(|slice| slice.blob))
    }

    fn loads(&self) -> impl Iterator<Item = (BlobId, Load)> {
        let bytes = self.request.bytes / self.pieces().len().max(1) as u64;
        let unanswered = self.pieces().iter().filter(|piece| piece.answer.is_none());
        unanswered.map(move |&Piece { parcel, items, cost, .. }| (parcel, Load { requests: 1, items, cost, bytes }))
    }
}

impl Open {
    fn is_called(&self) -> bool {
        self.runner.is_some() || !self.callers.is_empty()
    }

    pub fn unanswered_in(&self, parcel: BlobId) -> Option<&Piece> {
        self.pieces.iter().find(|piece| piece.parcel == parcel && piece.answer.is_none())
    }
}

impl Answer {
    fn slices(&self) -> &[Slice] {
        if let Self::Stored(_, slices) = self { slices } else { &[] }
    }

    fn stage(&self) -> Stage {
        match self {
            Self::Stored(stage, _) => *stage,
            _ => Stage::after(self.error().map(|error| error.code)),
        }
    }

    /// Of an ending that the log has decided, and no node has written.
    pub fn error(&self) -> Option<Error> {
        match self {
            Self::Stored(..) => None,
            Self::Cancelled => Some(Error::cancelled()),
            Self::Late => Some(Error::deadline_exceeded()),
            Self::KeptDying => Some(rules::kept_dying()),
            Self::Damaged => Some(rules::damaged("input")),
        }
    }
}

impl Stage {
    pub fn after(code: Option<Code>) -> Self {
        match code {
            None => Self::Succeeded,
            Some(Code::Cancelled) => Self::Cancelled,
            Some(code) if code.retryable() => Self::FailedRetryably,
            Some(_) => Self::Failed,
        }
    }

    fn may_run_again(self) -> bool {
        matches!(self, Self::FailedRetryably | Self::Cancelled)
    }
}

impl From<Stage> for State {
    fn from(stage: Stage) -> Self {
        match stage {
            Stage::Queued => Self::Queued,
            Stage::Running => Self::Running,
            Stage::Succeeded => Self::Succeeded,
            Stage::Failed | Stage::FailedRetryably => Self::Failed,
            Stage::Cancelled => Self::Cancelled,
        }
    }
}

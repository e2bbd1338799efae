//! Which of the data stream's messages are in use, and which may be deleted.

use super::Index;
use crate::ledger::fleet::format::{Blob, BlobId, Kept, Lane, Millis, Outcome, Parcel};

/// A writer has this long between storing a blob and naming it.
const NAMING_TIME: Millis = 10 * 60 * 1000;
/// Far more than all nodes have on their way. A larger gap means that the log is newer than the data stream.
const MOST_UNNAMED: u64 = 100_000;

impl Index {
    pub fn blob(&self, id: BlobId) -> Option<Blob> {
        Some(self.facts.blobs.get(&id)?.blob)
    }

    /// Whether a batch that is yet to come may name it.
    pub fn awaits(&self, id: BlobId) -> bool {
        id > self.facts.last_blob || self.facts.unnamed.contains_key(&id)
    }

    /// It is `false` if any has been given up for lost.
    pub(super) fn name_blobs(&mut self, blobs: Vec<(Blob, Option<Lane>)>) -> bool {
        let (now, mut are_all_named) = (self.facts.now, true);
        for (blob @ Blob { id, .. }, lane) in blobs {
            if !self.awaits(id) {
                are_all_named = false;
                continue;
            }
            let facts = &mut self.facts;
            let skipped = (facts.last_blob + 1).max(id.saturating_sub(MOST_UNNAMED))..id;
            facts.unnamed.extend(skipped.map(|id| (id, now)));
            facts.unnamed.remove(&id);
            facts.last_blob = facts.last_blob.max(id);
            facts.objects.extend(blob.is_object.then_some(id));
            let parcel = lane.map(|lane| Parcel {
                lane,
                queued: now,
                holder: None,
                deaths: 0,
                trial: None,
                load: <_>::default(),
            });
            facts.blobs.insert(id, Kept { blob, parcel, uses: 0 });
            self.blob_bytes += blob.bytes;
            self.let_go.push(id);
        }
        are_all_named
    }

    pub(super) fn use_blob(&mut self, id: BlobId) {
        self.facts.blobs.entry(id).and_modify(|kept| kept.uses += 1);
    }

    pub(super) fn let_go_of(&mut self, id: BlobId) {
        self.facts.blobs.entry(id).and_modify(|kept| kept.uses -= 1);
        self.let_go.push(id);
    }

    pub(super) fn collect_garbage(&mut self) {
        let (now, facts) = (self.facts.now, &mut self.facts);
        for id in self.let_go.drain(..) {
            if let Some(Kept { blob, uses: 0, .. }) = facts.blobs.get(&id) {
                self.blob_bytes -= blob.bytes;
                facts.blobs.remove(&id);
                facts.garbage.insert(id, now);
            }
        }
        while let Some(lost) = facts.unnamed.first_entry().filter(|first| first.get() + NAMING_TIME <= now) {
            facts.garbage.insert(lost.remove_entry().0, now);
        }
    }

    pub(super) fn note_swept(&mut self, blobs: &[BlobId]) -> Outcome {
        for id in blobs {
            self.facts.garbage.remove(id).map(|_| self.facts.objects.remove(id));
        }
        Outcome::Done
    }
}

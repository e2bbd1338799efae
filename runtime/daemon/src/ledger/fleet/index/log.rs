//! From the log's messages to commands, each carried out once.

use super::Index;
use crate::ledger::fleet::format::{Answer, Batch, Command, Frame, Limits, Millis, NodeId, Outcome, Position};

const DAY: Millis = 24 * 60 * 60 * 1000;
/// Requests are taken for a model this long after its last node, so that a fleet can scale to none.
const CARD_LIFE: Millis = 30 * DAY;

impl Index {
    /// It gives the writer of the batch that this message completes. What cannot be read only moves the time on.
    pub fn apply(&mut self, position: Position, message: &[u8]) -> Option<NodeId> {
        self.facts.position = position;
        self.advance_to(position.stamp_ns / 1_000_000);
        let frame = postcard::from_bytes(message).ok();
        let writer = frame.and_then(|frame| self.apply_frame(frame));
        self.collect_garbage();
        writer
    }

    fn advance_to(&mut self, time: Millis) {
        // A new leader's clock may be behind the old one's.
        let now = self.facts.now.max(time);
        if now / DAY > self.facts.now / DAY {
            self.facts.writers.retain(|_, writer| writer.seen + DAY > now);
            self.facts.cards.retain(|_, (_, offered)| *offered + CARD_LIFE > now);
        }
        self.facts.now = now;
        while let Some((_, id)) = self.due.first().filter(|(due, _)| *due <= now).cloned() {
            if self.end(&id, Answer::Late) == Outcome::Missed {
                self.remove(&id);
            }
        }
    }

    fn apply_frame(&mut self, Frame { writer: node, number, offset, is_last, bytes }: Frame) -> Option<NodeId> {
        let writer = self.facts.writers.entry(node).or_default();
        writer.seen = self.facts.now;
        if number <= writer.number || ![0, writer.first_frames.len()].contains(&offset) {
            return None;
        }
        writer.first_frames.truncate(offset);
        writer.first_frames.extend(bytes);
        let whole = is_last.then(|| std::mem::take(&mut writer.first_frames))?;
        let Batch { limits, blobs, commands } = postcard::from_bytes(&whole).ok()?;

        self.earlier_blob_bytes = self.blob_bytes;
        let has_its_blobs = self.name_blobs(blobs);
        let carry_out = |command| if has_its_blobs { self.carry_out(command, node, limits) } else { Outcome::Void };
        let outcomes = commands.into_iter().map(carry_out).collect();
        let writer = self.facts.writers.get_mut(&node)?;
        (writer.number, writer.outcomes) = (number, outcomes);
        Some(node)
    }

    fn carry_out(&mut self, command: Command, writer: NodeId, limits: Limits) -> Outcome {
        let outcome = match command {
            Command::Nothing => Some(Outcome::Done),
            Command::Offer { model, card } => {
                self.facts.cards.insert(model, (card, self.facts.now));
                Some(Outcome::Done)
            }
            Command::Room(bytes) => {
                // What the fleet has stored since an earlier look counts against a later one.
                self.facts.room = self.facts.room.max(Some(bytes));
                Some(Outcome::Done)
            }
            Command::Submit(submissions) => {
                Some(self.submit(submissions, limits).map_or_else(Outcome::Refused, Outcome::Accepted))
            }
            Command::Call { request, timeout, caller } => {
                self.call(request, timeout, caller, limits).unwrap_or_else(|refusal| Some(Outcome::Refused(refusal)))
            }
            Command::TakeOver { id, caller, silent } => self.take_over(&id, caller, &silent),
            Command::Leave { id, caller, why, has_a_run } => self.leave(&id, |other| other == caller, why, has_a_run),
            Command::Claim { parcel, lane, from } => self.claim(parcel, &lane, from, writer),
            Command::Try { parcel, id } => self.begin_trial(parcel, id, writer),
            Command::Mark { ids, has_begun } => Some(self.mark(&ids, has_begun)),
            Command::Finish { id, maker, stage, answer } => self.finish(&id, maker, stage, answer),
            Command::Release { parcel, saw_death } => self.release(parcel, writer, saw_death),
            Command::Damaged(parcel) => Some(self.fail_parcel(parcel)),
            Command::Requeue { parcels, before } => Some(self.requeue(parcels, before)),
            Command::Repin { lane, fingerprint } => Some(self.repin(&lane, fingerprint)),
            Command::Delete(id) => self.delete(&id),
            Command::CancelGroup(group) => Some(self.cancel_group(&group)),
            Command::Take { places, not_after } => (self.facts.now <= not_after).then(|| self.take(places)),
            Command::Forget(node) => Some(self.forget(node)),
            Command::Snapshotted(sequence) => {
                self.facts.snapshotted = self.facts.snapshotted.max(sequence);
                Some(Outcome::Done)
            }
            Command::Swept(blobs) => Some(self.note_swept(&blobs)),
        };
        outcome.unwrap_or(Outcome::Missed)
    }
}

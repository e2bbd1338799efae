//! The commands that open, join, end and forget requests.

use std::{collections::HashMap, sync::Arc};

use super::Index;
use crate::{
    ledger::fleet::format::{
        Answer, Caller, Departure, Ended, Entry, Id, Limits, Maker, Millis, NodeId, Open, Outcome, Phase, Refusal,
        Request, Slice, Stage, Submission,
    },
    prepare::REQUEST_BYTES,
};

impl Index {
    /// Refuses these requests if they conflict, or if those that would run have no room. Each comes with whether it is hopeless.
    fn admit<'a>(&self, requests: impl Iterator<Item = (&'a Request, bool)>, limits: Limits) -> Result<(), Refusal> {
        let (mut digests, mut needed, mut freed, mut new) = (HashMap::new(), 0, 0, 0);
        for (position, (Request { id, digest, bytes, .. }, is_hopeless)) in requests.enumerate() {
            let (earlier, known) = (digests.insert(id, *digest), self.entries.get(id));
            if earlier.or(known.map(|known| known.request.digest)).is_some_and(|known| known != *digest) {
                return Err(Refusal::Conflict(id.clone()));
            }
            if earlier.is_none() && known.is_none_or(|known| known.stage().may_run_again()) {
                if is_hopeless {
                    return Err(Refusal::Hopeless { position });
                }
                (needed, new) = (needed + bytes, new + usize::from(known.is_none()));
                freed += known.map_or(0, |known| known.request.bytes);
            }
        }
        // A blob stays whole for as long as any part of it is wanted.
        let (held, limit) = (self.bytes.max(self.earlier_blob_bytes), self.byte_limit(limits));
        match needed {
            0 => Ok(()),
            _ if needed > limit => Err(Refusal::TooLarge { needed, limit }),
            _ if held - freed + needed > limit => Err(Refusal::Full { held, limit }),
            _ if self.entries.len() + new > limits.max_requests as usize => Err(Refusal::TooMany),
            _ => Ok(()),
        }
    }

    /// Opens the request or joins it, unless it has ended for good. It runs until the latest of its callers' deadlines.
    fn enter(&mut self, request: Request, timeout: Option<Millis>, limits: Limits, join: impl FnOnce(&mut Open)) {
        let deadline = timeout.map(|timeout| self.facts.now.saturating_add(timeout));
        if self.entries.get(&request.id).is_none_or(|known| known.stage().may_run_again()) {
            self.remove(&request.id);
            let mut open = Open { deadline, time_to_live: limits.time_to_live, ..Open::default() };
            join(&mut open);
            return self.insert(Entry { request, phase: Phase::Open(open.into()) }.into());
        }
        self.change(&request.id, |open| {
            open.deadline = open.deadline.zip(deadline).map(|(old, new)| old.max(new));
            join(open);
        });
    }

    pub(super) fn submit(&mut self, submissions: Vec<Submission>, limits: Limits) -> Result<Vec<Stage>, Refusal> {
        self.admit(submissions.iter().map(|submission| (&submission.request, submission.is_hopeless)), limits)?;
        let accept = |Submission { request, timeout, pieces, .. }| {
            let id = request.id.clone();
            self.enter(request, timeout, limits, |open| {
                if open.pieces.is_empty() {
                    open.pieces = pieces;
                }
            });
            self.entries[&id].stage()
        };
        Ok(submissions.into_iter().map(accept).collect())
    }

    pub(super) fn call(
        &mut self,
        request: Request,
        timeout: Option<Millis>,
        caller: Caller,
        limits: Limits,
    ) -> Result<Option<Outcome>, Refusal> {
        self.admit(request.digest.map(|_| (&request, false)).into_iter(), limits)?;
        let id = request.id.clone();
        self.enter(request, timeout, limits, |open| {
            open.callers.extend(Some(caller).filter(|caller| !open.callers.contains(caller)))
        });
        Ok(self.take_over(&id, caller, &[]))
    }

    /// The nodes that run any of it.
    pub fn workers_on(&self, open: &Open) -> impl Iterator<Item = NodeId> {
        let unanswered = open.pieces.iter().filter(|piece| piece.answer.is_none());
        let holders = unanswered.filter_map(|piece| self.parcel(piece.parcel)?.holder);
        holders.chain(open.runner.map(|runner| runner.node))
    }

    /// A request that is still in the queue starts at once, since a backlog may take hours.
    pub(super) fn take_over(&mut self, id: &str, caller: Caller, silent: &[NodeId]) -> Option<Outcome> {
        let is_free = |open: &&Open| self.workers_on(open).all(|node| silent.contains(&node));
        self.open(id).filter(|open| open.callers.contains(&caller)).filter(is_free)?;
        self.change(id, |open| open.runner = Some(caller)).map(|()| Outcome::Granted { is_suspect: false })
    }

    pub(super) fn leave(
        &mut self,
        id: &str,
        leaves: impl Fn(Caller) -> bool,
        why: Departure,
        has_a_run: bool,
    ) -> Option<Outcome> {
        self.open(id).filter(|open| open.callers.iter().chain(&open.runner).any(|&caller| leaves(caller)))?;
        let is_wanted = self.change(id, |open| {
            open.callers.retain(|&caller| !leaves(caller));
            open.runner.take_if(|runner| !has_a_run && leaves(*runner));
            !open.callers.is_empty() || !open.pieces.is_empty()
        })?;
        Some(match why {
            _ if is_wanted => Outcome::Done,
            Departure::Disconnected => self.end(id, Answer::Cancelled),
            Departure::Late => self.end(id, Answer::Late),
            Departure::Alone => {
                let entry = self.remove(id)?;
                self.endings.push(entry.into());
                Outcome::Missed
            }
        })
    }

    pub(super) fn forget(&mut self, node: NodeId) -> Outcome {
        for id in self.called.clone() {
            self.leave(&id, |caller| caller.node == node, Departure::Alone, false);
        }
        Outcome::Done
    }

    pub(super) fn mark(&mut self, ids: &[Id], has_begun: bool) -> Outcome {
        for id in ids {
            self.open_mut(id).into_iter().for_each(|open| open.has_begun = has_begun);
        }
        Outcome::Done
    }

    pub(super) fn finish(&mut self, id: &str, maker: Maker, stage: Stage, answer: Option<Slice>) -> Option<Outcome> {
        let open = self.open(id)?;
        match maker {
            Maker::Caller(caller) if open.runner != Some(caller) && !open.callers.contains(&caller) => return None,
            // What was submitted can wait for a better node.
            Maker::Caller(caller) if stage.may_run_again() && !open.pieces.is_empty() => {
                return self.change(id, |open| open.runner.take_if(|runner| *runner == caller)).map(|_| Outcome::Done);
            }
            Maker::Caller(_) => {}
            Maker::Parcel { id: parcel, checksum, holds } => {
                open.unanswered_in(parcel)?;
                (self.blob(parcel)?.checksum == checksum && self.parcel(parcel)?.lane.holds == holds).then_some(())?;
                if stage == Stage::Succeeded && open.pieces.len() > 1 {
                    let answers = self.answer_piece(id, parcel, answer?);
                    return Some(answers.map_or(Outcome::Done, |answers| self.end(id, Answer::Stored(stage, answers))));
                }
            }
        }
        Some(self.end(id, Answer::Stored(stage, answer.into_iter().collect())))
    }

    /// Only a request that is open can end, so the first ending stands.
    pub(super) fn end(&mut self, id: &str, answer: Answer) -> Outcome {
        let Some(time_to_live) = self.open(id).map(|open| open.time_to_live) else { return Outcome::Missed };
        let mut request = self.remove(id).expect("it was open just now").request;
        request.bytes = REQUEST_BYTES + answer.slices().iter().map(|slice| u64::from(slice.bytes)).sum::<u64>();
        self.facts.last_place += 1;
        let ended = Ended { place: self.facts.last_place, expiry: self.facts.now.saturating_add(time_to_live), answer };
        let entry = Arc::new(Entry { request, phase: Phase::Ended(ended) });
        if entry.request.digest.is_some() {
            self.insert(entry.clone());
        }
        let stage = entry.stage();
        self.endings.push(entry);
        Outcome::Ended(stage)
    }

    pub(super) fn delete(&mut self, id: &str) -> Option<Outcome> {
        match self.end(id, Answer::Cancelled) {
            Outcome::Missed => Some(Outcome::Forgotten(self.remove(id)?.stage())),
            ended => Some(ended),
        }
    }

    pub(super) fn cancel_group(&mut self, group: &Arc<str>) -> Outcome {
        let open = self.members(group, 0).take_while(|(place, _)| *place == 0);
        let open = Vec::from_iter(open.map(|(_, id)| id.clone()));
        open.iter().for_each(|id| _ = self.end(id, Answer::Cancelled));
        Outcome::Count(open.len())
    }

    pub(super) fn take(&mut self, mut places: Vec<u64>) -> Outcome {
        places.retain(|place| self.results.get(place).cloned().and_then(|id| self.remove(&id)).is_some());
        Outcome::Numbers(places)
    }
}

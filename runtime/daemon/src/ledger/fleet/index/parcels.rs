//! The commands about parcels: who holds one, and which request keeps killing its holders.
//!
//! A parcel that is claimed from a holder who never gave it up counts a death. After two, its requests run one at a time,
//! which leaves only the culprit to collect more.

use std::sync::Arc;

use super::Index;
use crate::ledger::{
    fleet::format::{Answer, BlobId, Holds, Id, Lane, Millis, NodeId, Outcome, Parcel, Trial},
    rules::MOST_DEATHS,
};

const DEATHS_TO_SUSPECT: u32 = 2;

impl Index {
    /// While it has work left.
    pub fn parcel(&self, id: BlobId) -> Option<&Parcel> {
        self.facts.blobs.get(&id)?.parcel.as_ref().filter(|parcel| parcel.load.requests > 0)
    }

    /// It keeps the lanes' backlogs in step.
    pub(super) fn change_parcel<T>(&mut self, id: BlobId, change: impl FnOnce(&mut Parcel) -> T) -> Option<T> {
        let parcel = self.facts.blobs.get_mut(&id)?.parcel.as_mut()?;
        let held = |parcel: &Parcel| parcel.holder.map(|_| parcel.load).unwrap_or_default();
        if let Some(backlog) = self.lanes.get_mut(&parcel.lane) {
            (backlog.unfinished, backlog.held) = (backlog.unfinished - parcel.load, backlog.held - held(parcel));
            backlog.parcels.remove(&(parcel.queued, id));
            backlog.parcels.is_empty().then(|| self.lanes.remove(&parcel.lane));
        }
        let changed = change(parcel);
        if parcel.load.requests > 0 {
            let backlog = self.lanes.entry(parcel.lane.clone()).or_default();
            (backlog.unfinished, backlog.held) = (backlog.unfinished + parcel.load, backlog.held + held(parcel));
            backlog.parcels.insert((parcel.queued, id));
        }
        Some(changed)
    }

    /// It says whether the parcel is a suspect.
    fn hand_over(&mut self, id: BlobId, holder: Option<NodeId>, after_a_death: bool) -> Option<bool> {
        let (now, death) = (self.facts.now, u32::from(after_a_death));
        let (is_suspect, culprit) = self.change_parcel(id, |parcel| {
            (parcel.holder, parcel.queued, parcel.deaths) = (holder, now, parcel.deaths + death);
            let culprit = parcel.trial.as_mut().filter(|trial| trial.is_running).and_then(|trial| {
                (trial.is_running, trial.deaths) = (false, trial.deaths + death);
                (DEATHS_TO_SUSPECT + trial.deaths >= MOST_DEATHS).then(|| trial.id.clone())
            });
            (parcel.deaths >= DEATHS_TO_SUSPECT, culprit)
        })?;
        let is_in_it = |culprit: &Id| self.open(culprit).is_some_and(|open| open.unanswered_in(id).is_some());
        culprit.filter(is_in_it).map(|culprit| self.end(&culprit, Answer::KeptDying));
        Some(is_suspect)
    }

    pub(super) fn claim(&mut self, id: BlobId, lane: &Lane, from: Option<NodeId>, to: NodeId) -> Option<Outcome> {
        self.parcel(id).filter(|parcel| parcel.lane == *lane && parcel.holder == from)?;
        Some(Outcome::Granted { is_suspect: self.hand_over(id, Some(to), from.is_some_and(|from| from != to))? })
    }

    pub(super) fn release(&mut self, id: BlobId, holder: NodeId, saw_death: bool) -> Option<Outcome> {
        self.parcel(id).filter(|parcel| parcel.holder == Some(holder))?;
        self.hand_over(id, None, saw_death).map(|_| Outcome::Done)
    }

    pub(super) fn begin_trial(&mut self, parcel: BlobId, id: Id, holder: NodeId) -> Option<Outcome> {
        self.parcel(parcel).filter(|parcel| parcel.holder == Some(holder))?;
        self.change_parcel(parcel, |parcel| {
            let deaths = parcel.trial.take().filter(|trial| trial.id == id).map_or(0, |trial| trial.deaths);
            parcel.trial = Some(Trial { id, deaths, is_running: true });
            Outcome::Done
        })
    }

    /// In order, since that of the entries differs from node to node.
    fn requests_in(&self, is_meant: impl Fn(BlobId) -> bool) -> Vec<Id> {
        let entries = self.entries.iter().filter(|(_, entry)| entry.loads().any(|(parcel, _)| is_meant(parcel)));
        let mut ids = Vec::from_iter(entries.map(|(id, _)| id.clone()));
        ids.sort_unstable();
        ids
    }

    pub(super) fn fail_parcel(&mut self, parcel: BlobId) -> Outcome {
        self.requests_in(|other| other == parcel).iter().for_each(|id| _ = self.end(id, Answer::Damaged));
        Outcome::Done
    }

    pub(super) fn requeue(&mut self, mut parcels: Vec<BlobId>, before: Millis) -> Outcome {
        let now = self.facts.now;
        parcels.retain(|&id| self.parcel(id).is_some_and(|parcel| parcel.queued < before));
        parcels.iter().for_each(|&id| _ = self.change_parcel(id, |parcel| parcel.queued = now));
        Outcome::Numbers(parcels)
    }

    pub(super) fn repin(&mut self, lane: &Lane, fingerprint: Arc<str>) -> Outcome {
        let (now, mut moved) = (self.facts.now, Vec::new());
        for id in self.requests_in(|id| self.parcel(id).is_some_and(|parcel| parcel.lane == *lane)) {
            self.change(&id, |open| {
                open.pieces.iter_mut().for_each(|piece| piece.answer = None);
                moved.extend(open.pieces.iter().map(|piece| piece.parcel));
            });
        }
        let holds = Holds::Pieces { fingerprint };
        for &id in &moved {
            self.change_parcel(id, |parcel| {
                (parcel.lane.holds, parcel.holder, parcel.queued) = (holds.clone(), None, now)
            });
        }
        Outcome::Numbers(moved)
    }
}

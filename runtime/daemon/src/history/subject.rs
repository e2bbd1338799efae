//! How the routes and the ledger report a request's end.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::{Code, Error, Few, ProcessorId, Served};

use super::finished::{Ended, Finished, Place};
use crate::{answer::Names, node::Node, overflow::Detour, prepare::About, value::Output};

/// The request that a record is about.
pub struct Subject {
    pub(super) id: Arc<str>,
    pub(super) model: Arc<str>,
    pub(super) labels: Arc<[String]>,
    pub(super) began: Instant,
}

/// What was done for a request that has its outputs.
pub struct Work {
    pub(super) items: u64,
    processors: Few<ProcessorId>,
    queue_time: Duration,
    batch_time: Duration,
    served_at: Instant,
}

impl Work {
    /// It is to be called before the answer is written.
    pub fn of(Served { outputs, processors, queue_time, batch_time }: &Served<Output>) -> Self {
        let (items, processors) = (outputs.len() as u64, processors.clone());
        Self { items, processors, queue_time: *queue_time, batch_time: *batch_time, served_at: Instant::now() }
    }

    /// In the order of [`super::STAGES`].
    pub(super) fn stages(&self, began: Instant, ended: Instant) -> [Duration; 4] {
        let preparing = (self.served_at - began).saturating_sub(self.queue_time + self.batch_time);
        [preparing, self.queue_time, self.batch_time, ended - self.served_at]
    }
}

impl Subject {
    pub fn of(About { id, model, began, .. }: &About) -> Self {
        Self { id: id.clone(), model: model.name.clone(), labels: model.labels.clone(), began: *began }
    }

    /// For a stored request, whose model may no longer be served.
    pub fn named(node: &Node, Names { id, model, .. }: &Names, began: Instant) -> Self {
        let labels = node.catalog.names.get(&**model).map(|named| named.labels.clone()).unwrap_or_default();
        Self { id: id.clone(), model: model.clone(), labels, began }
    }

    pub fn record(self, node: &Node, work: Result<&Work, &Error>) {
        let state = match work {
            Ok(_) => Ended::Succeeded,
            Err(Error { code: Code::Cancelled, .. }) => Ended::Cancelled,
            Err(_) => Ended::Failed,
        };
        self.record_as(state, node, work);
    }

    pub fn record_refusal(self, node: &Node, error: &Error) {
        self.record_as(Ended::Refused, node, Err(error));
    }

    fn record_as(self, state: Ended, node: &Node, work: Result<&Work, &Error>) {
        let place = |id: ProcessorId| Place::new(id, node.device_of(id));
        let (places, error) = match work {
            Ok(work) => (work.processors.iter().copied().map(place).collect(), None),
            Err(error) => (
                error.processor.map(|id| place(id as ProcessorId)).into_iter().collect(),
                Some(Box::new(Error::in_short(error.code, &error.message))),
            ),
        };
        let finished = Finished { subject: self, state, ended: Instant::now(), places, error };
        node.history.requests.lock().record(finished, work.ok());
    }
}

/// A request that only its caller knows of. If this is dropped, the caller has left, which cancels it.
pub struct OpenCall<'a> {
    node: &'a Node,
    subject: Option<Subject>,
    detour: Option<Arc<Detour>>,
}

impl<'a> OpenCall<'a> {
    pub fn new(node: &'a Node, about: &About) -> Self {
        Self { node, subject: Some(Subject::of(about)), detour: about.detour.clone() }
    }

    pub fn close(mut self, work: Result<&Work, &Error>) {
        let Some(subject) = self.subject.take() else { return };
        match self.detour.as_ref().and_then(|detour| detour.refusal()) {
            Some(refusal) => subject.record_refusal(self.node, refusal),
            None => subject.record(self.node, work),
        }
    }
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        self.subject.take().into_iter().for_each(|subject| subject.record(self.node, Err(&Error::cancelled())));
    }
}

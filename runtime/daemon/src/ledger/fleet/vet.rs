//! The checks that need the model. A node that lacks it asks one that has it, so that every node refuses the same.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use batchd_core::{Code, Error};
use futures_util::{StreamExt, stream};

use super::{
    Fleet,
    blobs::AT_ONCE,
    broker::ANSWER_TIME,
    format::{NodeId, Task, encode},
    pack::Draft,
};
use crate::{answer::to_json, json::parse_object, ledger::Ledger, node::Node, pool::by_size, prepare::Ask};

/// The place of the first body that is refused, and why.
type Verdict = Option<(usize, Error)>;

pub fn vet(node: &Arc<Node>, ask: Ask, model: &str) -> Result<(), Error> {
    Ask { model: Some(model.into()), ..ask }.check(node, Instant::now())?.refuse_what_may_not_be_cut()
}

/// From an item's place in its piece to that in the request.
pub fn shift(error: &mut Error, first_item: usize) {
    error.index.iter_mut().for_each(|index| *index += first_item);
}

impl Fleet {
    /// It gives the position of the first request that is refused. What cannot be checked now fails when it runs.
    pub(super) async fn have_vetted(&self, drafts: &[Draft], vetters: &BTreeMap<Arc<str>, NodeId>) -> Verdict {
        let (most_bytes, mut questions) = (self.broker.most_message_bytes(), Vec::new());
        for (model, &vetter) in vetters {
            let of_model = drafts.iter().enumerate().filter(|(_, draft)| draft.lane.model == *model);
            let (mut bytes, size) = (most_bytes, |task: &Task| task.body.len() + size_of::<u64>());
            for (position, task) in
                of_model.flat_map(|(position, draft)| draft.tasks.iter().map(move |task| (position, task)))
            {
                if size(task) > most_bytes {
                    continue;
                }
                if bytes + size(task) > most_bytes {
                    questions.push((vetter, model, Vec::new()));
                    bytes = 0;
                }
                bytes += size(task);
                questions.last_mut()?.2.push((position, task));
            }
        }
        let questions =
            Vec::from_iter(questions.iter().map(|(vetter, model, tasks)| self.ask_vetter(*vetter, model, tasks)));
        let verdicts: Vec<_> = stream::iter(questions).buffered(AT_ONCE).collect().await;
        verdicts.into_iter().flatten().min_by_key(|(position, _)| *position)
    }

    async fn ask_vetter(&self, vetter: NodeId, model: &str, tasks: &[(usize, &Task)]) -> Verdict {
        let question = encode(&(model, Vec::from_iter(tasks.iter().map(|(_, task)| &task.body))));
        let request = async_nats::Request::new().payload(question.into()).timeout(Some(ANSWER_TIME));
        let answer = self.broker.client.send_request(self.broker.subject(&format!("vet.{vetter}")), request);
        let answer = self.unless_away(answer).await.ok()?.ok()?;
        let (place, mut error) = serde_json::from_slice::<Verdict>(&answer.payload).ok()??;
        let (position, task) = tasks.get(place)?;
        shift(&mut error, task.first_item);
        // A reload may have taken the model from that node.
        (error.code != Code::UnknownModel).then_some((*position, error))
    }

    pub(super) async fn vet_for_others(self: Arc<Self>) -> anyhow::Result<()> {
        let questions = self.broker.client.subscribe(self.broker.subject(&format!("vet.{}", self.id))).await?;
        let answer = |async_nats::Message { payload, reply, .. }| {
            let (node, client) = (self.node(), self.broker.client.clone());
            async move {
                let verdict = by_size(payload.len(), move || -> Verdict {
                    let (model, bodies): (&str, Vec<&str>) = postcard::from_bytes(&payload).ok()?;
                    let refusal = |body| parse_object(body).and_then(|ask| vet(&node, ask, model)).err();
                    bodies.into_iter().enumerate().find_map(|(place, body)| Some((place, refusal(body)?)))
                });
                if let Some(reply) = reply {
                    let _ = client.publish(reply, to_json(&verdict.await).into()).await;
                }
            }
        };
        questions.for_each_concurrent(AT_ONCE, answer).await;
        Ok(())
    }
}

//! What both ledgers do alike: their limits and refusals, and the way from a stored body to a stored answer.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::{Code, Error, Few, ModelId, Plan, by_deadline};
use tokio::sync::SetOnce;

use super::LedgerStatus;
use crate::{
    admission::Demand,
    answer::{Ending, Names, effort},
    budget::Reservation,
    catalog::{Kind, NamedModel},
    history::{Subject, Work},
    json::parse_object,
    node::Node,
    pool::by_size,
    prepare::{About, Admitted, Ask},
    store::MOST_ROW_BYTES,
    value::{Input, Outcome, Output},
};

/// One drain stops after about this many bytes of results.
pub const DRAIN_BYTES: u64 = 32 << 20;
/// One call collects several results by ID only up to this, since its answer is built in memory.
const COLLECT_BYTES: u64 = 256 << 20;
/// A request fails once a daemon or a processor has died this often while it was started.
pub const MOST_DEATHS: u32 = 5;
/// A suspect that has run for this long lets one of another model start beside it.
pub const SUSPECT_HEAD_START: Duration = Duration::from_secs(10);

pub fn queues_of(model: &NamedModel) -> Few<ModelId> {
    match &model.kind {
        Kind::Pipeline(pipeline) => pipeline.steps().iter().filter_map(|step| step.model.id()).collect(),
        _ => model.id().into_iter().collect(),
    }
}

/// The cost that should be started, to fill every batch.
pub fn appetite(node: &Node, model: &NamedModel) -> u64 {
    queues_of(model).into_iter().map(|id| node.runtime.appetite(id)).sum()
}

/// By model that this node lacks, the requests that wait.
pub fn not_served(node: &Node, LedgerStatus { unstarted, .. }: LedgerStatus) -> BTreeMap<String, u64> {
    let waiting = unstarted.into_iter().map(|(model, load)| (model.to_string(), load.requests));
    waiting.filter(|(model, requests)| *requests > 0 && !node.catalog.names.contains_key(model)).collect()
}

pub async fn prepare_stored(
    node: Arc<Node>,
    Names { id, model, .. }: Names,
    body: Arc<str>,
    began: Instant,
) -> Result<(Demand, About, Plan<Input, Output>), Error> {
    by_size(body.len(), move || {
        // Where it named no model, the only one may since have been joined by others.
        let checked =
            Ask { id: Some(id), model: Some(model.to_string()), ..parse_object(&body)? }.check(&node, began)?;
        let demand = checked.demand.clone();
        checked.prepare(&node, None).map(|(about, plan)| (demand, about, plan))
    })
    .await
}

/// An ending to be stored, and what the history is to be told of it.
pub struct Concluded {
    pub ending: Ending,
    pub work: Result<Work, Error>,
}

impl Concluded {
    pub fn failed(names: &Names, error: Error) -> Self {
        Self { ending: names.failed(&error), work: Err(error) }
    }

    pub fn record(&self, node: &Node, names: &Names, began: Instant) {
        Subject::named(node, names, began).record(node, self.work.as_ref());
    }
}

pub async fn conclude(about: About, outcome: Outcome) -> Concluded {
    let (names, work) = (Names::of(&about), outcome.as_ref().map(Work::of).map_err(Error::clone));
    match by_size(effort(outcome.as_ref()), move || Ending::new(&about, &outcome)).await {
        ending if ending.answer.len() > MOST_ROW_BYTES => Concluded::failed(&names, too_large_to_store("answer")),
        ending => Concluded { ending, work },
    }
}

/// It is `false` if the deadline or a shutdown came first.
pub async fn wait_until(closing: &SetOnce<()>, deadline: Option<Instant>, event: impl Future<Output = ()>) -> bool {
    tokio::select! {
        biased;
        _ = closing.wait() => false,
        came = by_deadline(deadline, event) => came.is_some(),
    }
}

/// A caller who has joined a submitted request would otherwise wait for as long as that does.
pub async fn while_it_has_a_processor<F: Future<Output = Result<Ending, Error>>>(
    admitted: Admitted,
    run_or_join: impl FnOnce(Admitted) -> F,
) -> Result<(Ending, Arc<Reservation>), Error> {
    let (demand, reservation, node) =
        (admitted.demand.clone(), admitted.reservation.clone(), admitted.about.node.clone());
    tokio::select! {
        biased;
        ending = run_or_join(admitted) => Ok((ending?, reservation)),
        error = demand.until_it_lacks_a_processor(&node) => Err(error),
    }
}

/// Any result that could be stored can be fetched, if no other is being fetched.
pub fn reserve_for_results(node: &Node, bytes: u64) -> Result<Reservation, Error> {
    node.transfers.reserve(None, bytes.min(node.transfers.limit() / 2))
}

pub fn reserve_for_ids(node: &Node, ids: usize, bytes: u64) -> Result<Reservation, Error> {
    if ids > 1 && bytes > COLLECT_BYTES {
        let message = format!("these requests hold {bytes} bytes; collect at most {COLLECT_BYTES} at a time");
        return Err(Error::new(Code::TooLarge, message));
    }
    reserve_for_results(node, bytes)
}

pub fn past_the_byte_limit(needed: u64, limit: u64) -> Error {
    Error::new(
        Code::TooLarge,
        format!("this needs {needed} bytes, and the store has {limit} in all (max_result_bytes)"),
    )
}

pub fn results_full(held: u64, limit: u64) -> Error {
    Error::new(Code::ResultsFull, format!("stored requests hold {held} of {limit} bytes; take or delete some results"))
}

pub fn too_large_to_store(part: &str) -> Error {
    Error::new(Code::TooLarge, format!("a request's {part} is stored only up to {MOST_ROW_BYTES} bytes"))
}

pub fn damaged(part: &str) -> Error {
    Error::new(Code::StoreDamaged, format!("its {part} was damaged on disk; delete it, and submit it again"))
}

pub fn kept_dying() -> Error {
    let message =
        format!("in each of {MOST_DEATHS} runs of batchd, it or a processor died while this request was running");
    Error::new(Code::ProcessorCrashed, message)
}

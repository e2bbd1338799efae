//! The limits and the refusals that both ledgers have.

use std::{sync::Arc, time::Instant};

use batchd_core::{Code, Error, by_deadline};
use tokio::sync::SetOnce;

use crate::{
    answer::Ending,
    budget::Reservation,
    catalog::{Kind, NamedModel},
    node::Node,
    prepare::Admitted,
    store::MOST_ROW_BYTES,
};

/// One drain stops after about this many bytes of results.
pub const DRAIN_BYTES: u64 = 32 << 20;
/// One call collects several results by ID only up to this, since its answer is built in memory.
const COLLECT_BYTES: u64 = 256 << 20;
/// A request fails once a daemon or a processor has died this often while it was started.
pub const MOST_DEATHS: u32 = 5;

/// The cost that should be started, to fill every batch.
pub fn appetite(node: &Node, model: &NamedModel) -> u64 {
    match &model.kind {
        Kind::Pipeline(pipeline) => pipeline.steps().iter().map(|step| appetite(node, &step.model)).sum(),
        _ => model.id().map_or(0, |id| node.runtime.appetite(id)),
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
    Error::new(Code::TooLarge, format!("this needs {needed} bytes, and max_result_bytes is {limit}"))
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

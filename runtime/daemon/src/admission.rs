//! Refusing work, before any is spent on it, that would wait too long or end too late.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::{
    Code, Error, Few, ModelId, Terms,
    scheduler::{Prospect, no_processor},
};

use crate::{node::Node, overflow::Detour};

/// A cost is estimated before tokenising, so work is called hopeless only if it would take this many times its timeout.
const HOPELESS: u32 = 2;
const LONGEST_RETRY_AFTER_S: u64 = 60;
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// The estimated cost of a request for each model that it needs, and the way by which it may need none.
#[derive(Clone)]
pub struct Demand(pub Few<(ModelId, u64)>, Option<Arc<Detour>>);

fn overloaded(message: String, excess: Duration) -> Error {
    let retry_after_s = Some((excess.as_secs() + 1).min(LONGEST_RETRY_AFTER_S) as u16);
    Error { retry_after_s, ..Error::new(Code::Overloaded, message) }
}

impl Demand {
    pub fn new(costs: Few<(ModelId, u64)>) -> Self {
        Self(costs, None)
    }

    pub fn with_detour(self, detour: Option<Arc<Detour>>) -> Self {
        Self(self.0, detour)
    }

    /// The cost at the model that has most to do.
    pub fn cost(&self) -> u64 {
        self.0.iter().map(|&(_, cost)| cost).max().unwrap_or(1)
    }

    fn lacks_a_processor(&self, node: &Node) -> bool {
        self.0.iter().any(|&(model, _)| node.runtime.has_no_processor(model))
    }

    /// `behind` is the cost of the submissions of its kind that are still in the store.
    pub fn admit(&self, node: &Node, Terms { deadline, patient }: Terms, behind: u64) -> Result<(), Error> {
        if patient && deadline.is_none() {
            return Ok(());
        }
        if !patient && self.lacks_a_processor(node) {
            return Err(no_processor());
        }
        let time_left = deadline.map_or(Duration::MAX, |deadline| deadline - Instant::now());
        if time_left.is_zero() {
            return Err(Error::deadline_exceeded());
        }
        for &(model, cost) in &self.0 {
            let behind = (behind as f64 * cost as f64 / self.cost() as f64) as u64;
            let forecast = node.runtime.forecast(Prospect { model, cost, patient, behind });
            let (alone, starts_in, limit) = (forecast.alone, forecast.starts_in, node.config.max_queue_time);
            let timing = check_timing(alone, forecast.ends_in, time_left);
            if !patient && starts_in > limit && timing.as_ref().err().is_none_or(|late| late.code == Code::Overloaded) {
                let message = format!(
                    "this would wait about {starts_in:.1?}, and max_queue_time is {limit:?}; try again later, or submit it to /v1/requests"
                );
                return Err(overloaded(message, starts_in - limit));
            }
            timing?;
        }
        Ok(())
    }

    pub async fn until_it_lacks_a_processor(&self, node: &Node) -> Error {
        let mut lacked = false;
        loop {
            tokio::time::sleep(LOOK_INTERVAL).await;
            let lacks = self.lacks_a_processor(node) && self.1.as_ref().is_none_or(|detour| !detour.is_away());
            // A request that has only just lost its processor may be about to be forwarded.
            if lacks && (lacked || self.1.is_none()) {
                return no_processor();
            }
            lacked = lacks;
        }
    }
}

/// Refuses work that would take `alone` by itself, and end in `ends_in` with what waits, if that is too late.
pub fn check_timing(alone: Duration, ends_in: Duration, time_left: Duration) -> Result<(), Error> {
    if alone / HOPELESS > time_left {
        let message = format!("this would take about {alone:.1?}, which is past its timeout");
        return Err(Error::new(Code::DeadlineExceeded, message));
    }
    match (ends_in - alone + alone / HOPELESS).checked_sub(time_left).filter(|excess| !excess.is_zero()) {
        Some(excess) => {
            let message =
                format!("with the work that waits, this would take about {ends_in:.1?}, which is past its timeout");
            Err(overloaded(message, excess))
        }
        None => Ok(()),
    }
}

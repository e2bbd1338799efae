//! What the log must be told though no caller asks. One node does most of it, and each chore is safe when several do.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};

use super::{
    Fleet,
    format::{Command, Holds, Millis, Outcome},
    roster::{BEAT, Offer},
};

/// What falls due within this goes in one batch.
const EXPIRY_GRAIN: Duration = Duration::from_millis(10);
const OFFER_INTERVAL: Duration = Duration::from_hours(1);

impl Fleet {
    pub(super) fn is_keeper(&self) -> bool {
        self.roster.lock().keeper() == Some(self.id)
    }

    /// Deadlines and expiries take effect with the next batch, so one is written when they are due.
    pub(super) async fn keep_time(self: Arc<Self>) {
        let mut applied = self.applied.subscribe();
        loop {
            let due = self.index.lock().next_due().unwrap_or(Millis::MAX);
            let is_first = self.roster.lock().keeper().is_none_or(|keeper| keeper == self.id);
            let due = due.saturating_add(if is_first { 0 } else { BEAT.as_millis() as Millis / 4 });
            match due.checked_sub(self.now()).filter(|&left| left > 0) {
                Some(left) => _ = timeout(BEAT.min(Duration::from_millis(left)), applied.changed()).await,
                None => _ = self.commit(Command::Nothing).await,
            }
            sleep(EXPIRY_GRAIN).await;
        }
    }

    /// Tells the log of this node's models, so that the fleet knows them when no node is up.
    pub(super) async fn renew_offers(self: Arc<Self>) {
        let mut offered = BTreeMap::<Arc<str>, (Offer, Instant)>::new();
        loop {
            for (model, offer) in self.offers() {
                let is_current = |(Offer { card, .. }, at): &(Offer, Instant)| {
                    // What a function can do is learnt as it runs.
                    let is_near = |old: f64, new: f64| (old - new).abs() <= old / 4.0;
                    let is_alike = is_near(card.appetite as f64, offer.card.appetite as f64)
                        && is_near(card.rate.unwrap_or(0.0), offer.card.rate.unwrap_or(0.0));
                    card.fingerprint == offer.card.fingerprint
                        && (is_alike || at.elapsed() < 3 * BEAT)
                        && at.elapsed() < OFFER_INTERVAL
                };
                let is_known = self.index.lock().facts.cards.contains_key(&model);
                if !is_known || (offer.has_a_processor && !offered.get(&model).is_some_and(is_current)) {
                    self.commit(Command::Offer { model: model.clone(), card: offer.card.clone() }).await;
                    offered.insert(model, (offer, Instant::now()));
                }
            }
            sleep(BEAT).await;
        }
    }

    pub(super) async fn keep_house(self: Arc<Self>) {
        loop {
            sleep(BEAT).await;
            self.watches.lock().retain(|_, watch| Arc::strong_count(watch) > 1);
            if self.is_keeper() {
                self.forget_silent_callers().await;
                self.repin_orphaned_pieces().await;
            }
        }
    }

    async fn forget_silent_callers(self: &Arc<Self>) {
        let nodes = self.index.lock().calling_nodes();
        for node in nodes.into_iter().filter(|&node| self.roster.lock().is_silent(node)) {
            self.commit(Command::Forget(node)).await;
        }
    }

    /// A request is served by one version of its model. Once no node has that, it starts again on another.
    async fn repin_orphaned_pieces(self: &Arc<Self>) {
        let lanes = Vec::from_iter(
            self.index.lock().lanes.iter().map(|(lane, backlog)| (lane.clone(), backlog.parcels.last().copied())),
        );
        for (lane, newest) in lanes.into_iter().filter(|(lane, _)| matches!(lane.holds, Holds::Pieces { .. })) {
            let served = Vec::from_iter(
                self.roster.lock().working_offers(&lane.model).map(|(_, offer)| offer.card.fingerprint.clone()),
            );
            // A node that has just reloaded may not have been heard yet.
            let is_settled = newest.is_some_and(|(queued, _)| queued + 2 * (BEAT.as_millis() as Millis) < self.now());
            if let Some(fingerprint) =
                served.first().filter(|_| is_settled && !served.iter().any(|own| lane.holds.suits(own)))
                && let Outcome::Numbers(parcels) =
                    self.commit(Command::Repin { lane: lane.clone(), fingerprint: fingerprint.clone() }).await
            {
                tracing::info!(model = &*lane.model, pieces = parcels.len(), "requests start again on another version");
                self.issue_tickets(parcels);
            }
        }
    }
}

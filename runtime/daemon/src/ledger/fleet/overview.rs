//! The fleet's part of the status.

use std::{collections::BTreeMap, sync::Arc};

use super::{Fleet, format::Card};
use crate::{
    ledger::LedgerStatus,
    status::{FleetNode, FleetQueue, FleetStatus},
    store::Load,
};

impl Fleet {
    pub(super) fn ledger_status(&self) -> LedgerStatus {
        let (mut unstarted, index) = (BTreeMap::<Arc<str>, Load>::new(), self.index.lock());
        for (lane, backlog) in &index.lanes {
            let load = unstarted.entry(lane.model.clone()).or_default();
            *load = *load + (backlog.unfinished - backlog.held);
        }
        let (results, requests, bytes) = (index.results() as u64, index.requests() as u64, index.bytes);
        drop(index);
        let roster = self.roster.lock();
        let share = |model: &Arc<str>| {
            let rates = || roster.working_offers(model).filter_map(|(id, offer)| Some((id, offer.card.rate?)));
            let (_, own) = rates().find(|(id, _)| *id == self.id)?;
            Some((model.clone(), own / rates().map(|(_, rate)| rate).sum::<f64>()))
        };
        LedgerStatus {
            shares: unstarted.keys().filter_map(share).collect(),
            unstarted,
            unfinished: requests - results,
            results,
            bytes,
            folder: None,
            fault: self.link.borrow().fault().map(|fault| fault.message),
        }
    }

    pub(super) fn overview(&self) -> FleetStatus {
        let mut models = BTreeMap::<Arc<str>, (Option<Card>, Load)>::new();
        {
            let index = self.index.lock();
            models.extend(
                index
                    .facts
                    .cards
                    .iter()
                    .map(|(model, (card, _))| (model.clone(), (Some(card.clone()), Load::default()))),
            );
            for (lane, backlog) in &index.lanes {
                let (_, load) = models.entry(lane.model.clone()).or_default();
                *load = *load + backlog.unfinished;
            }
        }
        let max_bytes = self.index.lock().byte_limit(self.limits);
        let roster = self.roster.lock();
        roster.models().for_each(|model| _ = models.entry(model.clone()).or_default());
        let queue = |(model, (remembered, load)): (Arc<str>, (Option<Card>, Load))| {
            let rates = Vec::from_iter(roster.working_offers(&model).filter_map(|(_, offer)| offer.card.rate));
            let of_all = rates.iter().copied().reduce(|sum, rate| sum + rate);
            let of_one = of_all.map(|rate| rate / rates.len() as f64).or(remembered.and_then(|card| card.rate));
            let seconds =
                |rate: Option<f64>| rate.map(|rate| load.cost as f64 / rate).or((load.items == 0).then_some(0.0));
            let nodes = roster.working_offers(&model).count();
            FleetQueue {
                model,
                nodes,
                items_unfinished: load.items,
                backlog_s: seconds(of_all),
                work_s: seconds(of_one),
            }
        };
        let nodes = roster.shown().filter_map(|(id, beat)| {
            Some(FleetNode { name: beat.name.clone(), is_this_node: id == self.id, status: beat.status.clone()? })
        });
        let mut nodes = Vec::from_iter(nodes);
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        FleetStatus {
            name: self.broker.bucket().into(),
            node: self.name.clone(),
            replicas: self.broker.streams().ok().map(|streams| streams.log.cached_info().config.num_replicas),
            max_bytes,
            queues: models.into_iter().map(queue).collect(),
            nodes,
        }
    }
}

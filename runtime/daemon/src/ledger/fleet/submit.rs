//! Accepting requests, with or without their model, and cutting the large ones into pieces.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::{Code, Error, scheduler::size_class};
use serde_json::value::RawValue;

use super::{
    Fleet,
    format::{Card, Digest, Holds, Lane, Millis, NodeId, Outcome, Piece, Refusal, Request, Submission, Task},
    pack::{Draft, MOST_PARCELS},
    roster::Offer,
    scribe::Order,
    vet::vet,
};
use crate::{
    admission::check_timing,
    items::read_values,
    json::parse_object,
    ledger::Ledger,
    ledger::{Receipts, Submitted, in_request, rules},
    node::Node,
    prepare::{Ask, REQUEST_BYTES, new_id},
    store::MOST_ROW_BYTES,
};

/// A node holds about this many parcels, so it has the next in hand while one runs.
const PARCELS_TO_AN_APPETITE: u64 = 4;
/// A piece's input and its answer each fit a message, as a rule.
const PIECE_BYTES: u64 = 512 << 10;
const BYTES_A_TOKEN: u64 = 5;

/// What the fleet has for one model.
struct Supply {
    /// It has the fingerprint that this call's pieces are for.
    card: Card,
    parcel_cost: u64,
    /// A node that can check requests, if this one cannot.
    vetter: Option<NodeId>,
    /// Of all nodes together, if each knows its own.
    top_rate: Option<f64>,
}

/// Requests that are valid as far as this node can tell.
pub struct Checked {
    drafts: Vec<Draft>,
    /// By position, why a request could not be done in time.
    refusals: BTreeMap<usize, Error>,
    vetters: BTreeMap<Arc<str>, NodeId>,
    is_array: bool,
}

struct Checker<'a> {
    fleet: &'a Fleet,
    node: Arc<Node>,
    received: Instant,
    only_model: Option<Arc<str>>,
    supplies: BTreeMap<Arc<str>, Supply>,
}

pub fn shortened(digest: [u8; 32]) -> Digest {
    *digest.first_chunk().expect("it is longer")
}

pub fn time_left(deadline: Option<Instant>) -> Option<Millis> {
    deadline
        .map(|deadline| (deadline - Instant::now()).as_nanos().div_ceil(1_000_000).try_into().unwrap_or(Millis::MAX))
}

impl Fleet {
    pub(super) fn check(&self, submitted: &Submitted) -> Result<Checked, Error> {
        self.link.borrow().fault().map_or(Ok(()), Err)?;
        let node = self.node();
        let mut checker =
            Checker { fleet: self, node, received: submitted.received, only_model: None, supplies: BTreeMap::new() };
        let (drafts, refusals): (_, Vec<_>) = submitted.check_each(|body| checker.check(body))?.into_iter().unzip();
        Ok(Checked {
            drafts,
            refusals: refusals
                .into_iter()
                .enumerate()
                .filter_map(|(position, error)| Some((position, error?)))
                .collect(),
            vetters: checker.supplies.into_iter().filter_map(|(model, supply)| Some((model, supply.vetter?))).collect(),
            is_array: submitted.is_array,
        })
    }

    pub(super) async fn accept(
        &self,
        Checked { drafts, mut refusals, vetters, is_array }: Checked,
    ) -> Result<Receipts, Error> {
        if let Some((position, error)) = self.have_vetted(&drafts, &vetters).await {
            return Err(in_request(is_array, position)(error));
        }
        let ids = Vec::from_iter(drafts.iter().map(|draft| draft.submission.request.id.clone()));
        match self.ask(Order::Submit(drafts)).await? {
            Outcome::Accepted(stages) => Ok(ids.into_iter().zip(stages.into_iter().map(Into::into)).collect()),
            Outcome::Refused(refusal) => Err(self.refusal(refusal, |position| refusals.remove(&position))),
            other => unreachable!("a submission is not {other:?}"),
        }
    }

    pub(super) fn refusal(&self, refusal: Refusal, why_hopeless: impl FnOnce(usize) -> Option<Error>) -> Error {
        match refusal {
            Refusal::Conflict(id) => Error::conflict(&id),
            Refusal::Hopeless { position } => why_hopeless(position).unwrap_or_else(Error::deadline_exceeded),
            Refusal::TooLarge { needed, limit } => rules::past_the_byte_limit(needed, limit),
            Refusal::Full { held, limit } => rules::results_full(held, limit),
            Refusal::TooMany => {
                let most = self.limits.max_requests;
                let message =
                    format!("the fleet holds at most {most} requests (max_requests); take or delete some results");
                Error::new(Code::ResultsFull, message)
            }
        }
    }
}

impl Checker<'_> {
    /// Those that some node serves, or with none, those that the fleet remembers.
    fn models(&self) -> BTreeSet<Arc<str>> {
        let own = self.node.catalog.names.values().map(|named| named.name.clone());
        let served = BTreeSet::from_iter(self.fleet.roster.lock().models().cloned().chain(own));
        if served.is_empty() { self.fleet.index.lock().facts.cards.keys().cloned().collect() } else { served }
    }

    fn model(&mut self, name: Option<&str>) -> Result<Arc<str>, Error> {
        let name = match (name, &self.only_model) {
            (Some(name), _) => name.into(),
            (None, Some(only)) => only.clone(),
            (None, None) => match &Vec::from_iter(self.models())[..] {
                [only] => self.only_model.insert(only.clone()).clone(),
                [] => return Err(Error::new(Code::UnknownModel, "no node has brought a model to this fleet yet")),
                several => {
                    let message = format!("`model` is needed, since several are served in the fleet: {several:?}");
                    return Err(Error::new(Code::InvalidRequest, message));
                }
            },
        };
        if !self.supplies.contains_key(&name) {
            let supply = self.supply(&name).ok_or_else(|| {
                let served = Vec::from_iter(self.models());
                Error::new(
                    Code::UnknownModel,
                    format!("no model is named {name:.200?}; served in the fleet: {served:?}"),
                )
            })?;
            self.supplies.insert(name.clone(), supply);
        }
        Ok(name)
    }

    fn supply(&self, model: &str) -> Option<Supply> {
        let (fleet, own) = (self.fleet, self.node.catalog.names.get(model));
        let others = |offer: &(NodeId, _)| offer.0 != fleet.id;
        let mut offers =
            Vec::from_iter(fleet.roster.lock().offers(model).filter(others).map(|(id, offer)| (id, offer.clone())));
        offers.extend(own.and_then(|named| Some((fleet.id, Offer::new(&self.node, named)?))));
        fastrand::shuffle(&mut offers);
        offers.sort_by_key(|(_, offer)| !offer.has_a_processor);

        let working = || offers.iter().map(|(_, offer)| offer).filter(|offer| offer.has_a_processor);
        let remembered = || Some(fleet.index.lock().facts.cards.get(model)?.0.clone());
        let card = offers.first().map(|(_, offer)| offer.card.clone()).or_else(remembered)?;
        let least_appetite = working().map(|offer| offer.card.appetite).filter(|&appetite| appetite > 0).min();
        Some(Supply {
            parcel_cost: (least_appetite.unwrap_or(card.appetite) / PARCELS_TO_AN_APPETITE).max(1),
            card,
            vetter: offers.first().map(|(id, _)| *id).filter(|_| own.is_none()),
            top_rate: working().map(|offer| offer.top_rate).sum::<Option<f64>>().filter(|&rate| rate > 0.0),
        })
    }

    fn check(&mut self, body: &str) -> Result<(Draft, Option<Error>), Error> {
        let ask: Ask = parse_object(body)?;
        ask.check_names()?;
        let (model, items) = (self.model(ask.model.as_deref())?, read_values(ask.input.as_json()?)?);
        let (id, group, digest) =
            (ask.id.clone().unwrap_or_else(new_id), ask.group.clone(), ask.digest_in_fleet(&model, &items));
        let deadline = ask.timeout(&self.node).and_then(|timeout| self.received.checked_add(timeout));
        if self.node.catalog.names.contains_key(&*model) {
            vet(&self.node, Ask { id: Some(id.clone()), ..ask }, &model)?;
        }
        let supply @ Supply { card, parcel_cost, .. } = &self.supplies[&model];
        // One huge output must not make a request look too large ever to fit.
        let output_bytes = (items.len() as u64 * card.output_bytes).min(if card.is_built_in {
            u64::MAX
        } else {
            self.node.most_estimated_bytes
        });
        if body.len() > MOST_ROW_BYTES {
            return Err(rules::too_large_to_store("input"));
        }

        let cuts = cut(&items, card, *parcel_cost);
        let (cost, is_whole) = (cuts.iter().map(|(_, cost)| cost).sum(), cuts.len() == 1);
        let holds = match is_whole {
            true => Holds::Requests { size_class: size_class(cost) },
            false => Holds::Pieces { fingerprint: card.fingerprint.clone() },
        };
        let bodies: Vec<Arc<str>> = if is_whole { vec![body.into()] } else { bodies_of_pieces(body, &items, &cuts)? };
        bodies.iter().try_for_each(|body| self.node.pending.check_size(body.len() as u64))?;
        let task = |((items, _), body): (&(Range<usize>, _), _)| Task { id: id.clone(), first_item: items.start, body };
        let piece = |(items, cost): &(Range<usize>, u64)| Piece {
            parcel: 0,
            items: items.len() as u64,
            cost: *cost,
            answer: None,
        };
        let (tasks, pieces) = (cuts.iter().zip(bodies).map(task).collect(), cuts.iter().map(piece).collect());

        let (lane, bytes) = (Lane { model: model.clone(), holds }, REQUEST_BYTES + body.len() as u64 + output_bytes);
        let refusal =
            deadline.and_then(|deadline| self.refuse_late_work(supply, &lane, cost, deadline - Instant::now()));
        let request = Request { id, model, group, digest: Some(shortened(digest)), bytes };
        let submission = Submission { request, timeout: time_left(deadline), is_hopeless: refusal.is_some(), pieces };
        Ok((Draft { submission, lane, tasks, parcel_cost: *parcel_cost }, refusal))
    }

    fn refuse_late_work(&self, supply: &Supply, lane: &Lane, cost: u64, time_left: Duration) -> Option<Error> {
        if time_left.is_zero() {
            return Some(Error::deadline_exceeded());
        }
        let ahead =
            self.fleet.index.lock().lanes.get(lane).map_or(0, |backlog| (backlog.unfinished - backlog.held).cost);
        let time_for = |cost: u64| Duration::try_from_secs_f64(cost as f64 / supply.top_rate?).ok();
        check_timing(time_for(cost)?, time_for(ahead + cost)?, time_left).err()
    }
}

/// The items and the likely cost of each piece. A request is left whole unless it is worth two parcels.
fn cut(items: &[&RawValue], card: &Card, parcel_cost: u64) -> Vec<(Range<usize>, u64)> {
    let size = |item: &&RawValue| {
        let bytes = item.get().len() as u64;
        ((card.least_cost + bytes / BYTES_A_TOKEN).min(card.most_cost), bytes.max(card.output_bytes))
    };
    let (cost, bytes) = items.iter().map(size).fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1));
    if cost < 2 * parcel_cost && bytes < 2 * PIECE_BYTES {
        return vec![(0..items.len(), cost)];
    }
    let (most_cost, most_bytes) = (parcel_cost.max(cost / MOST_PARCELS), PIECE_BYTES.max(bytes / MOST_PARCELS));
    let (mut cuts, mut last_bytes) = (Vec::<(Range<usize>, u64)>::new(), 0);
    for (place, (cost, bytes)) in items.iter().map(size).enumerate() {
        match cuts.last_mut().filter(|last| last.1 + cost <= most_cost && last_bytes + bytes <= most_bytes) {
            Some(last) => (last.0.end, last.1, last_bytes) = (place + 1, last.1 + cost, last_bytes + bytes),
            None => {
                cuts.push((place..place + 1, cost));
                last_bytes = bytes;
            }
        }
    }
    cuts
}

/// Each is the request, with some of its items.
fn bodies_of_pieces(body: &str, items: &[&RawValue], cuts: &[(Range<usize>, u64)]) -> Result<Vec<Arc<str>>, Error> {
    #[derive(serde::Serialize)]
    struct Body<'a> {
        #[serde(flatten)]
        fields: &'a BTreeMap<String, &'a RawValue>,
        input: &'a [&'a RawValue],
    }
    let mut fields: BTreeMap<String, &RawValue> = parse_object(body)?;
    fields.remove("input");
    let write = |(piece, _): &(Range<usize>, u64)| {
        serde_json::to_string(&Body { fields: &fields, input: &items[piece.clone()] })
    };
    Ok(cuts.iter().map(|cut| write(cut).expect("it is JSON already").into()).collect())
}

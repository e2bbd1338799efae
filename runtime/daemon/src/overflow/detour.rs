//! One request's way to its model's far side: in place of a refusal, or once its own run has lost its device.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use batchd_core::{Code, Error, Few, Plan, Run, Served, by_deadline, scheduler::no_processor};

use super::{
    Dialect, FarSide, Fate, Fault, Reply, batchd,
    cargo::Cargo,
    openai,
    slot::{Away, Slot},
};
use crate::{
    budget::Reservation,
    catalog::{Kind, NamedModel},
    intake::{Options, Tally},
    node::Node,
    pool::by_size,
    prepare::{About, Work},
    value::{Input, Outcome, Output},
};

/// A double on an indented line of its own, as OpenAI writes it, or a score with a short label.
const MOST_NUMBER_BYTES: u64 = 48;

pub struct Detour {
    pub(super) far_side: Arc<FarSide>,
    pub(super) model: Arc<NamedModel>,
    pub(super) options: Options,
    pub(super) partial: bool,
    node: Arc<Node>,
    id: Arc<str>,
    tally: Arc<Tally>,
    deadline: Option<Instant>,
    /// It is set once the far side has given the outputs.
    served: OnceLock<Away>,
    refusal: OnceLock<Error>,
}

/// A request that is ready to be sent.
struct Parcel {
    cargo: Arc<Cargo>,
    cargo_bytes: u64,
    body: Vec<u8>,
    /// For a far side whose answer does not count them.
    tokens: u64,
}

fn is_for_overflow(error: &Error) -> bool {
    match error.code {
        Code::Overloaded | Code::DeviceMemoryFull => true,
        // A pipeline puts its step's name first.
        Code::Unavailable => error.message.ends_with(&no_processor().message),
        _ => false,
    }
}

impl Detour {
    /// `None` for a model with no overflow.
    pub fn new(about: &About, options: &Options, deadline: Option<Instant>) -> Option<Arc<Self>> {
        Some(Arc::new(Self {
            far_side: about.model.overflow.clone()?,
            model: about.model.clone(),
            options: options.clone(),
            partial: about.partial,
            node: about.node.clone(),
            id: about.id.clone(),
            tally: about.tally.clone(),
            deadline,
            served: OnceLock::new(),
            refusal: OnceLock::new(),
        }))
    }

    /// The far side, if the outputs are its.
    pub fn served_by(&self) -> Option<&str> {
        self.served.get().map(|_| &*self.far_side.origin)
    }

    /// The refusal that the far side was to spare the caller, if it stands after all.
    pub fn refusal(&self) -> Option<&Error> {
        self.refusal.get()
    }

    /// Whether the run of this ID needs no processor here. It may be another caller's.
    pub fn is_away(&self) -> bool {
        self.far_side.away.lock().contains(&self.id)
    }

    /// A plan that forwards a refused request, or else the refusal. The request would have taken `bytes` here.
    pub fn in_place_of(
        self: Arc<Self>,
        refusal: Error,
        work: &Work,
        bytes: u64,
    ) -> Result<(Plan<Input, Output>, Reservation), Error> {
        if !is_for_overflow(&refusal) {
            return Err(refusal);
        }
        let cargo_bytes = Cargo::bytes_of(work);
        let pack = || {
            // The items are held as a copy and as a body.
            let reservation = self.find_room(bytes + 2 * cargo_bytes)?;
            let cargo = Arc::new(Cargo::copy_of(work));
            Some((self.pack(cargo, cargo_bytes)?, reservation))
        };
        let Some((parcel, reservation)) = pack() else { return Err(refusal) };
        let forward = move |run| async move {
            let outcome = self.forward(parcel, Away::new(&self.far_side, &self.id), run).await;
            outcome.unwrap_or_else(|| Err(self.refusal.get_or_init(|| refusal).clone()))
        };
        Ok((Plan::Steps(Box::new(|run| Box::pin(forward(run)))), reservation))
    }

    /// For an admitted request: the plan that `plan` makes, and forwarding if that ends for lack of a device.
    pub fn behind(
        self: Arc<Self>,
        work: Work,
        plan: impl FnOnce(Work) -> Result<Plan<Input, Output>, Error>,
    ) -> Result<Plan<Input, Output>, Error> {
        let Ok(reservation) = self.node.pending.reserve(self.model.id(), Cargo::bytes_of(&work)) else {
            return plan(work);
        };
        let (cargo, plan) = (Arc::new(Cargo::copy_of(&work)), plan(work)?);
        Ok(Plan::Steps(Box::new(move |run| {
            let (running, began) = (plan.start(&self.node.runtime, run.clone()), Instant::now());
            Box::pin(async move {
                match running.await {
                    Err(error) if is_for_overflow(&error) && !run.terms().patient => {
                        let outcome = self.rescue(cargo, reservation.bytes(), run).await.unwrap_or(Err(error));
                        let queue_time = |served: &Served<_>| began.elapsed().saturating_sub(served.batch_time);
                        outcome.map(|served| Served { queue_time: queue_time(&served), ..served })
                    }
                    outcome => outcome,
                }
            })
        })))
    }

    async fn rescue(self: Arc<Self>, cargo: Arc<Cargo>, cargo_bytes: u64, run: Arc<Run>) -> Option<Outcome> {
        let (away, this) = (Away::new(&self.far_side, &self.id), self.clone());
        let _for_the_body = self.find_room(cargo_bytes)?;
        let parcel = by_size(cargo_bytes as usize, move || this.pack(cargo, cargo_bytes)).await?;
        self.forward(parcel, away, run).await
    }

    pub(super) fn count(&self, fate: Fate) {
        self.node.history.count_overflow(&self.model.name, fate);
    }

    /// It keeps no slot, since a request that joins another is never sent.
    fn find_room(self: &Arc<Self>, bytes: u64) -> Option<Reservation> {
        let reserve = || self.node.transfers.reserve(self.model.id(), bytes).map_err(|_| Fate::Full);
        Slot::take(self).and_then(|_| reserve()).inspect_err(|&fate| self.count(fate)).ok()
    }

    fn pack(&self, cargo: Arc<Cargo>, cargo_bytes: u64) -> Option<Parcel> {
        let timeout = self.far_side.timeout;
        let time_left = self.deadline.map_or(timeout, |deadline| timeout.min(deadline - Instant::now()));
        let written = match self.far_side.dialect {
            Dialect::Batchd => batchd::write(self, &cargo, time_left).map(|body| (body, 0)),
            Dialect::OpenAi => openai::write(self, &cargo),
        };
        if written.is_none() {
            self.count(Fate::Unsuitable);
        }
        written.map(|(body, tokens)| Parcel { cargo, cargo_bytes, body, tokens })
    }

    /// `None` if the far side gives no outputs, and the refusal stands.
    async fn forward(self: &Arc<Self>, parcel: Parcel, away: Away, run: Arc<Run>) -> Option<Outcome> {
        let (Parcel { cargo, cargo_bytes, body, tokens }, began) = (parcel, Instant::now());
        let exchange = async {
            let mut slot = Slot::take(self).inspect_err(|&fate| self.count(fate)).ok()?;
            slot.open();
            let reply = self.exchange(body, cargo.clone(), tokens).await;
            slot.close(reply.as_ref().err());
            reply.ok()
        };
        let reply = tokio::select! {
        biased;
        error = until_over(&run) => return Some(Err(error)),
        _ = self.node.stopped.wait() => return Some(Err(Error::stopping())),
        reply = exchange => reply,
        };
        match reply {
            Some(Reply { outputs, tokens, truncated }) => {
                self.tally.set(tokens, truncated);
                let _ = self.served.set(away);
                let (queue_time, batch_time) = (Duration::ZERO, began.elapsed());
                Some(Ok(Served { outputs, processors: Few::new(), queue_time, batch_time }))
            }
            // A submission has joined it, and was promised its turn.
            None if run.terms().patient => {
                drop(away);
                Some(self.run_here(cargo, cargo_bytes, run).await)
            }
            None => is_late(&run).then(|| Err(Error::deadline_exceeded())),
        }
    }

    async fn exchange(self: &Arc<Self>, body: Vec<u8>, cargo: Arc<Cargo>, tokens: u64) -> Result<Reply, Fault> {
        let dimensions = |named: &NamedModel| named.built_in().map_or(0, |model| model.network.dimensions);
        let numbers = cargo.count()
            * match &self.model.kind {
                Kind::Pipeline(pipeline) => pipeline.steps().iter().map(|step| dimensions(&step.model)).sum(),
                _ => dimensions(&self.model),
            };
        let most_bytes = self.node.config.max_body_bytes.0.saturating_add(numbers as u64 * MOST_NUMBER_BYTES);
        let (received, this) = (self.far_side.post(body, most_bytes, &self.node.transfers).await?, self.clone());
        by_size(received.bytes().len(), move || match this.far_side.dialect {
            Dialect::Batchd => batchd::read(&this, &cargo, received.bytes()),
            Dialect::OpenAi => openai::read(&this, cargo.count(), tokens, received.bytes()),
        })
        .await
    }

    async fn run_here(self: &Arc<Self>, cargo: Arc<Cargo>, cargo_bytes: u64, run: Arc<Run>) -> Outcome {
        let this = self.clone();
        self.tally.set(0, 0);
        let plan = move || cargo.as_work().into_plan(&this.node, &this.id, this.partial, &this.tally, None);
        by_size(cargo_bytes as usize, plan).await?.start(&self.node.runtime, run).await
    }
}

fn is_late(run: &Run) -> bool {
    run.terms().deadline.is_some_and(|deadline| deadline <= Instant::now())
}

/// Until the request is cancelled or late. A caller who joins it may put its deadline off.
async fn until_over(run: &Run) -> Error {
    while !is_late(run) {
        if let Some(error) = by_deadline(run.terms().deadline, run.until_ended()).await {
            return error;
        }
    }
    Error::deadline_exceeded()
}

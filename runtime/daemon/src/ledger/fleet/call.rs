//! A caller who waits, under an ID or a group. Its own node runs the request, unless another is doing so already.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use batchd_core::{Code, Error, Run, Terms, by_deadline};
use serde::Deserialize;
use tokio::{sync::oneshot, task::JoinHandle};

use super::{
    Fleet,
    format::{Caller, Command, Departure, Entry, Maker, Open, Outcome, Request, Stage},
    roster::BEAT,
    scribe::Order,
    submit::{shortened, time_left},
    vital,
    work::Running,
};
use crate::{
    answer::{Ending, Names},
    history::OpenCall,
    ledger::rules::{self, Concluded},
    prepare::Admitted,
};

/// A stored success that is damaged is read as a failure, and those are shorter than this.
const FAILURE_BYTES: usize = 4096;

/// A caller's wish to have a request done. When the last one is dropped, the request is cancelled.
struct Interest {
    fleet: Arc<Fleet>,
    request: Request,
    caller: Caller,
    /// Whether the log may have it.
    stands: bool,
    has_a_run: bool,
}

/// Where a caller's answer comes from.
enum Source {
    OwnRun,
    Stored(Arc<Entry>),
    /// The broker is away, so the request is neither joined nor kept.
    Alone,
}

enum Ran {
    Own(Ending),
    Overtaken(Arc<Entry>),
}

impl Fleet {
    pub(super) async fn run_or_join(self: &Arc<Self>, admitted: Admitted) -> Result<Ending, Error> {
        let Admitted { about, terms, digest, reservation, .. } = &admitted;
        let (names, deadline) = (Names::of(about), terms.deadline);
        let Names { id, model, group } = names.clone();
        let (digest, bytes) = (digest.map(shortened), digest.map_or(0, |_| reservation.bytes()));
        let mut interest = Interest {
            fleet: self.clone(),
            request: Request { id, model, group, digest, bytes },
            caller: Caller { node: self.id, number: self.callers.fetch_add(1, Relaxed) },
            stands: false,
            has_a_run: false,
        };
        if let Some(ending) = by_deadline(deadline, interest.ending(admitted)).await {
            return ending;
        }
        // If this caller was the last, leaving is what ends the request.
        let left = match interest.leave(Departure::Late) {
            Some(leaving) => self.unless_troubled(leaving).await.and_then(Result::ok),
            None => None,
        };
        let late = Error::deadline_exceeded();
        if left == Some(Outcome::Done) { Err(late) } else { Ok(names.failed(&late)) }
    }

    /// How the request has ended, once this caller has no part in it. The ID may have gone to other content meanwhile.
    async fn ending_for(&self, request: &Request, caller: Caller) -> Option<Arc<Entry>> {
        let ended = self.until_ended(&request.id, |open| open.has(caller)).await;
        ended.filter(|entry| entry.request.digest == request.digest)
    }

    /// It goes on for as long as anyone wants the request. The log keeps its deadline, which others may put off.
    async fn run_for(
        self: Arc<Self>,
        admitted: Admitted,
        request: Request,
        caller: Caller,
        mut reply: oneshot::Sender<Ran>,
    ) {
        let (Admitted { about, plan, reservation: _reservation, .. }, _busy) = (admitted, self.busy.subscribe());
        let (node, names, began) = (about.node.clone(), Names::of(&about), about.began);
        let running = Running::new(&self, &names.id, Run::new(Terms { deadline: None, patient: false }));
        let is_unwanted = async {
            let ended = self.ending_for(&request, caller).await;
            // A node that was silent for a while has been forgotten, though its caller may still be there.
            if ended.is_none() {
                reply.closed().await;
            }
            ended
        };
        let outcome = tokio::select! {
            biased;
            ended = is_unwanted => return drop(ended.map(|entry| reply.send(Ran::Overtaken(entry)))),
            outcome = async { plan.start(&node.runtime, running.run.clone()).await } => outcome,
        };
        let concluded = rules::conclude(about, outcome).await;
        let (stage, answer) =
            (Stage::after(concluded.ending.code), request.digest.map(|_| concluded.ending.answer.clone()));
        let finish = Order::Finish { id: names.id.clone(), maker: Maker::Caller(caller), stage, answer };
        let mut finishing = std::pin::pin!(self.commit(finish));
        let outcome = self.unless_troubled(&mut finishing).await;
        if outcome == Some(Outcome::Missed)
            && let Some(entry) = self.ending_for(&request, caller).await
        {
            return drop(reply.send(Ran::Overtaken(entry)));
        }
        concluded.record(&node, &names, began);
        drop(reply.send(Ran::Own(concluded.ending)));
        if outcome.is_none() {
            finishing.await;
        }
    }

    async fn read_ending(&self, entry: Arc<Entry>) -> Result<Ending, Error> {
        #[derive(Deserialize)]
        struct Failure {
            error: Error,
        }
        let has_succeeded = entry.stage() == Stage::Succeeded;
        let gone = || Error::new(Code::Unavailable, "its result was taken or deleted before this caller could read it");
        let answer = self.read(vec![Some(entry)]).await?.remove(0).ok_or_else(gone)?;
        let may_have_failed = !has_succeeded || answer.len() < FAILURE_BYTES;
        let failure = may_have_failed.then(|| serde_json::from_slice::<Failure>(&answer).ok()).flatten();
        Ok(Ending { code: failure.map(|failure| failure.error.code), answer })
    }
}

impl Open {
    fn has(&self, caller: Caller) -> bool {
        self.runner == Some(caller) || self.callers.contains(&caller)
    }
}

impl Interest {
    async fn ending(&mut self, admitted: Admitted) -> Result<Ending, Error> {
        let entry = match self.find_source(admitted.terms).await? {
            Source::Stored(entry) => entry,
            Source::Alone => {
                self.leave(Departure::Alone);
                return Ok(run_alone(admitted).await);
            }
            Source::OwnRun => {
                let (reply, ran) = oneshot::channel();
                tokio::spawn(vital(self.fleet.clone().run_for(admitted, self.request.clone(), self.caller, reply)));
                self.has_a_run = true;
                match ran.await.map_err(|_| Error::stopping())? {
                    Ran::Overtaken(entry) => entry,
                    Ran::Own(ending) => {
                        // A run that fails retryably leaves open a request that was submitted too.
                        self.stands = ending.code.is_some_and(Code::retryable);
                        return Ok(ending);
                    }
                }
            }
        };
        self.stands = false;
        self.fleet.read_ending(entry).await
    }

    async fn find_source(&mut self, Terms { deadline, .. }: Terms) -> Result<Source, Error> {
        let (fleet, request, caller) = (self.fleet.clone(), self.request.clone(), self.caller);
        let call = || Command::Call { request: request.clone(), timeout: time_left(deadline), caller };
        let mut command = call();
        loop {
            let send = async {
                self.stands = true;
                fleet.commit(command).await
            };
            match fleet.unless_troubled(send).await {
                None => return Ok(Source::Alone),
                Some(Outcome::Granted { .. }) => return Ok(Source::OwnRun),
                Some(Outcome::Refused(refusal)) => {
                    self.stands = false;
                    return Err(fleet.refusal(refusal, |_| None));
                }
                Some(_) => {}
            }
            command = tokio::select! {
                biased;
                ended = fleet.unless_away(fleet.ending_for(&request, caller)) => match ended {
                    Ok(Some(entry)) => return Ok(Source::Stored(entry)),
                    Ok(None) => call(),
                    Err(_) => return Ok(Source::Alone),
                },
                take_over = self.until_nobody_runs_it() => take_over.unwrap_or_else(call),
            };
        }
    }

    /// `None` means that the log no longer has this caller.
    async fn until_nobody_runs_it(&self) -> Option<Command> {
        let Self { fleet, request, caller, .. } = self;
        loop {
            tokio::time::sleep(BEAT).await;
            let workers: Vec<_> = {
                let index = fleet.index.lock();
                index.workers_on(index.open(&request.id).filter(|open| open.has(*caller))?).collect()
            };
            if workers.iter().all(|&node| fleet.roster.lock().is_silent(node)) {
                return Some(Command::TakeOver { id: request.id.clone(), caller: *caller, silent: workers });
            }
        }
    }

    fn leave(&mut self, why: Departure) -> Option<JoinHandle<Outcome>> {
        let leave = Command::Leave { id: self.request.id.clone(), caller: self.caller, why, has_a_run: self.has_a_run };
        std::mem::take(&mut self.stands).then(|| tokio::spawn(self.fleet.commit(leave)))
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.leave(Departure::Disconnected);
    }
}

async fn run_alone(Admitted { about, plan, terms, .. }: Admitted) -> Ending {
    let node = about.node.clone();
    let call = OpenCall::new(&node, &about);
    let Concluded { ending, work } = rules::conclude(about, plan.outcome(&node.runtime, terms).await).await;
    call.close(work.as_ref());
    ending
}

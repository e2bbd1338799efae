//! A caller who waits, under an ID or a group. Its own node runs the request, unless another is doing so already.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use batchd_core::{Code, Error, Run, Terms, by_deadline};
use serde::Deserialize;
use tokio::sync::oneshot;

use super::{
    Fleet,
    format::{Caller, Command, Departure, Entry, Id, Maker, Open, Outcome, Request, Stage},
    roster::BEAT,
    submit::{shortened, time_left},
    work::Running,
};
use crate::{
    answer::{Ending, Names},
    history::OpenCall,
    ledger::rules::{self, Concluded},
    prepare::Admitted,
};

/// A caller's wish to have a request done. When the last one is dropped, the request is cancelled.
struct Interest {
    fleet: Arc<Fleet>,
    id: Id,
    caller: Caller,
    stands: bool,
}

/// What a caller's own run came to.
enum Ran {
    Own(Ending),
    Overtaken(Option<Arc<Entry>>),
}

impl Interest {
    fn leave(&mut self, why: Departure) -> Option<tokio::task::JoinHandle<Outcome>> {
        let leave = Command::Leave { id: self.id.clone(), caller: self.caller, why };
        std::mem::take(&mut self.stands).then(|| tokio::spawn(self.fleet.commit(leave)))
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.leave(Departure::Disconnected);
    }
}

impl Fleet {
    pub(super) async fn run_or_join(self: &Arc<Self>, admitted: Admitted) -> Result<Ending, Error> {
        let Admitted { about, terms: Terms { deadline, .. }, digest, reservation, .. } = &admitted;
        let (names, deadline) = (Names::of(about), *deadline);
        let caller = Caller { node: self.id, number: self.callers.fetch_add(1, Relaxed) };
        let mut interest = Interest { fleet: self.clone(), id: names.id.clone(), caller, stands: false };
        let Names { id, model, group } = names.clone();
        let request = Request {
            id,
            model,
            group,
            digest: digest.map(shortened),
            bytes: digest.map_or(0, |_| reservation.bytes()),
        };

        let attend = async {
            let enter = async {
                interest.stands = true;
                self.commit(Command::Call { request, timeout: time_left(deadline), caller }).await
            };
            let ending = match self.unless_troubled(enter).await {
                Some(Outcome::Refused(refusal)) => Err(self.refusal(refusal, |_| None)),
                Some(outcome) => self.attend(admitted, caller, outcome).await,
                None => {
                    interest.leave(Departure::Alone);
                    Ok(run_alone(admitted).await)
                }
            };
            // A run that fails retryably leaves open a request that was submitted too.
            interest.stands &= ending.as_ref().is_ok_and(|ending| ending.code.is_some_and(Code::retryable));
            ending
        };
        if let Some(ending) = by_deadline(deadline, attend).await {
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

    async fn attend(
        self: &Arc<Self>,
        admitted: Admitted,
        caller: Caller,
        mut outcome: Outcome,
    ) -> Result<Ending, Error> {
        let id = admitted.about.id.clone();
        let mut ended = std::pin::pin!(self.until_ended(&id, |open| open.callers.contains(&caller)));
        while !matches!(outcome, Outcome::Granted { .. }) {
            tokio::select! {
                biased;
                entry = &mut ended => return self.ending_of(entry).await,
                () = tokio::time::sleep(BEAT) => {}
            }
            if self.link.borrow().fault().is_some() {
                return Ok(run_alone(admitted).await);
            }
            let workers: Vec<_> = {
                let index = self.index.lock();
                index.open(&id).into_iter().flat_map(|open| index.workers_on(open)).collect()
            };
            if workers.iter().all(|&node| self.roster.lock().is_silent(node)) {
                outcome = self.ask(Command::TakeOver { id: id.clone(), caller, silent: workers }).await?;
            }
        }
        let (reply, ran) = oneshot::channel();
        tokio::spawn(self.clone().run_for(admitted, caller, reply));
        match ran.await.map_err(|_| Error::stopping())? {
            Ran::Own(ending) => Ok(ending),
            Ran::Overtaken(entry) => self.ending_of(entry).await,
        }
    }

    /// It goes on for as long as anyone wants the request. The log keeps its deadline, which others may put off.
    async fn run_for(self: Arc<Self>, admitted: Admitted, caller: Caller, reply: oneshot::Sender<Ran>) {
        let (Admitted { about, plan, digest, reservation: _reservation, .. }, _busy) =
            (admitted, self.busy.subscribe());
        let (node, names, began) = (about.node.clone(), Names::of(&about), about.began);
        let running = Running::new(&self, &names.id, Run::new(Terms { deadline: None, patient: false }));
        let is_own = |open: &Open| open.runner == Some(caller) || open.callers.contains(&caller);
        let mut ended = std::pin::pin!(self.until_ended(&names.id, is_own));
        let outcome = tokio::select! {
            biased;
            entry = &mut ended => return drop(reply.send(Ran::Overtaken(entry))),
            outcome = async { plan.start(&node.runtime, running.run.clone()).await } => outcome,
        };
        let concluded = rules::conclude(about, outcome).await;
        let Concluded { ending, .. } = &concluded;
        let (stage, answer) = (Stage::after(ending.code), digest.map(|_| ending.answer.clone()));
        let finish = super::scribe::Order::Finish { id: names.id.clone(), maker: Maker::Caller(caller), stage, answer };
        let mut finishing = std::pin::pin!(self.commit(finish));
        let outcome = self.unless_troubled(&mut finishing).await;
        if outcome == Some(Outcome::Missed) {
            return drop(reply.send(Ran::Overtaken(ended.await)));
        }
        concluded.record(&node, &names, began);
        drop(reply.send(Ran::Own(concluded.ending)));
        if outcome.is_none() {
            finishing.await;
        }
    }

    async fn ending_of(&self, entry: Option<Arc<Entry>>) -> Result<Ending, Error> {
        #[derive(Deserialize)]
        struct Failure {
            error: Error,
        }
        let has_succeeded = entry.as_ref().is_some_and(|entry| entry.stage() == Stage::Succeeded);
        let gone = || Error::new(Code::Unavailable, "its result was taken or deleted before this caller could read it");
        let answer = self.read(vec![entry]).await?.remove(0).ok_or_else(gone)?;
        // A success that is damaged has become a short failure.
        let may_have_failed = !has_succeeded || answer.len() < 4096;
        let failure = may_have_failed.then(|| serde_json::from_slice::<Failure>(&answer).ok()).flatten();
        Ok(Ending { code: failure.map(|failure| failure.error.code), answer })
    }
}

/// While the broker is away, a request is neither joined nor kept.
async fn run_alone(Admitted { about, plan, terms, .. }: Admitted) -> Ending {
    let node = about.node.clone();
    let call = OpenCall::new(&node, &about);
    let Concluded { ending, work } = rules::conclude(about, plan.outcome(&node.runtime, terms).await).await;
    call.close(work.as_ref());
    ending
}

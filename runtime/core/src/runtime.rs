//! The scheduler behind a lock, with the real clock and the executors' threads.

use std::{
    collections::BTreeMap,
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::{
    Code, Error, Few, Finished, GpuMemory, Job, JobId, ModelId, Observer, Outcome, Processor, ProcessorId, Progress,
    Waker,
    scheduler::{Batch, BatchCosts, Comeback, Forecast, ModelCounts, Next, Presence, Profile, Prospect, Scheduler},
};

pub struct Runtime<I, O> {
    pub(crate) shared: Arc<Shared<I, O>>,
    pub(crate) threads: Mutex<Vec<JoinHandle<()>>>,
}

pub(crate) struct Shared<I, O> {
    /// Their names, for the log.
    pub models: RwLock<Vec<Arc<str>>>,
    /// By processor.
    pub devices: RwLock<Vec<Arc<str>>>,
    pub observer: Option<Observer>,
    state: Mutex<State<I, O>>,
    /// Of the phase, of a processor's presence, and while closing, of the last job's end.
    changed: Condvar,
}

pub(crate) struct State<I, O> {
    pub scheduler: Scheduler<I, O, oneshot::Sender<Outcome<O>>>,
    pub seats: Vec<Seat>,
    pub phase: Phase,
    to_wake: Few<Waker>,
    presence_changed: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Phase {
    Serving,
    /// New jobs are refused, and open ones go on.
    Closing,
    Stopping,
}

/// One executor's place in the runtime.
#[derive(Default)]
pub(crate) struct Seat {
    name: String,
    /// Its processor's PID and waker, while that is up.
    processor: Option<(u32, Waker)>,
    wants_work: bool,
    /// The model of the batch that it runs, and since when.
    running: Option<(ModelId, Instant)>,
    restarts: u64,
    /// Whether its last processor died or was killed, so that its next is a restart.
    was_lost: bool,
    /// Whether its executor has no process, and waits to be needed.
    pub is_parked: bool,
    pub is_dismissed: bool,
    pub has_ended: bool,
    /// By the processor's own account, now and at peak.
    gpu_bytes: Option<(u64, u64)>,
}

impl Seat {
    pub fn new(name: String) -> Self {
        Self { name, ..Self::default() }
    }

    fn account(&mut self, report: Option<GpuMemory>) {
        let peak = self.gpu_bytes.map_or(0, |(_, peak)| peak);
        self.gpu_bytes = report.map(|GpuMemory { held_bytes, .. }| (held_bytes, held_bytes.max(peak)));
    }

    fn waker(&self) -> Option<Waker> {
        self.processor.as_ref().map(|(_, waker)| waker.clone())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessorState {
    Idle,
    Busy,
    Restarting,
    /// It cannot restart, or keeps dying, and is tried now and then.
    Withdrawn,
    /// An operator has taken it off its device.
    Suspended,
    /// It starts only to take over from others.
    Standby,
    /// Its function fails on every input, and is tried now and then.
    Outage,
}

#[derive(Debug)]
pub struct ProcessorStatus {
    pub name: String,
    pub pid: Option<u32>,
    pub state: ProcessorState,
    pub restarts: u64,
    /// The model of the batch that it runs, and since when.
    pub running: Option<(ModelId, Instant)>,
    /// By its own account, the GPU memory that it holds, now and at peak.
    pub gpu_bytes: Option<(u64, u64)>,
    /// By model.
    pub batch_costs: Vec<Option<BatchCosts>>,
}

#[derive(Debug)]
pub struct Status {
    pub open_jobs: usize,
    pub models: Vec<ModelCounts>,
    /// By model, the cost that is predicted to be served in a second.
    pub rates: Vec<Option<f64>>,
    pub processors: Vec<ProcessorStatus>,
}

impl<I, O> Shared<I, O> {
    /// Changes the state, and then, outside the lock, wakes the executors and callers that the change concerns.
    pub fn change<R>(&self, change: impl FnOnce(&mut State<I, O>) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.wake_those_concerned();
        let (to_wake, ended) = (std::mem::take(&mut state.to_wake), state.scheduler.take_ended());
        let has_closed = state.phase == Phase::Closing && state.scheduler.open_jobs() == 0;
        if std::mem::take(&mut state.presence_changed) || has_closed {
            self.changed.notify_all();
        }
        drop(state);
        to_wake.into_iter().for_each(|wake| wake());
        for (caller, outcome) in ended {
            // A caller that has left needs no answer.
            let _ = caller.send(outcome);
        }
        result
    }

    /// Blocks for `pause`, and then for as long as the processor is not needed. It is `false` if it never will be.
    pub fn await_turn(&self, id: ProcessorId, pause: Duration) -> bool {
        let is_running = |state: &State<I, O>| state.phase < Phase::Stopping && !state.seats[id].is_dismissed;
        let mut state = self.state.lock();
        state.seats[id].is_parked = true;
        self.changed.notify_all();
        self.changed.wait_while_for(&mut state, |state| is_running(state) && state.scheduler.is_needed(id), pause);
        self.changed.wait_while(&mut state, |state| is_running(state) && !state.scheduler.call_up(id));
        state.seats[id].is_parked = false;
        is_running(&state)
    }

    /// For a change of the phase, or of a processor's presence.
    pub fn wait_until(&self, is_done: impl Fn(&State<I, O>) -> bool) {
        self.changed.wait_while(&mut self.state.lock(), |state| !is_done(state));
    }
}

impl<I, O> State<I, O> {
    fn wake_those_concerned(&mut self) {
        while let Some(processor) = self.scheduler.take_abandoned_processor() {
            self.to_wake.extend(self.seats[processor].waker());
        }
    }

    /// Wakes the executors that have room and for which something waits.
    fn offer_work(&mut self) {
        for (id, seat) in self.seats.iter_mut().enumerate() {
            if seat.wants_work && self.scheduler.has_items_for(id) {
                seat.wants_work = false;
                self.to_wake.extend(seat.waker());
            }
        }
    }

    /// `None` tells the executor to stop.
    pub fn next_batch(&mut self, id: ProcessorId, running: Option<(ModelId, Instant)>) -> Option<Next<I>> {
        self.seats[id].running = running;
        let next = (self.phase < Phase::Stopping).then(|| self.scheduler.next_batch(id, Instant::now()))?;
        self.seats[id].wants_work = matches!(next, Next::Wait { has_room: true, .. });
        Some(next)
    }

    pub fn complete(&mut self, id: ProcessorId, batch: Batch<I>, finished: Finished<O>) {
        self.seats[id].wants_work = false;
        self.seats[id].account(finished.gpu_memory);
        if self.scheduler.complete(id, batch, finished, Instant::now()) {
            self.offer_work();
        }
    }

    pub fn processor_up(
        &mut self,
        id: ProcessorId,
        processor: &dyn Processor<I, O>,
        mut profiles: BTreeMap<ModelId, Profile>,
        gpu_memory: Option<GpuMemory>,
    ) {
        self.scheduler.processor_up(id, (0..self.scheduler.models()).map(|model| profiles.remove(&model)).collect());
        self.seats[id].processor = Some((processor.pid(), processor.waker()));
        self.seats[id].restarts += u64::from(self.seats[id].was_lost);
        self.seats[id].account(gpu_memory);
        self.note_presence();
    }

    pub fn processor_down(&mut self, id: ProcessorId, held: Vec<Batch<I>>, crash: Option<Error>) -> Comeback {
        self.seats[id].was_lost = crash.is_some() || !held.is_empty();
        let comeback = self.scheduler.processor_down(id, held, crash, Instant::now());
        (self.seats[id].processor, self.seats[id].running) = (None, None);
        self.seats[id].account(None);
        self.note_presence();
        comeback
    }

    /// It is `false` if callers were not waiting for this processor.
    pub fn give_up_on(&mut self, id: ProcessorId) -> bool {
        let is_awaited = matches!(self.scheduler.presence(id), Presence::Starting { .. });
        if is_awaited {
            self.scheduler.give_up_on(id, Instant::now());
            self.note_presence();
        }
        is_awaited
    }

    /// Any executor may now have work, or have none, be it up or down.
    pub fn note_presence(&mut self) {
        self.presence_changed = true;
        self.to_wake.extend(self.seats.iter().filter_map(Seat::waker));
    }
}

impl<I, O> Runtime<I, O> {
    /// It has no model and no processor yet.
    pub fn new(observer: Option<Observer>) -> Self {
        let (scheduler, seats) = (Scheduler::new(Vec::new()), Vec::new());
        let state = State { scheduler, seats, phase: Phase::Serving, to_wake: Few::new(), presence_changed: false };
        let (models, devices) = Default::default();
        let shared = Shared { models, devices, observer, state: Mutex::new(state), changed: Condvar::new() };
        Self { shared: Arc::new(shared), threads: Mutex::default() }
    }

    pub fn submit(&self, job: Job<I>) -> Ticket<I, O> {
        self.submit_within(job, usize::MAX)
    }

    /// The job fails at once if it would leave more than `max_waiting` items of its model waiting.
    pub fn submit_within(&self, job: Job<I>, max_waiting: usize) -> Ticket<I, O> {
        let ((caller, outcome), deadline, now) = (oneshot::channel(), job.deadline, Instant::now());
        let id = self.shared.change(|state| {
            let refusal = match job.items.len() {
                _ if state.phase > Phase::Serving => Some(Error::stopping()),
                items if items > max_waiting => {
                    Some(Error::new(Code::TooLarge, format!("at most {max_waiting} items may wait")))
                }
                items if items + state.scheduler.waiting_items(job.model) > max_waiting => Some(Error::overloaded()),
                _ => None,
            };
            let id = state.scheduler.submit(job, caller, now);
            match refusal {
                Some(error) => state.scheduler.end(id, error),
                None => state.offer_work(),
            }
            id
        });
        Ticket { shared: self.shared.clone(), id, deadline, outcome }
    }

    pub(crate) fn end(&self, id: JobId, error: Error) {
        self.shared.change(|state| state.scheduler.end(id, error));
    }

    pub(crate) fn extend(&self, id: JobId, deadline: Option<Instant>, patient: bool) {
        self.shared.state.lock().scheduler.extend(id, deadline, patient);
    }

    pub(crate) fn progress(&self, id: JobId) -> Option<Progress> {
        self.shared.state.lock().scheduler.progress(id)
    }

    pub fn forecast(&self, prospect: Prospect) -> Forecast {
        self.shared.state.lock().scheduler.forecast(prospect, Instant::now())
    }

    pub fn appetite(&self, model: ModelId) -> u64 {
        self.shared.state.lock().scheduler.appetite(model)
    }

    pub fn likely_rate(&self, model: ModelId) -> Option<f64> {
        self.shared.state.lock().scheduler.likely_rate(model)
    }

    pub fn has_no_processor(&self, model: ModelId) -> bool {
        self.shared.state.lock().scheduler.has_no_processor(model)
    }

    /// The first of `models` that has no processor up, or whose function is known to fail on everything.
    pub fn first_unhealthy(&self, mut models: impl Iterator<Item = ModelId>) -> Option<ModelId> {
        let state = self.shared.state.lock();
        models.find(|&model| !state.scheduler.is_healthy(model, Instant::now()))
    }

    pub fn status(&self) -> Status {
        let state = self.shared.state.lock();
        let scheduler = &state.scheduler;
        let processor = |(id, seat): (ProcessorId, &Seat)| ProcessorStatus {
            name: seat.name.clone(),
            running: seat.running,
            pid: seat.processor.as_ref().map(|(pid, _)| *pid),
            state: match scheduler.presence(id) {
                Presence::Lost if scheduler.is_on_leave(id) => ProcessorState::Suspended,
                Presence::Starting { .. } => ProcessorState::Restarting,
                Presence::Lost => ProcessorState::Withdrawn,
                Presence::Dormant => ProcessorState::Standby,
                Presence::Up if scheduler.has_outage(id) => ProcessorState::Outage,
                Presence::Up if scheduler.is_idle(id) => ProcessorState::Idle,
                Presence::Up => ProcessorState::Busy,
            },
            restarts: seat.restarts,
            gpu_bytes: seat.gpu_bytes,
            batch_costs: scheduler.batch_costs(id, Instant::now()),
        };
        let processors = state.seats.iter().enumerate().map(processor).collect();
        let rates = (0..scheduler.models()).map(|model| scheduler.likely_rate(model)).collect();
        Status { open_jobs: scheduler.open_jobs(), models: scheduler.counts(), rates, processors }
    }

    pub fn stop_waiting_for_full_batches(&self) {
        self.shared.change(|state| {
            state.scheduler.stop_waiting_for_full_batches();
            state.offer_work();
        });
    }

    /// Refuses new jobs, and blocks until the open ones have ended.
    pub fn close(&self) {
        self.shared.change(|state| {
            if state.phase == Phase::Serving {
                state.phase = Phase::Closing;
            }
        });
        self.stop_waiting_for_full_batches();
        self.shared.wait_until(|state| state.phase != Phase::Closing || state.scheduler.open_jobs() == 0);
    }

    /// Fails the open jobs as unavailable, and tells the executors to end their processors. It waits `patience` for
    /// that, since one may be in the middle of a load, or of a function that runs on its thread.
    pub fn stop(&self, patience: Duration) {
        self.shared.change(|state| {
            state.phase = Phase::Stopping;
            state.scheduler.end_all(&Error::stopping());
            state.to_wake.extend(state.seats.iter().filter_map(Seat::waker));
        });
        self.shared.changed.notify_all();
        let (threads, (done, all_done)) = (std::mem::take(&mut *self.threads.lock()), flume::bounded::<()>(0));
        if !threads.is_empty() {
            // A panic on one has been printed already.
            std::thread::spawn(move || drop((threads.into_iter().map(JoinHandle::join).count(), done)));
            let _ = all_done.recv_timeout(patience);
        }
    }
}

impl<I, O> Drop for Runtime<I, O> {
    fn drop(&mut self) {
        self.stop(Duration::ZERO);
    }
}

/// The claim to a job's outcome. Dropping it cancels the job.
pub struct Ticket<I, O> {
    shared: Arc<Shared<I, O>>,
    id: JobId,
    deadline: Option<Instant>,
    outcome: oneshot::Receiver<Outcome<O>>,
}

impl<I, O> Ticket<I, O> {
    pub fn id(&self) -> JobId {
        self.id
    }

    /// For a job with a deadline, it needs a tokio runtime.
    pub async fn outcome(mut self) -> Outcome<O> {
        loop {
            match by_deadline(self.deadline, &mut self.outcome).await {
                Some(outcome) => return outcome.unwrap_or_else(|_| Err(Error::stopping())),
                None => self.deadline = self.shared.change(|state| state.scheduler.expire(self.id, Instant::now())),
            }
        }
    }
}

pub async fn by_deadline<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Option<T> {
    match deadline {
        // A timer would otherwise make every waiting future several times larger.
        Some(deadline) => Box::pin(tokio::time::timeout_at(deadline.into(), work)).await.ok(),
        None => Some(work.await),
    }
}

impl<I, O> Drop for Ticket<I, O> {
    fn drop(&mut self) {
        if !self.outcome.is_terminated() && self.outcome.is_empty() {
            self.shared.change(|state| state.scheduler.end(self.id, Error::cancelled()));
        }
    }
}

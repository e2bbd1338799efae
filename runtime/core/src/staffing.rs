//! Adding models and processors to a runtime that is running, and taking them away.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    ExecutorSpec, ModelId, ProcessorId, Runtime,
    executor::Executor,
    runtime::{Phase, Seat, State},
    scheduler::{FunctionRules, Presence},
};

fn place<T>(list: &mut Vec<T>, index: usize, value: T) {
    if index == list.len() { list.push(value) } else { list[index] = value }
}

impl<I, O> State<I, O> {
    /// Its ID is free once it has been dismissed and its executor has ended, in either order.
    pub fn vacate(&mut self, id: ProcessorId, note: impl FnOnce(&mut Seat)) {
        note(&mut self.seats[id]);
        self.scheduler.set_leave(id, true, Instant::now());
        if self.seats[id].is_dismissed && self.seats[id].has_ended {
            self.scheduler.remove_processor(id, Instant::now());
        }
        self.note_presence();
    }
}

impl<I: Send + 'static, O: Send + 'static> Runtime<I, O> {
    /// It returns when all but the standbys are loaded and warm. If one cannot be, all are dismissed.
    pub fn add(&self, executors: Vec<ExecutorSpec<I, O>>) -> io::Result<Vec<ProcessorId>> {
        self.threads.lock().retain(|thread| !thread.is_finished());
        let (mut ids, mut reports) = (Vec::new(), Vec::new());
        let await_all = |reports: &mut Vec<flume::Receiver<io::Result<()>>>| {
            reports.drain(..).try_for_each(|report| report.recv().map_err(io::Error::other)?)
        };
        let started = executors.into_iter().try_for_each(|spec| {
            // A standby would take the models of those that are still loading for unserved.
            if !spec.stands_in_for.is_empty() {
                await_all(&mut reports)?;
            }
            let id = self.shared.change(|state| {
                let id = state.scheduler.add_processor(spec.stands_in_for.clone());
                place(&mut state.seats, id, Seat::new(spec.name.clone()));
                place(&mut self.shared.devices.write(), id, spec.device.clone());
                id
            });
            let (shared, (started, report)) = (self.shared.clone(), flume::bounded(1));
            ids.push(id);
            reports.push(report);
            let executor = Executor { id, spec, shared, load_time: Duration::ZERO, running_since: Instant::now() };
            let thread =
                std::thread::Builder::new().name(format!("executor-{id}")).spawn(move || executor.run(started));
            thread.map(|thread| self.threads.lock().push(thread))
        });
        let started = started.and_then(|()| await_all(&mut reports));
        started.inspect_err(|_| ids.iter().for_each(|&id| self.dismiss(id))).map(|()| ids)
    }
}

impl<I, O> Runtime<I, O> {
    /// `rules` is `None` for a built-in model.
    pub fn add_model(&self, name: &str, rules: Option<FunctionRules<I>>) -> ModelId {
        self.shared.change(|state| {
            let model = state.scheduler.add_model(rules);
            place(&mut self.shared.models.write(), model, name.into());
            model
        })
    }

    /// The name is for the log and the observer.
    pub fn rename_model(&self, model: ModelId, name: &str) {
        self.shared.models.write()[model] = name.into();
    }

    /// It must have no job left, and no executor.
    pub fn remove_model(&self, model: ModelId) {
        self.shared.change(|state| state.scheduler.remove_model(model));
    }

    pub fn device_of(&self, id: ProcessorId) -> Arc<str> {
        self.shared.devices.read()[id].clone()
    }

    /// Those that are dismissed count until they have ended.
    pub fn processors_on(&self, device: &str) -> Vec<ProcessorId> {
        self.shared.change(|state| {
            (0..state.seats.len()).filter(|&id| !state.seats[id].has_ended && *self.device_of(id) == *device).collect()
        })
    }

    /// The processor ends for good, once it has finished the batches that it holds.
    pub fn dismiss(&self, id: ProcessorId) {
        self.shared.change(|state| state.vacate(id, |seat| seat.is_dismissed = true));
    }

    /// Blocks until these have finished the batches that they hold, and their processes have ended.
    pub fn suspend(&self, ids: &[ProcessorId]) {
        self.set_leave(ids, true, |state, id| state.seats[id].is_parked);
    }

    /// Blocks until each is up, or has failed to start, and says whether none has failed. That one is tried again.
    pub fn resume(&self, ids: &[ProcessorId]) -> bool {
        self.set_leave(ids, false, |state, id| !matches!(state.scheduler.presence(id), Presence::Starting { .. }));
        self.shared.change(|state| {
            ids.iter().all(|&id| state.scheduler.presence(id) != Presence::Lost || state.seats[id].is_dismissed)
        })
    }

    fn set_leave(&self, ids: &[ProcessorId], is_on_leave: bool, is_done: impl Fn(&State<I, O>, ProcessorId) -> bool) {
        self.shared.change(|state| {
            for &id in ids {
                state.scheduler.set_leave(id, is_on_leave || state.seats[id].is_dismissed, Instant::now());
            }
            state.note_presence();
        });
        self.shared.wait_until(|state| state.phase == Phase::Stopping || ids.iter().all(|&id| is_done(state, id)));
    }
}

//! The thread that pulls batches for one processor, and replaces it when it dies.

use std::{
    collections::VecDeque,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    BatchReport, Code, Error, ModelId, Processor, ProcessorId, WarmProcessor,
    runtime::Shared,
    scheduler::{Batch, Comeback, Next},
};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// For a processor whose work others can do.
const LONGEST_PAUSE_IF_COVERED: Duration = Duration::from_secs(60);
const MOST_LOGGED_REQUESTS: usize = 16;

type Launch<I, O> = Box<dyn FnMut() -> io::Result<WarmProcessor<I, O>> + Send>;

pub struct ExecutorSpec<I, O> {
    /// For the log.
    pub name: String,
    pub device: Arc<str>,
    /// Starts a processor with its models loaded. It is called on the executor's thread, and again after each death.
    pub launch: Launch<I, O>,
    /// How long callers wait for it to restart, unless its last start took over half of that.
    pub restart_wait: Duration,
    /// With any models here it is a standby, which runs only while one of them has lost every other processor.
    pub stands_in_for: Vec<ModelId>,
}

enum Ending {
    Stopped,
    Killed,
    Retired,
}

pub(crate) struct Executor<I, O> {
    pub id: ProcessorId,
    pub spec: ExecutorSpec<I, O>,
    pub shared: Arc<Shared<I, O>>,
    /// Of the latest processor.
    pub load_time: Duration,
    /// When the oldest batch that it holds began to run.
    pub running_since: Instant,
}

impl<I: Send + 'static, O: Send + 'static> Executor<I, O> {
    /// Reports on `started` how the first launch went, and if it went well, serves until it is dismissed or the runtime stops.
    pub fn run(mut self, started: flume::Sender<io::Result<()>>) {
        self.keep_serving(started);
        self.shared.change(|state| state.vacate(self.id, |seat| (seat.has_ended, seat.is_parked) = (true, true)));
    }

    fn keep_serving(&mut self, started: flume::Sender<io::Result<()>>) {
        let mut first = match self.spec.stands_in_for.is_empty().then(|| self.launch()).transpose() {
            Ok(first) => first,
            Err(error) => return drop(started.send(Err(error))),
        };
        let _ = started.send(Ok(()));
        drop(started);
        let (mut pause, mut exile) = (Duration::ZERO, Duration::ZERO);
        while let Some(mut processor) = first.take().or_else(|| self.relaunch(&mut pause)) {
            let (mut held, since) = (VecDeque::new(), Instant::now());
            let ending = self.serve(&mut *processor, &mut held);
            self.log(&ending, processor.pid(), held.front());
            let crash = ending.as_ref().err().map(|death| Error::of_death(death, self.id));
            if let Some(batch) = held.front() {
                let ended =
                    Error::new(Code::Cancelled, "batchd ended it: nobody wanted it, or it was a probe that hung");
                self.report(batch, self.running_since.elapsed(), crash.as_ref().or(Some(&ended)));
            }
            let comeback = self.shared.change(|state| state.processor_down(self.id, held.into(), crash));
            drop(processor);
            exile = match comeback {
                Comeback::Withdrawn => (2 * exile).clamp(LONGEST_PAUSE, LONGEST_PAUSE_IF_COVERED),
                _ => Duration::ZERO,
            };
            pause = match comeback {
                Comeback::AtOnce => Duration::ZERO,
                Comeback::AfterBackOff if since.elapsed() > LONGEST_PAUSE => FIRST_PAUSE,
                Comeback::AfterBackOff => pause.clamp(FIRST_PAUSE, LONGEST_PAUSE),
                Comeback::Withdrawn => {
                    tracing::error!(processor = self.spec.name, next_try_in = ?exile, "processor keeps dying; withdrawn");
                    exile
                }
            };
        }
    }

    fn model_of(&self, batch: &Batch<I>) -> Arc<str> {
        self.shared.models.read()[batch.model()].clone()
    }

    fn report(&self, batch: &Batch<I>, took: Duration, error: Option<&Error>) {
        if let Some(observer) = &self.shared.observer {
            let (model, items) = (&self.model_of(batch), batch.inputs().len());
            observer(BatchReport { processor: self.id, model, items, took, error });
        }
    }

    fn log(&self, ending: &io::Result<Ending>, pid: u32, running: Option<&Batch<I>>) {
        let (processor, items) = (&self.spec.name, running.map(|batch| batch.inputs().len()));
        let model = running.map(|batch| self.model_of(batch).to_string());
        let names = |batch| -> Vec<_> {
            self.shared.change(|state| state.scheduler.names_in(batch).take(MOST_LOGGED_REQUESTS).cloned().collect())
        };
        let requests = running.map(names).map(tracing::field::debug);
        match ending {
            Ok(Ending::Stopped) => {}
            Ok(Ending::Retired) => tracing::info!(processor, pid, "handed its work back"),
            Ok(Ending::Killed) => {
                tracing::info!(processor, pid, "ended a batch that nobody wants, or a probe that hung")
            }
            Err(error) => tracing::warn!(processor, pid, model, items, requests, %error, "processor lost"),
        }
    }

    fn launch(&mut self) -> io::Result<Box<dyn Processor<I, O>>> {
        let WarmProcessor { processor, profiles, gpu_memory, load_time } = (self.spec.launch)()?;
        self.load_time = load_time;
        self.shared.change(|state| state.processor_up(self.id, &*processor, profiles, gpu_memory));
        Ok(processor)
    }

    /// Tries with growing pauses. `None` means that it was dismissed first, or the runtime stopped.
    fn relaunch(&mut self, pause: &mut Duration) -> Option<Box<dyn Processor<I, O>>> {
        while self.shared.await_turn(self.id, *pause) {
            let longest = match self.shared.change(|state| state.scheduler.is_covered(self.id)) {
                true => LONGEST_PAUSE_IF_COVERED,
                false => LONGEST_PAUSE,
            };
            *pause = (*pause * 2).clamp(FIRST_PAUSE, longest);
            match self.launch_in_time() {
                Ok(processor) => return Some(processor),
                Err(error) => tracing::error!(processor = self.spec.name, %error, "processor cannot restart"),
            }
            self.shared.change(|state| state.give_up_on(self.id));
        }
        None
    }

    /// A launch that is slow goes on, but callers stop waiting for it.
    fn launch_in_time(&mut self) -> io::Result<Box<dyn Processor<I, O>>> {
        let (shared, id, name) = (self.shared.clone(), self.id, self.spec.name.clone());
        let (wait, (launching, launched)) = (self.spec.restart_wait.max(2 * self.load_time), flume::bounded::<()>(0));
        std::thread::Builder::new().name("restart-wait".into()).spawn(move || {
            let is_late = launched.recv_timeout(wait) == Err(flume::RecvTimeoutError::Timeout);
            if is_late && shared.change(|state| state.give_up_on(id)) {
                tracing::error!(processor = name, waited = ?wait, "processor is slow to restart; callers no longer wait for it");
            }
        })?;
        let _launching = launching;
        self.launch()
    }

    fn serve(&mut self, processor: &mut dyn Processor<I, O>, held: &mut VecDeque<Batch<I>>) -> io::Result<Ending> {
        let mut landed = None;
        loop {
            let next = self.shared.change(|state| {
                if let Some((batch, finished)) = landed.take() {
                    state.complete(self.id, batch, finished);
                }
                state.next_batch(self.id, held.front().map(|batch| (batch.model(), self.running_since)))
            });
            match next {
                None => return Ok(Ending::Stopped),
                Some(Next::Kill) => return Ok(Ending::Killed),
                Some(Next::Retire) => return Ok(Ending::Retired),
                Some(Next::Run(batch)) => {
                    if held.is_empty() {
                        processor.allow(batch.time_limit());
                        self.running_since = Instant::now();
                    }
                    let started = processor.start(batch.model(), batch.inputs());
                    held.push_back(batch);
                    started?;
                }
                Some(Next::Wait { until, .. }) => {
                    let Some(mut finished) = processor.wait(until)? else { continue };
                    let items = finished.outputs.len();
                    let batch = held.pop_front_if(|batch| batch.inputs().len() == items);
                    let batch = batch.ok_or_else(|| io::Error::other("it gave the wrong number of outputs"))?;
                    processor.allow(held.front().and_then(Batch::time_limit));
                    self.running_since = Instant::now();
                    let errors = finished.outputs.iter_mut().filter_map(|output| output.as_mut().err());
                    errors.for_each(|error| error.processor = Some(self.id as u32));
                    self.report(
                        &batch,
                        finished.took,
                        finished.outputs.iter().find_map(|output| output.as_ref().err()),
                    );
                    if finished.ran_out_of_memory() {
                        tracing::warn!(
                            processor = self.spec.name,
                            items,
                            "out of memory; the items go back to the queue"
                        );
                    }
                    landed = Some((batch, finished));
                }
            }
        }
    }
}

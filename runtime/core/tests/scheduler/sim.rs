//! Drives the scheduler in virtual time, as executors would. Every processor echoes its inputs.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use batchd_core::{
    Code, Error, Few, Finished, GpuMemory, Item, Job, JobId, Outcome,
    scheduler::{Batch, BatchCosts, Comeback, Curve, Forecast, FunctionRules, Next, Profile, Prospect, Scheduler},
};

pub const MODELS: usize = 2;
/// The model that a function's processors serve.
pub const FUNCTION: usize = MODELS;
pub const RETRY_FOR: Duration = Duration::from_secs(600);
pub const MAX_COST: u64 = 16_384;
/// An item of this cost fails in the processor.
pub const BAD_COST: u64 = 13;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Input {
    pub job: usize,
    pub index: usize,
    pub model: usize,
    pub cost: u64,
    /// A function fails on any batch that holds it.
    pub poison: bool,
}

pub fn ms(milliseconds: f64) -> Duration {
    Duration::from_secs_f64(milliseconds / 1e3)
}

/// An estimate of BERT-base on an H100.
pub fn h100_bert_base_ms(tokens: u64) -> f64 {
    0.55 + tokens as f64 / 3000.0
}

fn cost_of(inputs: &[Input]) -> u64 {
    inputs.iter().map(|input| input.cost).sum()
}

pub struct Device {
    /// The milliseconds that a batch of some cost takes.
    pub time: Box<dyn FnMut(u64) -> f64>,
    pub profile: Profile,
    held: VecDeque<Batch<Input>>,
    /// When the oldest batch ends, and how long it takes.
    running: Option<(Instant, Duration)>,
    ask_at: Option<Instant>,
    pub busy: Duration,
    /// A batch that costs more runs out of memory, at once.
    pub memory: u64,
    /// What it tells the scheduler that it has room for.
    pub reported_memory: Option<u64>,
    pub runs_function: bool,
    /// Its function fails on everything.
    pub broken: bool,
    pub kills: usize,
    pub stands_in_for: Vec<usize>,
}

impl Device {
    pub fn cold(max_cost: u64, time: impl FnMut(u64) -> f64 + 'static) -> Self {
        let profile = Profile::new(Curve::new(&[], max_cost, false), usize::MAX);
        Self {
            time: Box::new(time),
            profile,
            held: VecDeque::new(),
            running: None,
            ask_at: None,
            busy: Duration::ZERO,
            memory: u64::MAX,
            reported_memory: None,
            runs_function: false,
            broken: false,
            kills: 0,
            stands_in_for: Vec::new(),
        }
    }

    pub fn warm(mut time: impl FnMut(u64) -> f64 + 'static) -> Self {
        let warm_up: Vec<_> = (0..=10).map(|power| (16 << power, ms(time(16 << power)))).collect();
        let mut device = Self::cold(MAX_COST, time);
        device.profile.curve = Curve::new(&warm_up, MAX_COST, true);
        device
    }

    pub fn function(time: impl FnMut(u64) -> f64 + 'static) -> Self {
        let mut device = Self { runs_function: true, ..Self::cold(64, time) };
        device.profile.max_items = 64;
        device
    }

    pub fn running_inputs(&self) -> &[Input] {
        self.held.front().map_or(&[], Batch::inputs)
    }

    /// Reaches 95% of its best at a cost of 256.
    pub fn cpu() -> Self {
        Self::warm(|cost| 0.3 + 0.03 * cost as f64)
    }

    /// Thirty times as fast, and reaches 95% at 8,192.
    pub fn gpu() -> Self {
        Self::warm(|cost| 0.6 + 0.001 * cost as f64)
    }

    pub fn h100() -> Self {
        Self::warm(h100_bert_base_ms)
    }
}

#[derive(Debug)]
pub struct Launch {
    pub device: usize,
    pub at: Duration,
    pub inputs: Vec<Input>,
    pub staged: bool,
    pub is_probe: bool,
}

impl Launch {
    pub fn cost(&self) -> u64 {
        cost_of(&self.inputs)
    }
}

pub struct Sim {
    pub scheduler: Scheduler<Input, Input, usize>,
    pub devices: Vec<Device>,
    pub launches: Vec<Launch>,
    /// By job, when it ended and how.
    pub ended: BTreeMap<usize, (Duration, Outcome<Input>)>,
    pub jobs: Vec<(JobId, Vec<Input>)>,
    start: Instant,
    now: Instant,
}

impl Sim {
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Self {
        Self::with_rules(devices, None, false)
    }

    pub fn with_rules(
        devices: impl IntoIterator<Item = Device>,
        max_wait: Option<Duration>,
        has_example: bool,
    ) -> Self {
        let (devices, start) = (Vec::from_iter(devices), Instant::now());
        let example =
            has_example.then_some(Input { job: usize::MAX, index: 0, model: FUNCTION, cost: 1, poison: false });
        let mut scheduler =
            Scheduler::new(vec![None, None, Some(FunctionRules { max_wait, retry_for: RETRY_FOR, example })]);
        devices.iter().for_each(|device| _ = scheduler.add_processor(device.stands_in_for.clone()));
        let mut sim =
            Self { scheduler, devices, launches: vec![], ended: BTreeMap::new(), jobs: vec![], start, now: start };
        for device in 0..sim.devices.len() {
            if sim.scheduler.call_up(device) {
                sim.bring_up(device);
            }
        }
        sim
    }

    pub fn elapsed(&self) -> Duration {
        self.now - self.start
    }

    pub fn submit(&mut self, costs: &[u64]) -> usize {
        self.submit_with(0, costs, None, false)
    }

    pub fn submit_with(&mut self, model: usize, costs: &[u64], timeout: Option<Duration>, partial: bool) -> usize {
        let items = costs.iter().map(|&cost| (cost, false));
        self.enter(
            items,
            Job {
                name: None,
                model,
                items: Few::new(),
                deadline: timeout.map(|timeout| self.now + timeout),
                partial,
                patient: true,
            },
        )
    }

    /// A job for the function, of an item for each character. An `x` is poison.
    pub fn call(&mut self, items: &str, partial: bool, patient: bool) -> usize {
        let items = items.chars().map(|item| (1, item == 'x'));
        self.enter(items, Job { patient, ..Job::new(FUNCTION, Few::new(), partial) })
    }

    fn enter(&mut self, items: impl Iterator<Item = (u64, bool)>, mut terms: Job<Input>) -> usize {
        let (job, model) = (self.jobs.len(), terms.model);
        let inputs: Vec<_> =
            items.enumerate().map(|(index, (cost, poison))| Input { job, index, model, cost, poison }).collect();
        terms.items = inputs.iter().map(|&input| Ok(Item { input, cost: input.cost })).collect();
        self.jobs.push((self.scheduler.submit(terms, job, self.now), inputs));
        self.collect();
        job
    }

    pub fn cancel(&mut self, job: usize) {
        self.scheduler.end(self.jobs[job].0, Error::cancelled());
        self.collect();
    }

    pub fn kill(&mut self, id: usize) -> Comeback {
        self.take_down(id, Some(Error::new(Code::ProcessorCrashed, "killed")))
    }

    pub fn take_down(&mut self, id: usize, crash: Option<Error>) -> Comeback {
        let device = &mut self.devices[id];
        (device.running, device.ask_at) = (None, None);
        let comeback = self.scheduler.processor_down(id, std::mem::take(&mut device.held).into(), crash, self.now);
        self.collect();
        comeback
    }

    pub fn give_up_on(&mut self, id: usize) {
        self.scheduler.give_up_on(id, self.now);
        self.collect();
    }

    pub fn is_healthy(&self, model: usize) -> bool {
        self.scheduler.is_healthy(model, self.now)
    }

    pub fn forecast(&self, model: usize, cost: u64) -> Forecast {
        self.scheduler.forecast(Prospect { model, cost, patient: true, behind: 0 }, self.now)
    }

    pub fn bring_up(&mut self, id: usize) {
        let Device { profile, runs_function, .. } = &self.devices[id];
        let profiles = (0..=FUNCTION).map(|model| ((model == FUNCTION) == *runs_function).then(|| profile.clone()));
        self.scheduler.processor_up(id, profiles.collect());
    }

    pub fn chosen_cost(&self, device: usize) -> u64 {
        self.costs(device).chosen
    }

    pub fn costs(&self, device: usize) -> BatchCosts {
        self.scheduler.batch_costs(device, self.now).into_iter().flatten().next().unwrap()
    }

    pub fn ended_at(&self, job: usize) -> Duration {
        self.ended[&job].0
    }

    pub fn error(&self, job: usize) -> Option<(Code, Option<usize>)> {
        self.ended[&job].1.as_ref().err().map(|error| (error.code, error.index))
    }

    pub fn run_for(&mut self, time: Duration) {
        let until = self.now + time;
        while self.step(Some(until)) {}
        self.now = until;
    }

    pub fn run_until_idle(&mut self) {
        while self.step(None) {}
    }

    pub fn run_until_ended(&mut self, job: usize) {
        while !self.ended.contains_key(&job) {
            assert!(self.step(None), "job {job} never ends");
        }
    }

    /// Offers work to every processor, and moves on to the next event, unless there is none by `until`.
    fn step(&mut self, until: Option<Instant>) -> bool {
        (0..self.devices.len()).for_each(|id| self.pull(id));
        self.collect();
        let events = self.devices.iter().flat_map(|device| [device.running.map(|(end, _)| end), device.ask_at]);
        let Some(next) = events.flatten().min().filter(|&next| until.is_none_or(|until| next <= until)) else {
            return false;
        };
        self.now = next;
        for (id, device) in self.devices.iter_mut().enumerate() {
            if let Some((_, took)) = device.running.take_if(|(end, _)| *end <= next) {
                let batch = device.held.pop_front().unwrap();
                let fails = device.broken || batch.inputs().iter().any(|input| input.poison);
                let echo = |input: &Input| match input.cost {
                    _ if fails => Err(Error::new(Code::FunctionFailed, "raised")),
                    _ if cost_of(batch.inputs()) > device.memory => Err(Error::new(Code::DeviceMemoryFull, "full")),
                    BAD_COST => Err(Error::new(Code::InferenceFailed, "bad")),
                    _ => Ok(*input),
                };
                let outputs = batch.inputs().iter().map(echo).collect();
                let gpu_memory = device.reported_memory.map(|max_cost| GpuMemory { held_bytes: 0, max_cost });
                self.scheduler.complete(id, batch, Finished { outputs, took, gpu_memory }, next);
                device.busy += took;
            }
        }
        self.collect();
        true
    }

    fn pull(&mut self, id: usize) {
        let (at, device) = (self.elapsed(), &mut self.devices[id]);
        device.ask_at = loop {
            match self.scheduler.next_batch(id, self.now) {
                Next::Wait { until, .. } => break until,
                Next::Retire => break None,
                Next::Kill => {
                    device.kills += 1;
                    self.take_down(id, None);
                    self.bring_up(id);
                    return self.pull(id);
                }
                Next::Run(batch) => {
                    for input in batch.inputs() {
                        assert_eq!(input.model, batch.model(), "a batch holds one model's items");
                        assert!(
                            batch.is_probe() || !self.ended.contains_key(&input.job),
                            "an ended job reached a device"
                        );
                    }
                    let (inputs, staged) = (batch.inputs().to_vec(), !device.held.is_empty());
                    self.launches.push(Launch { device: id, at, inputs, staged, is_probe: batch.is_probe() });
                    device.held.push_back(batch);
                    assert!(device.held.len() <= 2, "at most one batch is staged");
                }
            }
        };
        if let (None, Some(batch)) = (device.running, device.held.front()) {
            let cost = cost_of(batch.inputs());
            let took = ms(if cost > device.memory { 0.1 } else { (device.time)(cost) });
            device.running = Some((self.now + took, took));
        }
    }

    fn collect(&mut self) {
        for (job, outcome) in self.scheduler.take_ended() {
            assert!(self.ended.insert(job, (self.elapsed(), outcome)).is_none(), "job {job} ended twice");
        }
    }
}

//! Starting the processor that holds the built-in models on one device, and starting it again.

use std::{
    collections::BTreeMap,
    env, io,
    num::NonZeroU16,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::{
    ExecutorSpec, Item, ModelId, ServedModel, WarmProcessor,
    child::{ChildProcessor, Limits},
    platform,
};

use batchd_processor::{Assignment, Loaded, LoadedPath, MAX_GPU_TOKENS, ModelToLoad};
use parking_lot::Mutex;

use super::{adapters::BuiltIn, discovery::cuda_command};
use crate::{
    catalog::Catalog,
    config::{Config, Device},
    lease::Lease,
    value::{Input, Output},
};

/// No CPU gains from a larger batch.
const MAX_CPU_TOKENS: u64 = 16_384;

/// Threads that each take their own inputs through the model are a sixth faster than those that share one's layers.
const TOKENS_PER_THREAD: u64 = 160;

/// With several turns each, threads seldom wait for the last of them.
const OFFLINE_GROUPS: u64 = 8;

/// The CPU's processor sees no other variable, so it inherits no secret.
const INHERITED: [&str; 2] = ["LD_LIBRARY_PATH", "RUST_BACKTRACE"];

pub type Executor = ExecutorSpec<Input, Output>;

/// By model, the path that a device's latest processor chose.
pub type Paths = Arc<Mutex<BTreeMap<ModelId, LoadedPath>>>;

/// This executable, with one of its hidden commands.
pub fn own_command(name: &str) -> io::Result<Command> {
    let mut command = Command::new(platform::own_executable()?);
    command.arg0("batchd").arg(name);
    Ok(command)
}

#[derive(Debug)]
pub enum Program {
    Cpu { threads: NonZeroU16 },
    Cuda { executable: PathBuf, uuid: String },
}

impl Program {
    fn command(&self) -> io::Result<Command> {
        let mut command;
        match self {
            Self::Cpu { threads } => {
                command = own_command("processor")?;
                command.env_clear().env("RAYON_NUM_THREADS", threads.to_string());
                command.envs(INHERITED.into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
            }
            Self::Cuda { executable, uuid } => {
                command = cuda_command(executable, "serve");
                command.env("CUDA_VISIBLE_DEVICES", uuid);
            }
        }
        // candle's second pool spins after each use, on cores that other work needs.
        command.env("CANDLE_NUM_THREADS", "1");
        Ok(command)
    }
}

/// All that it takes to start one device's processor.
pub struct Launcher {
    pub device: Device,
    program: Program,
    assignment: Assignment,
    served: Vec<ServedModel<Input>>,
    limits: Limits,
    restart_wait: Duration,
    /// A model keeps its ID for as long as a processor may hold it.
    _leases: Vec<Arc<Lease>>,
}

/// A processor that has loaded and warmed up those of its models that it could.
pub struct Launched {
    pub loaded: Loaded,
    /// Why the tuned CUDA paths were left out, if they were.
    tuned_fault: Option<String>,
    warm: WarmProcessor<Input, Output>,
}

impl Launcher {
    pub fn new(config: &Config, catalog: &Catalog, device: Device, program: Program, models: &[ModelId]) -> Self {
        let to_load = |&id: &ModelId| {
            let loaded = &catalog.loaded[&id];
            (id, ModelToLoad { network: loaded.model.network.clone(), precision: loaded.identity.precision })
        };
        let device_ceiling = config.devices.get(&device).and_then(|device| device.max_batch_size);
        let served = |&model: &ModelId| {
            let loaded = &catalog.loaded[&model];
            let example = loaded.model.network.samples.last();
            ServedModel {
                model,
                example: example
                    .map(|text| Item { cost: text.ids.len() as u64, input: Input::Tokens(text.clone().into()) }),
                max_items: device_ceiling
                    .into_iter()
                    .chain(loaded.max_batch_size)
                    .min()
                    .map_or(usize::MAX, usize::from),
                least_cost: match &program {
                    Program::Cpu { threads } => {
                        let image =
                            example.filter(|example| !example.pixels.is_empty()).map(|image| image.ids.len() as u64);
                        let groups = u64::from(threads.get()) * if config.is_offline { OFFLINE_GROUPS } else { 1 };
                        MAX_CPU_TOKENS.min(groups * image.unwrap_or(TOKENS_PER_THREAD))
                    }
                    Program::Cuda { .. } => 0,
                },
                max_cost: if device == Device::Cpu { MAX_CPU_TOKENS } else { MAX_GPU_TOKENS },
                is_steady: true,
                time_limit: Some(loaded.time_limit(config)),
            }
        };
        let load_timeouts =
            models.iter().map(|&model| catalog.loaded[&model].load_timeout.unwrap_or(config.load_timeout));
        let limits = Limits { load_timeout: load_timeouts.max().unwrap_or_default(), memory_bytes: None };
        let _leases = models.iter().map(|model| catalog.loaded[model].lease.clone()).collect();
        let (served, models) = (models.iter().map(served).collect(), models.iter().map(to_load).collect());
        let assignment = Assignment { instruction_set: config.cpu_instructions.0, plain_only: false, models };
        Self { device, program, assignment, served, limits, restart_wait: config.restart_wait, _leases }
    }

    pub fn order(&self) -> String {
        let Self { device, program, assignment, served, limits, restart_wait, .. } = self;
        format!("{:?}", (device, program, assignment.instruction_set, served, limits, restart_wait))
    }

    pub fn models(&self) -> impl Iterator<Item = ModelId> {
        self.served.iter().map(|served| served.model)
    }

    pub fn launch(&self) -> io::Result<Launched> {
        // Another try at a GPU that hangs would only take the whole timeout again.
        let may_retry = |error: &io::Error| self.device != Device::Cpu && error.kind() != io::ErrorKind::TimedOut;
        // A kernel that faults takes its process along, so only a new one can try the plain path. That is far slower,
        // so a fault that does not come again is no reason for it.
        let retry = |error| if may_retry(&error) { self.launch_with(None) } else { Err(error) };
        let go_plain = |error| if may_retry(&error) { self.launch_with(Some(error.to_string())) } else { Err(error) };
        self.launch_with(None).or_else(retry).or_else(go_plain)
    }

    fn launch_with(&self, tuned_fault: Option<String>) -> io::Result<Launched> {
        let (started, assignment) =
            (Instant::now(), Assignment { plain_only: tuned_fault.is_some(), ..self.assignment.clone() });
        let (processor, mut loaded): (_, Loaded) =
            ChildProcessor::spawn(self.program.command()?, &assignment, self.limits)?;
        for path in loaded.values_mut().flatten() {
            path.rejected.extend(tuned_fault.iter().map(|fault| format!("tuned CUDA: {fault}")));
        }
        let served = self.served.iter().filter(|served| loaded[&served.model].is_ok());
        Ok(Launched { warm: WarmProcessor::new(Box::new(BuiltIn(processor)), served, started)?, loaded, tuned_fault })
    }

    /// An executor that begins with `first`. Each later processor must load all the models that this one did, and in the
    /// same way, so that a passing fault does not leave a GPU on the plain path.
    pub fn into_executor(mut self, mut first: Launched, catalog: &Catalog, paths: Paths) -> Executor {
        first.loaded.retain(|_, path| path.is_ok());
        self.assignment.models.retain(|id, _| first.loaded.contains_key(id));
        self.served.retain(|served| first.loaded.contains_key(&served.model));
        self.executor(Some(first), catalog, paths)
    }

    /// An executor that starts only to take over, with as many of its models as fit then.
    pub fn into_standby(self, catalog: &Catalog, paths: Paths) -> Executor {
        self.executor(None, catalog, paths)
    }

    fn executor(self, mut first: Option<Launched>, catalog: &Catalog, paths: Paths) -> Executor {
        let (device, restart_wait, is_standby) = (self.device, self.restart_wait, first.is_none());
        let stands_in_for = self.models().filter(|_| is_standby).collect();
        let tuned_fault = first.as_ref().and_then(|first| first.tuned_fault.clone());
        let names: BTreeMap<_, _> = self.models().map(|model| (model, catalog.name_of(model))).collect();
        let threads = if let Program::Cpu { threads } = self.program { Some(threads.get()) } else { None };
        let launch = move || {
            let Launched { loaded, warm, .. } =
                first.take().map_or_else(|| self.launch_with(tuned_fault.clone()), Ok)?;
            for (id, path) in loaded {
                let (model, network) = (&names[&id], &self.assignment.models[&id].network);
                let path = match path {
                    Ok(path) => path,
                    Err(reason) if is_standby && !warm.profiles.is_empty() => {
                        tracing::error!(model, %device, reason, "not loaded here");
                        continue;
                    }
                    Err(why) => return Err(io::Error::other(format!("cannot load the model {model}: {why}"))),
                };
                for reason in &path.rejected {
                    tracing::warn!(model, %device, reason, "a faster path failed the check at load");
                }
                let pooling: Vec<_> = network.pooling.iter().map(ToString::to_string).collect();
                tracing::info!(model, %device, threads, path = path.path, pooling = pooling.join("+"), "loaded");
                paths.lock().insert(id, path);
            }
            if is_standby {
                tracing::warn!(%device, "taking over, since a model has lost its last GPU");
            }
            Ok(warm)
        };
        ExecutorSpec {
            name: device.to_string(),
            device: device.to_string().into(),
            launch: Box::new(launch),
            restart_wait,
            stands_in_for,
        }
    }
}

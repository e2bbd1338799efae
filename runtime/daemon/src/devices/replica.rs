//! Starting a replica of a user's function.

use std::{
    env, io,
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::{ExecutorSpec, Item, ServedModel, WarmProcessor, child::LineProcessor};

use super::{
    adapters::Replica,
    launch::{Executor, own_command},
};
use crate::{
    catalog::Function,
    config::{Device, Program},
    value::Input,
};

const PYTHON_HOST: &str = include_str!("serve_function.py");
/// The host travels in a variable, which keeps it out of `ps`. The working folder leaves the path first, lest a user's
/// `json.py` stand in for Python's.
const RUN_HOST: &str =
    "import sys; sys.path[:] = filter(None, sys.path); import os; exec(os.environ.pop('BATCHD_HOST'))";
/// What the daemon itself is trusted with, beside its `BATCHD_*` settings.
const SECRETS: [&str; 4] = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "NOTIFY_SOCKET", "CREDENTIALS_DIRECTORY"];

/// `gpu` is the UUID of the one GPU that it may see.
pub fn executor(
    function: Arc<Function>,
    index: usize,
    device: Device,
    gpu: Option<String>,
    max_items: usize,
    restart_wait: Duration,
) -> Executor {
    let example = function.example.clone().map(|json| Item { input: Input::Json(json), cost: 1 });
    let mut served =
        ServedModel { example, time_limit: Some(function.time_limit), ..ServedModel::function(function.id, max_items) };
    let name = format!("{} on {device}", function.name);
    let launch = move || {
        let (started, model) = (Instant::now(), &function.name);
        let launched = LineProcessor::spawn(
            model,
            command(&function, index, gpu.as_deref()),
            own_command("guard")?,
            function.limits,
        )
        .and_then(|child| WarmProcessor::new(Box::new(Replica(child, function.clone())), [&served], started));
        // A restart follows a failure, when the example might hang, with no caller whose leaving would end it.
        served.example = None;
        let mut warm = launched.map_err(|error| io::Error::other(format!("cannot load the model {model}: {error}")))?;
        warm.profiles.values_mut().for_each(|profile| profile.restart_time = Some(warm.load_time));
        tracing::info!(model, %device, replica = index, pid = warm.processor.pid(), "loaded");
        Ok(warm)
    };
    ExecutorSpec {
        name,
        device: device.to_string().into(),
        launch: Box::new(launch),
        restart_wait,
        stands_in_for: Vec::new(),
    }
}

fn command(function: &Function, index: usize, gpu: Option<&str>) -> Command {
    let mut command = Command::new(match &function.program {
        Program::Python { interpreter: program, .. } | Program::Command { program, .. } => program,
    });
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("BATCHD_") || SECRETS.contains(&name)) {
            command.env_remove(name);
        }
    }
    match &function.program {
        Program::Python { module, name, .. } => {
            command.args(["-u", "-c", RUN_HOST, module, name]).env("BATCHD_HOST", PYTHON_HOST)
        }
        Program::Command { arguments, .. } => command.args(arguments),
    };
    command.env("CUDA_VISIBLE_DEVICES", gpu.unwrap_or_default()).env("BATCHD_REPLICA", index.to_string());
    command.envs(&function.env).current_dir(&function.folder);
    command
}

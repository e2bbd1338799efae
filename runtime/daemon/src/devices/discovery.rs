//! Finding the GPUs. The daemon never touches CUDA itself: a child process lists them.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use batchd_core::nvml;
use batchd_processor::{BUILD, gpus::FoundGpu};
use serde::{Deserialize, Serialize};
use wait_timeout::ChildExt;

use super::launch::own_command;

const EXECUTABLE: &str = "batchd-cuda";
/// A driver that is not in persistence mode can take seconds for each GPU.
const LIST_TIMEOUT: Duration = Duration::from_secs(60);
const NVML_TIMEOUT: Duration = Duration::from_secs(2);
/// The dynamic loader's, when a library is missing.
const LOADER_STATUS: i32 = 127;
const SECRET_WORDS: [&str; 7] = ["BATCHD_", "TOKEN", "SECRET", "PASSWORD", "KEY", "CREDENTIAL", "PROXY"];

pub struct Gpus {
    pub executable: PathBuf,
    /// `cuda:N` is the Nth.
    pub found: Vec<FoundGpu>,
}

/// Why a GPU is not used.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Obstacle {
    pub reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

impl Obstacle {
    fn new(reason: String, cure: &str) -> Self {
        Self { reason, cure: Some(cure.to_owned()) }
    }

    /// On a machine with no GPU, there is nothing to cure.
    fn in_view_of_the_hardware(self) -> Self {
        let mut installed = nvml::installed_gpus(NVML_TIMEOUT);
        installed.dedup();
        let cure = self.cure.filter(|_| !installed.is_empty());
        Self { cure: cure.map(|cure| format!("to use this machine's {}, {cure}", installed.join(" and "))), ..self }
    }
}

/// The driver and its tools are set up by many variables, so all are passed on but those that look like secrets.
pub fn cuda_command(executable: &Path, action: &str) -> Command {
    let mut command = Command::new(executable);
    for (name, _) in env::vars_os() {
        if SECRET_WORDS.iter().any(|word| name.to_string_lossy().to_uppercase().contains(word)) {
            command.env_remove(name);
        }
    }
    command.args([action, BUILD]);
    command
}

/// Functions need the driver, and not `batchd-cuda`.
pub fn find_gpus_for_functions() -> Result<Vec<FoundGpu>> {
    let Output { status, stdout, stderr } = list(own_command("gpus")?)?;
    ensure!(status.success(), "{}", String::from_utf8_lossy(&stderr).trim().trim_start_matches("error: "));
    Ok(serde_json::from_slice(&stdout)?)
}

pub fn find_gpus() -> Result<Gpus, Obstacle> {
    search().map_err(Obstacle::in_view_of_the_hardware)
}

fn search() -> Result<Gpus, Obstacle> {
    const INSTALL: &str = "install batchd-cuda from the same source as batchd, as the README shows";
    const DRIVER: &str = "check that `nvidia-smi` works, and that the driver is 580 or later";
    const LIBRARIES: &str = "install CUDA 13's libraries, or add their folder to LD_LIBRARY_PATH";

    let beside = env::current_exe().ok().map(|own| own.with_file_name(EXECUTABLE)).filter(|path| path.is_file());
    let Some(executable) = beside.or_else(|| which::which(EXECUTABLE).ok()) else {
        return Err(Obstacle::new(format!("{EXECUTABLE} is neither beside batchd nor on PATH"), INSTALL));
    };
    let failed = |why: &str, cure| Obstacle::new(format!("{} cannot list the GPUs: {why}", executable.display()), cure);
    let Output { status, stdout, stderr } =
        list(cuda_command(&executable, "list")).map_err(|error| failed(&format!("{error:#}"), DRIVER))?;
    if !status.success() {
        let stderr = String::from_utf8_lossy(&stderr);
        let why = stderr.lines().next().map_or(status.to_string(), str::to_owned);
        let cure = match status.code() {
            _ if why.contains(BUILD) => INSTALL,
            Some(LOADER_STATUS) if !why.contains("libcuda.so") => LIBRARIES,
            _ => DRIVER,
        };
        return Err(failed(&why, cure));
    }
    let found: Vec<FoundGpu> = serde_json::from_slice(&stdout).map_err(|error| failed(&error.to_string(), INSTALL))?;
    match env::var("CUDA_VISIBLE_DEVICES") {
        _ if !found.is_empty() => Ok(Gpus { executable, found }),
        Ok(visible) => {
            Err(Obstacle::new(format!("CUDA_VISIBLE_DEVICES={visible:?} shows no GPU"), "change or unset it"))
        }
        Err(_) => Err(Obstacle::new("CUDA sees no GPU".into(), DRIVER)),
    }
}

fn list(mut command: Command) -> Result<Output> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let ended = child.wait_timeout(LIST_TIMEOUT)?.is_some();
    // One that is stuck in the driver may outlast even this, so it is not waited for.
    child.kill()?;
    ensure!(ended, "it gave no answer in {} s", LIST_TIMEOUT.as_secs());
    child.wait_with_output().context("its output is unreadable")
}

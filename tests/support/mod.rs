mod cases;
mod daemon;
mod families;
mod functions;
mod model;

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use base64::Engine;
pub use cases::*;
pub use daemon::{Daemon, Reply, read_to_close};
pub use families::*;
pub use functions::*;
pub use model::{TINY, TinyModel, fixture, fixture_path};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// The built executable. `ci/gpu-check` takes it to another machine, and says there where it is.
pub fn executable() -> PathBuf {
    std::env::var_os("BATCHD_TEST_EXECUTABLE").unwrap_or(env!("CARGO_BIN_EXE_batchd").into()).into()
}

pub fn batchd() -> Command {
    command_for(&executable())
}

/// A copy of the executable, alone in `folder`, that finds nothing on PATH.
pub fn batchd_in(folder: &Path) -> Command {
    let copy = folder.join("batchd");
    // It is copied once, since a killed daemon's children may still be running the file. `cp` does it, since a file
    // that this process had open for writing could not be run while another test forks.
    assert!(copy.exists() || Command::new("cp").arg(executable()).arg(&copy).status().unwrap().success());
    let mut command = command_for(&copy);
    command.env("PATH", "/nonexistent");
    command
}

/// Writes a shell script that can be run at once.
pub fn write_script(path: &Path, body: &str) {
    let write = "printf '#!/bin/sh\\n%s\\n' \"$1\" >\"$0\" && chmod +x \"$0\"";
    assert!(Command::new("sh").args(["-c", write]).arg(path).arg(body).status().unwrap().success());
}

/// With none of this shell's `BATCHD_*` variables.
fn command_for(executable: &Path) -> Command {
    let mut command = Command::new(executable);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("BATCHD_")) {
        command.env_remove(name);
    }
    command
}

/// What a command that succeeds prints.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Asserts that a command fails, without a panic, and that its message has all of `words`.
#[track_caller]
pub fn assert_refused(command: &mut Command, words: &[&str]) {
    let Err(message) = Daemon::try_spawn(command) else { panic!("{command:?} was not refused for {words:?}") };
    assert!(
        words.iter().all(|word| message.contains(word)) && !message.contains("panicked"),
        "no {words:?} in: {message}"
    );
}

#[allow(dead_code, reason = "only the long runs have settings")]
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |number| number.parse().unwrap())
}

pub fn proc_file(pid: Pid, name: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default()).into_owned()
}

/// Whether a `stat` file has one of these letters as its state, or is gone.
fn is_in_state(stat: &str, letters: &[char]) -> bool {
    stat.rsplit_once(") ").is_none_or(|(_, rest)| rest.starts_with(letters))
}

pub fn has_ended(pid: Pid) -> bool {
    is_in_state(&proc_file(pid, "stat"), &['Z'])
}

/// Returns once every thread has stopped. On a busy machine, they run on for many milliseconds after the signal.
#[track_caller]
pub fn freeze(pid: Pid) {
    kill_process(pid, Signal::STOP).unwrap();
    eventually("it froze", || {
        let mut threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        threads.all(|id| is_in_state(&proc_file(pid, &format!("task/{}/stat", id.file_name().display())), &['T', 'Z']))
    });
}

#[track_caller]
pub fn thaw(pid: Pid) {
    kill_process(pid, Signal::CONT).unwrap();
}

pub fn as_pid(number: &Value) -> Pid {
    Pid::from_raw(number.as_i64().unwrap() as i32).unwrap()
}

/// Waits for something that must happen. The limit only turns a hang into a failure.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(60), "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A vector from a list of numbers, or from base64.
#[track_caller]
pub fn vector(value: &Value) -> Vec<f32> {
    match value.as_str() {
        Some(text) => bytemuck::pod_collect_to_vec(&base64::engine::general_purpose::STANDARD.decode(text).unwrap()),
        None => serde_json::from_value(value.clone()).unwrap(),
    }
}

#[track_caller]
pub fn vectors(list: &Value) -> Vec<Vec<f32>> {
    list.as_array().unwrap_or_else(|| panic!("not a list: {list}")).iter().map(vector).collect()
}

pub fn length(vector: &[f32]) -> f64 {
    vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// The largest distance between two matching vectors, over the length of the expected one.
#[track_caller]
pub fn worst_error(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> f64 {
    assert_eq!(actual.iter().map(Vec::len).collect::<Vec<_>>(), expected.iter().map(Vec::len).collect::<Vec<_>>());
    let error =
        |(a, e): (&Vec<f32>, &Vec<f32>)| length(&a.iter().zip(e).map(|(a, e)| a - e).collect::<Vec<_>>()) / length(e);
    actual.iter().zip(expected).map(error).max_by(f64::total_cmp).unwrap()
}

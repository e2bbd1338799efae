//! The log, on standard error. Nothing that a caller sent as input goes into it.

use std::io::{IsTerminal, stderr};

use serde::{Deserialize, Serialize};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(Debug, Clone, Copy, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

pub fn start(format: LogFormat, level: LogLevel) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Libraries log requests and their contents at their lower levels.
    let filter = Targets::new().with_target("batchd", level).with_default(Level::ERROR);
    // A closed standard error is no reason to stop serving.
    let layer = fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => layer.with_ansi(stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer.with_filter(filter)).init();
}

/// Reports the error that ends the process: in the log's format, once that is known.
pub fn fatal(error: &anyhow::Error) {
    match tracing::dispatcher::has_been_set() {
        true => tracing::error!("{error:#}"),
        false => eprintln!("error: {error:#}"),
    }
}

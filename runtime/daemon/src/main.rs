//! The `batchd` executable: its commands, configuration and routes.

mod admission;
mod answer;
mod budget;
mod catalog;
mod client;
mod commands;
mod config;
mod content;
mod control;
mod devices;
mod history;
mod intake;
mod items;
mod json;
mod lease;
mod ledger;
mod logging;
mod metrics;
mod node;
mod output;
mod overflow;
mod pem;
mod pipeline;
mod pool;
mod prepare;
mod routes;
mod server;
mod status;
mod store;
mod systemd;
mod value;

use std::{path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};

use crate::config::{Config, Overrides};

/// It keeps activations' memory from batch to batch, aligns it to cache lines, and puts weights on huge pages.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A batched-inference daemon
#[derive(Parser)]
#[command(version = batchd_processor::BUILD)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve models over HTTP
    Serve {
        #[command(flatten)]
        file: ConfigFile,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Validate a configuration, and print it with its defaults
    Check {
        /// A TOML configuration
        #[arg(env = "BATCHD_CONFIG")]
        file: PathBuf,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Show what a running daemon is doing
    Status(commands::status::Options),
    /// Have a running daemon apply its configuration file as it is now
    Reload(commands::control::Reload),
    /// Have a running daemon finish a device's batches and free its memory
    Suspend(commands::control::OnDevice),
    /// Bring a suspended device back
    Resume(commands::control::OnDevice),
    /// Write a model to a folder that serves on a host with no network
    Pull(commands::pull::Options),
    /// Time the models at each batch size, or load a running server
    Bench {
        #[command(flatten)]
        options: Box<commands::bench::Options>,
        #[command(flatten, next_help_heading = "Configuration")]
        file: ConfigFile,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Put whole files through a model; after an interruption, the same command carries on
    #[command(mut_args(commands::run::without_serving))]
    Run {
        #[command(flatten)]
        file: ConfigFile,
        #[command(flatten)]
        overrides: Overrides,
        #[command(flatten)]
        options: Box<commands::run::Options>,
    },
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// The child process that `serve` and `bench` start
    #[command(hide = true)]
    Processor,
    /// The child process that ends a function's process group
    #[command(hide = true)]
    Guard,
    /// The child process that lists the GPUs
    #[command(hide = true)]
    Gpus,
}

#[derive(clap::Args)]
struct ConfigFile {
    /// A TOML configuration. Flags override BATCHD_* variables, which override the file
    #[arg(long, env = "BATCHD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve { file, overrides } => commands::serve::run(file.config, overrides),
        Command::Reload(options) => commands::control::reload(&options),
        Command::Suspend(options) => commands::control::change_device(&options, "suspend"),
        Command::Resume(options) => commands::control::change_device(&options, "resume"),
        Command::Check { file, overrides } => commands::check(&Config::load(Some(&file), &overrides)?),
        Command::Status(options) => commands::status::run(&options),
        Command::Pull(options) => commands::pull::run(&options),
        Command::Completions { shell } => commands::completions(shell, Cli::command()),
        Command::Bench { options, file, overrides } => {
            commands::bench::run(file.config.as_deref(), &overrides, &options)
        }
        Command::Run { file, overrides, options } => commands::run::run(file.config.as_deref(), &overrides, *options),
        Command::Processor => batchd_processor::cpu::run(),
        Command::Guard => Ok(batchd_core::child::guard()?),
        Command::Gpus => batchd_processor::gpus::print(),
    }
}

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| config::naming_the_variable(error).exit());
    match run(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            logging::fatal(&error);
            ExitCode::FAILURE
        }
    }
}

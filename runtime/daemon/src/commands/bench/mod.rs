//! `batchd bench`

mod input;
mod load;
mod sweep;

use std::path::Path;

use anyhow::Result;
use batchd_bench::{Report, ReportFile};
use serde::Serialize;

use crate::config::{Config, Overrides};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Print an array of rows in place of the table
    #[arg(long)]
    json: bool,
    /// Also write a report, as .json, .csv, .html or .svg; may be repeated
    #[arg(long, value_name = "FILE")]
    output: Vec<ReportFile>,
    #[command(flatten, next_help_heading = "Batch sizes")]
    sweep: sweep::Plan,
    #[command(flatten, next_help_heading = "Loading a server")]
    load: load::Target,
    #[command(flatten, next_help_heading = "Reading the input")]
    input: input::Source,
}

pub fn run(file: Option<&Path>, overrides: &Overrides, options: &Options) -> Result<()> {
    match &options.load.server {
        Some(server) => options.show(&options.load.run(server, overrides, &options.input)?),
        None => options.show(&options.sweep.run(&Config::load(file, overrides)?, &options.input)?),
    }
}

impl Options {
    fn show(&self, report: &Report<impl Serialize>) -> Result<()> {
        let written = self.output.iter().try_for_each(|file| report.write(file));
        super::print(&if self.json { report.json()? } else { report.text() }).and(written)
    }
}

//! The items that a benchmark sends.

use std::path::PathBuf;

use anyhow::{Context, Result};
use batchd_files::{Reading, Takes};
use batchd_models::SAMPLE_TEXTS;
use serde_json::Value;

#[derive(clap::Args)]
pub struct Source {
    /// A file or a folder, as `batchd run` reads it [default: built-in text]
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    #[command(flatten)]
    reading: Reading,
}

pub fn built_in_texts() -> Vec<Value> {
    SAMPLE_TEXTS.map(Value::from).into()
}

impl Source {
    pub fn read(&self, takes: Takes) -> Result<Option<Vec<Value>>> {
        let Some(path) = &self.input else { return Ok(None) };
        let items = batchd_files::sample(path.clone(), self.reading.clone(), takes).context("--input")?;
        Ok(Some(items.iter().map(|item| serde_json::from_str(item)).collect::<Result<_, _>>()?))
    }
}

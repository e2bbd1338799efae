//! The items that a benchmark sends.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use batchd_models::SAMPLE_TEXTS;
use serde::Deserialize;
use serde_json::Value;

use crate::config::read_text;

#[derive(clap::Args)]
pub struct Source {
    /// One text on each line, or in a .jsonl file, objects with a "text" [default: built-in text]
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
}

pub fn built_in_texts() -> Vec<Value> {
    SAMPLE_TEXTS.map(Value::from).into()
}

impl Source {
    pub fn read(&self) -> Result<Option<Vec<Value>>> {
        self.input.as_ref().map(|file| read_texts(file).with_context(|| file.display().to_string())).transpose()
    }
}

fn read_texts(file: &Path) -> Result<Vec<Value>> {
    #[derive(Deserialize)]
    struct Line {
        text: Value,
    }

    let content = read_text(file)?;
    let is_json = |extension: &std::ffi::OsStr| {
        ["jsonl", "ndjson", "json"].iter().any(|json| extension.eq_ignore_ascii_case(json))
    };
    let texts: Vec<Value> = if file.extension().is_some_and(is_json) {
        let lines = serde_json::Deserializer::from_str(&content).into_iter::<Line>();
        let texts = lines.map(|line| line.map(|line| line.text)).collect::<Result<_, _>>();
        texts.context("expected one object with a \"text\" on each line")?
    } else {
        content.split(['\n', '\r']).filter(|line| !line.trim().is_empty()).map(Value::from).collect()
    };
    ensure!(!texts.is_empty(), "the file has no text");
    Ok(texts)
}

//! Jobs whose model gives each item back, so that the output shows how the input was read.

mod columns;
mod messy;
mod resuming;

use std::{collections::BTreeMap, fs, path::PathBuf};

use anyhow::Result;
use batchd_files::{Input, Job, Opened, Output, Reading, Recorder, Results, Shard, Sources, Takes, Target};
use clap::Parser;
use serde_json::Value;
use tempfile::TempDir;

#[derive(Parser)]
struct Flags {
    inputs: Vec<PathBuf>,
    #[arg(long, default_value = "out.jsonl")]
    output: PathBuf,
    #[arg(long)]
    overwrite: bool,
    #[arg(long, default_value = "1/1")]
    shard: Shard,
    #[command(flatten)]
    reading: Reading,
}

struct Folder {
    root: TempDir,
    takes: Takes,
}

impl Folder {
    fn new(takes: Takes) -> Self {
        Self { root: TempDir::new().unwrap(), takes }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self
    }

    /// `next_size` gives each chunk's rows, or stops the job. It gives the number of rows that went to the model.
    fn run(&self, command: &str, mut next_size: impl FnMut() -> Option<usize>) -> Result<usize> {
        let Flags { inputs, output, overwrite, shard, reading } =
            Flags::try_parse_from(format!("run {command}").split_whitespace())?;
        let target = Target::new(self.root.path().join(output), overwrite)?;
        let sources = Sources::new(inputs.iter().map(|input| self.root.path().join(input)).collect(), &target)?;
        let input = Input::survey(&sources, reading, self.takes, &target)?;
        let job = Job { shard, settings: BTreeMap::new(), kind: None, metadata: BTreeMap::new() };
        let Opened::Unfinished(mut recorder) = Recorder::open(&target, &input, job)? else { return Ok(0) };
        let ((mut rows, _), mut fresh) = (recorder.resume(|_, _| Ok(()))?, 0);
        while let Some(size) = next_size() {
            let Some(chunk) = rows.chunk(size, usize::MAX)? else {
                recorder.finish(|| Ok(()))?;
                break;
            };
            let outcomes = chunk.items().map(|item| Ok(Output::Json(item.into()))).collect();
            fresh += recorder.record(&chunk, Results { outcomes, truncated: 0 })?.len();
        }
        Ok(fresh)
    }

    fn finish(&self, command: &str) -> Result<usize> {
        self.run(command, || Some(2))
    }

    fn output(&self, name: &str) -> Vec<Value> {
        fs::read_to_string(self.path(name)).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn rows(&self, command: &str) -> Value {
        self.finish(&format!("{command} --overwrite")).unwrap();
        self.output("out.jsonl").into()
    }

    /// Each row's output, or for one that failed, its line.
    #[track_caller]
    fn items(&self, command: &str) -> Value {
        let rows = self.rows(command);
        rows.as_array().unwrap().iter().map(|row| row.get("output").unwrap_or(&row["error"]["line"]).clone()).collect()
    }

    #[track_caller]
    fn assert_refused(&self, command: &str, words: &[&str]) {
        let message = format!("{:#}", self.finish(command).expect_err(command));
        assert!(words.iter().all(|word| message.contains(word)), "no {words:?} in: {message}");
    }
}

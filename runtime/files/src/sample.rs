//! The first items of an input, for a benchmark.

use std::path::PathBuf;

use anyhow::{Result, anyhow};

use crate::{Input, Reading, Shard, Sources, Takes, Target};

const MOST_ROWS: usize = 10_000;
const MOST_BYTES: usize = 64 << 20;

/// Each is JSON. A row that cannot be read is an error, since leaving it out would change what is timed.
pub fn sample(path: PathBuf, reading: Reading, takes: Takes) -> Result<Vec<String>> {
    // A pipe is copied beside a job's output, and here there is none.
    let folder = tempfile::tempdir()?;
    let target = Target::new(folder.path().join("none.jsonl"), false)?;
    let input = Input::survey(&Sources::new(vec![path], &target)?, reading, takes, &target)?;
    let rows = input.read(Shard::WHOLE).chunk(MOST_ROWS, MOST_BYTES)?.into_iter().flat_map(|chunk| chunk.0);
    rows.map(|row| row.item.clone().map_err(|fault| anyhow!("{}: {}", row.place(), fault.message))).collect()
}

//! Keeps the model busy with chunks of rows, and records their results in order.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use batchd_files::{Chunk, Recorder, Results, Rows};
use tokio::{runtime::Runtime, task::JoinHandle, time::timeout};

use super::{backend::Backend, progress::Progress, stop::Stop};

/// A chunk is about this much work, which is also about how much an interruption loses of what was finished.
const CHUNK_SECONDS: f64 = 1.0 / 16.0;
const CHUNK_BYTES: usize = 1 << 20;
/// What is in flight weighs at most this, and a chunk more.
const WINDOW: usize = 2048;
/// So there are 32 full chunks in flight.
const FULL_CHUNK_WEIGHT: usize = 64;
/// So there are 64 MiB of rows.
const BYTES_A_WEIGHT: usize = 32 << 10;
/// How often a wait is left, to show progress and to look for a signal.
const TICK: Duration = Duration::from_millis(100);

pub struct Pace {
    least_rows: usize,
    most_rows: usize,
    least_weight: usize,
}

impl Pace {
    /// A function's batch may take minutes whatever its size, and many replicas may each want a full one. So in this
    /// process it gets many rows at once, in chunks as small as one. On a server, each chunk takes a connection.
    pub fn new(is_local_function: bool, has_images: bool) -> Self {
        // An image takes far more memory when it is decoded than its file tells.
        let (most_rows, least_weight) = if has_images { (16, 8) } else { (256, 1) };
        match is_local_function {
            true => Self { least_rows: 1, most_rows, least_weight },
            false => Self { least_rows: 4, most_rows, least_weight: FULL_CHUNK_WEIGHT },
        }
    }

    /// A power of two, since the scheduler serves requests in order only if they are of about one size.
    fn rows(&self, rows_per_s: f64) -> usize {
        ((rows_per_s * CHUNK_SECONDS) as usize).clamp(self.least_rows, self.most_rows).next_power_of_two()
    }

    fn weight(&self, Chunk(rows): &Chunk) -> usize {
        let by_rows = (rows.len() * self.least_weight).min(FULL_CHUNK_WEIGHT);
        // However large they are, one is prepared while another runs.
        by_rows.max(rows.iter().map(|row| row.bytes()).sum::<usize>() / BYTES_A_WEIGHT).min(WINDOW / 2)
    }
}

pub struct Feed<'a> {
    pub runtime: &'a Runtime,
    pub backend: Arc<Backend>,
    pub pace: Pace,
    pub stop: &'a Stop,
}

impl Feed<'_> {
    pub fn run(&self, mut rows: Rows, recorder: &mut Recorder, progress: &mut Progress) -> Result<()> {
        let (mut flying, mut weight) = (VecDeque::new(), 0);
        let (started, mut done) = (Instant::now(), 0);
        loop {
            let size = self.pace.rows(done as f64 / started.elapsed().as_secs_f64());
            while weight < WINDOW
                && let Some(chunk) = rows.chunk(size, CHUNK_BYTES)?
            {
                let own_weight = self.pace.weight(&chunk);
                flying.push_back((self.launch(chunk), own_weight));
                weight += own_weight;
            }
            let Some((mut first, own_weight)) = flying.pop_front() else { return Ok(()) };
            let (chunk, results) = loop {
                self.stop.check()?;
                match self.runtime.block_on(async { timeout(TICK, &mut first).await }) {
                    Ok(ended) => break ended??,
                    Err(_) => progress.tick(),
                }
            };
            progress.advance(&chunk, &recorder.record(&chunk, results)?);
            (weight, done) = (weight - own_weight, done + chunk.0.len());
        }
    }

    fn launch(&self, chunk: Chunk) -> JoinHandle<Result<(Chunk, Results)>> {
        let backend = self.backend.clone();
        self.runtime.spawn(async move {
            let results = backend.results(&chunk.items().collect::<Vec<_>>()).await?;
            Ok((chunk, results))
        })
    }
}

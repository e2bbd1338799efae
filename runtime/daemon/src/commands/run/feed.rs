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

/// A chunk is about this much work.
const CHUNK_SECONDS: f64 = 1.0 / 16.0;
const CHUNK_BYTES: usize = 1 << 20;
/// What is in flight for each node weighs at most this, and a chunk more.
const WINDOW: usize = 2048;
/// On a server each chunk takes a thread, and tokio has 512.
const MOST_WINDOWS: usize = 15;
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
    pub runs_functions: bool,
    pub stop: &'a Stop,
}

type Flight = JoinHandle<Result<Results>>;

impl Feed<'_> {
    /// `known_good` is an item that succeeded before the job was interrupted.
    pub fn run(
        &self,
        mut rows: Rows,
        known_good: Option<&str>,
        recorder: &mut Recorder,
        progress: &mut Progress,
    ) -> Result<()> {
        let (mut flying, mut weight) = (VecDeque::new(), 0);
        let (started, mut done) = (Instant::now(), 0);
        loop {
            let (size, mut fresh) = (self.pace.rows(done as f64 / started.elapsed().as_secs_f64()), Vec::new());
            while weight < WINDOW * self.backend.nodes().clamp(1, MOST_WINDOWS)
                && let Some(chunk) = rows.chunk(size, CHUNK_BYTES)?
            {
                weight += self.pace.weight(&chunk);
                fresh.push(Arc::new(chunk));
            }
            let mut scouted =
                if done == 0 && self.runs_functions { self.scout(&fresh, known_good, progress)? } else { None };
            for (place, chunk) in fresh.into_iter().enumerate() {
                let flight = match scouted.take_if(|(at, _)| *at == place) {
                    Some((_, results)) => self.runtime.spawn(async { Ok(results) }),
                    None => self.launch(chunk.clone()),
                };
                flying.push_back((chunk, flight));
            }
            let Some((chunk, flight)) = flying.pop_front() else { return Ok(()) };
            let results = self.wait(flight, progress)?;
            progress.advance(&chunk, &recorder.record(&chunk, results)?);
            (weight, done) = (weight - self.pace.weight(&chunk), done + chunk.0.len());
        }
    }

    /// Until a function has succeeded once, the scheduler takes a few bad rows for an outage. So one success is looked
    /// for first, in chunks that lie far apart, and then in what is done. It gives that chunk's place and results.
    fn scout(
        &self,
        chunks: &[Arc<Chunk>],
        known_good: Option<&str>,
        progress: &mut Progress,
    ) -> Result<Option<(usize, Results)>> {
        let last = chunks.len().saturating_sub(1);
        let places = [0, last, last / 2, last / 4];
        for place in places.into_iter().filter(|_| last >= places.len()) {
            let results = self.wait(self.launch(chunks[place].clone()), progress)?;
            if results.outcomes.iter().any(Result::is_ok) {
                return Ok(Some((place, results)));
            }
        }
        if let Some(item) = known_good.filter(|_| last >= places.len()) {
            let (backend, item) = (self.backend.clone(), item.to_owned());
            self.wait(self.runtime.spawn(async move { backend.results(&[&item]).await }), progress)?;
        }
        Ok(None)
    }

    fn launch(&self, chunk: Arc<Chunk>) -> Flight {
        let backend = self.backend.clone();
        self.runtime.spawn(async move { backend.results(&chunk.items().collect::<Vec<_>>()).await })
    }

    fn wait(&self, mut flight: Flight, progress: &mut Progress) -> Result<Results> {
        loop {
            self.stop.check()?;
            match self.runtime.block_on(async { timeout(TICK, &mut flight).await }) {
                Ok(ended) => return ended?,
                Err(_) => progress.tick(),
            }
        }
    }
}

//! Times batches of each size on a real processor, with the next one staged behind each as in the daemon.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use batchd_core::{Item, ModelId, Processor, platform, scheduler::Profile};
use serde::Serialize;

use crate::stats::{milliseconds, percentile, progress};

const TIME_PER_ROUND: Duration = Duration::from_millis(300);
/// The default sizes go at least this far, and past what the scheduler would choose.
const USUAL_LARGEST: usize = 128;
/// Unless a batch takes this long, when larger ones would only try the user's patience.
const SLOW_BATCH_MS: f64 = 1000.0;
/// The size to recommend is the smallest that reaches this share of the best throughput.
const ENOUGH: f64 = 0.95;

/// A model, as one processor serves it.
#[derive(Debug, Clone, Default)]
pub struct Subject {
    pub model: String,
    pub device: String,
    /// A function has neither of these.
    pub precision: Option<String>,
    pub path: Option<String>,
    /// Whether an item's cost is its tokens.
    pub has_tokens: bool,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct SweepRow {
    pub model: String,
    pub device: String,
    pub precision: Option<String>,
    pub path: Option<String>,
    pub batch_size: usize,
    /// The median of the repeats, and their range.
    pub items_per_s: f64,
    pub least_items_per_s: f64,
    pub most_items_per_s: f64,
    pub tokens_per_s: Option<f64>,
    /// The median time of a batch.
    pub latency_ms: f64,
    pub p99_latency_ms: f64,
    /// The processor's, while it ran this size.
    pub peak_rss_bytes: Option<u64>,
    /// By the processor's own account, after it ran this size.
    pub gpu_memory_bytes: Option<u64>,
    /// Whether this is the row nearest to the size that the scheduler would start with.
    pub chosen: bool,
    pub recommended: bool,
}

pub struct Sweep<'a, I, O> {
    pub subject: Subject,
    pub processor: &'a mut dyn Processor<I, O>,
    pub model: ModelId,
    pub profile: &'a Profile,
    /// There is at least one.
    pub items: &'a [Item<I>],
}

#[derive(Default)]
struct Round {
    cost_per_s: f64,
    times_ms: Vec<f64>,
    gpu_memory_bytes: Option<u64>,
}

impl<I: Clone, O> Sweep<'_, I, O> {
    /// With no `sizes`, it takes powers of two. It stops at the first size that the device has no memory for.
    pub fn run(mut self, sizes: &[usize], repeats: usize) -> Result<Vec<SweepRow>> {
        let mean_cost = self.items.iter().map(|item| item.cost).sum::<u64>() as f64 / self.items.len() as f64;
        let chosen = self.profile.max_items.min((self.profile.curve.chosen_cost() as f64 / mean_cost).ceil() as usize);
        let (is_default, largest) =
            (sizes.is_empty(), self.profile.max_items.min(USUAL_LARGEST.max(2 * chosen.next_power_of_two())));
        let powers = (0..=largest.ilog2()).map(|power| 1 << power).chain([largest]);
        let mut sizes: Vec<_> = if is_default { powers.collect() } else { sizes.to_vec() };
        sizes.sort_unstable();
        sizes.dedup();
        let Subject { model, device, precision, path, has_tokens } = self.subject.clone();
        let bar = progress(format!("{model} on {device}"), sizes.len() * (1 + repeats));
        let blank = SweepRow { model, device, precision, path, ..SweepRow::default() };

        // The warm-up rises, so that memory left over from a large batch does not count against a small one.
        let (mut rows, mut next, pid) = (Vec::new(), 0, self.processor.pid());
        for batch_size in sizes {
            bar.set_message(format!("warming up with {batch_size}"));
            let peak_was_reset = platform::reset_peak_rss(pid).is_ok();
            let Some(Round { times_ms, gpu_memory_bytes, .. }) = self.round(batch_size, &mut next)? else { break };
            let peak_rss_bytes = platform::peak_rss_bytes(pid).filter(|_| peak_was_reset);
            rows.push(SweepRow { batch_size, peak_rss_bytes, gpu_memory_bytes, ..blank.clone() });
            bar.inc(1);
            if is_default && times_ms.iter().all(|&time| time > SLOW_BATCH_MS) {
                break;
            }
        }
        ensure!(!rows.is_empty(), "the device has no memory for the smallest batch");

        // Each repeat takes every size, so that a slow moment of the machine's falls on all alike.
        bar.set_length((rows.len() * (1 + repeats)) as u64);
        let mut samples = vec![(Vec::new(), Vec::new()); rows.len()];
        for index in (0..rows.len()).cycle().take(rows.len() * repeats) {
            bar.set_message(format!("batches of {}", rows[index].batch_size));
            let round = self.round(rows[index].batch_size, &mut next)?;
            let round =
                round.ok_or_else(|| anyhow::anyhow!("the device ran out of memory that it had a moment ago"))?;
            samples[index].0.push(round.cost_per_s / mean_cost);
            samples[index].1.extend(round.times_ms);
            bar.inc(1);
        }
        for (row, (mut rates, mut times)) in rows.iter_mut().zip(samples) {
            [row.least_items_per_s, row.items_per_s, row.most_items_per_s] =
                [0.0, 0.5, 1.0].map(|share| percentile(&mut rates, share).unwrap_or_default());
            [row.latency_ms, row.p99_latency_ms] =
                [0.5, 0.99].map(|share| percentile(&mut times, share).unwrap_or_default());
            row.tokens_per_s = has_tokens.then_some(row.items_per_s * mean_cost);
        }
        let best = rows.iter().map(|row| row.items_per_s).fold(0.0, f64::max);
        rows.iter_mut().filter(|row| row.items_per_s >= ENOUGH * best).take(1).for_each(|row| row.recommended = true);
        // With no example, the scheduler knows nothing of a function until it is called.
        let nearest = rows.iter_mut().min_by_key(|row| row.batch_size.abs_diff(chosen));
        nearest.filter(|_| self.profile.curve.rate().is_some()).into_iter().for_each(|row| row.chosen = true);
        Ok(rows)
    }

    /// It goes on through the items from `next`. `None` means that the device has no memory for this size.
    fn round(&mut self, batch_size: usize, next: &mut usize) -> Result<Option<Round>> {
        let (mut round, mut in_flight, mut cost, mut fits) = (Round::default(), VecDeque::new(), 0, true);
        let started = Instant::now();
        loop {
            while in_flight.len() < 2 && fits && (round.times_ms.is_empty() || started.elapsed() < TIME_PER_ROUND) {
                let items = (*next..*next + batch_size).map(|index| &self.items[index % self.items.len()]);
                in_flight.push_back(items.clone().map(|item| item.cost).sum::<u64>());
                self.processor.start(self.model, &Vec::from_iter(items.map(|item| item.input.clone())))?;
                *next += batch_size;
            }
            let Some(batch_cost) = in_flight.front() else { break };
            let Some(finished) = self.processor.wait(None)? else { continue };
            fits &= !finished.ran_out_of_memory();
            if let Some(error) = finished.outputs.iter().find_map(|output| output.as_ref().err()).filter(|_| fits) {
                anyhow::bail!("a batch of {batch_size} failed: {error}");
            }
            cost += batch_cost;
            round.times_ms.push(milliseconds(finished.took));
            round.gpu_memory_bytes = finished.gpu_memory.map(|memory| memory.held_bytes);
            in_flight.pop_front();
        }
        round.cost_per_s = cost as f64 / started.elapsed().as_secs_f64();
        Ok(fits.then_some(round))
    }
}

//! A sample of each second, and what several of them add up to.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::AddAssign,
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::{ProcessorId, telemetry::SAMPLE_INTERVAL};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::{Ended, LONGEST_WINDOW, seconds};
use crate::status::Status;

/// What the status calls `recent`.
const RECENT: Duration = Duration::from_secs(10);
const MOST_POINTS: usize = 120;

#[derive(Clone)]
pub struct RequestTally {
    pub by_state: [u64; Ended::ALL.len()],
    items: u64,
    microseconds: Histogram<u32>,
}

impl Default for RequestTally {
    /// One significant figure is within about 3%, and takes a kilobyte.
    fn default() -> Self {
        Self {
            by_state: Default::default(),
            items: 0,
            microseconds: Histogram::new(1).expect("1 is a valid precision"),
        }
    }
}

impl RequestTally {
    pub fn add_success(&mut self, items: u64, duration: Duration) {
        self.items += items;
        self.microseconds.record(duration.as_micros() as u64).expect("the histogram grows to fit");
    }

    fn add(&mut self, other: &Self) {
        self.by_state.iter_mut().zip(other.by_state).for_each(|(sum, count)| *sum += count);
        self.items += other.items;
        self.microseconds.add(&other.microseconds).expect("the histogram grows to fit");
    }

    fn percentile_s(&self, percentile: f64) -> Option<f64> {
        let Self { microseconds, .. } = self;
        (!microseconds.is_empty())
            .then(|| microseconds.median_equivalent(microseconds.value_at_percentile(percentile)) as f64 / 1e6)
    }
}

#[derive(Clone, Copy, Default)]
pub struct BatchTally {
    pub batches: u64,
    pub items: u64,
}

impl AddAssign for BatchTally {
    fn add_assign(&mut self, other: Self) {
        (self.batches, self.items) = (self.batches + other.batches, self.items + other.items);
    }
}

/// One model's work over some seconds. Items and latencies are of the requests that succeeded.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Summary {
    pub succeeded_per_s: f64,
    /// Failed or refused.
    pub errors_per_s: f64,
    pub items_per_s: f64,
    pub p50_s: Option<f64>,
    pub p95_s: Option<f64>,
    pub p99_s: Option<f64>,
    pub mean_batch_size: Option<f64>,
}

#[derive(Clone, Copy, Serialize)]
struct ProcessorMemory {
    id: ProcessorId,
    rss_bytes: Option<u64>,
    gpu_memory_bytes: Option<u64>,
}

/// Readings of one moment. A point has the worst of each among its samples, so that no spike is hidden.
#[derive(Clone, Default, Serialize)]
struct Levels {
    /// By queue.
    items_waiting: BTreeMap<Arc<str>, u64>,
    processors: Vec<ProcessorMemory>,
    daemon_cpu_percent: Option<f64>,
    daemon_rss_bytes: Option<u64>,
    memory_free_bytes: Option<u64>,
}

impl Levels {
    fn worsen(&mut self, other: &Self) {
        for (queue, &items) in &other.items_waiting {
            self.items_waiting.entry(queue.clone()).and_modify(|most| *most = items.max(*most)).or_insert(items);
        }
        for memory in &other.processors {
            let Some(most) = self.processors.iter_mut().find(|most| most.id == memory.id) else {
                self.processors.push(*memory);
                continue;
            };
            most.rss_bytes = most.rss_bytes.max(memory.rss_bytes);
            most.gpu_memory_bytes = most.gpu_memory_bytes.max(memory.gpu_memory_bytes);
        }
        self.daemon_cpu_percent = self.daemon_cpu_percent.into_iter().chain(other.daemon_cpu_percent).reduce(f64::max);
        self.daemon_rss_bytes = self.daemon_rss_bytes.max(other.daemon_rss_bytes);
        self.memory_free_bytes = self.memory_free_bytes.into_iter().chain(other.memory_free_bytes).min();
    }
}

pub struct Sample {
    requests: Vec<(Arc<str>, RequestTally)>,
    batches: Vec<(Arc<str>, BatchTally)>,
    levels: Levels,
}

impl Sample {
    pub fn new(status: &Status, requests: Vec<(Arc<str>, RequestTally)>, batches: Vec<(Arc<str>, BatchTally)>) -> Self {
        let processors = status.processors.iter().map(|processor| ProcessorMemory {
            id: processor.id,
            rss_bytes: processor.process.usage.rss_bytes,
            gpu_memory_bytes: processor.gpu_memory.as_ref().map(|memory| memory.gpu_memory_bytes),
        });
        let levels = Levels {
            items_waiting: status
                .queues()
                .into_values()
                .map(|queue| (queue.name.clone(), queue.items_waiting))
                .collect(),
            processors: processors.collect(),
            daemon_cpu_percent: status.daemon.usage.cpu_percent,
            daemon_rss_bytes: status.daemon.usage.rss_bytes,
            memory_free_bytes: status.machine.memory.map(|memory| memory.memory_free_bytes),
        };
        Self { requests, batches, levels }
    }
}

/// A sample, with when its interval began and ended.
type Timed = (Instant, Instant, Arc<Sample>);

#[derive(Default)]
pub struct Samples {
    kept: VecDeque<Timed>,
    count: usize,
}

fn samples_in(window: Duration) -> usize {
    window.div_duration_f64(SAMPLE_INTERVAL).ceil() as usize
}

impl Samples {
    pub fn push(&mut self, sample: Sample, now: Instant) {
        let began = self.kept.back().map_or(now, |(_, ended, _)| *ended);
        if self.kept.len() == samples_in(LONGEST_WINDOW) {
            self.kept.pop_front();
        }
        self.kept.push_back((began, now, Arc::new(sample)));
        self.count += 1;
    }

    fn latest(&self, window: Duration) -> Vec<Timed> {
        self.kept.range(self.kept.len().saturating_sub(samples_in(window))..).cloned().collect()
    }

    pub fn recent(&self) -> Recent {
        Slice(self.latest(RECENT)).sum()
    }

    /// A sample stays in one slice as the window moves, or a chart would shimmer.
    pub fn slices(&self, window: Duration) -> Vec<Slice> {
        let (latest, width) = (self.latest(window), samples_in(window).div_ceil(MOST_POINTS).max(1));
        let numbered: Vec<_> = (self.count - latest.len()..).map(|number| number / width).zip(latest).collect();
        let slice = |chunk: &[(usize, Timed)]| Slice(chunk.iter().map(|(_, timed)| timed.clone()).collect());
        numbered.chunk_by(|a, b| a.0 == b.0).map(slice).collect()
    }
}

/// Samples in a row.
pub struct Slice(Vec<Timed>);

/// The sum of a slice.
#[derive(Default)]
pub struct Recent {
    time: Duration,
    requests: BTreeMap<Arc<str>, RequestTally>,
    batches: BTreeMap<Arc<str>, BatchTally>,
}

#[derive(Serialize)]
pub struct Point {
    /// When it ended.
    ago_s: f64,
    /// By name, for those that finished a request.
    models: BTreeMap<Arc<str>, Summary>,
    /// By queue, for those that ran a batch.
    mean_batch_size: BTreeMap<Arc<str>, f64>,
    #[serde(flatten)]
    levels: Levels,
}

impl Slice {
    fn sum(&self) -> Recent {
        let mut sum = Recent::default();
        for (began, ended, sample) in &self.0 {
            sum.time += *ended - *began;
            sample.requests.iter().for_each(|(name, tally)| sum.requests.entry(name.clone()).or_default().add(tally));
            sample.batches.iter().for_each(|(name, tally)| *sum.batches.entry(name.clone()).or_default() += *tally);
        }
        sum
    }

    pub fn point(&self, now: Instant) -> Point {
        let (sum, mut levels) = (self.sum(), Levels::default());
        self.0.iter().for_each(|(.., sample)| levels.worsen(&sample.levels));
        let batch_size = |queue: &Arc<str>| Some((queue.clone(), sum.mean_batch_size(queue)?));
        Point {
            ago_s: self.0.last().map_or(0.0, |(_, ended, _)| seconds(now - *ended)),
            models: sum.requests.keys().map(|name| (name.clone(), sum.summary(name, None))).collect(),
            mean_batch_size: sum.batches.keys().filter_map(batch_size).collect(),
            levels,
        }
    }
}

fn to_hundredths(number: f64) -> f64 {
    (number * 100.0).round() / 100.0
}

impl Recent {
    fn mean_batch_size(&self, queue: &str) -> Option<f64> {
        let tally = self.batches.get(queue).filter(|tally| tally.batches > 0)?;
        Some(to_hundredths(tally.items as f64 / tally.batches as f64))
    }

    pub fn summary(&self, model: &str, queue: Option<&str>) -> Summary {
        let mean_batch_size = queue.and_then(|queue| self.mean_batch_size(queue));
        let Some(tally) = self.requests.get(model) else { return Summary { mean_batch_size, ..Summary::default() } };
        let rate = |count: u64| to_hundredths(count as f64 / self.time.max(SAMPLE_INTERVAL).as_secs_f64());
        let count = |state: Ended| tally.by_state[state as usize];
        let [p50_s, p95_s, p99_s] = [50.0, 95.0, 99.0].map(|percentile| tally.percentile_s(percentile));
        Summary {
            succeeded_per_s: rate(count(Ended::Succeeded)),
            errors_per_s: rate(count(Ended::Failed) + count(Ended::Refused)),
            items_per_s: rate(tally.items),
            p50_s,
            p95_s,
            p99_s,
            mean_batch_size,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn sample_of(microseconds: &[u64]) -> Sample {
        let mut tally = RequestTally::default();
        microseconds.iter().for_each(|&time| tally.add_success(2, Duration::from_micros(time)));
        Sample { requests: vec![("m".into(), tally)], batches: Vec::new(), levels: Levels::default() }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn a_summary_is_of_all_its_seconds_together(seconds in vec(vec(1..100_000_000u64, 1..50), 1..10)) {
            let (mut samples, began) = (Samples::default(), Instant::now());
            samples.push(sample_of(&[]), began);
            (1..).zip(&seconds).for_each(|(second, times)| samples.push(sample_of(times), began + second * SAMPLE_INTERVAL));
            let (summary, mut all) = (samples.recent().summary("m", None), seconds.concat());
            all.sort_unstable();
            prop_assert!((summary.items_per_s - 2.0 * all.len() as f64 / seconds.len() as f64).abs() < 0.01);
            for (shown, share) in [(summary.p50_s, 0.5), (summary.p95_s, 0.95), (summary.p99_s, 0.99)] {
                let exact = all[(share * all.len() as f64).ceil() as usize - 1] as f64 / 1e6;
                prop_assert!((shown.unwrap() / exact - 1.0).abs() <= 1.0 / 32.0 + 1e-9, "{shown:?} for {exact}");
            }
        }
    }

    #[test]
    fn an_hour_leaves_the_longest_window_in_few_points() {
        let (mut samples, began) = (Samples::default(), Instant::now());
        (0..3600).for_each(|second| samples.push(sample_of(&[]), began + second * SAMPLE_INTERVAL));
        let slices = samples.slices(LONGEST_WINDOW);
        assert_eq!((samples.kept.len(), slices.iter().map(|slice| slice.0.len()).sum()), (900, 900));
        assert!(slices.len() <= MOST_POINTS);
    }
}

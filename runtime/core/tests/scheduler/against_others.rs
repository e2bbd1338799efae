//! The scheduler, untuned, against the usual ways to batch at their best settings. `--nocapture` prints the rates.

use std::collections::VecDeque;

use batchd_core::scheduler::handover_seconds;
use fastrand::Rng;

use crate::sim::{Device, Sim, h100_bert_base_ms, ms};

const REQUESTS: usize = 6000;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Traffic {
    Steady,
    /// Runs of about 100 requests at ten times the mean rate.
    Bursty,
    /// One request in 200 is bulk work, which makes up about three fifths of the tokens.
    Mixed,
}

struct Request {
    /// In milliseconds, at one request a millisecond.
    at: f64,
    costs: Vec<u64>,
}

fn requests(traffic: Traffic) -> Vec<Request> {
    let (mut rng, mut at) = (Rng::with_seed(1), 0.0);
    let request = |_| {
        let mean_gap = match traffic {
            Traffic::Bursty if rng.u8(..100) == 0 => 90.1,
            Traffic::Bursty => 0.1,
            _ => 1.0,
        };
        at -= mean_gap * (1.0 - rng.f64()).ln();
        let is_bulk = traffic == Traffic::Mixed && rng.u8(..200) == 0;
        Request { at, costs: if is_bulk { vec![160; 64] } else { vec![rng.u64(6..=60)] } }
    };
    (0..REQUESTS).map(request).collect()
}

/// Each request's time in milliseconds, at `rate` requests a millisecond.
fn ours(time: fn(u64) -> f64, requests: &[Request], rate: f64) -> Vec<f64> {
    let mut sim = Sim::new([Device::warm(time)]);
    for request in requests {
        sim.run_for(ms(request.at / rate).saturating_sub(sim.elapsed()));
        sim.submit(&request.costs);
    }
    sim.run_until_idle();
    requests
        .iter()
        .enumerate()
        .map(|(job, request)| sim.ended_at(job).as_secs_f64() * 1e3 - request.at / rate)
        .collect()
}

/// In order of arrival, a batch starts once it has `size` items or its oldest has waited `timeout`. It gets what few
/// servers have: no padding, no gap between two batches, and a last batch that does not wait to be full. Like ours, a
/// batch that follows another at once must be chosen in time to be handed over.
fn size_or_timeout(time: fn(u64) -> f64, requests: &[Request], rate: f64, size: usize, timeout: f64) -> Vec<f64> {
    let items = requests
        .iter()
        .enumerate()
        .flat_map(|(job, request)| request.costs.iter().map(move |&cost| (job, request.at / rate, cost)));
    let (mut items, mut now, mut times) = (VecDeque::from_iter(items), 0f64, vec![0.0; requests.len()]);
    let mut handover = 0.0;
    while let Some(&(_, oldest, _)) = items.front() {
        let full = items[size.min(items.len()) - 1].1;
        let chosen = (now - handover).max(full.min(oldest + timeout));
        let count = items.iter().take(size).take_while(|(_, at, _)| *at <= chosen).count();
        let cost = items.iter().take(count).map(|(.., cost)| cost).sum();
        (now, handover) = (now.max(chosen) + time(cost), 1e3 * handover_seconds(count, cost));
        items.drain(..count).for_each(|(job, at, _)| times[job] = now - at);
    }
    times
}

/// The highest rate, up to what the device can sustain, at which 99% of requests take no longer than `limit`.
fn highest_rate(most: f64, limit: f64, times_at: impl Fn(f64) -> Vec<f64>) -> f64 {
    let passes = |rate| times_at(rate).iter().filter(|&&time| time > limit).count() <= REQUESTS / 100;
    // Waiting for a full batch also fails at low rates, so the search comes from above.
    let Some(mut low) = (0..16).map(|step| most * 0.8f64.powi(step)).find(|&rate| passes(rate)) else { return 0.0 };
    let mut high = most.min(low / 0.8);
    for _ in 0..5 {
        let middle = (low + high) / 2.0;
        *(if passes(middle) { &mut low } else { &mut high }) = middle;
    }
    low
}

/// `limits` are a tight and a loose p99 to meet under steady, bursty and mixed traffic.
fn compare(time: fn(u64) -> f64, sizes: &[usize], limits: [[f64; 2]; 3]) {
    let cases = [Traffic::Steady, Traffic::Bursty, Traffic::Mixed].into_iter().zip(limits);
    let mut behind = Vec::new();
    for (traffic, limit) in cases.flat_map(|(traffic, limits)| limits.map(|limit| (traffic, limit))) {
        let requests = &requests(traffic);
        let most = requests[REQUESTS - 1].at / time(requests.iter().flat_map(|request| &request.costs).sum());
        let best = |timeouts: &[f64]| {
            let settings = sizes.iter().flat_map(|&size| timeouts.iter().map(move |&timeout| (size, timeout)));
            let rate = |(size, timeout)| {
                highest_rate(most, limit, |rate| size_or_timeout(time, requests, rate, size, timeout))
            };
            settings.map(rate).fold(0.0, f64::max)
        };
        let (fixed, timed) = (best(&[f64::INFINITY]), best(&[0.0, limit / 20.0, limit / 5.0]));
        let own = highest_rate(most, limit, |rate| ours(time, requests, rate));
        println!(
            "{traffic:?}, p99 of {limit} ms: {:.0?} requests/s (ours, fixed, size or timeout)",
            [own, fixed, timed].map(|rate| rate * 1e3 * REQUESTS as f64 / requests[REQUESTS - 1].at)
        );
        if own <= fixed.max(timed) * if traffic == Traffic::Mixed { 1.0 } else { 0.95 } {
            behind.push((traffic, limit));
        }
    }
    assert_eq!(behind, []);
}

#[test]
fn on_a_gpu_it_is_level_with_the_best_settings_and_ahead_on_mixed_traffic() {
    compare(h100_bert_base_ms, &[8, 16, 32, 64, 128, 256], [[2.5, 10.0], [10.0, 30.0], [5.0, 15.0]]);
}

#[test]
fn on_a_cpu_it_is_level_with_the_best_settings_and_ahead_on_mixed_traffic() {
    compare(
        |tokens| 0.4 + tokens as f64 / 42.0,
        &[1, 2, 4, 8, 16, 32],
        [[20.0, 100.0], [600.0, 1500.0], [50.0, 500.0]],
    );
}

#[test]
fn eight_gpus_stay_busy_under_callers_who_each_wait_for_their_answer() {
    const CALLERS: usize = 64;
    let (mut sim, mut rng) = (Sim::new((0..8).map(|_| Device::h100())), Rng::with_seed(2));
    while sim.elapsed() < ms(500.0) {
        while sim.jobs.len() - sim.ended.len() < CALLERS {
            sim.submit(&Vec::from_iter((0..64).map(|_| rng.u64(36..=256))));
        }
        sim.run_for(ms(0.5));
    }
    let busy = Vec::from_iter(sim.devices.iter().map(|device| device.busy.div_duration_f64(sim.elapsed())));
    println!("shares of the time busy: {busy:.3?}");
    assert!(busy.iter().all(|&share| share > 0.95), "{busy:?}");
}

//! Summaries of samples, and the progress of taking them.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The least sample that `share` of them do not pass. It is `None` if there are none.
pub fn percentile(samples: &mut [f64], share: f64) -> Option<f64> {
    let rank = ((samples.len() as f64 * share).ceil() as usize).clamp(1, usize::MAX) - 1;
    (rank < samples.len()).then(|| *samples.select_nth_unstable_by(rank, f64::total_cmp).1)
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// A bar on a terminal, and otherwise one line.
pub fn progress(task: String, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {msg}").expect("the template is valid");
    let bar = ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    if bar.is_hidden() {
        eprintln!("timing {task}");
    }
    bar.with_prefix(task)
}

#[cfg(test)]
mod tests {
    use super::percentile;

    #[test]
    fn a_percentile_is_the_nearest_rank() {
        let mut samples: Vec<_> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(
            [0.0, 0.5, 0.99, 1.0].map(|share| percentile(&mut samples, share)),
            [1.0, 100.0, 198.0, 200.0].map(Some)
        );
        assert_eq!(percentile(&mut [], 0.5), None);
    }
}

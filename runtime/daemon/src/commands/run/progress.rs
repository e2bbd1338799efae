//! How far a job is: a bar on a terminal, and otherwise a line in the log now and then.

use std::time::{Duration, Instant};

use batchd_files::{Chunk, Outcome};
use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressState, ProgressStyle};

const FIRST_LINE_AFTER: Duration = Duration::from_secs(1);
const LINE_INTERVAL: Duration = Duration::from_secs(5);
/// The output has them all.
const MOST_FAILURES_SHOWN: u64 = 20;

pub struct Progress {
    /// It keeps the count and the rate even when it is hidden.
    bar: ProgressBar,
    failed: u64,
    next_line: Instant,
}

fn outlook(rows_per_s: f64, left: Duration) -> String {
    match rows_per_s {
        100.0.. => format!("{} rows/s, {} left", HumanCount(rows_per_s as u64), HumanDuration(left)),
        _ if rows_per_s > 0.0 => format!("{rows_per_s:.2} rows/s, {} left", HumanDuration(left)),
        _ => "waiting for the model".into(),
    }
}

impl Progress {
    pub fn new(rows: u64) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}, {outlook}{msg}");
        let of_state = |state: &ProgressState, line: &mut dyn std::fmt::Write| {
            let _ = line.write_str(&outlook(state.per_sec(), state.eta()));
        };
        let bar =
            ProgressBar::new(rows).with_style(style.expect("the template is valid").with_key("outlook", of_state));
        Self { bar, failed: 0, next_line: Instant::now() + FIRST_LINE_AFTER }
    }

    pub fn done(&self) -> u64 {
        self.bar.position()
    }

    /// As "12 of 1,000 rows".
    pub fn place(&self) -> String {
        format!("{} of {} rows", HumanCount(self.done()), HumanCount(self.bar.length().unwrap_or(0)))
    }

    /// Logs without leaving a broken bar behind. The bar is locked meanwhile.
    pub fn aside(&self, log: impl FnOnce()) {
        self.bar.suspend(log);
    }

    /// Rows from the journal say nothing of the model's rate.
    pub fn forget_rate(&self) {
        self.bar.tick();
        self.bar.reset_eta();
    }

    pub fn advance(&mut self, Chunk(rows): &Chunk, outcomes: &[Outcome]) {
        for (row, fault) in rows.iter().zip(outcomes).filter_map(|(row, outcome)| Some((row, outcome.as_ref().err()?)))
        {
            self.failed += 1;
            if self.failed <= MOST_FAILURES_SHOWN {
                self.aside(|| tracing::warn!("{}: {}", row.place(), fault.message.replace('\n', " ")));
            } else if self.failed == MOST_FAILURES_SHOWN + 1 {
                self.aside(|| tracing::warn!("more rows have failed; the output has every error"));
            }
        }
        if outcomes.iter().any(Result::is_err) {
            self.bar.set_message(format!(", {} failed", HumanCount(self.failed)));
        }
        self.bar.inc(rows.len() as u64);
        self.log_if_due();
    }

    pub fn tick(&mut self) {
        self.bar.tick();
        self.log_if_due();
    }

    fn log_if_due(&mut self) {
        if self.bar.is_hidden() && Instant::now() >= self.next_line {
            tracing::info!("{}, {}{}", self.place(), outlook(self.bar.per_sec(), self.bar.eta()), self.bar.message());
            self.next_line = Instant::now() + LINE_INTERVAL;
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

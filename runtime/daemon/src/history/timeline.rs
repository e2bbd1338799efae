//! One processor's batches. Those too short to be told apart on a screen are merged, which bounds their number.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use batchd_core::{BatchReport, Error};
use serde::Serialize;

use super::seconds;

const KEPT_GRAIN: Duration = Duration::from_millis(100);
/// A window is shown at a grain of this part of it.
const SHOWN_GRAINS: u32 = 300;
const MOST_SPANS: usize = 32_768;

/// Batches of one model. Either each had an error or none did.
#[derive(Clone)]
pub struct Span {
    model: Arc<str>,
    start: Instant,
    end: Instant,
    busy: Duration,
    batches: u32,
    items: u32,
    /// The first.
    error: Option<Arc<str>>,
}

#[derive(Serialize)]
pub struct ShownSpan {
    model: Arc<str>,
    /// When it began.
    ago_s: f64,
    duration_s: f64,
    busy_s: f64,
    batches: u32,
    items: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Arc<str>>,
}

impl Span {
    pub fn of(batch: &BatchReport, model: Arc<str>, end: Instant) -> Self {
        let error = batch.error.map(|error| Error::in_short(error.code, &error.message).message.into());
        let start = end.checked_sub(batch.took).unwrap_or(end);
        Self { model, start, end, busy: batch.took, batches: 1, items: batch.items as u32, error }
    }
}

/// In the order that they began.
#[derive(Default)]
pub struct Timeline(VecDeque<Span>);

impl Timeline {
    pub fn push(&mut self, span: Span) {
        self.merge(span, KEPT_GRAIN);
    }

    /// It joins an earlier span of its kind, if the two together last no longer than `grain`.
    fn merge(&mut self, span: Span, grain: Duration) {
        let mut near = self.0.iter_mut().rev().take_while(|earlier| span.end - earlier.start <= grain);
        match near.find(|earlier| earlier.model == span.model && earlier.error.is_some() == span.error.is_some()) {
            Some(earlier) => {
                (earlier.end, earlier.busy) = (earlier.end.max(span.end), earlier.busy + span.busy);
                (earlier.batches, earlier.items) = (earlier.batches + span.batches, earlier.items + span.items);
            }
            None => {
                if self.0.len() == MOST_SPANS {
                    self.0.pop_front();
                }
                self.0.push_back(span);
            }
        }
    }

    pub fn forget_older(&mut self, age: Duration, now: Instant) {
        while self.0.pop_front_if(|span| now - span.end > age).is_some() {}
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn show(&self, window: Duration, now: Instant) -> Vec<ShownSpan> {
        let mut coarse = Self::default();
        for span in self.0.iter().skip_while(|span| now - span.end > window) {
            coarse.merge(span.clone(), window / SHOWN_GRAINS);
        }
        let show = |Span { model, start, end, busy, batches, items, error }| ShownSpan {
            model,
            ago_s: seconds(now - start),
            duration_s: seconds(end - start),
            busy_s: seconds(busy),
            batches,
            items,
            error,
        };
        coarse.0.into_iter().map(show).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::history::LONGEST_WINDOW;

    const MODELS: [&str; 3] = ["a", "b", "c"];

    fn run(timeline: &mut Timeline, now: &mut Instant, model: &str, took: Duration, fails: bool) {
        *now += took;
        let error = fails.then(Error::cancelled);
        let batch = BatchReport { processor: 0, model, items: 3, took, error: error.as_ref() };
        timeline.push(Span::of(&batch, model.into(), *now));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn merging_loses_no_batch_and_no_failure(batches in vec((0..MODELS.len(), 0..18u32, any::<bool>()), 1..2000)) {
            let (mut timeline, began) = (Timeline::default(), Instant::now());
            let mut now = began;
            for &(model, size, fails) in &batches {
                run(&mut timeline, &mut now, MODELS[model], Duration::from_micros(1 << size), fails);
            }
            let shown = timeline.show(now - began, now);
            for (model, fails) in (0..MODELS.len()).flat_map(|model| [(model, false), (model, true)]) {
                let ran = batches.iter().filter(|batch| (batch.0, batch.2) == (model, fails)).count() as u32;
                let spans = shown.iter().filter(|span| *span.model == *MODELS[model] && span.error.is_some() == fails);
                let sums = spans.fold((0, 0), |sums, span| (sums.0 + span.batches, sums.1 + span.items));
                prop_assert_eq!(sums, (ran, 3 * ran));
            }
            prop_assert!(shown.iter().all(|span| span.busy_s <= span.duration_s && span.duration_s <= span.ago_s));
        }
    }

    #[test]
    fn a_flood_of_batches_is_bounded_and_then_forgotten() {
        let (mut timeline, mut now) = (Timeline::default(), Instant::now());
        for (number, model) in MODELS.iter().cycle().take(200_000).enumerate() {
            run(&mut timeline, &mut now, model, Duration::from_millis(10), number % 2 == 0);
        }
        assert_eq!(timeline.0.len(), MOST_SPANS);
        assert!(timeline.show(LONGEST_WINDOW, now).len() <= 2 * MODELS.len() * (SHOWN_GRAINS as usize + 1));
        timeline.forget_older(LONGEST_WINDOW, now + 2 * LONGEST_WINDOW);
        assert!(timeline.is_empty());
    }
}

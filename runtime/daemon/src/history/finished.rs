//! The latest finished requests.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use batchd_core::{Code, Error, Few, ProcessorId};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use super::{Subject, seconds};
use crate::{config::Device, status::Status};

/// Each state has its own, so that a flood of successes pushes out no failure.
const KEPT_OF_EACH_STATE: usize = 1000;
const USUAL_MAX: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ended {
    Succeeded,
    Failed,
    Cancelled,
    /// It was understood, and turned away before it was queued.
    Refused,
}

impl Ended {
    pub const ALL: [Self; 4] = [Self::Succeeded, Self::Failed, Self::Cancelled, Self::Refused];
}

/// A process's peaks of memory.
#[derive(Clone, Copy, Default)]
struct Peaks {
    pid: Option<u32>,
    rss_bytes: Option<u64>,
    gpu_bytes: Option<u64>,
}

/// A processor that worked on a request.
pub struct Place {
    processor: ProcessorId,
    device: Device,
    peaks: Peaks,
}

impl Place {
    pub fn new(processor: ProcessorId, device: Device) -> Self {
        Self { processor, device, peaks: Peaks::default() }
    }
}

pub struct Finished {
    pub subject: Subject,
    pub state: Ended,
    pub ended: Instant,
    pub places: Few<Place>,
    pub error: Option<Box<Error>>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// Any part of an ID.
    id: Option<String>,
    /// `succeeded`, `failed`, `cancelled` or `refused`.
    #[param(value_type = Option<String>)]
    state: Option<Ended>,
    /// 100 by default.
    max: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct ShownRequest {
    /// It tells this run from another with the same ID.
    number: u64,
    pub id: Arc<str>,
    pub model: Arc<str>,
    state: Ended,
    pub ago_s: f64,
    duration_s: f64,
    devices: BTreeSet<Device>,
    labels: Arc<[String]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peak_rss_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peak_gpu_memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ShownError>,
}

#[derive(Serialize, Deserialize)]
pub struct ShownError {
    pub code: Code,
    pub message: String,
}

#[derive(Default)]
pub struct Latest {
    /// Each request has its number.
    by_state: [VecDeque<(u64, Finished)>; Ended::ALL.len()],
    count: u64,
    /// These two are as of the last sample.
    peaks: BTreeMap<ProcessorId, Peaks>,
    sampled_count: u64,
}

impl Latest {
    pub fn push(&mut self, mut finished: Finished) {
        for place in &mut finished.places {
            place.peaks = self.peaks.get(&place.processor).copied().unwrap_or_default();
        }
        let kept = &mut self.by_state[finished.state as usize];
        if kept.len() == KEPT_OF_EACH_STATE {
            kept.pop_front();
        }
        self.count += 1;
        kept.push_back((self.count, finished));
    }

    /// Only the sample after a request holds the peak that it caused, unless its process has been replaced by then.
    pub fn note_peaks(&mut self, status: &Status) {
        let peaks = status.processors.iter().map(|processor| {
            let (pid, rss_bytes) = (processor.process.pid, processor.process.usage.peak_rss_bytes);
            let gpu_bytes = processor.gpu_memory.as_ref().map(|memory| memory.peak_gpu_memory_bytes);
            (processor.id, Peaks { pid, rss_bytes, gpu_bytes })
        });
        self.peaks = peaks.collect();
        for kept in &mut self.by_state {
            let fresh = kept.iter_mut().rev().take_while(|(number, _)| *number > self.sampled_count);
            for Place { processor, peaks, .. } in fresh.flat_map(|(_, finished)| &mut finished.places) {
                let later = self.peaks.get(processor).filter(|later| peaks.pid.is_none() || peaks.pid == later.pid);
                *peaks = later.copied().unwrap_or(*peaks);
            }
        }
        self.sampled_count = self.count;
    }

    pub fn find(&self, Filter { id, state, max }: &Filter) -> Vec<ShownRequest> {
        let max = max.unwrap_or(USUAL_MAX);
        let has_id = |(_, finished): &&(u64, Finished)| id.as_ref().is_none_or(|id| finished.subject.id.contains(id));
        let states = Ended::ALL.into_iter().filter(|&ended| state.is_none_or(|state| state == ended));
        let mut found: Vec<_> =
            states.flat_map(|state| self.by_state[state as usize].iter().rev().filter(has_id).take(max)).collect();
        found.sort_by_key(|(number, _)| Reverse(*number));
        found.into_iter().take(max).map(show).collect()
    }
}

fn show((number, Finished { subject, state, ended, places, error }): &(u64, Finished)) -> ShownRequest {
    ShownRequest {
        number: *number,
        id: subject.id.clone(),
        model: subject.model.clone(),
        state: *state,
        ago_s: seconds(ended.elapsed()),
        duration_s: seconds(*ended - subject.began),
        devices: places.iter().map(|place| place.device).collect(),
        labels: subject.labels.clone(),
        peak_rss_bytes: places.iter().filter_map(|place| place.peaks.rss_bytes).max(),
        peak_gpu_memory_bytes: places.iter().filter_map(|place| place.peaks.gpu_bytes).max(),
        error: error.as_ref().map(|error| ShownError { code: error.code, message: error.message.clone() }),
    }
}

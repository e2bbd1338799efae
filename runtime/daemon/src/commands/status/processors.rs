//! A processor as a row, of this node's table or of the fleet's.

use super::cells::{age, bytes, list, or_absent, percent};
use crate::status::{Processor, word};

pub const HEADER: [&str; 9] = ["PROCESSOR", "STATE", "MODELS", "PID", "CPU", "RSS", "PEAK", "GPU MEMORY", "RESTARTS"];

pub fn row(Processor { name, state, running, restarts, process, gpu_memory, models, .. }: &Processor) -> [String; 9] {
    let long_batch = running.as_ref().filter(|batch| batch.for_s >= 1.0);
    [
        name.to_string(),
        word(state) + &long_batch.map(|batch| format!(" for {}", age(batch.for_s as u64))).unwrap_or_default(),
        list(models.keys()),
        or_absent(process.pid),
        percent(process.usage.cpu_percent),
        bytes(process.usage.rss_bytes),
        bytes(process.usage.peak_rss_bytes),
        bytes(gpu_memory.as_ref().map(|memory| memory.gpu_memory_bytes)),
        restarts.to_string(),
    ]
}

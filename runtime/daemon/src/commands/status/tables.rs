//! The status as text.

use std::time::Duration;

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};

use crate::{
    client::printable,
    history::{Ended, ShownRequest},
    status::{Model, Processor, ShownDevice, Status, word},
};

const ABSENT: &str = "-";
const LONGEST_MESSAGE: usize = 80;

pub fn picture(url: &str, status: &Status, failures: &[ShownRequest]) -> String {
    let models = [
        "MODEL",
        "KIND",
        "REQ/S",
        "ITEMS/S",
        "ERRORS/S",
        "P50",
        "P99",
        "BATCH",
        "WAITING",
        "BACKLOG",
        "SUCCEEDED",
        "FAILED",
    ];
    let devices = ["DEVICE", "PRODUCT", "LABELS", "MEMORY", "BUSY", "TEMP", "POWER"];
    let processors = ["PROCESSOR", "STATE", "MODELS", "PID", "CPU", "RSS", "PEAK", "GPU MEMORY", "RESTARTS"];
    let parts = [
        Some(heading(url, status)),
        table(models, 2, status.models.iter().map(model)),
        table(devices, 3, status.devices.iter().map(|shown| device(shown, status))),
        table(processors, 3, status.processors.iter().map(processor)),
        table(["FAILED REQUEST", "MODEL", "AGO", "CODE", "MESSAGE"], 5, failures.iter().map(failure)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

/// The first `text_columns` are aligned left, and the figures right.
fn table<const N: usize>(
    header: [&str; N],
    text_columns: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> Option<String> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows.map(|row| row.map(|cell| printable(&cell))));
    for (place, column) in table.column_iter_mut().enumerate() {
        let alignment = if place < text_columns { CellAlignment::Left } else { CellAlignment::Right };
        column.set_padding((0, 2)).set_cell_alignment(alignment);
    }
    (!table.is_empty()).then(|| table.trim_fmt())
}

fn heading(url: &str, status @ Status { version, daemon, queue, results, .. }: &Status) -> String {
    let health = status.unhealthy.as_ref().map_or("healthy".into(), |why| format!("NOT HEALTHY: {why}"));
    let (uptime, backlog) = (age(status.uptime_s), time(Some(status.backlog_s)));
    let (cpu, rss) = (percent(daemon.usage.cpu_percent), bytes(daemon.usage.rss_bytes));
    let free = bytes(status.machine.memory.map(|memory| memory.memory_free_bytes));
    let mut lines = vec![
        format!("batchd {version} at {url}, up {uptime}, {health}"),
        format!(
            "Unfinished requests {}, backlog {backlog}, stored results {} ({})",
            queue.requests,
            results.stored,
            bytes(Some(results.bytes))
        ),
        format!("Daemon CPU {cpu}, RSS {rss}; free memory {free}"),
    ];
    lines.extend(status.store.fault.iter().map(|fault| format!("Submissions are refused: {fault}")));
    lines.extend(status.cpu_fallback.iter().map(|obstacle| format!("Serving on the CPU: {}", obstacle.reason)));
    let unused = |device: &ShownDevice| Some(format!("{} is unused: {}", device.name, device.unused.as_ref()?));
    lines.extend(status.devices.iter().filter_map(unused));
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

fn model(Model { name, requests, recent, queue, details, .. }: &Model) -> [String; 12] {
    let figure = |number: f64| format!("{number:.*}", usize::from(number < 100.0));
    [
        name.to_string(),
        word(&details["kind"]),
        figure(recent.succeeded_per_s),
        figure(recent.items_per_s),
        figure(recent.errors_per_s),
        time(recent.p50_s),
        time(recent.p99_s),
        or_absent(recent.mean_batch_size.map(figure)),
        or_absent(queue.as_ref().map(|queue| queue.items_waiting)),
        time(queue.as_ref().and_then(|queue| queue.backlog_s)),
        or_absent(requests.get(&Ended::Succeeded)),
        or_absent(requests.get(&Ended::Failed)),
    ]
}

fn device(ShownDevice { name, labels, gpu, .. }: &ShownDevice, status: &Status) -> [String; 7] {
    let (machine, readings) = (&status.machine, gpu.as_ref().map(|gpu| gpu.readings).unwrap_or_default());
    let (product, memory, busy) = match gpu {
        Some(gpu) => (
            gpu.product.clone(),
            readings.memory_used_bytes.zip(readings.memory_total_bytes),
            readings.utilization_percent.map(f64::from),
        ),
        None => {
            let processes = status.processors.iter().map(|processor| &processor.process).chain([&status.daemon]);
            let busy = processes.filter_map(|process| process.usage.cpu_percent).sum::<f64>() / machine.cores as f64;
            let memory = machine
                .memory
                .map(|all| (all.memory_total_bytes.saturating_sub(all.memory_free_bytes), all.memory_total_bytes));
            (format!("{} cores", machine.cores), memory, Some(busy.min(100.0)))
        }
    };
    [
        name.to_string(),
        product,
        list(labels),
        or_absent(memory.map(|(used, total)| format!("{} of {}", ByteSize(used), ByteSize(total)))),
        percent(busy),
        or_absent(readings.temperature_celsius.map(|degrees| format!("{degrees} °C"))),
        or_absent(readings.power_watts.map(|watts| format!("{watts:.0} W"))),
    ]
}

fn processor(Processor { name, state, running, restarts, process, gpu_memory, models, .. }: &Processor) -> [String; 9] {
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

fn failure(ShownRequest { id, model, ago_s, error, .. }: &ShownRequest) -> [String; 5] {
    let code = or_absent(error.as_ref().map(|error| word(error.code)));
    let message = or_absent(error.as_ref().map(|error| printable(&error.message)));
    let message = console::truncate_str(&message, LONGEST_MESSAGE, "…").into_owned();
    [id.to_string(), model.to_string(), age(*ago_s as u64), code, message]
}

fn or_absent(value: Option<impl ToString>) -> String {
    value.map_or(ABSENT.into(), |value| value.to_string())
}

fn list(names: impl IntoIterator<Item = impl ToString>) -> String {
    or_absent(names.into_iter().map(|name| name.to_string()).reduce(|list, name| format!("{list}, {name}")))
}

fn bytes(count: Option<u64>) -> String {
    or_absent(count.map(ByteSize))
}

fn percent(share: Option<f64>) -> String {
    or_absent(share.map(|share| format!("{share:.0}%")))
}

fn time(seconds: Option<f64>) -> String {
    or_absent(seconds.map(|seconds| match seconds {
        0.0 => "0s".into(),
        ..1.0 => format!("{:.1}ms", seconds * 1e3),
        ..60.0 => format!("{seconds:.1}s"),
        _ => age(seconds as u64),
    }))
}

fn age(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

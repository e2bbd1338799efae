//! The status as text.

use bytesize::ByteSize;

use super::{
    cells::{age, bytes, clipped, figure, list, or_absent, percent, table, time},
    fleet, processors,
};
use crate::{
    client::printable,
    history::{Ended, ShownRequest},
    status::{Model, ShownDevice, Status, word},
};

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
    let mut parts = vec![
        Some(heading(url, status)),
        table(&models, 2, status.models.iter().map(model)),
        table(&devices, 3, status.devices.iter().map(|shown| device(shown, status))),
    ];
    match &status.fleet {
        Some(fleet) => parts.extend(fleet::parts(fleet, status)),
        None => parts.push(table(&processors::HEADER, 3, status.processors.iter().map(processors::row))),
    }
    parts.push(table(&["FAILED REQUEST", "MODEL", "AGO", "CODE", "MESSAGE"], 5, failures.iter().map(failure)));
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

fn heading(url: &str, status @ Status { version, daemon, queue, results, .. }: &Status) -> String {
    let health = status.unhealthy.as_ref().map_or("healthy".into(), |why| format!("NOT HEALTHY: {why}"));
    let uptime = age(status.uptime_s);
    // A gateway has none of its own, however much waits in the fleet.
    let backlog =
        if status.models.is_empty() { String::new() } else { format!(", backlog {}", time(Some(status.backlog_s))) };
    let (cpu, rss) = (percent(daemon.usage.cpu_percent), bytes(daemon.usage.rss_bytes));
    let free = bytes(status.machine.memory.map(|memory| memory.memory_free_bytes));
    let mut lines = vec![
        format!("batchd {version} at {url}, up {uptime}, {health}"),
        format!(
            "Unfinished requests {}{backlog}, stored results {} ({})",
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

fn failure(ShownRequest { id, model, ago_s, error, .. }: &ShownRequest) -> [String; 5] {
    let code = or_absent(error.as_ref().map(|error| word(error.code)));
    let message = or_absent(error.as_ref().map(|error| clipped(&error.message)));
    [id.to_string(), model.to_string(), age(*ago_s as u64), code, message]
}

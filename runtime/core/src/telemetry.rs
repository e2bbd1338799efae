//! The CPU and memory that processes use.

use std::{
    collections::HashMap,
    io,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::platform;

/// How often [`Meter::sample`] is to be called. CPU use is an average over one to two of these.
pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// The machine's memory, within this process's cgroup's limit. The page cache counts as free.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Memory {
    pub memory_total_bytes: u64,
    pub memory_free_bytes: u64,
}

impl Memory {
    pub fn read() -> io::Result<Self> {
        let mut system = System::new().map_err(io::Error::other)?;
        system.refresh_memory();
        let (total, used) = system.cgroup_limits().map_or((u64::MAX, 0), |limits| (limits.total_memory, limits.rss));
        Ok(Self {
            memory_total_bytes: system.total_memory().min(total),
            memory_free_bytes: system.available_memory().min(total.saturating_sub(used)),
        })
    }
}

/// The memory that this process could still take.
pub fn free_memory_bytes() -> io::Result<u64> {
    Ok(Memory::read()?.memory_free_bytes)
}

/// A reading that is not available is absent.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    /// 100 is one core.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_percent: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rss_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_rss_bytes: Option<u64>,
}

struct History {
    /// The milliseconds of CPU that had been used at the last sample but one, and at the last.
    cpu: [(Instant, u64); 2],
    peak_rss_bytes: u64,
    /// The processes that were counted last.
    family: Vec<u32>,
}

/// A process is measured together with its descendants, unless it is this one.
pub struct Meter {
    system: System,
    histories: HashMap<u32, History>,
}

impl Meter {
    pub fn new() -> io::Result<Self> {
        Ok(Self { system: System::new().map_err(io::Error::other)?, histories: HashMap::new() })
    }

    fn refresh(&mut self, pids: &[u32]) {
        let pids: Vec<_> = pids.iter().copied().map(Pid::from_u32).collect();
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_cpu().with_memory();
        self.system.refresh_processes_specifics(ProcessesToUpdate::Some(&pids), true, wanted);
    }

    /// Milliseconds of CPU so far, RSS, and the processes that they are of.
    fn measure(&mut self, pid: u32) -> Option<(u64, u64, Vec<u32>)> {
        let is_daemon = pid == std::process::id();
        let family = if is_daemon { vec![pid] } else { platform::family(pid) };
        self.refresh(&family);
        self.system.process(Pid::from_u32(pid))?;
        let (mut cpu_ms, mut rss_bytes) = (0, 0);
        for process in family.iter().filter_map(|&member| self.system.process(Pid::from_u32(member))) {
            let reaped_ms = platform::reaped_cpu_ms(process.pid().as_u32()).filter(|_| !is_daemon);
            cpu_ms += process.accumulated_cpu_time() + reaped_ms.unwrap_or(0);
            rss_bytes += process.memory();
        }
        Some((cpu_ms, rss_bytes, family))
    }

    /// Notes the CPU time and memory of these processes, and forgets all others.
    pub fn sample(&mut self, pids: impl IntoIterator<Item = u32>) {
        let before = std::mem::take(&mut self.histories);
        for pid in pids {
            if let Some((cpu_ms, rss_bytes, family)) = self.measure(pid) {
                let latest = (Instant::now(), cpu_ms);
                let (earlier, peak) =
                    before.get(&pid).map_or((latest, 0), |history| (history.cpu[1], history.peak_rss_bytes));
                self.histories
                    .insert(pid, History { cpu: [earlier, latest], peak_rss_bytes: peak.max(rss_bytes), family });
            }
        }
        // Measuring a process that has ended is what makes sysinfo drop it.
        let is_counted = |pid: &u32| self.histories.values().any(|history| history.family.contains(pid));
        let gone: Vec<_> =
            self.system.processes().keys().map(|pid| pid.as_u32()).filter(|pid| !is_counted(pid)).collect();
        if !gone.is_empty() {
            self.refresh(&gone);
        }
    }

    pub fn read(&mut self, pid: u32) -> Usage {
        // The kernel counts CPU time in ticks of 10 ms, so a shorter window could show one tick as many cores.
        const SHORTEST_WINDOW: f64 = 0.1;
        let Some((cpu_ms, rss_bytes, _)) = self.measure(pid) else { return Usage::default() };
        let history = self.histories.get(&pid);
        let cpu_percent = history.map(|History { cpu: [(then, cpu_ms_then), _], .. }| {
            (cpu_ms.saturating_sub(*cpu_ms_then) as f64 / then.elapsed().as_secs_f64().max(SHORTEST_WINDOW)).round()
                / 10.0
        });
        let seen = history.map_or(0, |history| history.peak_rss_bytes).max(rss_bytes);
        let peak_rss_bytes = platform::peak_rss_bytes(pid).map(|own| own.max(seen));
        Usage { cpu_percent, rss_bytes: Some(rss_bytes), peak_rss_bytes }
    }
}

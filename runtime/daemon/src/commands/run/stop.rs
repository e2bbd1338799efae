//! Ctrl-C and SIGTERM. A job is as safe if it is killed; this only lets it tidy up and say where it is.

use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use tokio::{
    runtime::Runtime,
    signal::unix::{SignalKind, signal},
};

/// It holds the exit status that goes with the first signal. A second ends the process at once.
pub struct Stop(Arc<OnceLock<i32>>);

impl Stop {
    pub fn on_signals(runtime: &Runtime) -> Result<Self> {
        let (status, _inside) = (Arc::new(OnceLock::new()), runtime.enter());
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let (mut signals, status, own) = (signal(kind)?, status.clone(), 128 + kind.as_raw_value());
            runtime.spawn(async move {
                while signals.recv().await.is_some() {
                    if status.set(own).is_err() {
                        std::process::exit(own);
                    }
                }
            });
        }
        Ok(Self(status))
    }

    pub fn status(&self) -> Option<i32> {
        self.0.get().copied()
    }

    pub fn check(&self) -> Result<()> {
        ensure!(self.status().is_none(), "interrupted");
        Ok(())
    }
}

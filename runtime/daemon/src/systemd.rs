//! What systemd is told. Under any other parent, this does nothing.

use sd_notify::NotifyState;

/// So that one late ping is not fatal.
const PINGS_IN_EACH_PERIOD: u32 = 3;

pub fn notify(states: &[NotifyState]) {
    sd_notify::notify(states).unwrap_or_else(|error| tracing::warn!(%error, "cannot notify systemd"));
}

/// Pings the watchdog, if there is one, for as long as `probe` keeps returning.
pub async fn feed_watchdog(probe: impl Fn()) {
    let Some(period) = sd_notify::watchdog_enabled() else { return };
    loop {
        probe();
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(period / PINGS_IN_EACH_PERIOD).await;
    }
}

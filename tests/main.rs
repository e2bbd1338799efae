//! End-to-end tests of the built `batchd`.

mod access;
mod bad_input;
mod bench;
mod cohere;
mod config;
mod devices;
mod durability;
mod embeddings;
mod families;
mod function_faults;
mod functions;
mod history;
mod hub;
mod images;
mod limits;
mod loading;
mod logs;
mod metrics;
mod overflow;
mod overload;
mod pipelines;
mod processes;
mod recovery;
mod reload;
mod requests;
mod run;
mod shutdown;
mod status;
mod store;
mod support;
mod systemd;
mod tei;
mod watchdog;

/// The daemon for the tests that both ledgers pass.
fn with_a_ledger(flags: &[&str]) -> support::Daemon {
    support::Daemon::tiny(flags)
}

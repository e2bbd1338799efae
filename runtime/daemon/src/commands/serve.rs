//! `batchd serve`

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use anyhow::Result;
use batchd_core::platform;
use batchd_models::{Encoder, Task};
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::timeout,
};

use crate::{
    catalog::Kind,
    config::Config,
    history::History,
    ledger::Ledger,
    logging,
    node::Node,
    pool,
    routes::{self, Ready},
    server::Server,
    store::Store,
    systemd,
};

/// How long each step may take that follows the grace period.
const STEP_TIME: Duration = Duration::from_millis(1500);

pub fn run(config: Config) -> Result<()> {
    platform::allow_huge_pages(false);
    logging::start(config.log_format, config.log_level);

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(platform::usable_cores())
        .max_blocking_threads(pool::threads())
        .thread_name("batchd-http")
        .enable_all()
        .build()?;
    let ending = runtime.block_on(serve(config));
    // A download may still be running, and must not hold up the exit.
    runtime.shutdown_background();
    ending
}

async fn serve(config: Config) -> Result<()> {
    let mut signals = StopSignals::new()?;
    // Listening comes first, so that a port in use is reported at once, and /health/live answers during a download.
    let (gate, history) = (routes::Gate::default(), Arc::new(History::default()));
    let server = Server::start(&config, routes::router(gate.clone()), history.clone()).await?;

    let (address, grace) = (server.address, config.shutdown_grace);
    let start = move || {
        let store = Store::open(config.state_dir.as_deref(), address, config.listen.0.ends_with(":0"))?;
        let node = Arc::new(Node::start(&config, history)?);
        anyhow::Ok(Ready { ledger: Ledger::start(store, node.clone(), &config)?, node })
    };
    let ready = tokio::select! {
        ready = tokio::task::spawn_blocking(start) => ready??,
        () = signals.next() => return Ok(()),
    };
    gate.get_or_init(|| ready.clone());
    tracing::info!(%address, "ready");
    systemd::notify(&[NotifyState::Ready]);
    // A daemon whose workers, scheduler or ledger are stuck cannot get through this.
    let watched = ready.clone();
    tokio::spawn(systemd::feed_watchdog(move || drop((watched.node.runtime.status(), watched.ledger.status()))));
    // The greeting is a courtesy, and standard output may be closed.
    let _ = super::print(&greeting(&server, &ready.node));

    tokio::select! {
        () = ready.node.keep_house(&ready.ledger) => {}
        () = signals.next() => tracing::info!(?grace, "stopping once the work in flight is done; a second signal ends it at once"),
    }
    systemd::notify(&[NotifyState::Stopping]);
    tokio::select! {
        () = shut_down(&server, ready, grace) => {}
        () = signals.next() => {}
    }
    Ok(())
}

async fn shut_down(server: &Server, Ready { node, ledger }: Ready, grace: Duration) {
    ledger.close();
    server.close();
    node.runtime.stop_waiting_for_full_batches();
    let finish = async {
        server.all_closed().await;
        ledger.until_idle().await;
    };
    if timeout(grace, finish).await.is_err() {
        tracing::warn!("shutdown_grace has passed: callers get 503, and submitted requests will run after a restart");
    }
    ledger.put_back(true);
    // None of these may hold up the exit: the disk, a processor or a client may each be stuck.
    let _ = tokio::task::spawn_blocking(move || node.runtime.stop(STEP_TIME)).await;
    let _ = timeout(STEP_TIME, server.all_closed()).await;
    let _ = timeout(STEP_TIME, ledger.stop()).await;
}

fn greeting(Server { address, access, .. }: &Server, node: &Node) -> String {
    let mut reachable = *address;
    if address.ip().is_unspecified() {
        reachable.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let named = node.catalog.names.values().next().expect("a configuration has a model");
    let (route, input) = match &named.kind {
        Kind::BuiltIn { model, .. } => match (&model.encoder, model.task()) {
            (Encoder::Image(_), _) => ("infer", Some(r#"{"image": "A_FILE_IN_BASE64"}"#.into())),
            (_, Task::Embedding) => ("embeddings", None),
            (_, Task::Reranking) => ("infer", Some(r#"[["What is a heron?", "A wading bird."]]"#.into())),
            (_, Task::Classification) => ("infer", None),
        },
        Kind::Function(function) => ("infer", function.example.as_ref().map(|example| format!("[{example}]"))),
        Kind::Pipeline(_) => ("infer", None),
    };
    let (model, input) = (serde_json::json!(named.name), input.unwrap_or(r#""Hello, world""#.into()));
    let body = format!(r#"{{"model": {model}, "input": {input}}}"#).replace('\'', r"'\''");
    let scheme = if access.tls.is_some() { "https" } else { "http" };
    let key = if access.has_key() { r#" -H "Authorization: Bearer $BATCHD_API_KEY""# } else { "" };
    format!(
        "batchd is listening on {scheme}://{address}. Try:\n\n  \
         curl {scheme}://{reachable}/v1/{route}{key} -H 'Content-Type: application/json' -d '{body}'\n\n\
         The dashboard is at {scheme}://{reachable}/ui"
    )
}

struct StopSignals([Signal; 2]);

impl StopSignals {
    fn new() -> Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

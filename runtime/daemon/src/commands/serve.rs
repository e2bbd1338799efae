//! `batchd serve`

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use batchd_core::platform;
use batchd_models::{Encoder, Task};
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    task::spawn_blocking,
    time::timeout,
};

use crate::{
    catalog::Kind,
    config::{Config, Overrides},
    control::Control,
    history::History,
    ledger::{Broker, DiskLedger, Fleet, Ledger},
    logging,
    node::Node,
    pool, routes,
    server::Server,
    store::Store,
    systemd,
};

/// How long each step may take that follows the grace period.
const STEP_TIME: Duration = Duration::from_millis(1500);

pub fn run(file: Option<PathBuf>, overrides: Overrides) -> Result<()> {
    let config = Config::load(file.as_deref(), &overrides)?;
    platform::allow_huge_pages(false);
    logging::start(config.log_format, config.log_level);

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(platform::usable_cores())
        .max_blocking_threads(pool::threads())
        .thread_name("batchd-http")
        .enable_all()
        .build()?;
    let ending = runtime.block_on(serve(config, file, overrides));
    // A download may still be running, and must not hold up the exit.
    runtime.shutdown_background();
    ending
}

async fn serve(config: Config, file: Option<PathBuf>, overrides: Overrides) -> Result<()> {
    let (mut signals, mut hangups) = (StopSignals::new()?, signal(SignalKind::hangup())?);
    // Listening comes first, so that a port in use is reported at once, and /health/live answers during a download.
    let (gate, history) = (routes::Gate::default(), Arc::new(History::default()));
    let server = Server::start(&config, routes::router(gate.clone()), history.clone()).await?;

    let address = server.address;
    let ledger = tokio::select! {
        ledger = start(config, address, history) => ledger?,
        () = signals.next() => return Ok(()),
    };
    let control = gate.get_or_init(|| Control::new(ledger.clone(), server.clone(), file, overrides));
    tracing::info!(%address, "ready");
    systemd::notify(&[NotifyState::Ready]);
    // A daemon whose workers, scheduler or ledger are stuck cannot get through this.
    let watched = ledger.clone();
    tokio::spawn(systemd::feed_watchdog(move || drop((watched.node().runtime.status(), watched.status()))));
    // The greeting is a courtesy, and standard output may be closed.
    let _ = super::print(&greeting(&server, &ledger.node()));

    let reload_on_hangup = async {
        while hangups.recv().await.is_some() {
            // The log has the outcome.
            let _ = control.clone().reload(Vec::new()).await;
        }
    };
    tokio::select! {
        () = Node::keep_house(&*ledger) => {}
        () = reload_on_hangup => {}
        () = signals.next() => {}
    }
    let grace = ledger.node().config.shutdown_grace;
    tracing::info!(?grace, "stopping once the work in flight is done; a second signal ends it at once");
    systemd::notify(&[NotifyState::Stopping]);
    tokio::select! {
        () = shut_down(&server, &*ledger, grace) => {}
        () = signals.next() => {}
    }
    Ok(())
}

/// The store or the broker comes first, so that its refusal does not wait for a download.
async fn start(config: Config, address: SocketAddr, history: Arc<History>) -> Result<Arc<dyn Ledger>> {
    if !config.fleet.is_joined() {
        let start = move || {
            let store = Store::open(config.state_dir.as_deref(), address, config.listen.0.ends_with(":0"))?;
            DiskLedger::start(store, Arc::new(Node::start(&config, history)?), &config)
        };
        return Ok(spawn_blocking(start).await??);
    }
    let broker = Broker::connect(&config.fleet).await?;
    let by_host = || format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), address.port());
    let name = Arc::<str>::from(config.fleet.node_name.clone().unwrap_or_else(by_host));
    let node = Node { name: Some(name.clone()), ..spawn_blocking(move || Node::start(&config, history)).await?? };
    Ok(Fleet::join(broker, node.into(), name).await)
}

async fn shut_down(server: &Server, ledger: &dyn Ledger, grace: Duration) {
    let node = ledger.node();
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
    ledger.put_all_back();
    let _ = node.stopped.set(());
    // None of these may hold up the exit: the disk, a processor or a client may each be stuck.
    let _ = spawn_blocking(move || node.runtime.stop(STEP_TIME)).await;
    let _ = timeout(STEP_TIME, server.all_closed()).await;
    let _ = timeout(STEP_TIME, ledger.stop()).await;
}

fn greeting(server: &Server, node: &Node) -> String {
    let (address, access) = (server.address, server.access());
    let mut reachable = address;
    if address.ip().is_unspecified() {
        reachable.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let named = node.catalog.names.values().next();
    let (route, input) = match named.map(|named| &named.kind) {
        None => ("requests", None),
        Some(Kind::BuiltIn { model, .. }) => match (&model.encoder, model.task()) {
            (Encoder::Image(_), _) => ("infer", Some(r#"{"image": "A_FILE_IN_BASE64"}"#.into())),
            (_, Task::Embedding) => ("embeddings", None),
            (_, Task::Reranking) => ("infer", Some(r#"[["What is a heron?", "A wading bird."]]"#.into())),
            (_, Task::Classification) => ("infer", None),
        },
        Some(Kind::Function(function)) => ("infer", function.example.as_ref().map(|example| format!("[{example}]"))),
        Some(Kind::Pipeline(_)) => ("infer", None),
    };
    let (model, input) = (
        serde_json::json!(named.map_or("A_MODEL_OF_THE_FLEET", |named| &named.name)),
        input.unwrap_or(r#""Hello, world""#.into()),
    );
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

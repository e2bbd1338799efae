//! What an operator changes while the daemon runs: its configuration, and which devices are suspended.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::{Result, bail, ensure};
use batchd_core::ProcessorState;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::{
    catalog::NamedModel,
    config::{Config, Device, Overrides, Use},
    ledger::Ledger,
    node::Node,
    server::{Access, Server},
};

/// What the listener, the store, the budgets and the log were made with.
const FIXED_AT_START: [&str; 11] = [
    "listen",
    "state_dir",
    "max_connections",
    "client_timeout",
    "max_body_bytes",
    "max_pending_bytes",
    "max_result_bytes",
    "result_ttl",
    "fleet",
    "log_format",
    "log_level",
];

pub struct Control {
    pub ledger: Arc<dyn Ledger>,
    server: Arc<Server>,
    file: Option<PathBuf>,
    overrides: Overrides,
    /// Its lock lets one change through at a time.
    suspended: Arc<Mutex<Vec<Device>>>,
}

/// What a reload did.
#[derive(Default, Serialize, Deserialize)]
pub struct Changes {
    pub added: Vec<String>,
    pub replaced: Vec<String>,
    pub removed: Vec<String>,
    pub processors_started: usize,
    pub processors_retired: usize,
    /// By model that is no longer served, the stored requests that wait for its return.
    pub stranded: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Suspension {
    pub suspended: Vec<Device>,
    /// The models that no device serves.
    pub unserved: Vec<String>,
}

impl Control {
    pub fn new(ledger: Arc<dyn Ledger>, server: Arc<Server>, file: Option<PathBuf>, overrides: Overrides) -> Arc<Self> {
        Arc::new(Self { ledger, server, file, overrides, suspended: Arc::default() })
    }

    /// Once it has begun, a change goes on though its caller leaves.
    async fn change<T: Send + 'static>(
        self: Arc<Self>,
        change: impl FnOnce(&Self, &mut Vec<Device>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut suspended = self.suspended.clone().lock_owned().await;
        tokio::task::spawn_blocking(move || change(&self, &mut suspended)).await?
    }

    /// It returns once the new configuration serves. If it fails, nothing has changed.
    pub async fn reload(self: Arc<Self>, afresh: Vec<String>) -> Result<Changes> {
        let reloaded = self.change(move |control, suspended| control.replace_node(&afresh, suspended)).await;
        reloaded
            .inspect(|Changes { added, replaced, removed, processors_started, processors_retired, stranded }| {
                tracing::info!(
                    ?added,
                    ?replaced,
                    ?removed,
                    processors_started,
                    processors_retired,
                    ?stranded,
                    "reloaded"
                );
            })
            .inspect_err(|error| tracing::error!("cannot reload, so nothing has changed: {error:#}"))
    }

    fn replace_node(&self, afresh: &[String], suspended: &mut Vec<Device>) -> Result<Changes> {
        let (old, config) = (self.ledger.node(), Config::load(self.file.as_deref(), &self.overrides)?);
        let [before, after] = [&old.config, &config].map(toml::Table::try_from);
        let (before, after) = (before?, after?);
        let fixed = Vec::from_iter(FIXED_AT_START.into_iter().filter(|&key| before.get(key) != after.get(key)));
        ensure!(fixed.is_empty(), "a change of `{}` takes a restart", fixed.join("`, `"));
        if let Some(name) = afresh.iter().find(|&name| !config.models.contains_key(name)) {
            bail!("no model is named {name:?}; configured: {:?}", Vec::from_iter(config.models.keys()));
        }
        let access = Access::new(&config)?;
        access.allow_listening_on(self.server.address)?;

        let new = Arc::new(old.next(&config, afresh, suspended)?);
        require_the_same_gpus(&old, &new)?;
        if !suspended.is_empty() {
            require_a_working_device(&old, &new)?;
        }
        self.ledger.set_node(new.clone());
        self.server.set_access(access);
        new.take_over();
        suspended.retain(|&device| new.placement.posts.iter().any(|post| post.device == device));
        Ok(Changes { stranded: self.ledger.stranded(), ..Changes::between(&old, &new) })
    }

    /// It returns once the device's processes have ended, or have started again.
    pub async fn set_suspended(self: Arc<Self>, device: Device, suspends: bool) -> Result<Suspension> {
        self.change(move |control, suspended| {
            let node = control.ledger.node();
            let own = node.placement.processors().filter(|(_, post)| post.device == device).count();
            let used = || {
                Vec::from_iter(
                    node.placement
                        .devices
                        .iter()
                        .filter(|record| record.unused.is_none())
                        .map(|record| record.device.to_string()),
                )
            };
            ensure!(own > 0, "nothing runs on {device}; in use: {}", used().join(", "));
            // Those that a reload has replaced may be there still, and must go too.
            let ids = node.runtime.processors_on(&device.to_string());
            suspended.retain(|&other| other != device);
            if suspends {
                suspended.push(device);
                node.runtime.suspend(&ids);
            } else {
                ensure!(
                    node.runtime.resume(&ids),
                    "a processor on {device} did not start; the log says why, and batchd keeps trying"
                );
            }
            tracing::info!(%device, "{}", if suspends { "suspended" } else { "resumed" });
            let unserved = node.catalog.ids().filter(|&model| node.runtime.has_no_processor(model));
            Ok(Suspension {
                suspended: suspended.clone(),
                unserved: unserved.map(|model| node.catalog.name_of(model)).collect(),
            })
        })
        .await
    }
}

/// At the start, a model that a GPU has no room for goes elsewhere. Here the lack may only be that the old processor
/// is still beside the new one, and the model must not drop to the CPU for that.
fn require_the_same_gpus(old: &Node, new: &Node) -> Result<()> {
    let processors = new.runtime.status().processors;
    for (name, named) in &new.catalog.names {
        let Some((loaded, old_id)) = named
            .id()
            .and_then(|id| new.catalog.loaded.get(&id))
            .zip(old.catalog.names.get(name).and_then(|old| old.id()))
        else {
            continue;
        };
        for (id, post) in old.placement.processors() {
            let (device, refusals) = (post.device, &new.placement.refusals[&loaded.lease.id]);
            let is_unseen = new.placement.devices.iter().all(|record| record.device != device);
            let why = refusals.get(&device).map(String::as_str).or(is_unseen.then_some("it can no longer be found"));
            let is_wanted = new.config.use_of(device, &loaded.identity.wants) == Use::Always;
            if let Some(why) = why.filter(|_| is_wanted && processors[id].batch_costs[old_id].is_some()) {
                bail!("{name} would lose {device}, which must hold the old models and the new at once: {why}");
            }
        }
    }
    Ok(())
}

/// The processors that a reload keeps may all be on suspended devices.
fn require_a_working_device(old: &Node, new: &Node) -> Result<()> {
    let processors = new.runtime.status().processors;
    let is_served = |node: &Node, named: &NamedModel| {
        let serves = |(id, _): (usize, _)| {
            let can_take_over = processors[id].state == ProcessorState::Standby && named.built_in().is_some();
            can_take_over || named.id().is_none_or(|model| processors[id].batch_costs[model].is_some())
        };
        node.placement.processors().any(serves)
    };
    for (name, named) in &new.catalog.names {
        let was_served = old.catalog.names.get(name).is_some_and(|named| is_served(old, named));
        ensure!(
            !was_served || is_served(new, named),
            "{name} would be left with suspended devices alone; resume one first"
        );
    }
    Ok(())
}

impl Changes {
    fn between(old: &Node, new: &Node) -> Self {
        let names = |of: &Node, other: &Node, wanted: &dyn Fn(&NamedModel, Option<&Arc<NamedModel>>) -> bool| {
            let names = of.catalog.names.iter().filter(|(name, named)| wanted(named, other.catalog.names.get(*name)));
            names.map(|(name, _)| name.clone()).collect()
        };
        let differs = |named: &NamedModel, other: Option<&Arc<NamedModel>>| {
            other.is_some_and(|other| (other.id(), &other.fingerprint) != (named.id(), &named.fingerprint))
        };
        let only_in = |of: &Node, other: &Node| {
            of.placement
                .processors()
                .filter(|(id, _)| other.placement.processors().all(|(other, _)| other != *id))
                .count()
        };
        Self {
            added: names(new, old, &|_, other| other.is_none()),
            replaced: names(new, old, &differs),
            removed: names(old, new, &|_, other| other.is_none()),
            processors_started: only_in(new, old),
            processors_retired: only_in(old, new),
            stranded: BTreeMap::new(),
        }
    }
}

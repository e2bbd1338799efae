//! Which model goes on which device.

mod adapters;
mod built_in;
mod discovery;
mod functions;
mod launch;
mod replica;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Result, ensure};
use batchd_core::{ModelId, ProcessorId};
use batchd_processor::{Loaded, gpus::FoundGpu};

use self::launch::Executor;
pub use self::{discovery::Obstacle, launch::Paths};
use crate::{
    catalog::Catalog,
    config::{Config, Device},
    lease::{Lease, Runtime},
};

/// A device that was considered, whether or not it is used.
pub struct DeviceRecord {
    pub device: Device,
    pub labels: Vec<String>,
    pub gpu: Option<FoundGpu>,
    /// Why it has no processor.
    pub unused: Option<String>,
}

#[derive(Clone)]
pub enum Role {
    /// With what came of loading each model that it was offered.
    BuiltIn(Paths, Arc<Loaded>),
    Standby(Paths),
    /// Its number among its function's.
    Replica(usize),
}

#[derive(Clone)]
pub struct Post {
    pub device: Device,
    pub role: Role,
    /// All that it was started with. A later placement keeps the processor if it would start the same.
    order: String,
    /// It has none until the placement is staffed.
    lease: Option<Arc<Lease>>,
}

#[derive(Default)]
pub struct Placement {
    pub devices: Vec<DeviceRecord>,
    pub posts: Vec<Post>,
    /// By built-in model, why each device that it may use does not serve it.
    pub refusals: BTreeMap<ModelId, BTreeMap<Device, String>>,
    /// Why the CPU serves what a GPU would have.
    pub fallback: Option<Obstacle>,
}

/// What a placement starts from. At first there is nothing.
#[derive(Clone, Copy, Default)]
pub struct Before<'a> {
    pub posts: &'a [Post],
    pub suspended: &'a [Device],
}

struct Placer<'a> {
    config: &'a Config,
    catalog: &'a Catalog,
    before: Before<'a>,
    placement: Placement,
    executors: Vec<Executor>,
    placed: BTreeSet<ModelId>,
}

/// Loads every built-in model wherever it may go and fits, and chooses the devices of the functions' replicas. There
/// is an executor for each post that is new.
pub fn place(config: &Config, catalog: &Catalog, before: Before) -> Result<(Placement, Vec<Executor>)> {
    let refusals = catalog.loaded.keys().map(|&model| (model, BTreeMap::new())).collect();
    let placement = Placement { refusals, ..Placement::default() };
    let mut placer = Placer { config, catalog, before, placement, executors: Vec::new(), placed: BTreeSet::new() };
    placer.place_built_in()?;
    placer.place_functions()?;
    Ok((placer.placement, placer.executors))
}

impl Placement {
    /// Blocks until the new posts' processors are up.
    pub fn staff(&mut self, runtime: &Arc<Runtime>, executors: Vec<Executor>) -> Result<()> {
        for (post, id) in self.posts.iter_mut().filter(|post| post.lease.is_none()).zip(runtime.add(executors)?) {
            post.lease = Some(Lease::of_processor(runtime, id));
        }
        Ok(())
    }

    pub fn processors(&self) -> impl Iterator<Item = (ProcessorId, &Post)> {
        self.posts.iter().filter_map(|post| Some((post.lease.as_ref()?.id, post)))
    }
}

impl Before<'_> {
    /// The post that can stay as it is, if there is one. No other may start on a device that is suspended.
    fn kept(&self, device: Device, order: &str) -> Result<Option<Post>> {
        let kept = self.posts.iter().find(|post| post.order == order).cloned();
        ensure!(
            kept.is_some() || !self.suspended.contains(&device),
            "this would start a processor on {device}, which is suspended; resume it first"
        );
        Ok(kept)
    }
}

impl Placer<'_> {
    fn add(&mut self, device: Device, role: Role, order: String, executor: Executor) {
        self.placement.posts.push(Post { device, role, order, lease: None });
        self.executors.push(executor);
    }

    /// For a processor that its executor starts.
    fn keep_or_add(&mut self, device: Device, role: Role, order: String, executor: Executor) -> Result<()> {
        match self.before.kept(device, &order)? {
            Some(post) => self.placement.posts.push(post),
            None => self.add(device, role, order, executor),
        }
        Ok(())
    }

    /// A device is used if anything uses it.
    fn note(&mut self, device: Device, gpu: Option<FoundGpu>, unused: Option<String>) {
        match self.placement.devices.iter_mut().find(|record| record.device == device) {
            Some(record) => record.unused = record.unused.take().and(unused),
            None => self.placement.devices.push(DeviceRecord {
                device,
                labels: self.config.labels_of(device).to_vec(),
                gpu,
                unused,
            }),
        }
    }
}

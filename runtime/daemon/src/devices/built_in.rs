//! Placing the built-in models. GPUs are tried first, and under `auto` the CPU takes what none of them does.

use anyhow::{Context, Result, bail};
use batchd_core::ModelId;
use batchd_processor::{Loaded, gpus::FoundGpu};

use super::{
    DeviceRecord, Obstacle, Paths, Placer, Post, Role,
    discovery::{self, Gpus},
    launch::{Launched, Launcher, Program},
};
use crate::config::{Device, Use, Wants};

enum Staff {
    Kept(Post),
    New(Launched),
}

impl Staff {
    fn find(kept: Option<Post>, launcher: &Launcher) -> std::io::Result<Self> {
        kept.map_or_else(|| launcher.launch().map(Self::New), |post| Ok(Self::Kept(post)))
    }

    fn loaded(&self) -> &Loaded {
        match self {
            Self::Kept(Post { role: Role::BuiltIn(_, loaded), .. }) => loaded,
            Self::Kept(_) => unreachable!("each role has its own kind of order"),
            Self::New(launched) => &launched.loaded,
        }
    }
}

impl Placer<'_> {
    pub(super) fn place_built_in(&mut self) -> Result<()> {
        let wants: Vec<_> = self.catalog.loaded.values().map(|loaded| &loaded.identity.wants).collect();
        let no_gpu = match self.config.may_use_gpus(&wants).then(discovery::find_gpus) {
            Some(Ok(gpus)) => self.place_on_gpus(&gpus, &wants).map(|()| None)?,
            Some(Err(Obstacle { reason, cure })) if self.config.requires_a_gpu(&wants) => {
                bail!("a GPU was asked for, but {reason}{}", cure.map(|cure| format!("; {cure}")).unwrap_or_default())
            }
            Some(Err(obstacle)) => Some(obstacle),
            None => None,
        };
        let on_gpus: Vec<_> = self.placed.iter().copied().collect();
        self.place_on_cpu(no_gpu)?;
        self.place_standby(on_gpus)
    }

    /// For the models that are on GPUs alone, and that the CPU may fall back to.
    fn place_standby(&mut self, mut models: Vec<ModelId>) -> Result<()> {
        models.retain(|&model| self.use_of(Device::Cpu, model) == Use::Fallback);
        if models.is_empty() {
            return Ok(());
        }
        let (program, paths) = (Program::Cpu { threads: self.config.cpu_threads }, Paths::default());
        let launcher = Launcher::new(self.config, self.catalog, Device::Cpu, program, &models);
        let order = format!("standby {}", launcher.order());
        self.keep_or_add(Device::Cpu, Role::Standby(paths.clone()), order, launcher.into_standby(self.catalog, paths))
    }

    fn use_of(&self, device: Device, model: ModelId) -> Use {
        self.config.use_of(device, &self.catalog.loaded[&model].identity.wants)
    }

    fn is_placed(&self, model: ModelId) -> bool {
        self.placed.contains(&model)
    }

    /// In the order of their names.
    fn models(&self) -> impl Iterator<Item = ModelId> + use<> {
        let mut models: Vec<_> = self.catalog.loaded.keys().copied().collect();
        models.sort_by_key(|&model| self.catalog.name_of(model));
        models.into_iter()
    }

    fn place_on_gpus(&mut self, Gpus { executable, found }: &Gpus, wants: &[&Wants]) -> Result<()> {
        let named = self.config.named_gpus(wants);
        self.config.require_named_gpus(wants, found.len())?;
        let mut wanted = Vec::new();
        for (ordinal, gpu) in found.iter().enumerate() {
            let device = Device::Cuda(ordinal);
            let models: Vec<_> = self.models().filter(|&model| self.use_of(device, model) == Use::Always).collect();
            if !models.is_empty() {
                let program = Program::Cuda { executable: executable.clone(), uuid: gpu.uuid.clone() };
                let launcher = Launcher::new(self.config, self.catalog, device, program, &models);
                wanted.push((gpu, self.before.kept(device, &launcher.order())?, launcher));
            }
        }
        let launch = |(gpu, kept, launcher): &(&FoundGpu, Option<Post>, Launcher)| match &gpu.unusable {
            Some(why) => Err(why.clone()),
            None => Staff::find(kept.clone(), launcher).map_err(|error| error.to_string()),
        };
        let launched: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = wanted.iter().map(|gpu| scope.spawn(|| launch(gpu))).collect();
            threads.into_iter().map(|thread| thread.join().expect("launching does not panic")).collect()
        });
        for ((gpu, _, launcher), launched) in wanted.into_iter().zip(launched) {
            self.record(Some(gpu.clone()), launcher, launched);
        }

        let none_works = self.placement.posts.is_empty() && self.config.requires_a_gpu(wants);
        for DeviceRecord { device, unused, .. } in &self.placement.devices {
            if let Some(why) = unused.as_ref().filter(|_| none_works || named.contains(device)) {
                bail!("{device} was asked for, but is not usable: {why}");
            }
        }
        Ok(())
    }

    fn place_on_cpu(&mut self, no_gpu: Option<Obstacle>) -> Result<()> {
        let falls_back = |&model: &ModelId| self.use_of(Device::Cpu, model) == Use::Fallback && !self.is_placed(model);
        let fallen: Vec<_> = self.models().filter(falls_back).collect();
        let refused: Vec<_> = fallen.iter().map(|&model| self.why_not_served(model)).collect();
        let is_wanted = |model: &ModelId| fallen.contains(model) || self.use_of(Device::Cpu, *model) == Use::Always;
        let models: Vec<_> = self.models().filter(is_wanted).collect();
        if !models.is_empty() {
            let program = Program::Cpu { threads: self.config.cpu_threads };
            let launcher = Launcher::new(self.config, self.catalog, Device::Cpu, program, &models);
            let names =
                || models.iter().map(|&model| self.catalog.loaded[&model].name()).collect::<Vec<_>>().join(", ");
            let launched = Staff::find(self.before.kept(Device::Cpu, &launcher.order())?, &launcher)
                .with_context(|| format!("cannot load {} on the CPU", names()))?;
            self.record(None, launcher, Ok(launched));
        }
        if let Some(model) = self.models().find(|&model| !self.is_placed(model)) {
            let no_gpu = no_gpu.map(|obstacle| format!(" (no GPU is used: {})", obstacle.reason));
            bail!("cannot load the model {}{}", self.why_not_served(model), no_gpu.unwrap_or_default());
        }

        let of_models = (!refused.is_empty())
            .then(|| Obstacle { reason: format!("no GPU takes {}", refused.join("; ")), cure: None });
        self.placement.fallback = no_gpu.or(of_models);
        match &self.placement.fallback {
            Some(Obstacle { reason, cure: None }) if self.placement.devices.len() == 1 => {
                tracing::info!(reason, "serving on the CPU");
            }
            Some(Obstacle { reason, cure }) => tracing::warn!(reason, cure, "serving on the CPU beside an unused GPU"),
            None => {}
        }
        Ok(())
    }

    fn record(&mut self, gpu: Option<FoundGpu>, launcher: Launcher, launched: Result<Staff, String>) {
        let (device, mut refused, mut serves_any) = (launcher.device, Vec::new(), false);
        for id in launcher.models() {
            let Err(reason) = launched.as_ref().and_then(|launched| launched.loaded()[&id].as_ref()) else {
                self.placed.insert(id);
                serves_any = true;
                continue;
            };
            let model = self.catalog.loaded[&id].name();
            if gpu.is_some() {
                tracing::warn!(model, %device, reason, "not loaded here");
            }
            refused.push(format!("for {model}, {reason}"));
            self.placement.refusals.entry(id).or_default().insert(device, reason.clone());
        }
        let paths = Paths::default();
        let unused = match launched {
            Ok(Staff::Kept(post)) => {
                self.placement.posts.push(post);
                None
            }
            Ok(Staff::New(launched)) if serves_any => {
                let role = Role::BuiltIn(paths.clone(), launched.loaded.clone().into());
                self.add(device, role, launcher.order(), launcher.into_executor(launched, self.catalog, paths));
                None
            }
            Ok(_) => Some(refused.join("; ")),
            Err(why) => Some(why),
        };
        self.note(device, gpu, unused);
    }

    /// Its name, and each device's reason.
    fn why_not_served(&self, model: ModelId) -> String {
        let refusals = self.placement.refusals[&model].iter().map(|(device, why)| format!("on {device}, {why}"));
        let reasons = refusals.collect::<Vec<_>>().join("; ");
        let name = self.catalog.loaded[&model].name();
        format!("{name}: {}", if reasons.is_empty() { "no visible device is one that it may use" } else { &reasons })
    }
}

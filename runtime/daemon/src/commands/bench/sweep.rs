//! `batchd bench` on this machine's devices.

use std::{collections::BTreeSet, num::NonZeroU16};

use anyhow::{Context, Result, ensure};
use batchd_bench::{Report, Subject, Sweep, SweepRow};
use batchd_core::Item;
use batchd_files::Takes;
use batchd_models::{Precision, SAMPLE_TEXTS, Task};
use serde::Deserialize;
use serde_json::{Value, value::to_raw_value};

use super::input::{Source, built_in_texts};
use crate::{
    catalog::{Catalog, Kind, Reader},
    config::{Config, ModelConfig, by_name},
    devices::{self, Before, Post, Role},
    intake::{Intake, Options, Tally},
    items::Given,
    lease::Runtime,
    logging,
    value::Input,
};

#[derive(clap::Args)]
pub struct Plan {
    /// Items in a batch [default: 1, 2, 4 ... 128, or further for a device that gains from it]
    #[arg(long, value_name = "1,2,4", value_delimiter = ',')]
    batch_sizes: Vec<NonZeroU16>,
    /// To compare several [default: each model's own]
    #[arg(long, value_name = "auto,int8", value_delimiter = ',', value_parser = by_name::<Precision>)]
    precisions: Vec<Precision>,
    /// How often each size is timed, after its warm-up
    #[arg(long, value_name = "COUNT", default_value = "3")]
    repeats: NonZeroU16,
}

impl Plan {
    /// Each model is loaded by itself, so that the memory is its own.
    pub fn run(&self, config: &Config, source: &Source) -> Result<Report<SweepRow>> {
        for (name, model) in config.models.iter().filter(|(_, model)| model.is_function()) {
            let has_input = source.input.is_some() || model.example.is_some();
            ensure!(
                has_input,
                "{name} is a function, which is never given invented input: pass --input, or set its `example`"
            );
        }
        logging::start(config.log_format, config.log_level);
        let (mut sweeps, mut advice) = (Vec::new(), String::new());
        for (name, model) in &config.models {
            let mut precisions: Vec<_> =
                self.precisions.iter().filter(|_| !model.is_function()).copied().map(Some).collect();
            if precisions.is_empty() {
                precisions.push(model.precision);
            }
            for (index, precision) in precisions.into_iter().enumerate() {
                let (mut alone, mut model) = (config.clone(), model.clone());
                model.precision = precision;
                (alone.models, alone.pipelines) = ([(name.clone(), model.clone())].into(), Default::default());
                let of_devices =
                    self.on_each_device(&alone, precision, source).with_context(|| format!("cannot time {name}"))?;
                if index == 0 {
                    advice += &recommendation(name, &model, &of_devices.concat());
                }
                sweeps.extend(of_devices);
            }
        }
        Ok(Report::of_sweeps(sweeps, &advice))
    }

    fn on_each_device(
        &self,
        config: &Config,
        precision: Option<Precision>,
        source: &Source,
    ) -> Result<Vec<Vec<SweepRow>>> {
        let catalog =
            Reader { config, runtime: &Runtime::new(None).into(), before: &Catalog::default(), afresh: &[] }.read()?;
        let (named, items) = (catalog.find(None)?, items(&catalog, source)?);
        let sizes: Vec<usize> = self.batch_sizes.iter().map(|size| size.get().into()).collect();
        let ((placement, executors), mut timed, mut sweeps) =
            (devices::place(config, &catalog, Before::default())?, BTreeSet::new(), Vec::new());
        for (Post { device, role, .. }, mut executor) in placement.posts.iter().zip(executors) {
            if !executor.stands_in_for.is_empty() || !timed.insert(device) {
                continue;
            }
            let mut warm = (executor.launch)()?;
            let (&model, profile) = warm.profiles.first_key_value().context("the processor has no model")?;
            let subject = Subject {
                model: named.name.to_string(),
                device: device.to_string(),
                precision: precision.map(|precision| precision.to_string()),
                path: if let Role::BuiltIn(paths, _) = role {
                    paths.lock().get(&model).map(|loaded| loaded.path.clone())
                } else {
                    None
                },
                has_tokens: named
                    .built_in()
                    .is_some_and(|model| matches!(model.encoder, batchd_models::Encoder::Text(_))),
            };
            let sweep = Sweep { subject, processor: &mut *warm.processor, model, profile, items: &items };
            sweeps.push(sweep.run(&sizes, self.repeats.get().into())?);
        }
        Ok(sweeps)
    }
}

/// For the catalog's one model.
fn items(catalog: &Catalog, source: &Source) -> Result<Vec<Item<Input>>> {
    let (id, prompt, model) = match &catalog.find(None)?.kind {
        Kind::BuiltIn { id, default_prompt, model } => (*id, default_prompt, model),
        _ => {
            let example = || Ok(Vec::from_iter(catalog.functions[0].example.clone()));
            let values = source
                .read(Takes::Anything)?
                .map_or_else(example, |values| values.iter().map(to_raw_value).collect())?;
            return Ok(values.into_iter().map(|json| Item { input: Input::Json(json), cost: 1 }).collect());
        }
    };
    let intake = Intake::new(catalog, id, prompt, &Options::default())?;
    let values = source.read(match model.task() {
        _ if intake.takes_images() => Takes::Image,
        Task::Embedding => Takes::Text,
        _ => Takes::TextOrPair,
    })?;
    if intake.takes_images() && values.is_none() {
        let item = |image: &batchd_models::Tokens| Item {
            cost: image.ids.len() as u64,
            input: Input::Tokens(image.clone().into()),
        };
        return Ok(model.network.samples.iter().map(item).collect());
    }
    let item = |(index, value): (usize, &Value)| {
        let item = Given::deserialize(value).map_err(anyhow::Error::from).and_then(|given| {
            let given = match given {
                Given::Text(text) if model.task() == Task::Reranking => Given::Pair(SAMPLE_TEXTS[1].into(), text),
                given => given,
            };
            Ok(intake.item(&given, &Tally::default())?)
        });
        item.with_context(|| format!("input {}", index + 1))
    };
    values.unwrap_or_else(built_in_texts).iter().enumerate().map(item).collect()
}

/// A model has one ceiling, and each device keeps under it by itself. So it is that of the device that needs most.
fn recommendation(name: &str, model: &ModelConfig, rows: &[SweepRow]) -> String {
    let size = rows.iter().filter(|row| row.recommended).map(|row| row.batch_size).max().unwrap_or(1);
    let mut table = toml::Table::from_iter([("max_batch_size".to_owned(), (size as i64).into())]);
    table.extend(model.source.clone().map(|source| ("source".into(), source.into())));
    table.extend(
        model
            .precision
            .filter(|&precision| precision != Precision::Auto)
            .map(|precision| ("precision".into(), precision.to_string().into())),
    );
    let models = toml::Table::from_iter([(
        "models".to_owned(),
        toml::Table::from_iter([(name.to_owned(), table.into())]).into(),
    )]);
    format!("# For inputs like these, the smallest batch within 5% of the best throughput:\n{models}\n")
}

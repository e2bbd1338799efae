//! The child's side: loads the built-in models on one device, and runs the batches that the daemon sends.

use std::time::Instant;

use anyhow::{Context, Result};
use batchd_core::{Code, Error, Finished, ModelId, Outputs, child::DaemonLink, platform};
use batchd_models::{CheckedNetwork, InstructionSet, Network, NetworkSpec, Precision, Tokens};
use serde::{Deserialize, Serialize};

/// The daemon's greeting. A model's place in `models` is its [`ModelId`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub instruction_set: InstructionSet,
    pub models: Vec<ModelToLoad>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelToLoad {
    pub name: String,
    pub network: NetworkSpec,
    pub precision: Precision,
}

/// The answer to the greeting has one of these for each model.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LoadedPath {
    /// The instruction set and number format that serve it.
    pub path: String,
    /// Why each faster path failed the check at load.
    pub rejected: Vec<String>,
}

/// Serves until the daemon closes the link. `RAYON_NUM_THREADS` gives the number of compute threads.
pub fn run() -> Result<()> {
    platform::set_process_name(c"batchd-cpu")?;
    platform::allow_huge_pages(true);
    let mut link = DaemonLink::connect()?;
    let Some(assignment) = link.receive::<Assignment>().context("only the daemon can start a processor")? else {
        return Ok(());
    };
    let load = |model: &ModelToLoad| {
        CheckedNetwork::load_on_cpu(&model.network, model.precision, assignment.instruction_set)
            .map_err(|error| format!("cannot load the model {}: {error:#}", model.name))
    };
    let loaded: Result<Vec<_>, String> = assignment.models.iter().map(load).collect();
    let describe = |checked: &CheckedNetwork| LoadedPath {
        path: checked.network.backend().to_string(),
        rejected: checked.rejected.clone(),
    };
    link.send(&loaded.as_ref().map(|models| models.iter().map(describe).collect::<Vec<_>>()))?;
    // The daemon reports the failure.
    let Ok(models) = loaded else { return Ok(()) };

    while let Some((model, texts)) = link.receive::<(ModelId, Vec<Tokens>)>()? {
        let started = Instant::now();
        let outputs = embed(&models[model].network, &texts);
        link.send(&Finished { outputs, took: started.elapsed() })?;
    }
    Ok(())
}

fn embed(network: &Network, texts: &[Tokens]) -> Outputs<Vec<f32>> {
    let finite = |vector: Vec<f32>| match vector.iter().fold(true, |all, value| all & value.is_finite()) {
        true => Ok(vector),
        false => Err(Error::new(Code::NonFiniteOutput, "the model gave NaN or infinity for this input")),
    };
    match network.embed(texts) {
        Ok(vectors) => vectors.into_iter().map(finite).collect(),
        Err(error) if texts.len() == 1 => vec![Err(Error::new(Code::InferenceFailed, format!("{error:#}")))],
        // Only the item at fault may fail.
        Err(_) => texts.chunks(1).flat_map(|text| embed(network, text)).collect(),
    }
}

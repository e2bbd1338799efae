//! The models on one device: loading those that fit, and giving each item of a batch a finite vector or an error.

use std::collections::BTreeMap;

use anyhow::Result;
use batchd_core::{Code, Error, ModelId, Outputs};
use batchd_kernels::{Backend, Flight};
use batchd_models::{CheckedNetwork, Network, Precision, Tokens};

use crate::{Loaded, LoadedPath, ModelToLoad};

type Vectors = candle_core::Result<Vec<Vec<f32>>>;

pub trait Device {
    /// From the fastest to the safest.
    fn backends(&self, precision: Precision) -> Vec<Backend>;

    /// The memory that another model could take.
    fn free_bytes(&self) -> Result<u64>;

    /// Whether a batch failed for lack of memory. An error means that the device is lost to this process.
    fn is_out_of_memory(&self, error: &candle_core::Error) -> Result<bool>;
}

pub struct Models<D> {
    device: D,
    models: BTreeMap<ModelId, Model>,
}

struct Model {
    source: ModelToLoad,
    network: Network,
    /// For inputs that overflow `network`. It is loaded when the first does.
    wider: Option<Network>,
}

impl<D: Device> Models<D> {
    pub fn load(device: D, sources: BTreeMap<ModelId, ModelToLoad>) -> (Self, Loaded) {
        let (mut this, mut loaded) = (Self { device, models: BTreeMap::new() }, Loaded::new());
        for (id, source) in sources {
            let checked = this.load_checked(&source, this.device.backends(source.precision));
            let served = checked.map(|mut checked| {
                if source.precision == Precision::Int8 {
                    checked.narrow_to_int8(&source.network);
                }
                let CheckedNetwork { network, path, rejected } = checked;
                this.models.insert(id, Model { source, network, wider: None });
                LoadedPath { path, rejected }
            });
            loaded.insert(id, served.map_err(|error| format!("{error:#}")));
        }
        (this, loaded)
    }

    fn load_checked(&self, source: &ModelToLoad, backends: Vec<Backend>) -> Result<CheckedNetwork> {
        // The models that are here already keep room for their longest inputs.
        let working = |model: &Model| model.source.network.least_working_bytes(model.network.backend());
        let reserved = self.models.values().map(working).max().unwrap_or(0);
        CheckedNetwork::load(&source.network, backends, || Ok(self.device.free_bytes()?.saturating_sub(reserved)))
    }

    /// The tokens in a batch of `model` that fit in `bytes`, beside the weights of all models.
    pub fn tokens_within(&self, model: ModelId, bytes: u64) -> u64 {
        let weights = self.models.values().flat_map(|Model { source, network, wider }| {
            let on_device = wider.iter().filter(|wider| !matches!(wider.backend(), Backend::Reference));
            on_device.chain([network]).map(|network| source.network.weight_bytes(network.backend()))
        });
        let Model { source, network, .. } = &self.models[&model];
        bytes.saturating_sub(weights.sum()) / source.network.bytes_per_token(network.backend())
    }

    fn model(&mut self, model: ModelId) -> &mut Model {
        self.models.get_mut(&model).expect("the daemon sends only models that loaded")
    }

    pub fn start(&mut self, model: ModelId, texts: &[Tokens]) -> candle_core::Result<Flight> {
        self.model(model).network.start(texts)
    }

    /// Turns what came of a batch into its items' outputs. An error means that this process must end.
    pub fn settle(&mut self, model: ModelId, texts: &[Tokens], vectors: Vectors) -> Result<Outputs<Vec<f32>>> {
        match vectors {
            Ok(vectors) => {
                let mut finite = |(vector, text): (Vec<f32>, _)| match is_finite(&vector) {
                    true => Ok(Ok(vector)),
                    false => self.run_wider(model, text),
                };
                vectors.into_iter().zip(texts).map(&mut finite).collect()
            }
            Err(error) => {
                let failure = self.failure(&error)?;
                if texts.len() == 1 || failure.code == Code::DeviceMemoryFull {
                    return Ok(vec![Err(failure); texts.len()]);
                }
                // Only the item at fault may fail.
                let mut outputs = Vec::with_capacity(texts.len());
                for text in texts.chunks(1) {
                    let vectors = self.model(model).network.embed(text);
                    outputs.extend(self.settle(model, text, vectors)?);
                }
                Ok(outputs)
            }
        }
    }

    fn failure(&self, error: &candle_core::Error) -> Result<Error> {
        Ok(match self.device.is_out_of_memory(error)? {
            true => Error::new(Code::DeviceMemoryFull, "no device has had memory for this input for a minute"),
            false => Error::new(Code::InferenceFailed, error.to_string()),
        })
    }

    fn run_wider(&mut self, id: ModelId, text: &Tokens) -> Result<Result<Vec<f32>, Error>> {
        let non_finite = || Error::new(Code::NonFiniteOutput, "the model gave NaN or infinity for this input");
        let Model { source, network, wider } = &self.models[&id];
        if network.backend().has_narrow_range() && wider.is_none() {
            let mut backends = self.device.backends(source.precision);
            backends.retain(|backend| !backend.has_narrow_range());
            // The reference is slow, but needs no room on the device.
            let on_device = self.load_checked(source, backends).map(|checked| checked.network);
            self.model(id).wider =
                on_device.or_else(|_| Network::load(&self.models[&id].source.network, Backend::Reference)).ok();
        }
        let Some(wider) = &mut self.model(id).wider else { return Ok(Err(non_finite())) };
        Ok(match wider.embed(std::slice::from_ref(text)) {
            Ok(mut vectors) => vectors.pop().filter(|vector| is_finite(vector)).ok_or_else(non_finite),
            Err(error) => Err(self.failure(&error)?),
        })
    }
}

/// It has no early exit, so that it is vectorised.
fn is_finite(vector: &[f32]) -> bool {
    vector.iter().fold(true, |all, value| all & value.is_finite())
}

//! Weights that are read piece by piece, so that no backend needs a whole f32 copy of a model.

use std::{ops::Range, sync::Arc};

use candle_core::{Device, Result, Tensor};

use crate::Backend;

pub type Weight = Arc<dyn StoredTensor>;

pub trait StoredTensor: Send + Sync {
    fn dims(&self) -> &[usize];

    /// A slice of the first dimension, as f32 on the CPU.
    fn read_rows(&self, rows: Range<usize>) -> Result<Tensor>;

    fn read(&self) -> Result<Tensor> {
        self.read_rows(0..self.dims()[0])
    }
}

impl StoredTensor for Tensor {
    fn dims(&self) -> &[usize] {
        Tensor::dims(self)
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Tensor> {
        self.narrow(0, rows.start, rows.len())
    }
}

pub(crate) fn matrix_dims(weight: &Weight) -> Result<(usize, usize)> {
    match *weight.dims() {
        [rows, columns] if rows > 0 && columns > 0 => Ok((rows, columns)),
        ref dims => candle_core::bail!("expected a matrix, found shape {dims:?}"),
    }
}

/// A matrix as the plain forms keep it.
pub(crate) enum PlainMatrix {
    Resident(Tensor),
    Stored(Weight),
}

impl PlainMatrix {
    pub fn new(backend: &Backend, weight: &Weight) -> Result<Self> {
        Ok(match backend {
            Backend::Reference => Self::Stored(weight.clone()),
            _ => Self::Resident(weight.read()?.to_device(backend.device())?),
        })
    }

    pub fn whole(&self) -> Result<Tensor> {
        match self {
            Self::Resident(tensor) => Ok(tensor.clone()),
            Self::Stored(weight) => weight.read(),
        }
    }

    pub fn select_rows(&self, ids: &Tensor) -> Result<Tensor> {
        match self {
            Self::Resident(tensor) => tensor.index_select(ids, 0),
            Self::Stored(weight) => {
                let ids = ids.to_device(&Device::Cpu)?.to_vec1::<u32>()?;
                let rows = ids.into_iter().map(|id| weight.read_rows(id as usize..id as usize + 1));
                Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 0)
            }
        }
    }
}

//! Weights in a safetensors file. They are read, not mapped, so a file that changes later cannot alter a loaded model.

use std::{
    fs::File,
    io::Read,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use batchd_kernels::{StoredTensor, Weight};
use candle_core::{DType, Device, Tensor};
use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};

use crate::Repository;

pub const WEIGHTS_FILE: &str = "model.safetensors";

/// A weights file, as it was when the model was read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WeightsFile {
    path: PathBuf,
    version: (u64, SystemTime),
}

fn version(file: &File) -> Result<(u64, SystemTime)> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}

impl WeightsFile {
    /// Finds the weights in `folder`, checks that they are whole, and adds them to `fingerprint`.
    pub fn find(repository: &Repository, folder: &Path, fingerprint: &mut blake3::Hasher) -> Result<Self> {
        let name = folder.join(WEIGHTS_FILE);
        let path = repository.find(&name)?.with_context(|| {
            format!("{} is missing (sharded weights and pytorch_model.bin are not supported)", name.display())
        })?;
        let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let weights = Self { version: version(&file)?, path: std::path::absolute(path)? };
        weights.open()?;
        fingerprint.update_reader(file)?;
        Ok(weights)
    }

    pub fn open(&self) -> Result<Checkpoint> {
        let open = || {
            let mut file = File::open(&self.path)?;
            ensure!(version(&file)? == self.version, "it has changed since batchd started");
            let (length, mut prefix) = (self.version.0, [0; 8]);
            let header_bytes = file.read_exact(&mut prefix).map_or(u64::MAX, |()| u64::from_le_bytes(prefix));
            ensure!(header_bytes < length, "it is damaged, or is not a safetensors file (a Git LFS pointer, perhaps)");
            let header = std::io::BufReader::new((&file).take(header_bytes));
            let index: Metadata = serde_json::from_reader(header).context("its header is damaged")?;
            let data_start = 8 + header_bytes;
            let expected = data_start + index.data_len() as u64;
            ensure!(expected == length, "it is damaged: it has {length} bytes where its header says {expected}");
            Ok(Checkpoint { file: Arc::new(file), path: self.path.clone(), index, data_start })
        };
        open().with_context(|| format!("cannot read {}", self.path.display()))
    }
}

pub struct Checkpoint {
    file: Arc<File>,
    path: PathBuf,
    index: Metadata,
    data_start: u64,
}

impl Checkpoint {
    pub fn contains(&self, name: &str) -> bool {
        self.index.info(name).is_some()
    }

    pub fn weight(&self, name: &str, dims: &[usize]) -> Result<Weight> {
        let file = self.path.display();
        let info = self.index.info(name).with_context(|| format!("{file} has no tensor {name}"))?;
        ensure!(
            info.shape == dims,
            "{name} in {file} has shape {:?}, but the model's settings give {dims:?}",
            info.shape
        );
        let dtype = match info.dtype {
            safetensors::Dtype::F32 => DType::F32,
            safetensors::Dtype::F16 => DType::F16,
            safetensors::Dtype::BF16 => DType::BF16,
            other => bail!("{name} in {file} is {other}; F32, F16 and BF16 are supported"),
        };
        let start = self.data_start + info.data_offsets.0 as u64;
        Ok(Arc::new(FileTensor { file: self.file.clone(), start, dtype, dims: dims.to_vec() }))
    }

    /// The weight and bias of the `torch.nn.Linear` called `name`.
    pub fn linear(&self, name: &str, inputs: usize, outputs: usize, bias: bool) -> Result<(Weight, Option<Weight>)> {
        let bias = bias.then(|| self.weight(&format!("{name}.bias"), &[outputs])).transpose()?;
        Ok((self.weight(&format!("{name}.weight"), &[outputs, inputs])?, bias))
    }
}

struct FileTensor {
    file: Arc<File>,
    start: u64,
    dtype: DType,
    dims: Vec<usize>,
}

impl StoredTensor for FileTensor {
    fn dims(&self) -> &[usize] {
        &self.dims
    }

    fn read_rows(&self, rows: Range<usize>) -> candle_core::Result<Tensor> {
        if rows.end > self.dims[0] {
            candle_core::bail!("a tensor of {} rows has no rows {rows:?}", self.dims[0]);
        }
        let row_bytes = self.dims[1..].iter().product::<usize>() * self.dtype.size_in_bytes();
        let mut bytes = vec![0; rows.len() * row_bytes];
        self.file.read_exact_at(&mut bytes, self.start + (rows.start * row_bytes) as u64)?;
        let dims = [&[rows.len()], &self.dims[1..]].concat();
        Tensor::from_raw_buffer(&bytes, self.dtype, &dims, &Device::Cpu)?.to_dtype(DType::F32)
    }
}

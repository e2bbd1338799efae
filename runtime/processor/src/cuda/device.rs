//! What a model may use on a GPU.

use anyhow::{Context, Result};
use batchd_kernels::{
    Backend,
    cuda::{Cuda, Format, Gpu},
};
use batchd_models::Precision;
use batchd_processor::Device;

/// Left for what the driver and cuBLAS allocate by themselves: kernels' code, and graphs.
const LIBRARY_BYTES: u64 = 64 << 20;

pub struct CudaDevice {
    pub gpu: Gpu,
    pub plain_only: bool,
}

pub fn usable_bytes(gpu: &Gpu) -> Result<u64> {
    Ok(gpu.free_bytes()?.saturating_sub(LIBRARY_BYTES))
}

impl Device for CudaDevice {
    fn backends(&self, precision: Precision) -> Vec<Backend> {
        let formats: &[Format] = match precision {
            _ if self.plain_only => &[],
            Precision::Auto | Precision::Int8 => &[Format::F16, Format::Tf32, Format::F32],
            Precision::F32 => &[Format::F32],
        };
        let tuned = formats.iter().map(|&format| Backend::Cuda(Cuda::new(&self.gpu, format)));
        tuned.chain([Backend::Plain(self.gpu.device().clone())]).collect()
    }

    fn free_bytes(&self) -> Result<u64> {
        self.gpu.release_idle_memory()?;
        usable_bytes(&self.gpu)
    }

    fn is_out_of_memory(&self, error: &candle_core::Error) -> Result<bool> {
        let is_out_of_memory = self.gpu.is_out_of_memory(error);
        self.gpu.release_idle_memory().with_context(|| format!("the GPU failed ({error})"))?;
        Ok(is_out_of_memory)
    }
}

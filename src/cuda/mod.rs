//! Every op on a GPU: plan from the shapes, then call a launcher of csrc/abi.h.
// A build without some device code leaves its callers idle.
#![cfg_attr(not(has_sm90_code), allow(dead_code, unused_variables))]

mod abi;
mod device;
pub mod plan;
mod tensor_map;

pub use device::{Gpu, driver_version};

use crate::backend::Job;
use crate::error::Result;
use crate::format::nvfp4::Recipe;
use crate::problem::{Address, Conversion, Format, Gemm, Layout};
use crate::registry::GpuPath;
use abi::{PkActivations, PkGemm, PkWeights, launch};

/// # Safety
/// As for [`crate::backend::Queue::run`].
pub unsafe fn run(job: &Job, gpu: &Gpu, path: GpuPath, stream: Address) -> Result<()> {
    // SAFETY: the caller vouches for every tensor of the job.
    gpu.in_context(|| unsafe {
        match job {
            Job::Quantize { tensor, recipe, scratch } => quantize(tensor, *recipe, *scratch, gpu, stream),
            Job::Dequantize(tensor) => dequantize(tensor, gpu, stream),
            Job::Gemm { gemm, scratch } => multiply(*gemm, *scratch, gpu, path, stream),
        }
    })
}

unsafe fn quantize(
    tensor: &Conversion,
    recipe: Recipe,
    scratch: Address,
    gpu: &Gpu,
    stream: Address,
) -> Result<()> {
    let (recipe, stream) = (recipe.into(), stream.pointer());
    match tensor.layout {
        Layout::Activations { groups, rows, width } => {
            let plan = plan::quantize_activations(groups, rows, width, gpu.multiprocessors);
            let tensor = PkActivations::new(tensor, groups, rows);
            launch!(
                has_gpu_code,
                pk_quantize_nvfp4_activations(&tensor, recipe, plan.log2_threads_per_row, plan.runs, stream)
            )
        }
        Layout::Weights { experts, rows, width } => {
            let plan = plan::quantize_weights(experts, rows, width, gpu.multiprocessors);
            let tensor = PkWeights::new(tensor, experts, rows);
            launch!(
                has_gpu_code,
                pk_quantize_nvfp4_weights(
                    &tensor,
                    recipe,
                    plan.chunks_per_expert,
                    plan.lag,
                    scratch.pointer(),
                    stream
                )
            )
        }
    }
}

unsafe fn dequantize(tensor: &Conversion, gpu: &Gpu, stream: Address) -> Result<()> {
    let (grid, stream) = (plan::dequantize_grid(tensor.layout, gpu.multiprocessors), stream.pointer());
    match tensor.layout {
        Layout::Activations { rows: 0, .. } => Ok(()),
        Layout::Activations { groups, rows, .. } => {
            launch!(
                has_gpu_code,
                pk_dequantize_nvfp4_activations(&PkActivations::new(tensor, groups, rows), grid, stream)
            )
        }
        Layout::Weights { experts, rows, .. } => {
            launch!(
                has_gpu_code,
                pk_dequantize_nvfp4_weights(&PkWeights::new(tensor, experts, rows), grid, stream)
            )
        }
    }
}

unsafe fn multiply(
    mut gemm: Gemm,
    scratch: Address,
    gpu: &Gpu,
    path: GpuPath,
    stream: Address,
) -> Result<()> {
    if gemm.shape.total_out_rows() == 0 {
        return Ok(());
    }
    let stream = stream.pointer();
    if let Some(layout) = plan::decoded_activations(&gemm.shape, path) {
        let tensor = Conversion { layout, offsets: gemm.offsets, bf16: scratch, nvfp4: gemm.left };
        let tensor = PkActivations::new(&tensor, gemm.shape.groups, gemm.shape.rows);
        launch!(
            has_gpu_code,
            pk_decode_nvfp4_activations(&tensor, plan::dequantize_grid(layout, gpu.multiprocessors), stream)
        )?;
        gemm.left.data = scratch;
    }
    let parameters = PkGemm::from(&gemm);
    let grid = plan::gemm_grid(&gemm.shape, path, gpu.multiprocessors);
    match (path, gemm.shape.format) {
        (GpuPath::Sm80, _) => launch!(has_gpu_code, pk_gemm_sm80(&parameters, grid, stream)),
        (GpuPath::Sm90, Format::Nvfp4) => {
            launch!(
                has_sm90_code,
                pk_gemm_sm90_nvfp4(&parameters, &tensor_map::for_gemm(&gemm)?, grid, stream)
            )
        }
        (GpuPath::Sm90, Format::Bf16) => {
            launch!(
                has_sm90_code,
                pk_gemm_sm90_bf16(&parameters, &tensor_map::for_gemm(&gemm)?, grid, stream)
            )
        }
    }
}

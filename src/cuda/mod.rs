//! The GPU back end. For each job, it works out the launch geometry from the shapes, and then calls one of
//! the launchers that csrc/abi.h declares.

mod abi;
mod dense;
mod device;
mod gemm;
mod layer;
pub mod plan;
mod quantize;
mod refresh;

pub use device::{Gpu, driver_version};
pub use gemm::{
    Fusion, GemmKernel, MXFP4_K_MULTIPLE, cap_multiprocessors, dequantizes_in_registers, expands_weights,
    has_few_rows, reads_halves,
};
pub use refresh::hashing_grid;

use crate::error::Result;
use crate::manifest::HOPPER;
use crate::problem::{Address, Gemm, Job, Values};
use crate::registry::GpuPath;
use abi::Launcher;

/// Enqueues `job` on `stream`.
///
/// # Safety
/// As for [`crate::backend::Queue::run`].
pub unsafe fn run(job: &Job, gpu: &Gpu, stream: Address) -> Result<()> {
    let launcher = Launcher { multiprocessors: gpu.size.multiprocessors, stream: stream.pointer() };
    gpu.in_context(|| match *job {
        Job::QuantizeNvfp4 { values, out, recipe, scratch, skips_unused } => {
            launcher.quantize_nvfp4(&values, out, recipe, scratch, skips_unused)
        }
        Job::QuantizeMxfp8 { values, gather, forms, recipe } => {
            launcher.quantize_mxfp8(&values, gather, forms, recipe)
        }
        Job::TransposeMxfp8 { values, gather, forms } => launcher.transpose_mxfp8(&values, gather, forms),
        Job::QuantizeMxfp4 { values, out } => launcher.quantize_mxfp4(&values, out),
        Job::QuantizeFp8Block { values, rows, columns } => {
            launcher.quantize_fp8_block(&values, [Some(rows), columns])
        }
        Job::TransposeFp8Block { source, layout, out, only_if } => {
            let values = Values::new(layout, Address::default(), Address::default());
            let packed = Some((source, layout.format));
            launcher.quantize_fp8_block(&Values { packed, only_if, ..values }, [None, Some(out)])
        }
        Job::Dequantize { source, values } => launcher.dequantize(source, &values),
        Job::Decode { source, values } => launcher.decode(source, &values),
        Job::Shuffle { source, target, layout } => launcher.shuffle(source, target, layout),
        Job::ConvertMxfp8Rows { tensor, quantize } => launcher.convert_rows(&tensor, quantize),
        Job::Sort { ref sort, scratch } => launcher.sort(sort, scratch),
        Job::Unsort(ref sort) => launcher.unsort(sort),
        Job::RoundRows { ref rows, ref sort } => launcher.round_rows(rows, sort.as_ref()),
        Job::GatherRows(job) => launcher.gather_rows(job),
        Job::AddLowRank(ref gemm) => launcher.add_low_rank(gemm),
        Job::Epilogue { epilogue, groups, rows, offsets, result } => {
            launcher.epilogue(epilogue, groups, rows, offsets, result)
        }
        Job::Combine(ref job) => launcher.combine(job),
        Job::SumDots(ref job) => launcher.sum_dots(job),
        Job::Cast { source, target } => launcher.cast(source, target),
        Job::ReducePartials { partials, target } => launcher.reduce_partials(partials, target),
        Job::RmsNorm(ref job) => launcher.rmsnorm(job),
        Job::AdamW(ref job) => launcher.adamw(job),
        Job::FindChanges { ref job, scratch } => launcher.find_changes(job, scratch),
        Job::PackWeights(ref job) => launcher.pack_weights(job),
        Job::RecastFp8Copies(ref job) => launcher.recast_fp8_copies(job),
    })
}

/// Enqueues `gemm` on `stream`, with the kernel that its plan chose.
///
/// # Safety
/// As for [`crate::backend::Queue::multiply`].
pub unsafe fn multiply(
    gemm: &Gemm,
    kernel: GemmKernel,
    scratch: Address,
    gpu: &Gpu,
    path: GpuPath,
    stream: Address,
) -> Result<()> {
    let launcher = Launcher { multiprocessors: gpu.size.multiprocessors, stream: stream.pointer() };
    // Hopper takes a Blackwell path only when forced to, and then runs that path's emulator.
    let emulated = gpu.capability == HOPPER && !path.has_run_on_hardware();
    gpu.in_context(|| launcher.multiply(gemm, kernel, scratch, emulated))
}

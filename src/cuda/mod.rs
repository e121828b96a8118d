//! Every op on a GPU: plan from the shapes, then call a launcher of csrc/abi.h.

mod abi;
mod dense;
mod device;
pub mod first_run;
mod gemm_plan;
mod layer;
mod narrow;
pub mod plan;
mod tensor_map;

pub use device::{Gpu, driver_version};
pub use gemm_plan::{GemmKernel, dequantizes_in_registers};
pub use narrow::has_few_rows;

use crate::backend::{GemmPlan, Job};
use crate::error::{Error, Result};
use crate::format::{Format, mxfp8, nvfp4};
use crate::manifest::HOPPER;
use crate::problem::{Address, Gather, Gemm, Mxfp8Rows, Operand, Precision, Product, Rows, Values};
use crate::registry::GpuPath;
use abi::{PkActivations, PkGemm, PkMxfp8Operand, PkMxfp8Rows, PkWeights, launch};
use narrow::NarrowPlan;

/// # Safety
/// As for [`crate::backend::Queue::run`].
pub unsafe fn run(job: &Job, gpu: &Gpu, path: GpuPath, stream: Address) -> Result<()> {
    let emulated = gpu.capability == HOPPER && !path.has_run_on_hardware();
    let launcher = Launcher { multiprocessors: gpu.multiprocessors, emulated, stream: stream.pointer() };
    gpu.in_context(|| match *job {
        Job::QuantizeNvfp4 { values, out, recipe, scratch } => {
            launcher.quantize_nvfp4(&values, out, recipe, scratch)
        }
        Job::QuantizeMxfp8 { values, gather, along_rows, along_columns, recipe } => {
            launcher.quantize_mxfp8(&values, gather, [along_rows, along_columns], recipe)
        }
        Job::Dequantize { source, values } => launcher.dequantize(source, &values),
        Job::ConvertMxfp8Rows { tensor, quantize } => launcher.convert_rows(&tensor, quantize),
        Job::Gemm { gemm, plan: GemmPlan::Gpu { kernel, .. }, scratch } => {
            launcher.multiply(gemm, kernel, scratch)
        }
        Job::Gemm { .. } => Err(Error::system("a GEMM", "it was planned for the CPU")),
        Job::Sort { ref sort, scratch } => launcher.sort(sort, scratch),
        Job::Unsort(ref sort) => launcher.unsort(sort),
        Job::RoundRows { ref rows, ref sort } => launcher.round_rows(rows, sort.as_ref()),
        Job::GatherRows(ref job) => launcher.gather_rows(job),
        Job::Epilogue { epilogue, shape, offsets, result } => {
            launcher.epilogue(epilogue, &shape, offsets, result)
        }
        Job::Combine(ref job) => launcher.combine(job),
        Job::SumDots(ref job) => launcher.sum_dots(job),
        Job::Cast { source, target } => launcher.cast(source, target),
        Job::ReducePartials { partials, target } => launcher.reduce_partials(partials, target),
        Job::RmsNorm(ref job) => launcher.rmsnorm(job),
        Job::AdamW(ref job) => launcher.adamw(job),
    })
}

/// Only `run` makes one, so its caller vouches for every tensor that these methods see.
struct Launcher {
    multiprocessors: usize,
    emulated: bool,
    stream: *mut std::ffi::c_void,
}

impl Launcher {
    fn quantize_nvfp4(
        &self,
        values: &Values,
        out: Operand,
        recipe: nvfp4::Recipe,
        scratch: Address,
    ) -> Result<()> {
        let (recipe, width, stream) = (abi::PkRecipe::from(recipe), values.layout.width, self.stream);
        if let Rows::Grouped { groups, rows } = values.layout.rows {
            let plan::ActivationsPlan { log2_threads_per_row, runs } =
                plan::quantize_activations(groups, rows, width, self.multiprocessors);
            let tensor = PkActivations::new(values, out);
            return launch!(pk_quantize_nvfp4_activations(
                &tensor,
                recipe,
                log2_threads_per_row,
                runs,
                stream
            ));
        }
        let (experts, rows) = values.layout.rows.stack();
        let plan::WeightsPlan { chunks_per_expert, lag } =
            plan::quantize_weights(experts, rows, width, self.multiprocessors);
        let (tensor, maxima) = (PkWeights::new(values, out), scratch.pointer::<abi::PkExpertMaximum>());
        launch!(pk_quantize_nvfp4_weights(&tensor, recipe, chunks_per_expert, lag, maxima, stream))
    }

    fn quantize_mxfp8(
        &self,
        values: &Values,
        gather: Option<Gather>,
        forms: [Option<Operand>; 2],
        recipe: mxfp8::Recipe,
    ) -> Result<()> {
        let (tensor, recipe) = (PkMxfp8Operand::new(values, gather, forms), abi::PkMxfp8Recipe::from(recipe));
        let grid = plan::mxfp8_operand_grid(values.layout, self.multiprocessors);
        launch!(pk_quantize_mxfp8_operand(&tensor, recipe, grid, self.stream))
    }

    fn dequantize(&self, source: Operand, values: &Values) -> Result<()> {
        let (grid, format) = (
            plan::rows_grid(values.layout.rows.total(), self.multiprocessors),
            abi::format(values.layout.format),
        );
        match values.layout.rows {
            Rows::Grouped { rows: 0, .. } => Ok(()),
            Rows::Grouped { .. } => launch!(pk_dequantize_nvfp4_activations(
                &PkActivations::new(values, source),
                grid,
                self.stream
            )),
            _ => launch!(pk_dequantize_weights(&PkWeights::new(values, source), format, grid, self.stream)),
        }
    }

    fn convert_rows(&self, tensor: &Mxfp8Rows, quantize: bool) -> Result<()> {
        let (grid, tensor) = (plan::mxfp8_rows_grid(tensor.shape), PkMxfp8Rows::from(tensor));
        match quantize {
            _ if grid == 0 => Ok(()),
            true => launch!(pk_quantize_mxfp8_rows(&tensor, grid, self.stream)),
            false => launch!(pk_dequantize_mxfp8_rows(&tensor, grid, self.stream)),
        }
    }

    /// Writes an operand's codes times their block scales.
    fn decode(&self, source: Operand, values: &Values) -> Result<()> {
        // Only activations have global scales to leave out.
        let Rows::Grouped { .. } = values.layout.rows else { return self.dequantize(source, values) };
        let (grid, format) = (
            plan::rows_grid(values.layout.rows.total(), self.multiprocessors),
            abi::format(values.layout.format),
        );
        launch!(pk_decode_activations(&PkActivations::new(values, source), format, grid, self.stream))
    }

    fn multiply(&self, mut gemm: Gemm, kernel: GemmKernel, scratch: Address) -> Result<()> {
        if gemm.shape.total_out_rows() == 0 {
            return Ok(());
        }
        let precision = gemm.shape.precision;
        if let Some(layout) = kernel.decoded_a(&gemm) {
            let offsets = if gemm.gather.is_some() { Address::default() } else { gemm.offsets };
            self.decode(gemm.a, &Values { layout, offsets, bf16: scratch })?;
            gemm.a.data = scratch;
        }
        let (mut parameters, stream) = (PkGemm::from(&gemm), self.stream);
        let grid = kernel.grid(&gemm.shape, self.multiprocessors);
        match kernel {
            GemmKernel::Portable => launch!(pk_gemm_sm80(&parameters, grid, stream)),
            GemmKernel::Hopper => {
                let maps = tensor_map::for_gemm(&gemm)?;
                match precision {
                    Precision::Bf16 => launch!(pk_gemm_sm90_bf16(&parameters, &maps, grid, stream)),
                    Precision::Nvfp4Weights
                        if matches!(gemm.shape.product, Product::InputGradient { .. }) =>
                    {
                        launch!(pk_gemm_sm90_nvfp4_gradient(&parameters, &maps, grid, stream))
                    }
                    Precision::Nvfp4 | Precision::Nvfp4Weights => {
                        launch!(pk_gemm_sm90_nvfp4(&parameters, &maps, grid, stream))
                    }
                    Precision::Fp8(_) => launch!(pk_gemm_sm90_bytes(&parameters, &maps, grid, stream)),
                    Precision::Mxfp8 => launch!(pk_gemm_sm90_mxfp8(&parameters, &maps, grid, stream)),
                    Precision::ExactMxfp8 | Precision::Mxfp8Weights => {
                        launch!(pk_gemm_sm90_bytes(&parameters, &maps, grid, stream))
                    }
                }
            }
            GemmKernel::Narrow { plan: NarrowPlan { tile, splits, split_k, .. }, on_hopper } => {
                let (rows, columns) = (tile.rows as i32, tile.columns as i32);
                let plan = abi::PkNarrowPlan { rows, columns, deep: tile.deep, grid, splits: splits as i32 };
                parameters.split_k = split_k as i32;
                if !on_hopper {
                    return launch!(pk_narrow_gemm_sm80(&parameters, plan, stream));
                }
                let maps = tensor_map::for_narrow(&gemm, tile, parameters.k as usize)?;
                match precision {
                    Precision::Mxfp8 => launch!(pk_narrow_gemm_sm90_mxfp8(&parameters, &maps, plan, stream)),
                    _ => launch!(pk_narrow_gemm_sm90(&parameters, &maps, plan, stream)),
                }
            }
            GemmKernel::Cutlass { narrow } => {
                let plan = abi::PkSm100Plan { narrow, multiprocessors: grid, scratch: scratch.pointer() };
                match precision.format() {
                    _ if self.emulated => {
                        launch!(pk_gemm_sm100_emulated(&with_injected_fault(parameters)?, plan, stream))
                    }
                    None => launch!(pk_gemm_sm100_bf16(&parameters, plan, stream)),
                    Some(Format::Nvfp4) => launch!(pk_gemm_sm100_nvfp4(&parameters, plan, stream)),
                    Some(Format::Mxfp8) => launch!(pk_gemm_sm100_mxfp8(&parameters, plan, stream)),
                }
            }
            GemmKernel::BlockScaledMma if self.emulated => {
                launch!(pk_gemm_sm120_emulated(&with_injected_fault(parameters)?, grid, stream))
            }
            GemmKernel::BlockScaledMma => launch!(pk_gemm_sm120(&parameters, grid, stream)),
        }
    }
}

/// Lets the tests break a twin, to see that its first run catches that.
fn with_injected_fault(mut gemm: PkGemm) -> Result<PkGemm> {
    match std::env::var("PRIME_KERNELS_TWIN_FAULT").as_deref() {
        Ok("launch") => return Err(Error::system("the twin", "it was told to")),
        Ok("group") if gemm.groups.count > 1 => gemm.groups.count -= 1,
        _ => {}
    }
    Ok(gemm)
}

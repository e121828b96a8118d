//! The launches of the GEMMs.

use super::abi::*;
use super::gemm_plan::{GemmKernel, capped, split_rows};
use super::narrow::NarrowPlan;
use super::{plan, tensor_map};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::problem::{Address, Gemm, Product};

impl Launcher {
    pub(super) fn multiply(
        &self,
        gemm: &Gemm,
        kernel: GemmKernel,
        scratch: Address,
        emulated: bool,
    ) -> Result<()> {
        let mut shape = gemm.shape;
        if shape.total_out_rows() == 0 {
            return Ok(());
        }
        let (mut parameters, stream) = (PkGemm::from(gemm), self.stream);
        if let Some(rows) = split_rows(&shape).filter(|_| !gemm.partials.is_null()) {
            shape.groups = shape.rows.div_ceil(rows);
            parameters.groups = PkGroups::new(Address::default(), shape.groups, shape.rows);
            parameters.split_k = rows as i32;
        }
        let grid = kernel.grid(&shape, capped(self.multiprocessors));
        match kernel {
            GemmKernel::Portable => launch!(pk_gemm_sm80(&parameters, grid, stream)),
            GemmKernel::Thin => launch!(pk_thin_gemm(&parameters, grid, stream)),
            GemmKernel::Hopper => {
                let maps = tensor_map::for_gemm(gemm)?;
                parameters.tile_counter = scratch.pointer();
                match (shape.b, shape.product) {
                    _ if shape.suits_fp8_cores() => {
                        launch!(pk_gemm_sm90_mxfp8(&parameters, &maps, grid, stream))
                    }
                    (Format::Bf16, _) => launch!(pk_gemm_sm90_bf16(&parameters, &maps, grid, stream)),
                    (Format::Nvfp4, Product::InputGradient { .. }) => {
                        launch!(pk_gemm_sm90_nvfp4_gradient(&parameters, &maps, grid, stream))
                    }
                    (Format::Nvfp4, _) => launch!(pk_gemm_sm90_nvfp4(&parameters, &maps, grid, stream)),
                    _ => launch!(pk_gemm_sm90_bytes(&parameters, &maps, grid, stream)),
                }
            }
            GemmKernel::Narrow { plan: NarrowPlan { tile, splits, split_k, .. }, on_hopper } => {
                let (rows, columns) = (tile.rows as i32, tile.columns as i32);
                let plan = PkNarrowPlan { rows, columns, deep: tile.deep, grid, splits: splits as i32 };
                parameters.split_k = split_k as i32;
                if !on_hopper {
                    return launch!(pk_narrow_gemm_sm80(&parameters, plan, stream));
                }
                let maps = tensor_map::for_narrow(gemm, tile)?;
                if shape.suits_fp8_cores() {
                    return launch!(pk_narrow_gemm_sm90_mxfp8(&parameters, &maps, plan, stream));
                }
                launch!(pk_narrow_gemm_sm90(&parameters, &maps, plan, stream))
            }
            GemmKernel::Cutlass { tile_rows } => {
                let tile_rows = tile_rows as i32;
                let unquantized = gemm.unquantized.map_or_else(Default::default, |rows| {
                    let width = shape.layouts()[0].width;
                    let plan::ActivationsPlan { log2_threads_per_row, runs } =
                        plan::quantize_activations(shape.groups, shape.rows, width, self.multiprocessors);
                    let gather = rows.gather.map(Into::into).unwrap_or_default();
                    PkUnquantized {
                        bf16: rows.bf16.pointer(),
                        gather,
                        recipe: rows.recipe.into(),
                        log2_threads_per_row,
                        runs,
                    }
                });
                let plan =
                    PkSm100Plan { unquantized, tile_rows, multiprocessors: grid, scratch: scratch.pointer() };
                match shape.b {
                    _ if emulated => {
                        launch!(pk_gemm_sm100_emulated(&with_injected_fault(parameters)?, plan, stream))
                    }
                    Format::Nvfp4 => launch!(pk_gemm_sm100_nvfp4(&parameters, plan, stream)),
                    Format::Mxfp8 => launch!(pk_gemm_sm100_mxfp8(&parameters, plan, stream)),
                    _ => launch!(pk_gemm_sm100_bf16(&parameters, plan, stream)),
                }
            }
            GemmKernel::Sm120 => {
                let maps = tensor_map::for_sm120(gemm)?;
                match shape.b {
                    Format::Bf16 => launch!(pk_gemm_sm120_bf16(&parameters, &maps, grid, stream)),
                    _ if emulated => launch!(pk_gemm_sm120_emulated(
                        &with_injected_fault(parameters)?,
                        &maps,
                        grid,
                        stream
                    )),
                    _ => launch!(pk_gemm_sm120(&parameters, &maps, grid, stream)),
                }
            }
        }
    }

    pub(super) fn add_low_rank(&self, gemm: &Gemm) -> Result<()> {
        match plan::most_tiles(&gemm.shape, PK_LOW_RANK_TILE_ROWS, PK_LOW_RANK_TILE_COLUMNS) {
            0 => Ok(()),
            grid => launch!(pk_add_low_rank(&PkGemm::from(gemm), grid as i32, self.stream)),
        }
    }
}

/// Lets the tests break an emulator, to see that the first run catches it.
fn with_injected_fault(mut gemm: PkGemm) -> Result<PkGemm> {
    match std::env::var("PRIME_KERNELS_TWIN_FAULT").as_deref() {
        Ok("launch") => return Err(Error::system("the emulator", "it was told to")),
        Ok("group") if gemm.groups.count > 1 => gemm.groups.count -= 1,
        _ => {}
    }
    Ok(gemm)
}

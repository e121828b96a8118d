//! Hopper's wide kernel: csrc/gemm/sm90/.

use super::{Fusion, Kernel, Launch, capped, pairs_halves, tensor_map};
use crate::cuda::abi::*;
use crate::cuda::plan::most_tiles;
use crate::error::Result;
use crate::format::{Format, mxfp8};
use crate::problem::{Epilogue, Gemm, GemmShape, Product};

pub struct Hopper;

impl Kernel for Hopper {
    /// The BF16 tensor cores take a B of any format, which the kernel decodes in registers.
    fn takes(&self, shape: &GemmShape) -> bool {
        shape.a == Format::Bf16 || takes_fp8_cores(shape)
    }

    fn fusion(&self, gemm: &Gemm) -> Fusion {
        let (in_fp8, gathers_data) = (takes_fp8_cores(&gemm.shape), gathers_in_loads(&gemm.shape));
        let epilogue = gemm.epilogue.filter(|epilogue| {
            (!in_fp8 || gemm.low_rank.is_none()) && fuses_epilogue(&gemm.shape, epilogue, in_fp8)
        });
        let writes_fp8 = |epilogue: Epilogue| {
            epilogue.activation.is_gated()
                && epilogue.width.is_multiple_of(mxfp8::SPAN)
                && epilogue.bias.is_null()
                && epilogue.backward.is_none_or(|backward| backward.used.is_null())
        };
        Fusion {
            gathers_data,
            // TMA loads scales in whole tiles.
            gathers_scales: gathers_data && !in_fp8,
            adds_low_rank: !in_fp8,
            has_epilogue: epilogue.is_some(),
            writes_fp8: in_fp8 && epilogue.is_some_and(writes_fp8),
            ..Fusion::default()
        }
    }

    /// The scratch memory holds the counter that tiles are claimed from, unless the clusters take all tiles at once.
    fn scratch_bytes(&self, shape: &GemmShape, sms: usize) -> usize {
        let at_once = capped(sms) / PK_SM90_CLUSTER as usize * PK_SM90_TILE_SLOTS as usize;
        if most_cluster_tiles(shape) > at_once { size_of::<i32>() } else { 0 }
    }

    fn launch(&self, Launch { gemm, shape, mut parameters, launcher, scratch, .. }: Launch) -> Result<()> {
        let (maps, stream) = (tensor_map::for_gemm(gemm, takes_fp8_cores(&shape))?, launcher.stream);
        let grid = grid(&shape, capped(launcher.multiprocessors));
        parameters.tile_counter = scratch.pointer();
        match (shape.b, shape.product) {
            (Format::E4m3 | Format::E5m2, _) if takes_fp8_cores(&shape) => {
                launch!(pk_gemm_sm90_plain_fp8(&parameters, &maps, grid, stream))
            }
            _ if takes_fp8_cores(&shape) => launch!(pk_gemm_sm90_mxfp8(&parameters, &maps, grid, stream)),
            (Format::Bf16, _) => launch!(pk_gemm_sm90_bf16(&parameters, &maps, grid, stream)),
            (Format::Nvfp4, Product::InputGradient { .. }) => {
                launch!(pk_gemm_sm90_nvfp4_gradient(&parameters, &maps, grid, stream))
            }
            (Format::Nvfp4, _) => launch!(pk_gemm_sm90_nvfp4(&parameters, &maps, grid, stream)),
            (Format::ShuffledNvfp4, _) => launch!(pk_gemm_sm90_shuffled(&parameters, &maps, grid, stream)),
            _ => launch!(pk_gemm_sm90_bytes(&parameters, &maps, grid, stream)),
        }
    }
}

/// Whether Hopper runs this GEMM on its FP8 tensor cores, whose sums are not exact.
pub fn takes_fp8_cores(shape: &GemmShape) -> bool {
    let has_spans = |format| matches!(format, Format::Mxfp8 | Format::Fp8Block);
    let both = |is: fn(Format) -> bool| shape.formats().into_iter().all(is);
    !shape.exact && (both(has_spans) || both(Format::is_plain_fp8))
}

/// Whether csrc/gemm/sm90/kernel.cuh has this epilogue. `in_fp8` says that the tensor cores multiply MXFP8 codes.
pub fn fuses_epilogue(shape: &GemmShape, epilogue: &Epilogue, in_fp8: bool) -> bool {
    match epilogue.backward {
        None => shape.is_forward() && pairs_halves(epilogue, PK_SM90_BOX),
        // In FP8, the input gradient is a forward product by the transposed weights.
        Some(_) => !shape.is_forward() || in_fp8,
    }
}

pub fn grid(shape: &GemmShape, sms: usize) -> i32 {
    let cluster = PK_SM90_CLUSTER as usize;
    (most_cluster_tiles(shape).min(sms / cluster) * cluster) as i32
}

pub fn most_cluster_tiles(shape: &GemmShape) -> usize {
    most_tiles(shape, PK_SM90_TILE_ROWS, PK_SM90_TILE_COLUMNS * PK_SM90_CLUSTER)
}

/// Whether Hopper's GEMMs can read BF16 weights from two tensors of `rows` rows an expert. No box may span both.
pub fn reads_halves(rows: usize) -> bool {
    rows.is_multiple_of(PK_SM90_BOX as usize)
}

/// A cluster cannot share gathered rows, which slows a GEMM that is bound by arithmetic by a third. A copy costs
/// less than that unless the GEMM has few rows, or few columns in BF16. A weight gradient loses little, and runs
/// when there is least memory to spare for a copy.
fn gathers_in_loads(shape: &GemmShape) -> bool {
    const NARROW_COLUMNS: usize = 768;
    const FEW_ROWS: usize = 64;
    let is_narrow = shape.columns <= NARROW_COLUMNS && !takes_fp8_cores(shape);
    shape.rows_per_group().is_some() || is_narrow || shape.rows <= FEW_ROWS * shape.groups
}

/// Hopper's input gradient dequantizes NVFP4 weights again for each tile of rows. With many of those, a pass of its
/// own costs less.
pub fn dequantizes_in_registers(shape: &GemmShape) -> bool {
    const MOST_ROWS: usize = 768;
    shape.b == Format::Nvfp4 && shape.rows <= MOST_ROWS * shape.groups
}

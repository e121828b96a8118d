//! Plans and launches Hopper's wide GEMM, which serves many rows a group. The kernel is in csrc/gemm/sm90/.

use super::{Fusion, Kernel, Launch, capped, pairs_halves, tensor_map};
use crate::cuda::abi::*;
use crate::cuda::plan::most_tiles;
use crate::error::Result;
use crate::format::{Format, mxfp8};
use crate::problem::{Epilogue, Gemm, GemmShape, Product};

pub struct Hopper;

impl Kernel for Hopper {
    /// With A in BF16, B may have any format, because the kernel decodes it in registers. A quantized A needs
    /// the FP8 tensor cores.
    fn takes(&self, shape: &GemmShape) -> bool {
        shape.a == Format::Bf16 || takes_fp8_cores(shape)
    }

    fn fusion(&self, gemm: &Gemm) -> Fusion {
        let (in_fp8, gathers_data) = (takes_fp8_cores(&gemm.shape), gathers_in_loads(&gemm.shape));
        // The kernel for FP8 weights is the only one that does not swap its operands. It cannot add LoRA's
        // product, and it is the only forward kernel with a backward epilogue.
        let is_unswapped = in_fp8 && !expands_weights(&gemm.shape);
        let epilogue = gemm.epilogue.filter(|epilogue| {
            (!is_unswapped || gemm.low_rank.is_none()) && fuses_epilogue(&gemm.shape, epilogue, is_unswapped)
        });
        let writes_fp8 = |epilogue: Epilogue| {
            epilogue.activation.is_gated()
                && epilogue.width.is_multiple_of(mxfp8::SPAN)
                && epilogue.bias.is_null()
                && epilogue.backward.is_none_or(|backward| backward.used.is_null())
        };
        Fusion {
            gathers_data,
            // TMA loads block scales in whole tiles, so the kernel cannot gather them row by row.
            gathers_scales: gathers_data && !in_fp8,
            adds_low_rank: !is_unswapped,
            has_epilogue: epilogue.is_some(),
            writes_fp8: in_fp8 && epilogue.is_some_and(writes_fp8),
            ..Fusion::default()
        }
    }

    /// The scratch memory holds the counter from which clusters claim tiles. No counter is needed if there
    /// are so few tiles that the clusters can hold all of them from the start.
    fn scratch_bytes(&self, Gemm { shape, .. }: &Gemm, sms: usize) -> usize {
        let at_once = capped(sms) / PK_SM90_CLUSTER as usize * PK_SM90_TILE_SLOTS as usize;
        if most_cluster_tiles(shape) > at_once { size_of::<i32>() } else { 0 }
    }

    fn launch(&self, Launch { gemm, shape, mut parameters, launcher, scratch, .. }: Launch) -> Result<()> {
        let maps = match expands_weights(&shape) {
            true => tensor_map::for_four_bit(gemm),
            false => tensor_map::for_gemm(gemm, takes_fp8_cores(&shape)),
        }?;
        let (grid, stream) = (grid(&shape, capped(launcher.multiprocessors)), launcher.stream);
        parameters.tile_counter = scratch.pointer();
        match (shape.b, shape.product) {
            (Format::E4m3 | Format::E5m2, _) if takes_fp8_cores(&shape) => {
                launch!(pk_gemm_sm90_plain_fp8(&parameters, &maps, grid, stream))
            }
            (Format::RoundedNvfp4, _) => launch!(pk_gemm_sm90_nvfp4_by_fp8(&parameters, &maps, grid, stream)),
            (Format::Mxfp4, _) if expands_weights(&shape) => {
                launch!(pk_gemm_sm90_mxfp4_by_fp8(&parameters, &maps, grid, stream))
            }
            (Format::Mxfp4, _) => launch!(pk_gemm_sm90_mxfp4(&parameters, &maps, grid, stream)),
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

/// Whether Hopper runs this GEMM on its FP8 tensor cores, whose sums keep fewer bits than FP32.
pub fn takes_fp8_cores(shape: &GemmShape) -> bool {
    let has_spans = |format| matches!(format, Format::Mxfp8 | Format::Fp8Block);
    let both = |is: fn(Format) -> bool| shape.formats().into_iter().all(is);
    expands_weights(shape) || (!shape.exact && (both(has_spans) || both(Format::is_plain_fp8)))
}

/// Whether Hopper runs this GEMM on its FP8 tensor cores by expanding four-bit weights to E4M3 in registers.
pub fn expands_weights(shape: &GemmShape) -> bool {
    !shape.exact
        && matches!(shape.a, Format::Mxfp8 | Format::InterleavedFp8)
        && matches!(shape.b, Format::RoundedNvfp4 | Format::Mxfp4)
}

/// Whether csrc/gemm/sm90/kernel.cuh can fuse this epilogue. `in_fp8` says whether the tensor cores multiply
/// FP8 codes.
pub fn fuses_epilogue(shape: &GemmShape, epilogue: &Epilogue, in_fp8: bool) -> bool {
    match epilogue.backward {
        None => shape.is_forward() && pairs_halves(epilogue, PK_SM90_BOX),
        // A backward epilogue follows an input gradient. In FP8 that GEMM has the shape of a forward product,
        // because its weights are stored transposed.
        Some(_) => !shape.is_forward() || in_fp8,
    }
}

/// Returns the persistent grid: as many whole clusters as fit on `sms` SMs, but no more than there can be
/// work for.
pub fn grid(shape: &GemmShape, sms: usize) -> i32 {
    let cluster = PK_SM90_CLUSTER as usize;
    (most_cluster_tiles(shape).min(sms / cluster) * cluster) as i32
}

pub fn most_cluster_tiles(shape: &GemmShape) -> usize {
    most_tiles(shape, PK_SM90_TILE_ROWS, PK_SM90_TILE_COLUMNS * PK_SM90_CLUSTER)
}

/// Whether Hopper's GEMMs can read BF16 weights from two tensors, gate and up, that each have `rows` rows an
/// expert. One TMA box cannot cover both tensors, so `rows` must be a whole number of boxes.
pub fn reads_halves(rows: usize) -> bool {
    rows.is_multiple_of(PK_SM90_BOX as usize)
}

/// Whether the kernel should gather rows as it loads them. Otherwise a separate pass first copies the rows.
///
/// The thread blocks of a cluster cannot share gathered rows by multicast, which slows a compute-bound GEMM
/// by a third. The copy costs less than that, unless the GEMM has few rows, or has few columns and multiplies
/// in BF16. A weight gradient always gathers as it loads: it loses little speed, and it runs when there is
/// least memory to spare for a copy.
fn gathers_in_loads(shape: &GemmShape) -> bool {
    const NARROW_COLUMNS: usize = 768;
    const FEW_ROWS: usize = 64;
    let is_narrow = shape.columns <= NARROW_COLUMNS && !takes_fp8_cores(shape);
    shape.rows_per_group().is_some() || is_narrow || shape.rows <= FEW_ROWS * shape.groups
}

/// Whether Hopper's input gradient should dequantize NVFP4 weights in registers. The kernel repeats that work
/// for each tile of rows, so with many rows a group, one separate pass over the weights costs less.
pub fn dequantizes_in_registers(shape: &GemmShape) -> bool {
    const MOST_ROWS: usize = 768;
    shape.b == Format::Nvfp4 && shape.rows <= MOST_ROWS * shape.groups
}

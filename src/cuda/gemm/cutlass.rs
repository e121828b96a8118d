//! Plans and launches CUTLASS's grouped GEMM for sm_100 and sm_110 (csrc/gemm/sm100/). It has not run on the
//! chip.

use cudarc::driver::result::memcpy_dtod_async;

use super::{Fusion, Kernel, Launch, capped, has_few_rows, pairs_halves};
use crate::cuda::abi::*;
use crate::cuda::device::failed;
use crate::cuda::plan::{ActivationsPlan, MOST_HELD_VALUES, quantize_activations};
use crate::error::Result;
use crate::format::Format::{Bf16, Mxfp4, Mxfp8, Nvfp4};
use crate::problem::{Address, Epilogue, Gemm, GemmShape, Layout, Product};

/// TMA spreads MXFP4's codes out in shared memory. It can do so only if K is a multiple of this many values,
/// and if the codes start at a multiple of `MXFP4_ALIGNMENT` bytes.
pub const MXFP4_K_MULTIPLE: usize = 128;
const MXFP4_ALIGNMENT: usize = 32;
/// CUTLASS keeps tensor maps in its scratch memory, which need this alignment.
const SCRATCH_ALIGNMENT: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cutlass {
    pub tile_rows: u32,
}

impl Cutlass {
    /// A forward product takes the smallest tile that holds a group of the mean size, or the tallest if none
    /// does. MXFP4 has no middle tile, and takes the narrow one in its place. The other products have only the
    /// tallest tile.
    pub fn new(shape: &GemmShape) -> Self {
        let tile_rows = [PK_SM100_NARROW_ROWS, PK_SM100_MIDDLE_ROWS]
            .into_iter()
            .find(|&rows| shape.is_forward() && shape.rows <= shape.groups * rows as usize)
            .map(|rows| if shape.b == Mxfp4 { PK_SM100_NARROW_ROWS } else { rows });
        Self { tile_rows: tile_rows.unwrap_or(PK_SM100_WIDE_ROWS) }
    }

    /// The number of thread blocks that share a tile.
    fn cluster(self) -> u32 {
        if self.tile_rows > PK_SM100_NARROW_ROWS { 2 } else { 1 }
    }

    /// Whether this tile's kernel has the epilogue. The rules must match `Config` in
    /// csrc/gemm/sm100/grouped.cuh, which decides what is compiled.
    fn fuses(self, shape: &GemmShape, epilogue: &Epilogue) -> bool {
        match (shape.product, epilogue.backward) {
            (Product::Forward { .. }, None) => {
                epilogue.bounded.is_none() && pairs_halves(epilogue, PK_SM100_BLOCK_COLUMNS * self.cluster())
            }
            (Product::Forward { .. }, Some(_)) => shape.b == Mxfp8 && self.tile_rows == PK_SM100_WIDE_ROWS,
            (Product::InputGradient { .. }, Some(_)) => true,
            _ => false,
        }
    }
}

/// The size of the weights' codes if they have to be copied to an address that TMA takes, and otherwise zero.
/// Another kernel could read them in place, but a result's bits must not depend on an address.
fn misaligned_bytes(gemm: &Gemm) -> usize {
    let layout = gemm.shape.layouts()[1];
    let is_misaligned = layout.format == Mxfp4 && !gemm.b.data.0.is_multiple_of(MXFP4_ALIGNMENT);
    if is_misaligned { layout.rows.total() * layout.row_bytes() } else { 0 }
}

impl Kernel for Cutlass {
    fn takes(&self, shape: &GemmShape) -> bool {
        // CUTLASS counts the scales of one matrix in 32 bits.
        let scales_fit =
            |layout: Layout| i32::try_from(layout.block_scale_bytes() / layout.rows.stack().0).is_ok();
        let has_kernel = match shape.formats() {
            [Bf16, Bf16] | [Mxfp8, Mxfp8] | [Nvfp4, Nvfp4] => true,
            [Mxfp8, Mxfp4] => shape.layouts()[1].width.is_multiple_of(MXFP4_K_MULTIPLE),
            _ => false,
        };
        has_kernel && shape.layouts().into_iter().all(scales_fit)
    }

    fn fusion(&self, Gemm { shape, epilogue, .. }: &Gemm) -> Fusion {
        let is_rollout = shape.a == Nvfp4 && shape.rows > 0 && has_few_rows(shape);
        Fusion {
            quantizes_a: is_rollout && shape.layouts()[0].width <= MOST_HELD_VALUES,
            has_epilogue: epilogue.is_some_and(|epilogue| self.fuses(shape, &epilogue)),
            ..Fusion::default()
        }
    }

    /// Any copy of the weights comes first, and the kernel's own scratch memory after it.
    fn scratch_bytes(&self, gemm: &Gemm, sms: usize) -> usize {
        misaligned_bytes(gemm).next_multiple_of(SCRATCH_ALIGNMENT)
            + PK_SM100_ARGUMENT_BYTES as usize
            + PK_SM100_BYTES_PER_MULTIPROCESSOR as usize * sms
    }

    fn launch(&self, Launch { gemm, shape, mut parameters, launcher, scratch, .. }: Launch) -> Result<()> {
        let (stream, copied) = (launcher.stream, misaligned_bytes(gemm));
        if copied > 0 {
            // SAFETY: the caller vouches for the weights, and `scratch_bytes` made room for their copy.
            unsafe { memcpy_dtod_async(scratch.0 as u64, gemm.b.data.0 as u64, copied, stream.cast()) }
                .map_err(failed("copying MXFP4 weights to an aligned address"))?;
            parameters.b.data = scratch.pointer();
        }
        let unquantized = gemm.unquantized.map_or_else(Default::default, |rows| {
            let width = shape.layouts()[0].width;
            let ActivationsPlan { log2_threads_per_row, runs } =
                quantize_activations(shape.groups, shape.rows, width, launcher.multiprocessors);
            PkUnquantized {
                bf16: rows.bf16.pointer(),
                gather: rows.gather.map(Into::into).unwrap_or_default(),
                recipe: rows.recipe.into(),
                log2_threads_per_row,
                runs,
            }
        });
        // Given an odd number of SMs under 18, CUTLASS asks for a grid that is not whole clusters, and the
        // launch fails. So the SMs are rounded down to whole clusters.
        let cluster = self.cluster() as usize;
        let plan = PkSm100Plan {
            unquantized,
            tile_rows: self.tile_rows as i32,
            multiprocessors: (capped(launcher.multiprocessors) / cluster * cluster) as i32,
            scratch: Address(scratch.0 + copied.next_multiple_of(SCRATCH_ALIGNMENT)).pointer(),
        };
        match shape.b {
            Nvfp4 => launch!(pk_gemm_sm100_nvfp4(&parameters, plan, stream)),
            Mxfp8 => launch!(pk_gemm_sm100_mxfp8(&parameters, plan, stream)),
            Mxfp4 => launch!(pk_gemm_sm100_mxfp4(&parameters, plan, stream)),
            _ => launch!(pk_gemm_sm100_bf16(&parameters, plan, stream)),
        }
    }
}

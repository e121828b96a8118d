//! Plans and launches CUTLASS's grouped GEMM for sm_100 and sm_110 (csrc/gemm/sm100/). It has not run on the
//! chip.

use super::{Fusion, Kernel, Launch, capped, has_few_rows, pairs_halves};
use crate::cuda::abi::*;
use crate::cuda::plan::{ActivationsPlan, MOST_HELD_VALUES, quantize_activations};
use crate::error::Result;
use crate::format::Format::{Bf16, Mxfp8, Nvfp4};
use crate::problem::{Epilogue, Gemm, GemmShape, Layout, Product};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cutlass {
    pub tile_rows: u32,
}

impl Cutlass {
    /// A forward product takes the smallest tile that holds a group of the mean size, or the tallest if none
    /// does. The other products have only the tallest tile.
    pub fn new(shape: &GemmShape) -> Self {
        let tile_rows = [PK_SM100_NARROW_ROWS, PK_SM100_MIDDLE_ROWS]
            .into_iter()
            .find(|&rows| shape.is_forward() && shape.rows <= shape.groups * rows as usize);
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

impl Kernel for Cutlass {
    fn takes(&self, shape: &GemmShape) -> bool {
        // CUTLASS counts the scales of one matrix in 32 bits.
        let scales_fit =
            |layout: Layout| i32::try_from(layout.block_scale_bytes() / layout.rows.stack().0).is_ok();
        matches!(shape.formats(), [Bf16, Bf16] | [Mxfp8, Mxfp8] | [Nvfp4, Nvfp4])
            && shape.layouts().into_iter().all(scales_fit)
    }

    fn fusion(&self, Gemm { shape, epilogue, .. }: &Gemm) -> Fusion {
        let is_rollout = shape.a == Nvfp4 && shape.rows > 0 && has_few_rows(shape);
        Fusion {
            quantizes_a: is_rollout && shape.layouts()[0].width <= MOST_HELD_VALUES,
            has_epilogue: epilogue.is_some_and(|epilogue| self.fuses(shape, &epilogue)),
            ..Fusion::default()
        }
    }

    fn scratch_bytes(&self, _shape: &GemmShape, sms: usize) -> usize {
        PK_SM100_ARGUMENT_BYTES as usize + PK_SM100_BYTES_PER_MULTIPROCESSOR as usize * sms
    }

    fn launch(&self, Launch { gemm, shape, parameters, launcher, scratch, .. }: Launch) -> Result<()> {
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
            scratch: scratch.pointer(),
        };
        let stream = launcher.stream;
        match shape.b {
            Nvfp4 => launch!(pk_gemm_sm100_nvfp4(&parameters, plan, stream)),
            Mxfp8 => launch!(pk_gemm_sm100_mxfp8(&parameters, plan, stream)),
            _ => launch!(pk_gemm_sm100_bf16(&parameters, plan, stream)),
        }
    }
}

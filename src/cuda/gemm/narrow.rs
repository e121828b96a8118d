//! Launches the narrow kernels (csrc/gemm/narrow/), which serve groups of few rows. `narrow_plan` chooses
//! their tile.

use super::hopper::{expands_weights, takes_fp8_cores};
use super::narrow_plan::{NarrowPlan, SLIM};
use super::{Fusion, Kernel, Launch, pairs_halves, tensor_map};
use crate::cuda::abi::*;
use crate::cuda::plan::WARP;
use crate::error::Result;
use crate::format::Format;
use crate::problem::{Epilogue, Gemm, GemmShape};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Narrow {
    pub plan: NarrowPlan,
    pub on_hopper: bool,
}

impl Kernel for Narrow {
    /// The kernels decode a B of any format in registers.
    fn takes(&self, shape: &GemmShape) -> bool {
        shape.a == Format::Bf16 || (self.on_hopper && takes_fp8_cores(shape))
    }

    fn fusion(&self, gemm: &Gemm) -> Fusion {
        if self.plan.splits > 1 {
            return Fusion::default();
        }
        if self.plan.tile == SLIM {
            return Fusion { gathers_data: true, gathers_scales: true, ..Fusion::default() };
        }
        let fuses = |epilogue: Epilogue| {
            epilogue.backward.is_none() && pairs_halves(&epilogue, self.plan.tile.columns / 2)
        };
        Fusion {
            gathers_data: true,
            gathers_scales: true,
            reads_ungrouped_scales: true,
            adds_low_rank: true,
            // A tile keeps each row's adapter in 16 bits.
            picks_adapters: gemm.low_rank.is_some_and(|pair| pair.rank <= i16::MAX as usize),
            has_epilogue: gemm.epilogue.is_some_and(fuses),
            // Each lane of one warp reads one id, and the grid must have a tile for each row.
            reads_ids: gemm.shape.rows <= gemm.shape.groups.min(WARP),
            ..Fusion::default()
        }
    }

    fn splits(&self, _shape: &GemmShape, _may_split: bool) -> usize {
        self.plan.splits
    }

    fn launch(&self, Launch { gemm, shape, mut parameters, launcher, .. }: Launch) -> Result<()> {
        let NarrowPlan { tile, splits, split_k, mut blocks, claiming_blocks, shared_kib } = self.plan;
        let stream = launcher.stream;
        if let Some(claiming_blocks) = claiming_blocks.filter(|_| !gemm.tile_counter.is_null()) {
            (blocks, parameters.tile_counter) = (claiming_blocks, gemm.tile_counter.pointer());
        }
        let (rows, columns) = (tile.rows as i32, tile.columns as i32);
        let plan = PkNarrowPlan {
            rows,
            columns,
            deep: tile.deep,
            grid: blocks as i32,
            splits: splits as i32,
            shared_kib: shared_kib as i32,
            box_bytes: tensor_map::narrow_stage_bytes(shape.b, tile) as i32,
        };
        parameters.split_k = split_k as i32;
        if tile == SLIM {
            return launch!(pk_slim_gemm(&parameters, plan.grid, stream));
        }
        if !self.on_hopper {
            return launch!(pk_narrow_gemm_sm80(&parameters, plan, stream));
        }
        let maps = tensor_map::for_narrow(gemm, tile)?;
        if expands_weights(&shape) {
            return launch!(pk_narrow_gemm_sm90_four_bit(&parameters, &maps, plan, stream));
        }
        if shape.b == Format::Mxfp4 {
            return launch!(pk_narrow_gemm_sm90_mxfp4(&parameters, &maps, plan, stream));
        }
        if takes_fp8_cores(&shape) && shape.b.is_plain_fp8() {
            return launch!(pk_narrow_gemm_sm90_plain_fp8(&parameters, &maps, plan, stream));
        }
        if takes_fp8_cores(&shape) {
            return launch!(pk_narrow_gemm_sm90_mxfp8(&parameters, &maps, plan, stream));
        }
        if shape.b == Format::ShuffledNvfp4 {
            return launch!(pk_narrow_gemm_sm90_shuffled(&parameters, &maps, plan, stream));
        }
        launch!(pk_narrow_gemm_sm90(&parameters, &maps, plan, stream))
    }
}

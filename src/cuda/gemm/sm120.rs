//! Plans and launches the GEMM for sm_120 in csrc/gemm/sm120/, which is Hopper's kernel with `mma.sync` in
//! place of `wgmma`. It has run in an interpreter, and on Hopper with one instruction emulated, but not on
//! the chip.

use super::{Fusion, Kernel, Launch, capped, hopper, tensor_map, with_injected_fault};
use crate::cuda::abi::*;
use crate::cuda::plan::most_tiles;
use crate::error::Result;
use crate::format::Format::{Bf16, Mxfp4, Mxfp8, Nvfp4};
use crate::problem::{Gemm, GemmShape};

pub struct Sm120;

impl Kernel for Sm120 {
    fn takes(&self, shape: &GemmShape) -> bool {
        matches!(shape.formats(), [Bf16, Bf16] | [Mxfp8, Mxfp8 | Mxfp4] | [Nvfp4, Nvfp4])
    }

    fn fusion(&self, Gemm { shape, epilogue, .. }: &Gemm) -> Fusion {
        Fusion {
            gathers_data: true,
            // TMA loads block scales in whole tiles, so the kernel cannot gather them row by row.
            gathers_scales: shape.a == Bf16,
            adds_low_rank: true,
            has_epilogue: epilogue
                .is_some_and(|epilogue| hopper::fuses_epilogue(shape, &epilogue, shape.b == Mxfp8)),
            ..Fusion::default()
        }
    }

    fn launch(&self, Launch { gemm, shape, parameters, launcher, emulated, .. }: Launch) -> Result<()> {
        let (maps, stream) = (tensor_map::for_sm120(gemm)?, launcher.stream);
        let tiles = most_tiles(&shape, PK_SM120_TILE_ROWS, PK_SM90_TILE_COLUMNS);
        let grid = tiles.min(capped(launcher.multiprocessors)) as i32;
        match shape.b {
            Bf16 => launch!(pk_gemm_sm120_bf16(&parameters, &maps, grid, stream)),
            _ if emulated => {
                launch!(pk_gemm_sm120_emulated(&with_injected_fault(parameters)?, &maps, grid, stream))
            }
            _ => launch!(pk_gemm_sm120(&parameters, &maps, grid, stream)),
        }
    }
}

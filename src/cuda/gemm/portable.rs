//! Plans and launches csrc/gemm/sm80/gemm.cu, the GEMM for many rows a group that runs on any GPU from Ampere
//! on.

use super::{Fusion, Kernel, Launch};
use crate::cuda::abi::*;
use crate::cuda::plan::most_tiles;
use crate::error::Result;
use crate::format::Format;
use crate::problem::{Epilogue, Gemm, GemmShape};

pub struct Portable;

impl Kernel for Portable {
    /// A must be in BF16. B may have any format, because the kernel decodes it in registers.
    fn takes(&self, shape: &GemmShape) -> bool {
        shape.a == Format::Bf16
    }

    fn fusion(&self, gemm: &Gemm) -> Fusion {
        let (is_forward, gathers) = (gemm.shape.is_forward(), gemm.shape.rows_per_group().is_none());
        let fuses = |epilogue: Epilogue| match epilogue.backward {
            None => is_forward && !epilogue.is_dense,
            Some(_) => !is_forward,
        };
        Fusion {
            gathers_data: gathers,
            gathers_scales: gathers,
            adds_low_rank: true,
            has_epilogue: gemm.epilogue.is_some_and(fuses),
            ..Fusion::default()
        }
    }

    fn launch(&self, Launch { shape, parameters, launcher, .. }: Launch) -> Result<()> {
        let grid = most_tiles(&shape, PK_MMA_TILE_ROWS, PK_MMA_TILE_COLUMNS) as i32;
        launch!(pk_gemm_sm80(&parameters, grid, launcher.stream))
    }
}

//! Plans and launches csrc/gemm/sm80/thin.cu, the GEMM for BF16 weights with few columns, such as LoRA A.

use super::{Fusion, Kernel, Launch};
use crate::cuda::abi::*;
use crate::cuda::plan::most_tiles;
use crate::error::Result;
use crate::format::Format;
use crate::problem::{Gemm, GemmShape};

pub struct Thin;

impl Kernel for Thin {
    fn takes(&self, shape: &GemmShape) -> bool {
        shape.formats() == [Format::Bf16; 2]
            && shape.is_forward()
            && shape.columns <= PK_THIN_COLUMNS as usize
    }

    fn fusion(&self, _gemm: &Gemm) -> Fusion {
        Fusion { gathers_data: true, gathers_scales: true, ..Fusion::default() }
    }

    fn launch(&self, Launch { shape, parameters, launcher, .. }: Launch) -> Result<()> {
        let grid = most_tiles(&shape, PK_MMA_TILE_ROWS, PK_MMA_TILE_COLUMNS) as i32;
        launch!(pk_thin_gemm(&parameters, grid, launcher.stream))
    }
}

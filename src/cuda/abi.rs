//! The bindings to csrc/abi.h, and checked problems in its terms. Every size fits: `problem` limits them.

pub use generated::*;

use crate::format::nvfp4::{Arithmetic, Recipe};
use crate::problem::{Address, Conversion, Format, Gemm, MAX_GROUPS, Operand, Product};

#[allow(dead_code, non_camel_case_types, clippy::undocumented_unsafe_blocks)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/abi.rs"));
}

const _: () = assert!(MAX_GROUPS == PK_MAX_GROUPS as usize);

/// Calls a launcher that exists only under `cfg($built)`, and checks its status.
macro_rules! launch {
    ($built:ident, $launcher:ident($($argument:expr),*)) => {{
        #[cfg($built)]
        // SAFETY: the enclosing function's caller vouches for the tensors, and the plan fits their shapes.
        let result = $crate::cuda::abi::check(stringify!($launcher), unsafe { $crate::cuda::abi::$launcher($($argument),*) });
        #[cfg(not($built))]
        let result = {
            let _ = ($($argument),*);
            Err($crate::error::Error::system(stringify!($launcher), "it is not in this build"))
        };
        result
    }};
}
pub(super) use launch;

#[cfg(has_gpu_code)]
pub fn check(launcher: &'static str, status: i32) -> crate::error::Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the runtime returns a static C string for any status.
    let cause = unsafe { std::ffi::CStr::from_ptr(pk_error_string(status)) };
    Err(crate::error::Error::system(launcher, format!("CUDA error {status}, {}", cause.to_string_lossy())))
}

impl From<Recipe> for PkRecipe {
    fn from(Recipe { arithmetic, four_over_six, inf_is_nan }: Recipe) -> Self {
        let arithmetic = match arithmetic {
            Arithmetic::FlashInfer => PK_FLASHINFER,
            Arithmetic::FlashInferExact => PK_FLASHINFER_EXACT,
            Arithmetic::Prime => PK_PRIME,
        };
        Self { arithmetic, four_over_six, inf_is_nan }
    }
}

impl From<Operand> for PkOperand {
    fn from(operand: Operand) -> Self {
        Self {
            data: operand.data.pointer(),
            block_scales: operand.block_scales.pointer(),
            global_scales: operand.global_scales.pointer(),
            per_row_global_scales: operand.per_row_global_scales,
        }
    }
}

impl PkGroups {
    fn new(offsets: Address, groups: usize, rows: usize) -> Self {
        Self { ends: offsets.pointer(), count: groups as i32, rows: rows as i32 }
    }
}

impl PkActivations {
    pub fn new(tensor: &Conversion, groups: usize, rows: usize) -> Self {
        Self {
            bf16: tensor.bf16.pointer(),
            nvfp4: tensor.nvfp4.into(),
            groups: PkGroups::new(tensor.offsets, groups, rows),
            width: tensor.layout.width() as i32,
            scale_rows: tensor.layout.block_scales_shape()[0] as i32,
        }
    }
}

impl PkWeights {
    pub fn new(tensor: &Conversion, experts: usize, rows: usize) -> Self {
        Self {
            bf16: tensor.bf16.pointer(),
            nvfp4: tensor.nvfp4.into(),
            experts: experts as i32,
            rows: rows as i32,
            width: tensor.layout.width() as i32,
        }
    }
}

impl From<&Gemm> for PkGemm {
    fn from(gemm: &Gemm) -> Self {
        let (product, depth, rows_per_group) = match gemm.shape.product {
            Product::Forward { depth } => (PK_FORWARD, depth, 0),
            Product::InputGradient { depth } => (PK_INPUT_GRADIENT, depth, 0),
            Product::WeightGradient { out_rows } => (PK_WEIGHT_GRADIENT, 0, out_rows),
        };
        Self {
            format: match gemm.shape.format {
                Format::Bf16 => PK_BF16,
                Format::Nvfp4 => PK_NVFP4,
            },
            product,
            left: gemm.left.into(),
            right: gemm.right.into(),
            out: gemm.out.pointer(),
            groups: PkGroups::new(gemm.offsets, gemm.shape.groups, gemm.shape.rows),
            rows_per_group: rows_per_group as i32,
            columns: gemm.shape.columns as i32,
            depth: depth as i32,
        }
    }
}

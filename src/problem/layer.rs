//! The GEMMs of the fused layer, which gather their rows and finish with an activation or its derivative.

use super::layout::{Layout, MAX_ROWS, Operand, Rows, check_packed_extent};
use super::view::{Address, DType, View};
use crate::error::Result;
use crate::format::activation::Activation;
use crate::format::{Format, nvfp4};

/// The values of a row that make one of [`Backward::dots`].
pub const DOT_VALUES: usize = 64;

/// Row `r` of an operand is row `sources[r]`, clamped, of a tensor that has `rows` rows in one group.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    pub sources: Address,
    pub rows: usize,
    pub is_b: bool,
}

/// A gather as a copy. The target's data may be null, to copy the scales alone.
#[derive(Clone, Copy, Debug)]
pub struct GatherRows {
    pub gather: Gather,
    pub source: Operand,
    pub target: Operand,
    pub offsets: Address,
    pub format: Option<Format>,
    pub groups: usize,
    pub rows: usize,
    pub width: usize,
}

/// As `PkRoundRows`. The layout is one group.
#[derive(Clone, Copy, Debug)]
pub struct RoundRows {
    pub layout: Layout,
    pub bf16: Address,
    pub out: Operand,
    pub recipe: nvfp4::Recipe,
}

/// What follows a GEMM: `PkActivationStep` in csrc/abi.h says what each tensor holds.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    pub activation: Activation,
    pub width: usize,
    pub bias: Address,
    pub out: Address,
    pub backward: Option<Backward>,
    /// With this, `out` gets codes.
    pub bounded: Option<Bounded>,
}

/// As `PkBounded`.
#[derive(Clone, Copy, Debug)]
pub struct Bounded {
    pub layout: Layout,
    pub bounds: Address,
    pub per_row: bool,
    pub block_scales: Address,
    pub global_scales: Address,
}

#[derive(Clone, Copy, Debug)]
pub struct Backward {
    pub hidden: Address,
    pub used: Address,
    pub row_weights: Address,
    pub grad_hidden: Address,
    pub dots: Address,
}

impl Gather {
    /// Checks the `sources` of a matrix of `rows` rows, and returns their number.
    pub fn check(sources: &View, matrix: &View, rows: usize) -> Result<usize> {
        let [count] = sources.dims(&[DType::I32], "[M]")?;
        matrix.check_beside(&[sources])?;
        if rows > MAX_ROWS || (rows == 0 && count > 0) {
            return Err(matrix.wrong_shape(format!("have from 1 to {MAX_ROWS} rows to gather")));
        }
        Ok(count)
    }
}

impl RoundRows {
    pub fn layout(format: Format, matrix: &View) -> Result<Layout> {
        let [rows, width] = matrix.dims(&[DType::Bf16], "[M, K]")?;
        check_packed_extent(matrix, width)?;
        if !(1..=MAX_ROWS).contains(&rows) {
            return Err(matrix.wrong_shape(format!("have from 1 to {MAX_ROWS} rows")));
        }
        Ok(Layout { format, rows: Rows::Grouped { groups: 1, rows }, width })
    }
}

impl GatherRows {
    pub fn target_layout(&self) -> Option<Layout> {
        Some(Layout {
            format: self.format?,
            rows: Rows::Grouped { groups: self.groups, rows: self.rows },
            width: self.width,
        })
    }

    pub fn row_bytes(&self) -> usize {
        self.target_layout().map_or(self.width * size_of::<half::bf16>(), Layout::row_bytes)
    }
}

impl View {
    /// This BF16 matrix as it is once gathered.
    pub fn gathered(&self, sources: &View) -> Result<Self> {
        let [rows, width] = self.dims(&[DType::Bf16], "[T, K]")?;
        Ok(Self { shape: vec![Gather::check(sources, self, rows)?, width], ..self.clone() })
    }
}

//! What the fused layer adds to a GEMM: a gather before it, and an epilogue after.

use super::layout::{Layout, MAX_ROWS, Operand, Rows};
use super::view::{Address, View};
use crate::error::{Error, Result};
use crate::format::activation::Activation;
use crate::format::{DType, Format, nvfp4};

/// Each of [`Backward::dots`] is a dot product over this many values of a row.
pub const DOT_VALUES: usize = 64;

/// Row `r` of an operand is row `sources[r]`, clamped, of a tensor that has `rows` rows in one group.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    pub sources: Address,
    pub rows: usize,
    /// Whether the operand is B, and not A.
    pub is_b: bool,
}

/// A gather as a copy. The target's data may be null, to copy the scales alone.
#[derive(Clone, Copy, Debug)]
pub struct GatherRows {
    pub gather: Gather,
    pub source: Operand,
    pub target: Operand,
    pub offsets: Address,
    /// The target's.
    pub layout: Layout,
}

/// As `PkRoundRows`. The layout is one group.
#[derive(Clone, Copy, Debug)]
pub struct RoundRows {
    pub layout: Layout,
    pub bf16: Address,
    pub out: Operand,
    pub decodes: bool,
    pub recipe: nvfp4::Recipe,
}

/// `PkEpilogue` in csrc/abi.h says what each tensor holds.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    pub activation: Activation,
    pub width: usize,
    pub bias: Address,
    pub out: Address,
    pub backward: Option<Backward>,
    /// With this, `out` gets NVFP4 codes.
    pub bounded: Option<Bounded>,
    /// With this, `out` and `grad_hidden` are null.
    pub quantized: Option<Quantized>,
}

/// As `PkQuantized`. Only the backward has the forms along columns.
#[derive(Clone, Copy, Debug)]
pub struct Quantized {
    /// Of `out`, then of `grad_hidden`.
    pub layouts: [Layout; 2],
    pub rows: Operand,
    pub columns: [Option<Operand>; 2],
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

impl Epilogue {
    /// For a GEMM that has `columns` columns. The addresses are null.
    pub fn activating(activation: Activation, columns: usize) -> Result<Self> {
        if !columns.is_multiple_of(8 * activation.inputs()) {
            return Err(Error::argument("weight", "have a multiple of 8 columns in each half", columns));
        }
        let (width, null) = (columns / activation.inputs(), Address::default());
        Ok(Self { activation, width, bias: null, out: null, backward: None, bounded: None, quantized: None })
    }

    /// Of `out` and of `grad_hidden`, once they are quantized.
    pub fn quantized_layouts(&self, format: Format, groups: usize, rows: usize) -> [Layout; 2] {
        [self.width, self.width * self.activation.inputs()].map(|width| Layout {
            format,
            rows: Rows::Grouped { groups, rows },
            width,
        })
    }
}

impl View {
    /// These BF16 weights as they would be with `up` after them, along `axis`.
    pub fn joined(&self, up: &View, axis: usize) -> Result<Self> {
        let mut shape = self.dims::<3>(&[DType::Bf16], "[E, N, K]")?.to_vec();
        up.check_like(DType::Bf16, &shape, self)?;
        shape[axis] = shape[axis].saturating_mul(2);
        Ok(Self { shape, ..self.clone() })
    }

    /// This BF16 matrix as it is once gathered.
    pub fn gathered(&self, sources: &View) -> Result<Self> {
        let [rows, width] = self.dims(&[DType::Bf16], "[T, K]")?;
        Ok(Self { shape: vec![Gather::check(sources, self, rows)?, width], ..self.clone() })
    }
}

//! Describes the steps that the expert layer adds to a GEMM: a gather before it, and an epilogue after it. A
//! type whose name starts with `Pk` is the counterpart in csrc/abi/.

use super::layout::{Layout, MAX_ROWS, Operand, Rows};
use super::view::{Address, View};
use crate::error::{Error, Result};
use crate::format::activation::Activation;
use crate::format::{DType, Format, nvfp4};

/// Each entry of [`Backward::dots`] is a dot product over this many values of a row.
pub const DOT_VALUES: usize = 64;

/// Makes row `r` of an operand the row `sources[r]` of a stored tensor, which has `rows` rows in one group.
/// An index that is out of range is clamped.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    pub sources: Address,
    pub rows: usize,
    /// Whether the gathered operand is B. Otherwise it is A.
    pub is_b: bool,
}

/// A gather that copies the rows, for a kernel that cannot gather as it loads. If the target's `data` is
/// null, only the scales are copied.
#[derive(Clone, Copy, Debug)]
pub struct GatherRows {
    /// Without a gather, each row keeps its place. Only a GPU takes that.
    pub gather: Option<Gather>,
    /// Whether the source is MXFP8 whose spans are rebased, to be written as interleaved FP8. Only Hopper
    /// takes that.
    pub interleaves: bool,
    pub source: Operand,
    pub target: Operand,
    pub offsets: Address,
    /// The layout of the target.
    pub layout: Layout,
}

/// Quantizes a GEMM's A when there are few rows, as in `PkRoundRows`. `layout` must have one group.
#[derive(Clone, Copy, Debug)]
pub struct RoundRows {
    pub layout: Layout,
    pub bf16: Address,
    pub out: Operand,
    /// Whether to write the quantized values in BF16 instead of as codes, for a GEMM kernel that reads BF16.
    pub decodes: bool,
    /// Whether the next job may start before the one that writes `bf16` has ended.
    pub triggers_early: bool,
    pub recipe: nvfp4::Recipe,
}

/// What happens to a GEMM's result: in the forward pass the bias and the activation, and in the backward pass
/// the activation's derivative. `PkEpilogue` in csrc/abi/epilogue.h says what each tensor holds.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    pub activation: Activation,
    /// Whether this is a dense layer's epilogue, which has one group and may be `bounded`.
    pub is_dense: bool,
    /// The width of the activation's output. A gated activation's input is twice as wide.
    pub width: usize,
    pub bias: Address,
    pub out: Address,
    pub backward: Option<Backward>,
    /// If set, `out` receives NVFP4 codes instead of BF16 values.
    pub bounded: Option<Bounded>,
    /// If set, the outputs are written in FP8 to these operands, and `out` and `grad_hidden` are null.
    pub quantized: Option<Quantized>,
}

/// An epilogue's outputs in MXFP8, block FP8 or interleaved FP8, as in `PkQuantized`.
#[derive(Clone, Copy, Debug)]
pub struct Quantized {
    /// The layouts of `out` and of `grad_hidden`.
    pub layouts: [Layout; 2],
    /// The output quantized along its rows: `out` in the forward pass, and `grad_hidden` in the backward
    /// pass.
    pub rows: Operand,
    /// `out` and `grad_hidden` quantized along their columns, for the weight gradients. Only the backward
    /// pass has these.
    pub columns: [Option<Operand>; 2],
}

/// The scales of a dense layer's output in NVFP4, as in `PkBounded`. The caller's BF16 `bounds` stand in for
/// each row's amax. There is one bound for each row if `per_row`, and otherwise one for all rows.
#[derive(Clone, Copy, Debug)]
pub struct Bounded {
    pub layout: Layout,
    pub bounds: Address,
    pub per_row: bool,
    pub block_scales: Address,
    pub global_scales: Address,
}

/// The tensors that only the backward pass's epilogue has.
#[derive(Clone, Copy, Debug)]
pub struct Backward {
    /// The first GEMM's result in the forward pass, before the bias and the activation.
    pub hidden: Address,
    /// The values that the forward pass's second GEMM multiplied, or null if those were the activation's
    /// output itself.
    pub used: Address,
    /// Each row's routing weight, in FP32.
    pub row_weights: Address,
    pub grad_hidden: Address,
    /// Receives pieces of each row's dot product of the GEMM's result and `used`. Their sum goes into the
    /// gradient of the row's routing weight.
    pub dots: Address,
}

impl Gather {
    /// Checks the indices `sources` that gather from a matrix of `rows` rows, and returns the number of
    /// gathered rows.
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
    /// Returns the epilogue that applies `activation` to an input of `columns` columns. Its addresses are
    /// null, for the caller to set.
    pub fn activating(activation: Activation, columns: usize) -> Result<Self> {
        if !columns.is_multiple_of(8 * activation.inputs()) {
            return Err(Error::argument("weight", "have a multiple of 8 columns in each half", columns));
        }
        let (width, null) = (columns / activation.inputs(), Address::default());
        Ok(Self {
            activation,
            is_dense: false,
            width,
            bias: null,
            out: null,
            backward: None,
            bounded: None,
            quantized: None,
        })
    }

    /// Returns the layouts that `out` and `grad_hidden` have in `format`.
    pub fn quantized_layouts(&self, format: Format, groups: usize, rows: usize) -> [Layout; 2] {
        [self.width, self.width * self.activation.inputs()].map(|width| Layout {
            format,
            rows: Rows::Grouped { groups, rows },
            width,
        })
    }
}

impl View {
    /// Checks that `up` matches these BF16 weights, and returns the view that the two would have if they were
    /// concatenated along `axis`.
    pub fn joined(&self, up: &View, axis: usize) -> Result<Self> {
        let mut shape = self.dims::<3>(&[DType::Bf16], "[E, N, K]")?.to_vec();
        up.check_like(DType::Bf16, &shape, self)?;
        shape[axis] = shape[axis].saturating_mul(2);
        Ok(Self { shape, ..self.clone() })
    }

    /// Returns the view that this BF16 matrix has once `sources` has gathered its rows.
    pub fn gathered(&self, sources: &View) -> Result<Self> {
        let [rows, width] = self.dims(&[DType::Bf16], "[T, K]")?;
        Ok(Self { shape: vec![Gather::check(sources, self, rows)?, width], ..self.clone() })
    }
}

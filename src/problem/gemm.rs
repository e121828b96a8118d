//! Grouped GEMMs. Each is `out[row, column] = sum over depth of left[row, depth] * right[column, depth]`.

use super::layout::{Layout, Nvfp4Views, Operand, PACKED, check_bf16_extent, check_grouped_rows};
use super::view::{Address, DType, View};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Bf16,
    Nvfp4,
}

/// How the operands lie in memory, and which axis the offsets split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// `[rows, depth]` by `[groups, columns, depth]`.
    Forward { depth: usize },
    /// `[rows, depth]` by `[groups, depth, columns]`.
    InputGradient { depth: usize },
    /// `[rows, out_rows]` by `[rows, columns]`, summed over each group's rows, to `[groups, out_rows, columns]`.
    WeightGradient { out_rows: usize },
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GemmShape {
    pub format: Format,
    pub product: Product,
    pub groups: usize,
    pub rows: usize,
    pub columns: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub shape: GemmShape,
    pub offsets: Address,
    pub left: Operand,
    pub right: Operand,
    pub out: Address,
}

impl GemmShape {
    /// `weight.codes` is `[E, K/2, N]`, and is read as its transpose.
    pub fn nvfp4(activations: &Nvfp4Views, weight: &Nvfp4Views, offsets: &View) -> Result<Self> {
        let [experts, bytes, columns] = weight.codes.dims(PACKED, "[E, K/2, N]")?;
        let layout = Layout::of_nvfp4_activations(activations, offsets)?;
        let (groups, rows, depth) = (offsets.shape[0], layout.total_rows(), layout.width());
        activations.codes.check_beside(&[weight.codes])?;
        weight.codes.check_shape(&[groups, depth / 2, columns])?;
        Layout::weights(weight.codes, experts, columns, 2 * bytes)?.with_scales(weight)?;
        Ok(Self { format: Format::Nvfp4, product: Product::Forward { depth }, groups, rows, columns })
    }

    /// `weight` is `[E, K, N]`, and is read as its transpose if `transposed`.
    pub fn bf16(matrix: &View, weight: &View, offsets: &View, transposed: bool) -> Result<Self> {
        let [rows, depth] = matrix.dims(&[DType::Bf16], "[M, K]")?;
        let [_, _, columns] = weight.dims(&[DType::Bf16], "[E, K, N]")?;
        let groups = check_grouped_rows(matrix, rows, offsets)?;
        matrix.check_beside(&[weight])?;
        check_bf16_extent(matrix, "K", depth)?;
        check_bf16_extent(weight, "N", columns)?;
        weight.check_shape(&[groups, depth, columns])?;
        let product = if transposed { Product::Forward { depth } } else { Product::InputGradient { depth } };
        Ok(Self { format: Format::Bf16, product, groups, rows, columns })
    }

    pub fn bf16_weight_gradient(gradient: &View, matrix: &View, offsets: &View) -> Result<Self> {
        let [rows, out_rows] = gradient.dims(&[DType::Bf16], "[M, N]")?;
        let [_, columns] = matrix.dims(&[DType::Bf16], "[M, K]")?;
        let groups = check_grouped_rows(gradient, rows, offsets)?;
        gradient.check_beside(&[matrix])?;
        check_bf16_extent(gradient, "N", out_rows)?;
        check_bf16_extent(matrix, "K", columns)?;
        matrix.check_shape(&[rows, columns])?;
        Ok(Self {
            format: Format::Bf16,
            product: Product::WeightGradient { out_rows },
            groups,
            rows,
            columns,
        })
    }

    pub fn out_shape(&self) -> Vec<usize> {
        match self.product {
            Product::WeightGradient { out_rows } => vec![self.groups, out_rows, self.columns],
            _ => vec![self.rows, self.columns],
        }
    }

    /// The rows of the output, seen as one matrix.
    pub fn total_out_rows(&self) -> usize {
        match self.product {
            Product::WeightGradient { out_rows } => self.groups * out_rows,
            _ => self.rows,
        }
    }
}

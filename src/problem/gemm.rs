//! Grouped GEMMs. Each is `out[row, column] = sum over depth of left[row, depth] * right[column, depth]`.

use super::cast::Typed;
use super::layer::{Epilogue, Gather};
use super::layout::{
    Layout, MAX_ROWS, Operand, PackedViews, Rows, check_bf16_extent, check_grouped_rows, check_packed_extent,
};
use super::view::{Address, DType, View};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::format::float::Float;
use crate::format::scale_layout::TILE_ROWS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Bf16,
    Nvfp4,
    /// The left operand is BF16: plain values, or decoded ones with their global scales.
    Nvfp4Weights,
    Mxfp8Weights,
    /// May take Hopper's FP8 tensor cores, which are not exact.
    Mxfp8,
    ExactMxfp8,
    /// The right operand is this kind of FP8 and the left one BF16, in one group. Each may have global scales.
    Fp8(Float),
}

impl Precision {
    pub fn mxfp8(exact: bool) -> Self {
        if exact { Self::ExactMxfp8 } else { Self::Mxfp8 }
    }

    /// Of the right operand, if that has block scales.
    pub fn format(self) -> Option<Format> {
        match self {
            Self::Bf16 | Self::Fp8(_) => None,
            Self::Nvfp4 | Self::Nvfp4Weights => Some(Format::Nvfp4),
            Self::Mxfp8 | Self::ExactMxfp8 | Self::Mxfp8Weights => Some(Format::Mxfp8),
        }
    }

    pub fn a_format(self) -> Option<Format> {
        self.format().filter(|_| !matches!(self, Self::Nvfp4Weights | Self::Mxfp8Weights))
    }
}

/// How the operands lie in memory, and which axis the offsets split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// `[rows, depth]` by `[groups, columns, depth]`.
    Forward { k: usize },
    /// `[rows, depth]` by `[groups, depth, columns]`: BF16, or NVFP4 weights with their blocks along the columns.
    InputGradient { k: usize },
    /// `[rows, out_rows]` by `[rows, columns]`, summed over each group's rows, to `[groups, out_rows, columns]`.
    /// Quantized operands are transposed: `[out_rows, depth]` by `[columns, depth]`, with each group's rows
    /// starting at a multiple of 128 in the depth.
    WeightGradient { out_rows: usize },
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GemmShape {
    pub precision: Precision,
    pub product: Product,
    pub groups: usize,
    pub rows: usize,
    pub columns: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub shape: GemmShape,
    /// May be null if one group has all the rows.
    pub offsets: Address,
    pub a: Operand,
    pub b: Operand,
    /// May be null if there is a step, or `sums`.
    pub out: Address,
    /// A back end gets these two only if it says that it fuses them.
    pub gather: Option<Gather>,
    pub epilogue: Option<Epilogue>,
    /// Unless null, takes the result in FP32: one matrix for each split of the plan. For FP8, or a plan that splits.
    pub partials: Address,
    pub scaling: Fp8Scaling,
}

/// What an FP8 GEMM does to its scaled sums.
#[derive(Clone, Copy, Debug)]
pub struct Fp8Scaling {
    pub alpha: f32,
    /// One for each column.
    pub bias: Option<Typed>,
}

impl Gemm {
    pub fn plain(shape: GemmShape, offsets: Address, [a, b]: [Operand; 2], out: Address) -> Self {
        Self {
            shape,
            offsets,
            a,
            b,
            out,
            gather: None,
            epilogue: None,
            partials: Address::default(),
            scaling: Fp8Scaling { alpha: 1., bias: None },
        }
    }
}

pub enum FactorViews<'a> {
    Bf16(&'a View),
    Packed(PackedViews<'a>),
}

impl GemmShape {
    /// `left` is `[T, K]` if there are `sources`, else `[M, K]`. `right` is `[E, K, N]`, and is read as its
    /// transpose if `transposed`. MXFP8 always is. NVFP4 that is not has its blocks along `N`.
    pub fn of_factors(
        [a, b]: &[FactorViews; 2],
        offsets: Option<&View>,
        sources: Option<&View>,
        transposed: bool,
        exact: bool,
    ) -> Result<Self> {
        let (matrix, [own_rows, k], a_format) = match a {
            FactorViews::Bf16(view) => (*view, view.dims(&[DType::Bf16], "[M, K]")?, None),
            FactorViews::Packed(views) => {
                let [rows, bytes] = views.dims("[M, K]")?;
                (views.codes, [rows, views.width(bytes)?], Some(views.format))
            }
        };
        check_bf16_extent(matrix, "K", k)?;
        let rows = sources.map_or(Ok(own_rows), |sources| Gather::check(sources, matrix, own_rows))?;
        let groups = check_grouped_rows(matrix, rows, offsets)?;
        if let FactorViews::Packed(views) = a {
            views.layout(
                Rows::Grouped { groups: if sources.is_some() { 1 } else { groups }, rows: own_rows },
                k,
            )?;
        }
        let (weight, columns, b_format) = match b {
            FactorViews::Bf16(view) => {
                let [_, _, columns] = view.dims(&[DType::Bf16], "[E, K, N]")?;
                view.check_shape(&[groups, k, columns])?;
                check_bf16_extent(view, "N", columns)?;
                (*view, columns, None)
            }
            FactorViews::Packed(views) if !transposed => {
                let layout = Layout::of_packed_weights(views)?;
                views.codes.check_shape(&[groups, k, layout.row_bytes()])?;
                (views.codes, layout.width, Some(views.format))
            }
            FactorViews::Packed(views) => {
                let [_, bytes, columns] = views.dims("[E, K, N]")?;
                views.codes.check_shape(&[groups, k / views.format.codes_per_byte(), columns])?;
                views.layout(Rows::experts(views.codes, groups, columns, k)?, views.width(bytes)?)?;
                (views.codes, columns, Some(views.format))
            }
        };
        matrix.check_beside(&[weight])?;
        let precision = match (a_format, b_format) {
            (None, None) => Precision::Bf16,
            (None, Some(Format::Nvfp4)) => Precision::Nvfp4Weights,
            (None, Some(Format::Mxfp8)) => Precision::Mxfp8Weights,
            (Some(Format::Nvfp4), Some(Format::Nvfp4)) if transposed => Precision::Nvfp4,
            (Some(Format::Mxfp8), Some(Format::Mxfp8)) => Precision::mxfp8(exact),
            _ => {
                return Err(Error::argument(
                    weight.name,
                    format!("suit {}, which is {a_format:?}", matrix.name),
                    format!("{b_format:?}"),
                ));
            }
        };
        let product = if transposed { Product::Forward { k } } else { Product::InputGradient { k } };
        Ok(Self { precision, product, groups, rows, columns })
    }

    /// Both operands were quantized along their columns.
    pub fn packed_weight_gradient(
        precision: Precision,
        gradient: &PackedViews,
        matrix: &PackedViews,
        offsets: &View,
    ) -> Result<Self> {
        let ([out_rows, k], [columns, _]) = (gradient.dims("[N, P]")?, matrix.dims("[K, P]")?);
        let groups = check_grouped_rows(gradient.codes, out_rows, offsets)?;
        gradient.codes.check_beside(&[matrix.codes])?;
        check_bf16_extent(gradient.codes, "N", out_rows)?;
        check_bf16_extent(matrix.codes, "K", columns)?;
        // The most rows that fit the depth however they are grouped.
        let rows = k
            .checked_sub((TILE_ROWS - 1) * groups)
            .filter(|&rows| k.is_multiple_of(TILE_ROWS) && rows < MAX_ROWS + TILE_ROWS);
        let rows = rows.ok_or_else(|| {
            gradient.codes.wrong_shape(format!(
                "have P = M + 127 * {groups} rounded up to 128, for an M of at most {MAX_ROWS}"
            ))
        })?;
        matrix.codes.check_shape(&[columns, k])?;
        gradient.layout(Rows::Plain(out_rows), k)?;
        matrix.layout(Rows::Plain(columns), k)?;
        Ok(Self { precision, product: Product::WeightGradient { out_rows }, groups, rows, columns })
    }

    /// `b` is `[K, N]`, and is read as its transpose.
    pub fn fp8(a: &View, b: &View) -> Result<Self> {
        let ([rows, k], [_, columns]) = (a.dims(DType::FP8, "[M, K]")?, b.dims(DType::FP8, "[K, N]")?);
        let groups = check_grouped_rows(a, rows, None)?;
        a.check_beside(&[b])?;
        check_packed_extent(a, k)?;
        b.check_shape(&[k, columns])?;
        Rows::experts(b, groups, columns, k)?;
        let precision = Precision::Fp8(b.float(DType::FP8)?);
        Ok(Self { precision, product: Product::Forward { k }, groups, rows, columns })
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
            precision: Precision::Bf16,
            product: Product::WeightGradient { out_rows },
            groups,
            rows,
            columns,
        })
    }

    /// The left operand's and the right one's, if the right one is quantized.
    pub fn packed_layouts(&self) -> Option<[Layout; 2]> {
        let (format, grouped) =
            (self.precision.format()?, Rows::Grouped { groups: self.groups, rows: self.rows });
        let experts = |rows| Rows::Experts { experts: self.groups, rows };
        let (rows, widths) = match self.product {
            Product::WeightGradient { out_rows } => {
                ([out_rows, self.columns].map(Rows::Plain), [grouped.scale_rows(); 2])
            }
            Product::Forward { k } => ([grouped, experts(self.columns)], [k; 2]),
            Product::InputGradient { k } => ([grouped, experts(k)], [k, self.columns]),
        };
        Some([0, 1].map(|side| Layout { format, rows: rows[side], width: widths[side] }))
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

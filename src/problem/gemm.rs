//! Grouped GEMMs. Each is `out[row, column] = sum over k of a[row, k] * b[column, k]`.

use super::cast::Typed;
use super::layer::{Epilogue, Gather};
use super::layout::{
    Layout, MAX_ROWS, Operand, OperandViews, Rows, check_bf16_extent, check_extent, check_grouped_rows,
    check_packed_extent,
};
use super::routing::Ids;
use super::view::{Address, View};
use crate::error::{Error, Result};
use crate::format::scale_layout::TILE_ROWS;
use crate::format::{DType, Format, nvfp4};

/// How the operands lie in memory, and which axis the offsets split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// `[rows, k]` by `[groups, columns, k]`.
    Forward { k: usize },
    /// `[rows, k]` by `[groups, k, columns]`. If B is quantized, its blocks lie along the columns.
    InputGradient { k: usize },
    /// `[rows, out_rows]` by `[rows, columns]` in BF16, summed over each group's rows, to
    /// `[groups, out_rows, columns]`.
    WeightGradient { out_rows: usize },
    /// The same of operands that were quantized along their columns: `[out_rows, k]` by `[columns, k]`, where
    /// each group's rows start at a multiple of 128 along K.
    TransposedWeightGradient { out_rows: usize },
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GemmShape {
    /// A may have another format than B. Where no kernel takes the pair, a pass decodes A to BF16.
    pub a: Format,
    pub b: Format,
    /// Forbids Hopper's FP8 tensor cores, whose sums are not exact.
    pub exact: bool,
    pub product: Product,
    pub groups: usize,
    pub rows: usize,
    pub columns: usize,
}

/// Rows in BF16 that the GEMM's own launches quantize to NVFP4, into its A.
#[derive(Clone, Copy, Debug)]
pub struct Unquantized {
    pub bf16: Address,
    pub gather: Option<Gather>,
    pub recipe: nvfp4::Recipe,
}

/// A product in BF16 that is rounded, and added to the rounded result of a GEMM by weights, before its epilogue.
#[derive(Clone, Copy, Debug)]
pub struct LowRank {
    /// `[rows, rank]`.
    pub inner: Address,
    /// `[groups, columns, rank]`.
    pub outer: Address,
    pub rank: usize,
    /// No kernel fuses a product that has these.
    pub adapters: Option<Adapters>,
}

/// Adapters of one rank that lie side by side along a [`LowRank`]'s. Each row takes its token's.
#[derive(Clone, Copy, Debug)]
pub struct Adapters {
    pub count: usize,
    /// `[token_count]`. An id of -1 means no adapter.
    pub ids: Ids,
    pub token_count: usize,
    /// `[rows]`: each row's token.
    pub tokens: Address,
}

impl Adapters {
    /// With no `tokens` yet. The ids must lie beside `other`.
    pub fn new(ids: &View, address: Address, count: usize, token_count: usize, other: &View) -> Result<Self> {
        ids.check_dtype(&[DType::I32, DType::I64])?;
        ids.check_like(ids.dtype.clone(), &[token_count], other)?;
        if count == 0 {
            return Err(Error::argument("adapter_count", "be at least 1", count));
        }
        let ids = Ids { address, wide: ids.dtype == DType::I64 };
        Ok(Self { count, ids, token_count, tokens: Address::default() })
    }
}

impl LowRank {
    /// The tensor cores take 16 values a step.
    pub fn rank_of(inner: &View) -> Result<usize> {
        let rank = inner.shape.last().copied().unwrap_or(0);
        check_extent(inner, "r", rank, 16).map(|()| rank)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub shape: GemmShape,
    /// May be null if one group has all the rows.
    pub offsets: Address,
    /// In their place, each row's group, if the plan reads ids.
    pub ids: Option<Ids>,
    /// Whether A's block scales lie as one group's would, if the plan reads those.
    pub ungrouped_scales: bool,
    /// Whether a kernel may prefetch the first of B, which is in one tensor, while the last job still runs.
    pub starts_early: bool,
    /// Weights that a GEMM on the same groups will read next, which a kernel may prefetch.
    pub next: Option<(Operand, Layout)>,
    /// An A that has been decoded to BF16 keeps its global scales, and in block FP8 its block scales.
    pub a: Operand,
    pub b: Operand,
    /// May be null if there is an epilogue, or `partials`.
    pub out: Address,
    /// Whether a weight gradient is written as `[2, groups, out_rows / 2, columns]`.
    pub in_halves: bool,
    /// A back end gets these four only if its plan fuses them.
    pub unquantized: Option<Unquantized>,
    pub gather: Option<Gather>,
    pub low_rank: Option<LowRank>,
    pub epilogue: Option<Epilogue>,
    /// Unless null, takes the result in FP32: one matrix for each split of the plan.
    pub partials: Address,
    /// Only plain FP8 has these. The bias has a value for each column.
    pub alpha: f32,
    pub bias: Option<Typed>,
}

impl Gemm {
    /// With no output yet.
    pub fn new(shape: GemmShape, offsets: Address, [a, b]: [Operand; 2]) -> Self {
        let (out, partials, in_halves) = Default::default();
        Self {
            shape,
            offsets,
            ids: None,
            ungrouped_scales: false,
            starts_early: false,
            next: None,
            a,
            b,
            out,
            in_halves,
            unquantized: None,
            gather: None,
            low_rank: None,
            epilogue: None,
            partials,
            alpha: 1.,
            bias: None,
        }
    }

    /// A as it is stored, before any gather, with the offsets of its groups.
    pub fn stored_a(&self) -> (Layout, Address) {
        let [layout, _] = self.shape.layouts();
        match self.gather.filter(|gather| !gather.is_b) {
            Some(Gather { rows, .. }) => {
                (Layout { rows: Rows::Grouped { groups: 1, rows }, ..layout }, Address::default())
            }
            None => (layout, self.offsets),
        }
    }
}

impl GemmShape {
    /// `a` is `[T, K]` if there are `sources`, else `[M, K]`. `b` is `[E, K, N]`, and is stored as its transpose if
    /// `k_major`.
    pub fn by_weights(
        [a, b]: &[OperandViews; 2],
        offsets: Option<&View>,
        sources: Option<&View>,
        k_major: bool,
        exact: bool,
    ) -> Result<Self> {
        let [stored_rows, elements] = a.dims("[M, K]")?;
        let k = a.width(elements)?;
        let rows = sources.map_or(Ok(stored_rows), |sources| Gather::check(sources, a.data, stored_rows))?;
        let groups = check_grouped_rows(a.data, rows, offsets)?;
        a.layout(Rows::Grouped { groups: if sources.is_some() { 1 } else { groups }, rows: stored_rows }, k)?;
        a.data.check_beside(&[b.data])?;
        Self::of_weights([groups, rows, k], b, k_major, exact)?.with_a(a.format)
    }

    /// Checks `b` for a BF16 A of these sizes.
    pub(super) fn of_weights(
        [groups, rows, k]: [usize; 3],
        b: &OperandViews,
        k_major: bool,
        exact: bool,
    ) -> Result<Self> {
        let (product, columns) = if b.format == Format::Bf16 {
            let [_, _, columns] = b.dims("[E, K, N]")?;
            b.data.check_shape(&[groups, k, columns])?;
            check_bf16_extent(b.data, "N", columns)?;
            (if k_major { Product::Forward { k } } else { Product::InputGradient { k } }, columns)
        } else if k_major {
            let [_, elements, columns] = b.dims("[E, K, N]")?;
            b.data.check_shape(&[groups, k / b.format.packing(), columns])?;
            b.layout(Rows::experts(b.data, groups, columns, k)?, b.width(elements)?)?;
            (Product::Forward { k }, columns)
        } else {
            let layout = Layout::of_packed_weights(b)?;
            b.data.check_shape(&[groups, k, layout.row_bytes()])?;
            (Product::InputGradient { k }, layout.width)
        };
        Ok(Self { a: Format::Bf16, b: b.format, exact, product, groups, rows, columns })
    }

    /// The same product by weights, with A in this format.
    pub fn with_a(self, a: Format) -> Result<Self> {
        let wrong = |wanted| {
            Err(Error::argument("weight", format!("{wanted}, as {a:?} rows need"), format!("{:?}", self.b)))
        };
        if a != Format::Bf16 && !self.is_forward() {
            return wrong("lie along K");
        }
        // A kernel applies the global scales of both operands in one step, which other weights do not have.
        if a.codec().has_global_scales && !self.b.codec().has_global_scales {
            return wrong("have global scales");
        }
        if a == Format::Fp8Block && self.b != a {
            return wrong("be in block FP8");
        }
        Ok(Self { a, ..self })
    }

    /// Both operands are BF16, or both were quantized along their columns.
    pub fn weight_gradient([a, b]: &[OperandViews; 2], offsets: &View, exact: bool) -> Result<Self> {
        let is_transposed = a.format != Format::Bf16;
        let ([rows, out_rows], columns) = if is_transposed {
            let ([out_rows, padded_rows], [columns, _]) = (a.dims("[N, P]")?, b.dims("[K, P]")?);
            ([padded_rows, out_rows], columns)
        } else {
            (a.dims("[M, N]")?, b.dims::<2>("[M, K]")?[1])
        };
        let groups = check_grouped_rows(a.data, if is_transposed { out_rows } else { rows }, offsets)?;
        a.data.check_beside(&[b.data])?;
        check_bf16_extent(a.data, "N", out_rows)?;
        check_bf16_extent(b.data, "K", columns)?;
        let product = Product::WeightGradient { out_rows };
        let shape = Self { a: a.format, b: b.format, exact, product, groups, rows, columns };
        if !is_transposed {
            return b.data.check_shape(&[rows, columns]).map(|()| shape);
        }
        // The most rows that fit K however they are grouped.
        let (k, rows) = (rows, rows.checked_sub((TILE_ROWS - 1) * groups));
        let rows = rows
            .filter(|&rows| k.is_multiple_of(TILE_ROWS) && rows < MAX_ROWS + TILE_ROWS)
            .ok_or_else(|| {
                a.data.wrong_shape(format!(
                    "have P = M + 127 * {groups} rounded up to 128, for an M of at most {MAX_ROWS}"
                ))
            })?;
        b.data.check_shape(&[columns, k])?;
        a.layout(Rows::Plain(out_rows), k)?;
        b.layout(Rows::Plain(columns), k)?;
        Ok(Self { product: Product::TransposedWeightGradient { out_rows }, rows, ..shape })
    }

    /// `b` is plain FP8 `[K, N]`, and is stored as its transpose. `a` is plain FP8 or BF16.
    pub fn fp8([a, b]: &[OperandViews; 2], exact: bool) -> Result<Self> {
        let ([rows, elements], [_, columns]) = (a.dims("[M, K]")?, b.dims("[K, N]")?);
        let (groups, k) = (check_grouped_rows(a.data, rows, None)?, a.width(elements)?);
        a.data.check_beside(&[b.data])?;
        check_packed_extent(a.data, k)?;
        b.data.check_shape(&[k, columns])?;
        Rows::experts(b.data, groups, columns, k)?;
        Ok(Self { a: a.format, b: b.format, exact, product: Product::Forward { k }, groups, rows, columns })
    }

    pub fn formats(&self) -> [Format; 2] {
        [self.a, self.b]
    }

    pub fn is_forward(&self) -> bool {
        matches!(self.product, Product::Forward { .. })
    }

    /// Of A and of B, once they are gathered.
    pub fn layouts(&self) -> [Layout; 2] {
        let grouped = Rows::Grouped { groups: self.groups, rows: self.rows };
        let experts = |rows| Rows::Experts { experts: self.groups, rows };
        let (rows, widths) = match self.product {
            Product::Forward { k } => ([grouped, experts(self.columns)], [k; 2]),
            Product::InputGradient { k } => ([grouped, experts(k)], [k, self.columns]),
            Product::WeightGradient { out_rows } => ([grouped; 2], [out_rows, self.columns]),
            Product::TransposedWeightGradient { out_rows } => {
                ([out_rows, self.columns].map(Rows::Plain), [grouped.scale_rows(); 2])
            }
        };
        [0, 1].map(|side| Layout { format: self.formats()[side], rows: rows[side], width: widths[side] })
    }

    /// The rows of each group's own output, in a weight gradient.
    pub fn rows_per_group(&self) -> Option<usize> {
        match self.product {
            Product::WeightGradient { out_rows } | Product::TransposedWeightGradient { out_rows } => {
                Some(out_rows)
            }
            _ => None,
        }
    }

    pub fn out_shape(&self) -> Vec<usize> {
        self.rows_per_group()
            .map_or(vec![self.rows, self.columns], |rows| vec![self.groups, rows, self.columns])
    }

    /// The rows of the output, seen as one matrix.
    pub fn total_out_rows(&self) -> usize {
        self.rows_per_group().map_or(self.rows, |rows| self.groups * rows)
    }
}

//! Describes and checks grouped GEMMs. Each is `out[row, column] = sum over k of a[row, k] * b[column, k]`.
//!
//! A group is one expert's rows, and the offsets hold the end of each group. In a "GEMM by weights", which is
//! the forward product or the input gradient, A is the activations or their gradient, and B is the weights.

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

/// Which of a linear map's GEMMs this is. The variant fixes how the operands lie in memory, and which axis
/// the offsets split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// A is `[rows, k]` and B is `[groups, columns, k]`.
    Forward { k: usize },
    /// A is `[rows, k]` and B is `[groups, k, columns]`. If B is quantized, its blocks lie along the columns.
    InputGradient { k: usize },
    /// A is `[rows, out_rows]` and B is `[rows, columns]`, both in BF16. The sum runs over each group's rows,
    /// and the result is `[groups, out_rows, columns]`.
    WeightGradient { out_rows: usize },
    /// A weight gradient whose operands were quantized along their columns, and so are stored transposed. A
    /// is `[out_rows, k]` and B is `[columns, k]`. Along K, each group starts at a multiple of 128.
    TransposedWeightGradient { out_rows: usize },
}

/// A GEMM's formats and sizes, from which its kernel is chosen.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GemmShape {
    /// A's format, which may differ from B's. If no kernel takes the pair, a separate pass first decodes A to
    /// BF16.
    pub a: Format,
    pub b: Format,
    /// Whether to avoid Hopper's FP8 tensor cores, whose sums keep fewer bits than FP32.
    pub exact: bool,
    pub product: Product,
    pub groups: usize,
    pub rows: usize,
    pub columns: usize,
}

/// BF16 rows that the GEMM's own launches gather and quantize to NVFP4. The result goes into the memory of
/// the GEMM's A.
#[derive(Clone, Copy, Debug)]
pub struct Unquantized {
    pub bf16: Address,
    pub gather: Option<Gather>,
    pub recipe: nvfp4::Recipe,
}

/// LoRA's term in a GEMM by weights. The BF16 product of `inner` and `outer` is rounded, and added to the
/// GEMM's rounded result before any epilogue.
#[derive(Clone, Copy, Debug)]
pub struct LowRank {
    /// `[rows, rank]`. In the forward pass, this is the input times LoRA A.
    pub inner: Address,
    /// `[groups, columns, rank]`. In the forward pass, this is LoRA B.
    pub outer: Address,
    pub rank: usize,
    /// Set if each row picks one of several adapters. Only the narrow kernels, which serve few rows a group,
    /// fuse such a product.
    pub adapters: Option<Adapters>,
}

/// Several LoRA adapters of equal rank, which lie side by side along the rank of a [`LowRank`]. Each row uses
/// the adapter that its token's id names.
#[derive(Clone, Copy, Debug)]
pub struct Adapters {
    pub count: usize,
    /// `[token_count]`: each token's adapter. An id of -1 means no adapter.
    pub ids: Ids,
    pub token_count: usize,
    /// `[rows]`: each row's token.
    pub tokens: Address,
}

impl Adapters {
    /// Checks the adapter ids, which must be on the device of `other`. `tokens` is left null, for the caller
    /// to set once the rows are sorted.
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
    /// Returns the rank, which is the last axis of `inner`. It must be a multiple of 16, because one
    /// tensor-core instruction sums 16 values.
    pub fn rank_of(inner: &View) -> Result<usize> {
        let rank = inner.shape.last().copied().unwrap_or(0);
        check_extent(inner, "r", rank, 16).map(|()| rank)
    }
}

/// A checked GEMM, with the addresses of its tensors and any steps before and after it that a kernel may
/// fuse.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub shape: GemmShape,
    /// `[groups]` in int32: the end of each group's rows. May be null if one group has all the rows.
    pub offsets: Address,
    /// Each row's expert id, used instead of `offsets`. It may be set only if the plan's fusion has
    /// `reads_ids`.
    pub ids: Option<Ids>,
    /// Whether A's block scales are laid out as if all rows were one group, with no padding between groups. A
    /// kernel reads scales that way only if its fusion has `reads_ungrouped_scales`.
    pub ungrouped_scales: bool,
    /// Whether the kernel may prefetch the start of B while the previous job still runs. B must then be in
    /// one tensor.
    pub prefetches_b: bool,
    /// Whether B, and the offsets or ids, were complete before an earlier GEMM on this queue began to
    /// multiply. The kernel may then load them while the previous jobs still run.
    pub is_settled: bool,
    /// Unless null, an int32 that an earlier job has zeroed, from which the kernel may claim its tiles.
    pub tile_counter: Address,
    /// If A has been decoded to BF16, it still has its global scales, and in block FP8 its block scales too.
    /// The GEMM applies them.
    pub a: Operand,
    /// NVFP4 weights that have been decoded to BF16 keep their global scales in the same way.
    pub b: Operand,
    /// The BF16 result. May be null if the GEMM has an epilogue or `partials`.
    pub out: Address,
    /// Whether a weight gradient is written as `[2, groups, out_rows / 2, columns]`, which keeps the gate's
    /// gradient apart from the up projection's.
    pub in_halves: bool,
    /// This field and the next three reach a back end only if its plan fuses them. Otherwise the lowering
    /// clears the field, and runs a separate job for it.
    pub unquantized: Option<Unquantized>,
    pub gather: Option<Gather>,
    pub low_rank: Option<LowRank>,
    pub epilogue: Option<Epilogue>,
    /// Unless null, receives the result in FP32, as one matrix for each split of K in the plan.
    pub partials: Address,
    /// A factor on the product. Only a GEMM in plain FP8, which has no block scales, applies it.
    pub alpha: f32,
    /// A value to add to each column. Only a GEMM in plain FP8 applies it.
    pub bias: Option<Typed>,
}

impl Gemm {
    /// Returns a GEMM with nothing to fuse. The caller still has to give it an output.
    pub fn new(shape: GemmShape, offsets: Address, [a, b]: [Operand; 2]) -> Self {
        let (out, partials, in_halves) = Default::default();
        Self {
            shape,
            offsets,
            ids: None,
            ungrouped_scales: false,
            prefetches_b: false,
            is_settled: false,
            tile_counter: Address::default(),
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

    /// Returns the layout and the offsets of A as it is stored, before any gather. An A that will be gathered
    /// is stored as one group, with null offsets.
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
    /// Checks a GEMM by weights. `a` is `[M, K]`, or `[T, K]` if `sources` gathers its M rows from T tokens.
    /// `b` has the shape `[E, K, N]`. If `k_major`, the weights lie in memory as `[E, N, K]`, which makes the
    /// GEMM a [`Product::Forward`]. Otherwise it is a [`Product::InputGradient`].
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

    /// Checks the weights `b` against a BF16 A of these sizes. `k_major` is as in [`Self::by_weights`].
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

    /// Returns this GEMM by weights with A in the format `a`, or an error if the weights cannot multiply such
    /// an A.
    pub fn with_a(self, a: Format) -> Result<Self> {
        let wrong = |wanted| {
            Err(Error::argument(
                "weight",
                format!("{wanted} to multiply {a:?} rows"),
                format!("{:?}", self.b),
            ))
        };
        if a != Format::Bf16 && !self.is_forward() {
            return wrong("be stored along K");
        }
        // A kernel applies both operands' global scales in one step, and that step exists only for weights
        // that have global scales.
        if a.codec().has_global_scales && !self.b.codec().has_global_scales {
            return wrong("have global scales");
        }
        if a == Format::Fp8Block && self.b != a {
            return wrong("be in block FP8");
        }
        if a == Format::Mxfp4 {
            return Err(Error::argument("matrix", "be in a format that activations can have", "mxfp4"));
        }
        if a == Format::Mxfp8 && self.b == Format::ShuffledNvfp4 {
            return wrong("be in the standard layout");
        }
        Ok(Self { a, b: self.b.multiplying(a), ..self })
    }

    /// Checks a weight gradient. Either both operands are BF16, or both were quantized along their columns
    /// and are stored transposed. In the second case, P is the number of rows with each group's padding.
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
        // The true number of rows is not known here. Take the most rows that fit in K however they are
        // grouped, since each group is padded by up to 127 rows.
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

    /// Checks a dense GEMM in plain FP8. `a` is `[M, K]` in FP8 or BF16. `b` is `[K, N]` in FP8, and lies in
    /// memory as `[N, K]`.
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

    /// Returns the layouts of A and B, after any gather.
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

    /// For a weight gradient, returns the number of rows in each group's output matrix. For a GEMM by
    /// weights, returns `None`.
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

    /// Returns the number of rows in the output, with all groups' outputs seen as one matrix.
    pub fn total_out_rows(&self) -> usize {
        self.rows_per_group().map_or(self.rows, |rows| self.groups * rows)
    }
}

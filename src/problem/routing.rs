//! Checks the jobs that sort slots by expert, and that sum the slots' rows back into tokens.
//!
//! A slot is one of a token's `top_k` choices, and has the index `token * top_k + choice`. A slot's position
//! is the row that it gets when all slots are sorted by expert.

use super::layout::{MAX_GROUPS, MAX_ROWS, check_bf16_extent, check_grouped_rows};
use super::view::{Address, View};
use crate::error::{Error, Result};
use crate::format::DType;

/// The position of a slot that has no expert.
pub const NO_POSITION: i32 = -1;

/// The int32 counters that a sort can zero: one for each of a layer's GEMMs.
pub const TILE_COUNTERS: usize = 2;

/// The padding that `moe_align` asks of a sort. Each expert's rows start at a multiple of `rows`, and the
/// sort records the expert of each block of `block_rows` rows.
#[derive(Clone, Copy, Debug)]
pub struct Alignment {
    pub rows: usize,
    pub block_rows: usize,
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SortShape {
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    /// Whether the expert ids are int64. Otherwise they are int32.
    pub wide_ids: bool,
    pub alignment: Alignment,
    /// The number of sorted rows, with room for the most padding that any ids could need.
    pub rows: usize,
}

/// A tensor of ids, such as each slot's expert or each token's adapter.
#[derive(Clone, Copy, Debug)]
pub struct Ids {
    pub address: Address,
    /// Whether the ids are int64. Otherwise they are int32.
    pub wide: bool,
}

/// A sort's input `ids` and its outputs, which `PkSort` in csrc/abi/routing.h documents. An output that is not
/// wanted is null.
#[derive(Clone, Copy, Debug)]
pub struct Sort {
    pub shape: SortShape,
    pub ids: Address,
    pub slots: Address,
    pub tokens: Address,
    pub positions: Address,
    pub offsets: Address,
    pub block_experts: Address,
    pub used_rows: Address,
    /// Only a GPU's sort zeroes these, since only its GEMMs use a [`super::Gemm::tile_counter`].
    pub tile_counters: Address,
}

/// Where each token's slots lie among `rows` rows of `width` values.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Slots {
    pub tokens: usize,
    pub top_k: usize,
    pub groups: usize,
    pub rows: usize,
    pub width: usize,
    pub positions: Address,
    pub offsets: Address,
    /// Each slot's expert id, used instead of `positions` and `offsets` when the sort was skipped, so that
    /// slot `i` has row `i`. Only a GPU's [`Combine`] takes ids.
    pub ids: Option<Ids>,
    /// Whether the positions or ids, and the routing weights, are settled as in [`super::Gemm::is_settled`].
    pub is_settled: bool,
    pub bias: Address,
}

/// Sums each token's rows into `out`. Any bias is added to each row, and the sum is weighted by the routing
/// `weights`. Null `weights` count as ones.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    pub slots: Slots,
    pub rows: Address,
    pub weights: Address,
    pub out: Address,
}

/// Computes the gradient of each slot's routing weight: the sum of its row's `dots`, plus the dot product of
/// the token's `gradient` and the expert's bias.
#[derive(Clone, Copy, Debug)]
pub struct SumDots {
    pub slots: Slots,
    pub dots: Address,
    pub dots_per_row: usize,
    pub gradient: Address,
    pub out: Address,
}

/// Checks that the integer argument `name` is from 1 to `most`.
fn count(name: &'static str, value: i64, most: usize) -> Result<usize> {
    let within = usize::try_from(value).ok().filter(|value| (1..=most).contains(value));
    within.ok_or_else(|| Error::argument(name, format!("be from 1 to {most}"), value))
}

/// Checks a `[T, top_k]` tensor.
fn slot_dims(view: &View, dtypes: &[DType]) -> Result<[usize; 2]> {
    let [tokens, top_k] = view.dims(dtypes, "[T, top_k]")?;
    if top_k == 0 || tokens.saturating_mul(top_k) > MAX_ROWS {
        return Err(view.wrong_shape(format!("have a positive top_k, and at most {MAX_ROWS} entries")));
    }
    Ok([tokens, top_k])
}

impl Alignment {
    pub const NONE: Self = Self { rows: 1, block_rows: 1 };
    const MOST: usize = 1 << 16;

    /// Checks `moe_align`'s arguments: each expert is padded to a multiple of `bpc` blocks of `block_m` rows.
    pub fn new(block_m: i64, bpc: i64) -> Result<Self> {
        let block_rows = count("block_m", block_m, Self::MOST)?;
        Ok(Self { rows: block_rows * count("bpc", bpc, Self::MOST / block_rows)?, block_rows })
    }
}

impl SortShape {
    pub fn of_ids(ids: &View, experts: i64, alignment: Alignment) -> Result<Self> {
        let [tokens, top_k] = slot_dims(ids, &[DType::I32, DType::I64])?;
        let experts = count("num_experts", experts, MAX_GROUPS)?;
        let rows = (tokens * top_k + experts * (alignment.rows - 1)).next_multiple_of(alignment.rows);
        Ok(Self { tokens, top_k, experts, wide_ids: ids.dtype == DType::I64, alignment, rows })
    }

    /// Checks the three results of `moe_align`, and recovers the shape of their sort. The routing `weights`
    /// give the number of tokens and `top_k`.
    pub fn of_sorted(
        [slots, block_experts, used_rows]: [&View; 3],
        weights: &View,
        experts: i64,
        block_m: i64,
    ) -> Result<Self> {
        let ([tokens, top_k], [rows]) =
            (slot_dims(weights, &[DType::F32])?, slots.dims(&[DType::I32], "[P]")?);
        let (experts, alignment) = (count("num_experts", experts, MAX_GROUPS)?, Alignment::new(block_m, 1)?);
        if rows > MAX_ROWS + MAX_GROUPS * Alignment::MOST {
            return Err(slots.wrong_shape("be no longer than moe_align makes it"));
        }
        slots.check_beside(&[weights])?;
        block_experts.check_like(DType::I32, &[rows.div_ceil(alignment.block_rows)], slots)?;
        used_rows.check_like(DType::I32, &[1], slots)?;
        Ok(Self { tokens, top_k, experts, wide_ids: false, alignment, rows })
    }

    pub fn slots(self) -> usize {
        self.tokens * self.top_k
    }

    pub fn blocks(self) -> usize {
        self.rows.div_ceil(self.alignment.block_rows)
    }
}

impl Sort {
    pub fn new(shape: SortShape, ids: Address, slots: Address) -> Self {
        let null = Address::default();
        Self {
            shape,
            ids,
            slots,
            tokens: null,
            positions: null,
            offsets: null,
            block_experts: null,
            used_rows: null,
            tile_counters: null,
        }
    }
}

impl Slots {
    /// Checks the arguments of a [`Combine`] or a [`SumDots`]. `by_row` has one row for each position, and
    /// must have `dtype`. `wide` is any BF16 matrix that is as wide as the tokens. The result's addresses are
    /// null, for the caller to set.
    pub fn check(
        positions: &View,
        offsets: &View,
        bias: Option<&View>,
        (by_row, dtype): (&View, DType),
        wide: &View,
    ) -> Result<Self> {
        let [tokens, top_k] = slot_dims(positions, &[DType::I32])?;
        let ([rows, _], [_, width]) =
            (by_row.dims(&[dtype], "[M, K]")?, wide.dims(&[DType::Bf16], "[M, K]")?);
        let groups = check_grouped_rows(by_row, rows, offsets)?;
        check_bf16_extent(wide, "K", width)?;
        by_row.check_beside(&[positions, wide])?;
        bias.map(|bias| bias.check_like(DType::Bf16, &[groups, width], by_row)).transpose()?;
        let (positions, offsets, ids, is_settled, bias) = Default::default();
        Ok(Self { tokens, top_k, groups, rows, width, positions, offsets, ids, is_settled, bias })
    }
}

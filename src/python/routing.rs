//! The ops that sort tokens' slots by expert, and that sum the experts' rows back into tokens.
//! `problem/routing.rs` defines slots and positions.

use pyo3::prelude::*;

use super::tensor::{Call, Input, Object};
use crate::format::DType;
use crate::problem::{Alignment, Combine, Job, Slots, Sort, SortShape, SumDots};

/// Sorts the slots by expert. Returns four int32 tensors: the end of each expert's rows, each row's slot,
/// each row's token, and each slot's row.
#[pyfunction]
pub fn _sort_slots(
    topk_ids: Object<'_>,
    num_experts: i64,
) -> PyResult<(Object<'_>, Object<'_>, Object<'_>, Object<'_>)> {
    let ids = Input::new("topk_ids", topk_ids)?;
    let shape = SortShape::of_ids(&ids.view, num_experts, Alignment::NONE)?;
    let mut call = Call::new("_sort_slots", &ids)?;
    let mut empty = |shape: &[usize]| call.empty(shape, &DType::I32);
    let (offsets, slots) = (empty(&[shape.experts])?, empty(&[shape.rows])?);
    let (tokens, positions) = (empty(&[shape.rows])?, empty(&ids.view.shape)?);
    let sort = Sort {
        offsets: offsets.1,
        tokens: tokens.1,
        positions: positions.1,
        ..Sort::new(shape, call.dense(&ids)?, slots.1)
    };
    // SAFETY: `shape` was checked against the ids, and gave the outputs their sizes.
    unsafe { call.lower.sort(sort) }?;
    Ok((offsets.0, slots.0, tokens.0, positions.0))
}

#[pyfunction]
#[pyo3(signature = (topk_ids, num_experts, block_m=128, bpc=1))]
pub fn moe_align(
    topk_ids: Object<'_>,
    num_experts: i64,
    block_m: i64,
    bpc: i64,
) -> PyResult<(Object<'_>, Object<'_>, Object<'_>)> {
    let ids = Input::new("topk_ids", topk_ids)?;
    let shape = SortShape::of_ids(&ids.view, num_experts, Alignment::new(block_m, bpc)?)?;
    let mut call = Call::new("moe_align", &ids)?;
    let mut empty = |count| call.empty(&[count], &DType::I32);
    let (slots, block_experts, used_rows) = (empty(shape.rows)?, empty(shape.blocks())?, empty(1)?);
    let sort = Sort {
        block_experts: block_experts.1,
        used_rows: used_rows.1,
        ..Sort::new(shape, call.dense(&ids)?, slots.1)
    };
    // SAFETY: `shape` was checked against the ids, and gave the outputs their sizes.
    unsafe { call.lower.sort(sort) }?;
    Ok((slots.0, block_experts.0, used_rows.0))
}

/// Recovers the expert ids `[T, top_k]` from the three results of `moe_align`.
#[pyfunction]
pub fn _unsort_slots<'py>(
    sorted_token_ids: Object<'py>,
    expert_ids: Object<'py>,
    num_tokens_post_padded: Object<'py>,
    topk_weights: Object<'py>,
    num_experts: i64,
    block_m: i64,
) -> PyResult<Object<'py>> {
    let (slots, block_experts) =
        (Input::new("sorted_token_ids", sorted_token_ids)?, Input::new("expert_ids", expert_ids)?);
    let (used_rows, weights) = (
        Input::new("num_tokens_post_padded", num_tokens_post_padded)?,
        Input::new("topk_weights", topk_weights)?,
    );
    let shape = SortShape::of_sorted(
        [&slots.view, &block_experts.view, &used_rows.view],
        &weights.view,
        num_experts,
        block_m,
    )?;
    let mut call = Call::new("_unsort_slots", &slots)?;
    let (result, ids) = call.empty(&weights.view.shape, &DType::I32)?;
    let sort = Sort {
        block_experts: call.dense(&block_experts)?,
        used_rows: call.dense(&used_rows)?,
        ..Sort::new(shape, ids, call.dense(&slots)?)
    };
    // SAFETY: `shape` was checked against the inputs, and gave the ids their size.
    unsafe { call.lower.run(&Job::Unsort(sort)) }?;
    Ok(result)
}

/// Checks the arguments that `_combine` and `_sum_dots` share, and starts the call. `by_row` has one row for
/// each sorted slot, and `wide` is a BF16 matrix that is as wide as the tokens.
fn routed<'py>(
    op: &str,
    [positions, offsets]: [Object<'py>; 2],
    bias: Option<Object<'py>>,
    (by_row, dtype): (&Input<'py>, DType),
    wide: &Input<'py>,
) -> PyResult<(Call<'py>, Slots)> {
    let (positions, offsets, bias) = (
        Input::new("positions", positions)?,
        Input::new("offsets", offsets)?,
        Input::optional("bias", bias)?,
    );
    let mut slots = Slots::check(
        &positions.view,
        &offsets.view,
        bias.as_ref().map(|bias| &bias.view),
        (&by_row.view, dtype),
        &wide.view,
    )?;
    let mut call = Call::new(op, by_row)?;
    (slots.positions, slots.offsets, slots.bias) =
        (call.dense(&positions)?, call.dense(&offsets)?, call.dense_if_given(bias.as_ref())?);
    Ok((call, slots))
}

/// Returns each token's sum of its slots' rows. Any `bias` is added to each row, and any `weights` multiply
/// the rows.
#[pyfunction]
pub fn _combine<'py>(
    rows: Object<'py>,
    positions: Object<'py>,
    offsets: Object<'py>,
    bias: Option<Object<'py>>,
    weights: Option<Object<'py>>,
) -> PyResult<Object<'py>> {
    let rows = Input::new("rows", rows)?;
    let (mut call, slots) = routed("_combine", [positions, offsets], bias, (&rows, DType::Bf16), &rows)?;
    let weights = call.checked("weights", weights, DType::F32, &[slots.tokens, slots.top_k], &rows.view)?;
    let (result, out) = call.empty(&[slots.tokens, slots.width], &DType::Bf16)?;
    let job = Combine { slots, rows: call.dense(&rows)?, weights, out };
    // SAFETY: `slots` was checked against the inputs, and gave the output its shape.
    unsafe { call.lower.run(&Job::Combine(job)) }?;
    Ok(result)
}

/// Returns the gradient of the routing weights, `[T, top_k]`. `dots` comes from `_gather_differentiate`, and
/// `gradient` is the gradient of the layer's output.
#[pyfunction]
pub fn _sum_dots<'py>(
    dots: Object<'py>,
    positions: Object<'py>,
    offsets: Object<'py>,
    bias: Option<Object<'py>>,
    gradient: Object<'py>,
) -> PyResult<Object<'py>> {
    let (dots, gradient) = (Input::new("dots", dots)?, Input::new("gradient", gradient)?);
    let (mut call, slots) = routed("_sum_dots", [positions, offsets], bias, (&dots, DType::F32), &gradient)?;
    gradient.view.check_like(DType::Bf16, &[slots.tokens, slots.width], &dots.view)?;
    let (result, out) = call.empty(&[slots.tokens, slots.top_k], &DType::F32)?;
    let job = SumDots {
        slots,
        dots: call.dense(&dots)?,
        dots_per_row: dots.view.shape[1],
        gradient: call.dense(&gradient)?,
        out,
    };
    // SAFETY: `slots` was checked against the inputs, and gave the output its shape.
    unsafe { call.lower.run(&Job::SumDots(job)) }?;
    Ok(result)
}

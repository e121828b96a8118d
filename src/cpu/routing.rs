//! Sorts the slots by expert, and sums their rows back into tokens. A slot is one of a token's `top_k`
//! choices.

use half::bf16;
use rayon::prelude::*;

use crate::error::{Error, Result};
use crate::format::float::Value;
use crate::problem::{NO_POSITION, Slots, SortShape};

/// Checks an expert id. Returns `None` for -1 and for `experts`, which both mean that a slot has no expert.
fn expert_of(name: &'static str, id: i64, index: usize, experts: usize) -> Result<Option<usize>> {
    if !(-1..=experts as i64).contains(&id) {
        let wanted = format!("hold ids below the {experts} experts, or -1 or {experts} for none");
        return Err(Error::argument(name, wanted, format!("{id} at index {index}")));
    }
    Ok(usize::try_from(id).ok().filter(|&expert| expert < experts))
}

/// Fills `slots`, and returns where each expert's rows end, padding included.
pub fn sort(shape: SortShape, ids: impl Iterator<Item = i64>, slots: &mut [i32]) -> Result<Vec<usize>> {
    let mut of_experts = vec![Vec::new(); shape.experts];
    for (slot, id) in ids.enumerate() {
        if let Some(expert) = expert_of("topk_ids", id, slot, shape.experts)? {
            of_experts[expert].push(slot as i32);
        }
    }
    slots.fill(-1);
    let mut end = 0;
    let place = |group: &Vec<i32>| {
        slots[end..end + group.len()].copy_from_slice(group);
        end += group.len().next_multiple_of(shape.alignment.rows);
        end
    };
    Ok(of_experts.iter().map(place).collect())
}

/// Inverts a sort: recovers each slot's expert from the sorted `slots` and the expert of each block of rows.
pub fn unsort(
    shape: SortShape,
    slots: &[i32],
    block_experts: &[i32],
    used_rows: i32,
    ids: &mut [i32],
) -> Result<()> {
    let used = usize::try_from(used_rows).ok().and_then(|rows| slots.get(..rows)).ok_or_else(|| {
        Error::argument(
            "num_tokens_post_padded",
            format!("be from 0 to {}, the length of sorted_token_ids", slots.len()),
            used_rows,
        )
    })?;
    ids.fill(-1);
    let count = ids.len();
    for (row, &slot) in used.iter().enumerate().filter(|&(_, &slot)| slot != -1 && slot as usize != count) {
        let wrong = || {
            Error::argument(
                "sorted_token_ids",
                format!("list each of the {count} slots at most once, and pad with -1"),
                format!("{slot} at index {row}"),
            )
        };
        let (id, block) = (ids.get_mut(slot as usize).ok_or_else(wrong)?, row / shape.alignment.block_rows);
        if let Some(expert) = expert_of("expert_ids", block_experts[block].into(), block, shape.experts)?
            && std::mem::replace(id, expert as i32) != -1
        {
            return Err(wrong());
        }
    }
    Ok(())
}

/// The tensors of a [`Slots`]. `bias` is empty if there is none.
pub struct Routed<'a> {
    pub shape: Slots,
    pub positions: &'a [i32],
    pub offsets: &'a [i32],
    pub bias: &'a [bf16],
}

impl Routed<'_> {
    /// Returns a slot's row and its expert's bias. If the slot has no row, the error is the term that the
    /// slot adds to a sum: zero if it has no expert, and NaN if its position is invalid.
    fn locate(&self, slot: usize) -> std::result::Result<(usize, &[bf16]), f32> {
        let position = self.positions[slot];
        let row = usize::try_from(position).ok().filter(|&row| row < self.shape.rows);
        let row = row.ok_or(if position == NO_POSITION { 0. } else { f32::NAN })?;
        let group = self.offsets.partition_point(|&end| end <= position).min(self.shape.groups - 1);
        Ok((row, self.bias.chunks(self.shape.width).nth(group).unwrap_or_default()))
    }

    /// Sums each token's rows, with their biases, times their routing weights. Empty `weights` count as all
    /// ones.
    pub fn combine(&self, rows: &[bf16], weights: &[f32], out: &mut [bf16]) {
        let Slots { width, top_k, .. } = self.shape;
        let or_zero = |values: &[bf16], index: usize| values.get(index).map_or(0., |value| value.widen());
        out.par_chunks_mut(width).enumerate().for_each(|(token, out)| {
            let mut sums = vec![0f32; width];
            for slot in token * top_k..(token + 1) * top_k {
                let weight = weights.get(slot).copied().unwrap_or(1.);
                match self.locate(slot) {
                    Ok((row, bias)) => {
                        for (column, (sum, value)) in sums.iter_mut().zip(&rows[row * width..]).enumerate() {
                            *sum += (value.widen() + or_zero(bias, column)) * weight;
                        }
                    }
                    Err(term) => sums.iter_mut().for_each(|sum| *sum += term),
                }
            }
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = bf16::narrow(sum));
        });
    }

    pub fn sum_dots(&self, dots: &[f32], dots_per_row: usize, gradient: &[bf16], out: &mut [f32]) {
        out.par_iter_mut().enumerate().for_each(|(slot, out)| {
            let grad_token = &gradient[slot / self.shape.top_k * self.shape.width..];
            *out = self.locate(slot).map_or_else(
                |term| term,
                |(row, bias)| {
                    let by_bias =
                        bias.iter().zip(grad_token).map(|(bias, value)| bias.widen() * value.widen());
                    dots[row * dots_per_row..][..dots_per_row].iter().copied().chain(by_bias).sum()
                },
            );
        });
    }
}

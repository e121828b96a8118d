//! Adds LoRA's low-rank product to a GEMM's stored result.

use half::bf16;
use rayon::prelude::*;

use super::{groups, multiply_into, slice, slice_mut};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::problem::{Adapters, Address, Gemm, LowRank, Operand, Product, Rows};

/// # Safety
/// As for [`super::run`].
pub unsafe fn add(gemm: &Gemm) -> Result<()> {
    let Some(LowRank { inner, outer, rank, adapters }) = gemm.low_rank else { return Ok(()) };
    let (mut shape, count) = (gemm.shape, adapters.map_or(1, |adapters| adapters.count));
    (shape.a, shape.b, shape.product) = (Format::Bf16, Format::Bf16, Product::Forward { k: rank / count });
    let mut product = vec![bf16::ZERO; shape.rows * shape.columns];
    // SAFETY: `LowRank` documents these sizes for its operands. One adapter's slices of the operands match
    // `shape`, whose result has the same size as `product` and as the GEMM's output.
    unsafe {
        let taken = adapters.map_or_else(|| Ok(vec![0; shape.rows]), |adapters| of_rows(gemm, adapters))?;
        let out = slice_mut::<bf16>(gemm.out, &[product.len()]);
        for adapter in (0..count).filter(|&adapter| taken.contains(&(adapter as i64))) {
            let parts = [(inner, shape.rows), (outer, shape.groups * shape.columns)].map(|(whole, rows)| {
                let pieces = slice::<bf16>(whole, &[rows, rank]).chunks(rank / count);
                pieces.skip(adapter).step_by(count).flatten().copied().collect::<Vec<_>>()
            });
            let operands =
                parts.each_ref().map(|part| Operand::bf16(Address(part.as_ptr().expose_provenance())));
            multiply_into(&Gemm::new(shape, gemm.offsets, operands), &mut product)?;
            let rows = out.par_chunks_mut(shape.columns).zip(product.par_chunks(shape.columns)).zip(&taken);
            rows.filter(|&(_, &id)| id == adapter as i64).for_each(|((out, product), _)| {
                out.iter_mut().zip(product).for_each(|(out, product)| *out += product)
            });
        }
    }
    Ok(())
}

/// Returns the adapter id of each row that belongs to a group.
unsafe fn of_rows(gemm: &Gemm, Adapters { count, ids, token_count, tokens }: Adapters) -> Result<Vec<i64>> {
    // SAFETY: `Adapters` gives these sizes, and the sort wrote a token for each row that has a group.
    let (ids, tokens) = unsafe {
        let groups =
            groups(Rows::Grouped { groups: gemm.shape.groups, rows: gemm.shape.rows }, gemm.offsets)?;
        let live = groups.last().map_or(0, |group| group.rows.end);
        let ids: Vec<i64> = match ids.wide {
            true => slice(ids.address, &[token_count]).to_vec(),
            false => slice::<i32>(ids.address, &[token_count]).iter().map(|&id| id.into()).collect(),
        };
        (ids, slice::<i32>(tokens, &[live]))
    };
    match ids.iter().find(|id| !(-1..count as i64).contains(id)) {
        Some(id) => Err(Error::argument(
            "adapter_ids",
            format!("hold ids below the {count} adapters, or -1 for none"),
            id,
        )),
        None => Ok(tokens.iter().map(|&token| ids[token as usize]).collect()),
    }
}

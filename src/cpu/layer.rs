//! Runs the MoE layer's jobs other than GEMMs: the sort, the gather, the epilogues and the combine. Each
//! function has the same safety requirements as [`super::run`].

use half::bf16;
use rayon::prelude::*;

use super::activation::{Hidden, Upstream};
use super::groups::Group;
use super::routing::{self, Routed};
use super::{groups, nvfp4, packed, packed_mut, slice, slice_mut};
use crate::error::Result;
use crate::format::scale_layout;
use crate::problem::{
    Address, Bounded, Combine, DOT_VALUES, Epilogue, Gather, GatherRows, Layout, NO_POSITION, Operand, Rows,
    Slots, Sort, SumDots,
};

pub unsafe fn sort(job: &Sort) -> Result<()> {
    let shape = job.shape;
    // SAFETY: `shape` gives every size. The ids are the only input, and the other tensors are outputs.
    unsafe {
        let slots = slice_mut::<i32>(job.slots, &[shape.rows]);
        let ends = match shape.wide_ids {
            true => routing::sort(shape, slice::<i64>(job.ids, &[shape.slots()]).iter().copied(), slots)?,
            false => routing::sort(
                shape,
                slice::<i32>(job.ids, &[shape.slots()]).iter().map(|&id| id.into()),
                slots,
            )?,
        };
        let write = |address, count, entry: &dyn Fn(usize) -> i32| {
            slice_mut::<i32>(address, &[count])
                .iter_mut()
                .enumerate()
                .for_each(|(index, out)| *out = entry(index));
        };
        write(job.offsets, shape.experts, &|expert| ends[expert] as i32);
        write(job.used_rows, 1, &|_| ends[shape.experts - 1] as i32);
        write(job.tokens, shape.rows, &|row| slots[row].div_euclid(shape.top_k as i32));
        write(job.block_experts, shape.blocks(), &|block| {
            ends.partition_point(|&end| end <= block * shape.alignment.block_rows).min(shape.experts - 1)
                as i32
        });
        let positions = slice_mut::<i32>(job.positions, &[shape.slots()]);
        positions.fill(NO_POSITION);
        for (row, &slot) in slots.iter().enumerate() {
            if let Some(position) = positions.get_mut(slot as usize) {
                *position = row as i32;
            }
        }
    }
    Ok(())
}

pub unsafe fn unsort(job: &Sort) -> Result<()> {
    let shape = job.shape;
    // SAFETY: `shape` gives every size, and the ids are the only output.
    unsafe {
        let (slots, block_experts) =
            (slice(job.slots, &[shape.rows]), slice(job.block_experts, &[shape.blocks()]));
        routing::unsort(
            shape,
            slots,
            block_experts,
            slice(job.used_rows, &[1])[0],
            slice_mut(job.ids, &[shape.slots()]),
        )
    }
}

pub unsafe fn gather_rows(job: &GatherRows, gather: Gather) -> Result<()> {
    let (layout, row_bytes, source_rows) = (job.layout, job.layout.row_bytes(), gather.rows);
    // SAFETY: the job gives every size, and the target is the only output.
    unsafe {
        let (groups, sources) =
            (groups(layout.rows, job.offsets)?, slice::<u32>(gather.sources, &[layout.rows.total()]));
        let (data, source_of) = (slice::<u8>(job.source.data, &[source_rows, row_bytes]), |row: usize| {
            (sources[row] as usize).min(source_rows - 1)
        });
        let copy_data =
            |row, out: &mut [u8]| out.copy_from_slice(&data[source_of(row) * row_bytes..][..row_bytes]);
        if !layout.format.is_block_scaled() {
            let target = slice_mut::<u8>(job.target.data, &[layout.rows.total(), layout.row_bytes()]);
            target.par_chunks_mut(row_bytes).enumerate().for_each(|(row, out)| copy_data(row, out));
            return Ok(());
        }
        let source =
            packed(Layout { rows: Rows::Grouped { groups: 1, rows: source_rows }, ..layout }, &job.source);
        let (target, blocks) = (packed_mut(layout, &job.target), layout.row_blocks());
        target
            .global_scales
            .iter_mut()
            .enumerate()
            .for_each(|(row, out)| *out = source.global_scales[source_of(row)]);
        target.fill_bands(&groups, |band| {
            for (band_row, (row, out)) in band.rows.zip(band.codes.chunks_mut(row_bytes)).enumerate() {
                copy_data(row, out);
                for block in 0..blocks {
                    band.scales[scale_layout::offset(band_row, block, blocks)] =
                        source.block_scales[scale_layout::offset(source_of(row), block, blocks)];
                }
            }
        });
    }
    Ok(())
}

pub unsafe fn epilogue(
    epilogue: &Epilogue,
    groups: usize,
    rows: usize,
    offsets: Address,
    result: Address,
) -> Result<()> {
    let (width, hidden_width) = (epilogue.width, epilogue.width * epilogue.activation.inputs());
    // SAFETY: each slice has the shape that `PkEpilogue` in csrc/abi/epilogue.h documents for its tensor.
    unsafe {
        let hidden = Hidden {
            activation: epilogue.activation,
            width,
            groups: &Group::from_offsets(slice(offsets, &[groups]), rows)?,
            values: slice(
                epilogue.backward.map_or(result, |backward| backward.hidden),
                &[rows, hidden_width],
            ),
            bias: slice(epilogue.bias, &[groups, hidden_width]),
        };
        if let Some(Bounded { layout, bounds, per_row, block_scales, global_scales }) = epilogue.bounded {
            let mut values = vec![bf16::ZERO; rows * width];
            hidden.activate(&mut values);
            let out = Operand { data: epilogue.out, block_scales, global_scales, ..Operand::default() };
            let bounds = slice(bounds, &[if per_row { rows } else { 1 }]);
            nvfp4::quantize_bounded(hidden.groups, &values, bounds, packed_mut(layout, &out));
            return Ok(());
        }
        let out = slice_mut(epilogue.out, &[rows, width]);
        let Some(backward) = epilogue.backward else {
            hidden.activate(out);
            return Ok(());
        };
        let upstream = Upstream {
            gradient: slice(result, &[rows, width]),
            used: slice(backward.used, &[rows, width]),
            row_weights: slice(backward.row_weights, &[rows]),
        };
        let dots = slice_mut(backward.dots, &[rows, width.div_ceil(DOT_VALUES)]);
        hidden.differentiate(&upstream, out, slice_mut(backward.grad_hidden, &[rows, hidden_width]), dots);
    }
    Ok(())
}

unsafe fn routed<'a>(shape: Slots) -> Routed<'a> {
    // SAFETY: `shape` holds both the addresses and the sizes of these tensors.
    unsafe {
        Routed {
            shape,
            positions: slice(shape.positions, &[shape.tokens, shape.top_k]),
            offsets: slice(shape.offsets, &[shape.groups]),
            bias: slice(shape.bias, &[shape.groups, shape.width]),
        }
    }
}

pub unsafe fn combine(job: &Combine) {
    let Slots { tokens, top_k, rows, width, .. } = job.slots;
    // SAFETY: `job.slots` gives every size.
    unsafe {
        let (rows, weights) = (slice(job.rows, &[rows, width]), slice(job.weights, &[tokens, top_k]));
        routed(job.slots).combine(rows, weights, slice_mut(job.out, &[tokens, width]));
    }
}

pub unsafe fn sum_dots(job: &SumDots) {
    let Slots { tokens, top_k, rows, width, .. } = job.slots;
    // SAFETY: the job gives every size.
    unsafe {
        let (dots, gradient) =
            (slice(job.dots, &[rows, job.dots_per_row]), slice(job.gradient, &[tokens, width]));
        routed(job.slots).sum_dots(dots, job.dots_per_row, gradient, slice_mut(job.out, &[tokens, top_k]));
    }
}

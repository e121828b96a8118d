//! Quantizes whole operands to MXFP8 on the CPU.

use std::ops::Range;

use half::bf16;
use rayon::prelude::*;

use super::groups::Group;
use super::packed::{Band, PackedMut};
use crate::format::float::Value;
use crate::format::mxfp8::{BLOCK, Rebase, Recipe, SLAB_ROWS, SPAN, quantize_block, rebase_span};
use crate::format::scale_layout::{self, TILE_BLOCKS};
use crate::format::{e4m3, e8m0};
use crate::problem::{Layout, Rows};

/// Quantizes to MXFP8 with plain row-major scales instead of scale tiles.
pub fn quantize_rows<T: Value>(values: &[T], codes: &mut [u8], scales: &mut [u8]) {
    (values.as_chunks::<BLOCK>().0, codes.as_chunks_mut::<BLOCK>().0, scales)
        .into_par_iter()
        .for_each(|(values, codes, scale)| (*scale, *codes) = quantize_block(&values.map(T::widen), false));
}

pub fn dequantize_rows<T: Value>(values: &mut [T], codes: &[u8], scales: &[u8]) {
    (values.as_chunks_mut::<BLOCK>().0, codes.as_chunks::<BLOCK>().0, scales).into_par_iter().for_each(
        |(values, codes, &scale)| {
            *values = codes.map(|code| T::narrow(e4m3::decode(code) * e8m0::decode(scale)))
        },
    );
}

pub fn quantize_along_rows(groups: &[Group], values: &[bf16], recipe: Recipe, out: PackedMut) {
    let layout = out.layout;
    out.fill_bands(groups, |mut band| {
        for (band_row, row) in band.rows.clone().enumerate() {
            for (span, values) in values[row * layout.width..][..layout.width].chunks(SPAN).enumerate() {
                write_span(&mut band, layout, [band_row, span * SPAN], values.iter(), recipe);
            }
        }
        // Only weights are rebased in slabs here, because a token's codes must not depend on the other
        // tokens.
        rebase(
            &mut band,
            layout,
            0..layout.width,
            recipe.rebase,
            matches!(layout.rows, Rows::Experts { .. }),
        );
    });
}

/// Quantizes with the blocks along the columns, and stores the result transposed. `source` is the layout of
/// `values`, and `out` has the transposed layout.
pub fn quantize_along_columns(
    source: Layout,
    groups: &[Group],
    values: &[bf16],
    recipe: Recipe,
    out: PackedMut,
) {
    let (layout, width) = (out.layout, source.width);
    let is_grouped = matches!(source.rows, Rows::Grouped { .. });
    out.fill_bands(&Group::equal(layout.rows.stack().0, width), |mut band| {
        // For activations, a row of the result runs through all groups. For weights, it belongs to one
        // expert.
        for group in if is_grouped { groups } else { &groups[band.group.index..][..1] } {
            let start = if is_grouped { group.first_scale_row } else { 0 };
            for (span, rows) in
                values[group.rows.start * width..group.rows.end * width].chunks(SPAN * width).enumerate()
            {
                for (band_row, row) in band.rows.clone().enumerate() {
                    let column = rows[row % width..].iter().step_by(width);
                    write_span(&mut band, layout, [band_row, start + span * SPAN], column, recipe);
                }
            }
            rebase(&mut band, layout, start..start + group.rows.len(), recipe.rebase, true);
        }
    });
}

fn write_span<'a>(
    band: &mut Band,
    layout: Layout,
    [band_row, first]: [usize; 2],
    values: impl ExactSizeIterator<Item = &'a bf16>,
    recipe: Recipe,
) {
    let blocks = values.len().div_ceil(BLOCK);
    let mut padded = [[0.; BLOCK]; TILE_BLOCKS];
    padded.as_flattened_mut().iter_mut().zip(values).for_each(|(wide, value)| *wide = value.widen());
    let (scales, codes) = span_of(band, layout, [band_row, first], blocks);
    for ((values, scale), codes) in padded.iter().zip(scales).zip(codes) {
        (*scale, *codes) = quantize_block(values, recipe.inf_is_nan);
    }
}

/// Rebases the spans that lie in the range of columns `values`, in each row of the band.
fn rebase(band: &mut Band, layout: Layout, values: Range<usize>, rebase: Rebase, in_slabs: bool) {
    let rows = band.rows.len();
    for (slab, first) in (0..rows)
        .step_by(SLAB_ROWS)
        .flat_map(|slab| values.clone().step_by(SPAN).map(move |first| (slab, first)))
    {
        let (slab_rows, blocks) =
            (slab..rows.min(slab + SLAB_ROWS), (values.end - first).min(SPAN).div_ceil(BLOCK));
        let tops = slab_rows.clone().filter_map(|row| {
            span_of(band, layout, [row, first], blocks)
                .0
                .iter()
                .copied()
                .filter(|&scale| scale != e8m0::NAN)
                .max()
        });
        let top = tops.max().filter(|_| in_slabs);
        for row in slab_rows {
            let (scales, codes) = span_of(band, layout, [row, first], blocks);
            rebase_span(rebase, top, scales, codes);
        }
    }
}

/// Returns the scales and the codes of `blocks` blocks, starting at column `first` of a row of the band.
fn span_of<'a>(
    band: &'a mut Band,
    layout: Layout,
    [band_row, first]: [usize; 2],
    blocks: usize,
) -> (&'a mut [u8], &'a mut [[u8; BLOCK]]) {
    let scales = &mut band.scales[scale_layout::offset(band_row, first / BLOCK, layout.row_blocks())..];
    let codes = band.codes[band_row * layout.row_bytes() + first..].as_chunks_mut().0;
    (&mut scales[..blocks], &mut codes[..blocks])
}

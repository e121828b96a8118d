//! The NVFP4 quantizers.

use half::bf16;
use rayon::prelude::*;

use super::groups::Group;
use super::packed::{Band, PackedMut};
use crate::format::nvfp4::{BLOCK, BLOCK_BYTES, Maximum, Quantizer, Recipe, Role};
use crate::format::scale_layout;
use crate::problem::Rows;

pub fn quantize(groups: &[Group], values: &[bf16], recipe: Recipe, out: PackedMut) {
    let (width, blocks) = (out.layout.width, out.layout.row_blocks());
    let per_row = matches!(out.layout.rows, Rows::Grouped { .. });
    let row_maxima =
        |first: usize, end: usize| values[first * width..end * width].par_chunks(width).map(Maximum::of);
    let quantizers: Vec<_> = if per_row {
        let live_rows = groups.last().map_or(0, |group| group.rows.end);
        row_maxima(0, live_rows).map(|maximum| Quantizer::new(recipe, Role::Activations, maximum)).collect()
    } else {
        let maximum = |group: &Group| {
            row_maxima(group.rows.start, group.rows.end).reduce(Maximum::default, Maximum::merge)
        };
        groups.par_iter().map(|group| Quantizer::new(recipe, Role::Weights, maximum(group))).collect()
    };
    out.global_scales.fill(0.);
    for (scale, quantizer) in out.global_scales.iter_mut().zip(&quantizers) {
        *scale = quantizer.global_scale;
    }

    out.fill_bands(groups, |Band { group, rows, codes, scales }| {
        for (line, (row, codes)) in rows.zip(codes.chunks_mut(width / 2)).enumerate() {
            let quantizer = &quantizers[if per_row { row } else { group.index }];
            let values = values[row * width..][..width].as_chunks::<BLOCK>().0;
            for (block, codes) in codes.as_chunks_mut::<BLOCK_BYTES>().0.iter_mut().enumerate() {
                (scales[scale_layout::offset(line, block, blocks)], *codes) =
                    quantizer.quantize(&values[block]);
            }
        }
    });
}

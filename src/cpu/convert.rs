//! Quantizing and dequantizing.

use half::bf16;
use rayon::prelude::*;

use super::groups::{Group, Nvfp4};
use crate::format::nvfp4::{BLOCK, BLOCK_BYTES, Maximum, Quantizer, Recipe, Role, narrow};
use crate::format::scale_layout::{self, TILE_ROWS};
use crate::problem::Layout;

pub struct Nvfp4Mut<'a> {
    pub codes: &'a mut [u8],
    pub block_scales: &'a mut [u8],
    pub global_scales: &'a mut [f32],
}

pub fn quantize(layout: Layout, groups: &[Group], values: &[bf16], recipe: Recipe, out: Nvfp4Mut) {
    let width = layout.width();
    let rows_of = |group: &Group| &values[group.rows.start * width..group.rows.end * width];
    let (quantizers, per_row): (Vec<_>, _) = match layout {
        Layout::Activations { .. } => {
            let live = &values[..groups.last().map_or(0, |group| group.rows.end) * width];
            let quantizer = |row| Quantizer::new(recipe, Role::Activations, Maximum::of(row));
            (live.par_chunks(width).map(quantizer).collect(), true)
        }
        Layout::Weights { .. } => {
            let maximum = |group| {
                rows_of(group).par_chunks(width).map(Maximum::of).reduce(Maximum::default, Maximum::merge)
            };
            (
                groups
                    .par_iter()
                    .map(|group| Quantizer::new(recipe, Role::Weights, maximum(group)))
                    .collect(),
                false,
            )
        }
    };
    out.global_scales.fill(0.);
    out.global_scales
        .iter_mut()
        .zip(&quantizers)
        .for_each(|(scale, quantizer)| *scale = quantizer.global_scale);

    // One task for each row of scale tiles, whose bytes interleave its rows.
    let mut codes = out.codes;
    let mut tasks = Vec::new();
    for group in groups {
        for first in group.rows.clone().step_by(TILE_ROWS) {
            let rows = first..group.rows.end.min(first + TILE_ROWS);
            let (own, rest) = codes.split_at_mut(rows.len() * width / 2);
            tasks.push((group.index, rows, own));
            codes = rest;
        }
    }
    codes.fill(0);
    out.block_scales.fill(0);
    let blocks = width / BLOCK;
    let scale_tiles = out.block_scales.par_chunks_mut(TILE_ROWS * scale_layout::padded_blocks(blocks));
    tasks.into_par_iter().zip(scale_tiles).for_each(|((group, rows, codes), scales)| {
        for (tile_row, (row, codes)) in rows.zip(codes.chunks_mut(width / 2)).enumerate() {
            let quantizer = &quantizers[if per_row { row } else { group }];
            let values = values[row * width..][..width].as_chunks::<BLOCK>().0;
            for (block, codes) in codes.as_chunks_mut::<BLOCK_BYTES>().0.iter_mut().enumerate() {
                (scales[scale_layout::offset(tile_row, block, blocks)], *codes) =
                    quantizer.quantize(&values[block]);
            }
        }
    });
}

pub fn dequantize(tensor: &Nvfp4, groups: &[Group], out: &mut [bf16]) {
    out.par_chunks_mut(tensor.width).enumerate().for_each(|(row, out)| {
        let Some(group) = groups.get(groups.partition_point(|group| group.rows.end <= row)) else {
            return out.fill(bf16::ZERO);
        };
        let global_scale = tensor.global_scale(group, row);
        for (block, out) in out.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
            *out = tensor.block(group, row, block, global_scale).map(narrow);
        }
    });
}

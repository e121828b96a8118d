//! Quantizes whole operands to NVFP4 on the CPU.

use half::bf16;
use rayon::prelude::*;

use super::groups::Group;
use super::packed::{Band, PackedMut};
use crate::format::nvfp4::{Arithmetic, BLOCK, BLOCK_BYTES, Maximum, Quantizer, Recipe, Role, Scales};
use crate::format::{Format, e4m3, scale_layout, shuffled};
use crate::problem::Rows;

pub fn quantize(groups: &[Group], values: &[bf16], recipe: Recipe, out: PackedMut) {
    let width = out.layout.width;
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
    fill(groups, values, &quantizers, out, Quantizer::quantize);
}

/// Quantizes activations with a given bound in place of each row's amax, as csrc/moe/bounded.cuh does.
/// `bounds` has one value for each row, or one for all rows.
pub fn quantize_bounded(groups: &[Group], values: &[bf16], bounds: &[bf16], out: PackedMut) {
    let recipe = Recipe { arithmetic: Arithmetic::FlashInfer, scales: Scales::Plain, inf_is_nan: true };
    let quantizer = |&bound: &bf16| Quantizer::new(recipe, Role::Activations, Maximum::of(&[bound]));
    let quantizers: Vec<_> = bounds.iter().cycle().take(out.layout.rows.total()).map(quantizer).collect();
    fill(groups, values, &quantizers, out, |quantizer, block| {
        match block.iter().all(|value| value.is_finite()) {
            true => quantizer.quantize(block),
            false => (e4m3::NAN, [0; BLOCK_BYTES]),
        }
    });
}

/// Converts codes between the standard and the shuffled layout. `format` is the format of `source`.
pub fn shuffle(source: &[u8], target: &mut [u8], format: Format) {
    let convert = if format == Format::ShuffledNvfp4 { shuffled::unshuffle } else { shuffled::shuffle };
    target
        .as_chunks_mut()
        .0
        .par_iter_mut()
        .zip(source.as_chunks().0)
        .for_each(|(out, run)| *out = convert(run));
}

/// Writes all of `out`. `quantizers` has one entry for each row of activations that belongs to a group, or
/// one for each expert of weights.
fn fill(
    groups: &[Group],
    values: &[bf16],
    quantizers: &[Quantizer],
    out: PackedMut,
    quantize: impl Fn(&Quantizer, &[bf16; BLOCK]) -> (u8, [u8; BLOCK_BYTES]) + Sync,
) {
    let shuffles = out.layout.format == Format::ShuffledNvfp4;
    let (width, blocks) = (out.layout.width, out.layout.row_blocks());
    let per_row = matches!(out.layout.rows, Rows::Grouped { .. });
    out.global_scales.fill(0.);
    for (scale, quantizer) in out.global_scales.iter_mut().zip(quantizers) {
        *scale = quantizer.global_scale;
    }

    out.fill_bands(groups, |Band { group, rows, codes, scales }| {
        for (band_row, (row, codes)) in rows.zip(codes.chunks_mut(width / 2)).enumerate() {
            let quantizer = &quantizers[if per_row { row } else { group.index }];
            let values = values[row * width..][..width].as_chunks::<BLOCK>().0;
            for (block, codes) in codes.as_chunks_mut::<BLOCK_BYTES>().0.iter_mut().enumerate() {
                (scales[scale_layout::offset(band_row, block, blocks)], *codes) =
                    quantize(quantizer, &values[block]);
            }
            if shuffles {
                codes.as_chunks_mut().0.iter_mut().for_each(|run| *run = shuffled::shuffle(run));
            }
        }
    });
}

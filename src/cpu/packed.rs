//! Reads and writes quantized operands: their codes, their block scales and their global scales.

use std::ops::Range;

use half::bf16;
use rayon::prelude::*;

use super::groups::Group;
use crate::format::float::Value;
use crate::format::scale_layout::{self, TILE_BLOCKS, TILE_BYTES, TILE_ROWS};
use crate::format::{Format, RUN};
use crate::problem::Layout;

pub struct Packed<'a> {
    pub layout: Layout,
    pub codes: &'a [u8],
    pub block_scales: &'a [u8],
    pub global_scales: &'a [f32],
    pub per_row_global_scales: bool,
}

impl Packed<'_> {
    /// Returns a row's global scale, or 1 if the format has none. `row` counts from the start of the tensor,
    /// and must belong to `group`.
    pub fn global_scale(&self, group: &Group, row: usize) -> f32 {
        let index = if self.per_row_global_scales { row } else { group.index };
        if self.layout.format.codec().has_global_scales { self.global_scales[index] } else { 1. }
    }

    /// Returns the bits of a block's scale.
    pub fn scale(&self, scale_row: usize, block: usize) -> u32 {
        self.scale_from(self.layout.scale_offset(scale_row, 0), block)
    }

    #[inline]
    fn scale_from(&self, first_scale: usize, block: usize) -> u32 {
        if matches!(self.layout.format, Format::Fp8Block | Format::InterleavedFp8) {
            return u32::from_ne_bytes(
                self.block_scales[first_scale + block * TILE_BYTES..].as_chunks().0[0],
            );
        }
        self.block_scales[first_scale + block / TILE_BLOCKS * TILE_BYTES + block % TILE_BLOCKS].into()
    }

    /// Yields `code * (block scale * factor)` for a row's values from column `first` on, [`RUN`] values at a
    /// time.
    #[inline]
    pub fn runs(
        &self,
        group: &Group,
        row: usize,
        first: usize,
        factor: f32,
    ) -> impl Iterator<Item = [f32; RUN]> {
        let (format, blocks) = (self.layout.format, self.layout.row_blocks());
        let scale_row = group.first_scale_row + row - group.rows.start;
        let decode = format.codec().decode;
        let log2_block_runs = format.block().map(|block| (block / RUN).ilog2());
        let first_scale = scale_layout::offset(scale_row, 0, blocks);
        let scale = move |block| self.scale_from(first_scale, block);
        let codes = &self.codes[row * self.layout.row_bytes()..];
        (first / RUN..self.layout.padded_width() / RUN).map(move |run| {
            decode(codes, run, log2_block_runs.map_or(0, |shift| scale(run >> shift)), factor)
        })
    }

    pub fn dequantize(&self, groups: &[Group], out: &mut [bf16]) {
        out.par_chunks_mut(self.layout.width).enumerate().for_each(|(row, out)| {
            let Some(group) = groups.get(groups.partition_point(|group| group.rows.end <= row)) else {
                return out.fill(bf16::ZERO);
            };
            let runs = self.runs(group, row, 0, self.global_scale(group, row));
            out.as_chunks_mut::<RUN>()
                .0
                .iter_mut()
                .zip(runs)
                .for_each(|(out, run)| *out = run.map(bf16::narrow));
        });
    }
}

pub struct PackedMut<'a> {
    pub layout: Layout,
    pub codes: &'a mut [u8],
    pub block_scales: &'a mut [u8],
    pub global_scales: &'a mut [f32],
}

/// Up to 128 rows of one group, whose scales form one row of scale tiles. The scales of these rows are
/// interleaved in memory, so a band is the unit of work for one thread.
pub struct Band<'a> {
    pub group: &'a Group,
    pub rows: Range<usize>,
    pub codes: &'a mut [u8],
    pub scales: &'a mut [u8],
}

impl PackedMut<'_> {
    /// Zeroes every band and passes it to `fill`, in parallel. Codes and scales that lie in no band are
    /// zeroed too.
    pub fn fill_bands(self, groups: &[Group], fill: impl Fn(Band) + Sync) {
        let (mut codes, mut scales) = (self.codes, self.block_scales);
        let scale_bytes = TILE_ROWS * scale_layout::padded_blocks(self.layout.row_blocks());
        let mut bands = Vec::new();
        for group in groups {
            for first in group.rows.clone().step_by(TILE_ROWS) {
                let rows = first..group.rows.end.min(first + TILE_ROWS);
                let (band_codes, band_scales);
                (band_codes, codes) = codes.split_at_mut(rows.len() * self.layout.row_bytes());
                (band_scales, scales) = scales.split_at_mut(scale_bytes);
                bands.push(Band { group, rows, codes: band_codes, scales: band_scales });
            }
        }
        codes.fill(0);
        scales.fill(0);
        bands.into_par_iter().for_each(|band| {
            band.codes.fill(0);
            band.scales.fill(0);
            fill(band);
        });
    }
}

//! Quantizes whole weights to MXFP4 on the CPU.

use half::bf16;

use super::groups::Group;
use super::packed::{Band, PackedMut};
use crate::format::float::Value;
use crate::format::mxfp4::{BLOCK, BLOCK_BYTES, quantize_block};

pub fn quantize(groups: &[Group], values: &[bf16], out: PackedMut) {
    let layout = out.layout;
    out.fill_bands(groups, |Band { rows, codes, scales, .. }| {
        for (band_row, (row, codes)) in rows.zip(codes.chunks_mut(layout.row_bytes())).enumerate() {
            let values = values[row * layout.width..][..layout.width].as_chunks::<BLOCK>().0;
            for (block, codes) in codes.as_chunks_mut::<BLOCK_BYTES>().0.iter_mut().enumerate() {
                (scales[layout.scale_offset(band_row, block)], *codes) =
                    quantize_block(&values[block].map(bf16::widen));
            }
        }
    });
}

//! Quantizes and rebases MXFP8. csrc/quantize/mxfp8_operands.cu does the same on a GPU, and
//! csrc/common/mxfp8.cuh explains spans, slabs and rebasing.

use super::scale_layout::TILE_BLOCKS;
use super::{BlockScales, Codec, DType, RUN, e4m3, e8m0};

pub const BLOCK: usize = 32;
/// A span is the four consecutive blocks of a row whose scales lie in one scale tile. This is its length.
pub const SPAN: usize = TILE_BLOCKS * BLOCK;

/// A slab is the spans at the same K in this many consecutive rows of a GEMM's B.
pub const SLAB_ROWS: usize = 32;
const SLAB_REACH: u8 = 6;
const MOST_EXACT_HALVINGS: u8 = 15;

pub static CODEC: Codec = Codec {
    bits: 8,
    packing: 1,
    dtypes: &[DType::E4m3, DType::U8],
    block_scales: Some(BlockScales { block: BLOCK, dtype: DType::E8m0, bytes: 1 }),
    has_global_scales: false,
    decode: |row, run, scale, factor| {
        let combined = e8m0::decode(scale as u8) * factor;
        row.as_chunks::<RUN>().0[run].map(|code| e4m3::decode(code) * combined)
    },
};

/// Says which spans are rebased. To rebase a span is to give all its blocks the largest of their scales, and
/// to halve their codes as often as that requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rebase {
    Never,
    /// Rebases only where no value changes.
    Lossless,
    Always,
}

#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub rebase: Rebase,
    /// Whether a block that holds Inf gets the NaN scale. Otherwise it gets the largest finite scale.
    pub inf_is_nan: bool,
}

/// Returns the block's scale byte and its codes.
#[inline]
pub fn quantize_block(values: &[f32; BLOCK], inf_is_nan: bool) -> (u8, [u8; BLOCK]) {
    // Magnitudes compare in the same order as their bits, with NaN above Inf.
    let largest = values.iter().map(|value| value.abs().to_bits() as i32).fold(0, i32::max);
    let (scale, factor) = match e8m0::for_largest(largest as u32) {
        scale if scale == e8m0::NAN || (inf_is_nan && scale == e8m0::LARGEST) => {
            return (e8m0::NAN, [e4m3::NAN; BLOCK]);
        }
        // Scale byte 0 gets the factor 1, so that the tiny values of its block all round to zero.
        0 => (0, 1.),
        scale => (scale, e8m0::decode(e8m0::LARGEST - scale)),
    };
    (scale, std::array::from_fn(|i| e4m3::encode(values[i] * factor)))
}

/// Rebases one span, which may have fewer than four blocks at the end of a row. If the span lies in a slab,
/// `slab_top` is the slab's largest scale, ignoring NaN. The span tries that scale first, and then its own
/// largest.
pub fn rebase_span(rebase: Rebase, slab_top: Option<u8>, scales: &mut [u8], codes: &mut [[u8; BLOCK]]) {
    let span_top = scales.iter().copied().max().unwrap_or(0);
    if rebase == Rebase::Never || span_top == e8m0::NAN {
        return;
    }
    let near = slab_top.filter(|&top| span_top == 0 || top - span_top <= SLAB_REACH);
    for (top, is_slabs) in near.map(|top| (top, true)).into_iter().chain([(span_top, false)]) {
        let mut lowered = [([0; BLOCK], false); TILE_BLOCKS];
        let lowered = &mut lowered[..scales.len()];
        for (lowered, (codes, &scale)) in lowered.iter_mut().zip(codes.iter().zip(&*scales)) {
            *lowered = halved(codes, top - scale);
        }
        let exact = lowered.iter().filter(|(_, is_exact)| *is_exact).count();
        if if is_slabs { exact > 0 } else { rebase == Rebase::Always || exact == scales.len() } {
            for (block, &(halved, is_exact)) in lowered.iter().enumerate() {
                if is_exact || rebase == Rebase::Always {
                    (scales[block], codes[block]) = (top, halved);
                }
            }
            return;
        }
    }
}

/// Divides the codes by 2^times and rounds them. Also returns whether that was lossless. As on a GPU, more
/// than `MOST_EXACT_HALVINGS` halvings count as a loss unless every code is zero.
fn halved(codes: &[u8; BLOCK], times: u8) -> ([u8; BLOCK], bool) {
    if times == 0 {
        return (*codes, true);
    }
    let factor = e8m0::decode(127 - times.min(e4m3::MOST_HALVINGS));
    let wanted = codes.map(|code| e4m3::decode(code) * factor);
    let lowered = wanted.map(e4m3::encode);
    let is_near = times <= MOST_EXACT_HALVINGS || wanted == [0.; BLOCK];
    (lowered, is_near && lowered.map(e4m3::decode) == wanted)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_blocks(second: f32, rebase: Rebase) -> ([u8; 2], f32) {
        let blocks = [448., second].map(|value| quantize_block(&[value; BLOCK], false));
        let (mut scales, mut codes) = (blocks.map(|block| block.0), blocks.map(|block| block.1));
        rebase_span(rebase, None, &mut scales, &mut codes);
        (scales, e4m3::decode(codes[1][0]) * e8m0::decode(scales[1]))
    }

    #[test]
    fn a_lossless_rebase_leaves_a_span_that_would_lose_bits() {
        let (kept, lost) = (1.125 / 64., 1.125 / 128.);
        assert_eq!(two_blocks(kept, Rebase::Never), ([127, 113], kept));
        assert_eq!(two_blocks(kept, Rebase::Lossless), ([127, 127], kept));
        assert_eq!(two_blocks(lost, Rebase::Lossless), ([127, 112], lost));
        assert_eq!(two_blocks(lost, Rebase::Always), ([127, 127], 1. / 128.));
    }
}

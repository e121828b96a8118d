//! The MXFP8 recipe, and rebasing. csrc/quantize/mxfp8_operands.cu does the same on a GPU.

use super::scale_layout::TILE_BLOCKS;
use super::{Codec, DType, RUN, e4m3, e8m0};

pub const BLOCK: usize = 32;
/// The values of one row under one tile of scales.
pub const SPAN: usize = TILE_BLOCKS * BLOCK;

pub static CODEC: Codec = Codec {
    bits: 8,
    dtypes: &[DType::E4m3, DType::U8],
    block_scales: Some((BLOCK, DType::E8m0)),
    has_global_scales: false,
    decode: |codes, scale, factor| {
        let combined = e8m0::decode(scale) * factor;
        codes.as_chunks::<RUN>().0[0].map(|code| e4m3::decode(code) * combined)
    },
};

/// Which spans have all their blocks brought under the largest of their scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rebase {
    Never,
    /// Those in which no value changes.
    Lossless,
    Always,
}

#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub rebase: Rebase,
    /// Whether Inf gives the NaN scale, as NaN does. It would otherwise saturate.
    pub inf_is_nan: bool,
}

/// The block's scale byte and its codes.
#[inline]
pub fn quantize_block(values: &[f32; BLOCK], inf_is_nan: bool) -> (u8, [u8; BLOCK]) {
    // Magnitudes order as their bits do, with NaN on top.
    let largest = values.iter().map(|value| value.abs().to_bits() as i32).fold(0, i32::max);
    let (scale, factor) = match e8m0::for_largest(largest as u32) {
        scale if scale == e8m0::NAN || (inf_is_nan && scale == e8m0::LARGEST) => {
            return (e8m0::NAN, [e4m3::NAN; BLOCK]);
        }
        // The least scale takes 1, which turns its whole block into zeros.
        0 => (0, 1.),
        scale => (scale, e8m0::decode(e8m0::LARGEST - scale)),
    };
    (scale, std::array::from_fn(|i| e4m3::encode(values[i] * factor)))
}

/// Quantizes a span, or the whole blocks that it has before its row ends.
pub fn quantize_span(values: &[[f32; BLOCK]], recipe: Recipe, scales: &mut [u8], codes: &mut [[u8; BLOCK]]) {
    for ((values, scale), codes) in values.iter().zip(&mut *scales).zip(&mut *codes) {
        (*scale, *codes) = quantize_block(values, recipe.inf_is_nan);
    }
    let top = scales.iter().copied().max().unwrap_or(0);
    if recipe.rebase == Rebase::Never || top == e8m0::NAN {
        return;
    }
    let mut lowered = [[0; BLOCK]; TILE_BLOCKS];
    for ((lowered, codes), &scale) in lowered.iter_mut().zip(&*codes).zip(&*scales) {
        if scale == top {
            *lowered = *codes;
            continue;
        }
        let factor = e8m0::decode(127 - (top - scale).min(e4m3::MOST_HALVINGS));
        let wanted = codes.map(|code| e4m3::decode(code) * factor);
        *lowered = wanted.map(e4m3::encode);
        if recipe.rebase == Rebase::Lossless && lowered.map(e4m3::decode) != wanted {
            return;
        }
    }
    codes.copy_from_slice(&lowered[..codes.len()]);
    scales.fill(top);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_blocks(second: f32, rebase: Rebase) -> ([u8; 2], f32) {
        let (mut scales, mut codes) = ([0; 2], [[0; BLOCK]; 2]);
        quantize_span(
            &[[448.; BLOCK], [second; BLOCK]],
            Recipe { rebase, inf_is_nan: false },
            &mut scales,
            &mut codes,
        );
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

//! Describes interleaved FP8, in which Hopper's FP8 tensor cores get the activations that multiply four-bit
//! weights. csrc/common/interleaved.cuh defines the layout, and only a GPU makes it.

use super::{Codec, DType, RUN, e4m3, fp8_block, mxfp8};

pub static CODEC: Codec = Codec {
    bits: 8,
    packing: 1,
    dtypes: &[DType::E4m3, DType::U8],
    block_scales: Some(fp8_block::BLOCK_SCALES),
    has_global_scales: false,
    decode: |row, run, scale, factor| {
        let (block, combined) =
            (row.as_chunks::<{ mxfp8::BLOCK }>().0[run / 2], f32::from_bits(scale) * factor);
        std::array::from_fn(|i| {
            // A block holds its four even words first, and then its four odd ones.
            let word = (run % 2 * RUN + i) / 4;
            e4m3::decode(block[word % 2 * 16 + word / 2 * 4 + i % 4]) * combined
        })
    },
};

//! Quantizes to MXFP4, which has E2M1 codes and an E8M0 scale for each block of 32 values. Only weights have
//! this format. csrc/quantize/mxfp4_weights.cu does the same on a GPU.

use super::{BlockScales, Codec, DType, RUN, e2m1, e8m0, mxfp8};

pub const BLOCK: usize = mxfp8::BLOCK;
pub const BLOCK_BYTES: usize = BLOCK / 2;

pub static CODEC: Codec = Codec {
    bits: 4,
    packing: 2,
    dtypes: &[DType::U8, DType::E2m1Pair],
    block_scales: Some(BlockScales { block: BLOCK, dtype: DType::E8m0, bytes: 1 }),
    has_global_scales: false,
    decode: |row, run, scale, factor| {
        let combined = e8m0::decode(scale as u8) * factor;
        e2m1::decode_run(&row.as_chunks::<{ RUN / 2 }>().0[run]).map(|code| code * combined)
    },
};

/// Returns the smallest scale that brings an amax, given as FP32 bits, within E2M1's largest value of 6.
fn scale_for(bits: u32) -> u8 {
    if bits >= f32::INFINITY.to_bits() {
        return e8m0::NAN;
    }
    // 6 is 1.5 * 2^2. The addition carries into the exponent if the significand is above 1.5.
    ((bits + 0x3F_FFFF) >> 23).saturating_sub(2) as u8
}

/// Returns the block's scale byte and its packed codes. A block that holds NaN or Inf gets the NaN scale.
#[inline]
pub fn quantize_block(values: &[f32; BLOCK]) -> (u8, [u8; BLOCK_BYTES]) {
    // Magnitudes compare in the same order as their bits, with NaN above Inf.
    let scale = scale_for(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max));
    let factor = match scale {
        e8m0::NAN => return (scale, [0; BLOCK_BYTES]),
        // Scale byte 0 gets the factor 1, so that the tiny values of its block all round to zero.
        0 => 1.,
        _ => e8m0::decode(e8m0::LARGEST - scale),
    };
    let codes = values.map(|value| e2m1::encode(value * factor));
    (scale, std::array::from_fn(|i| codes[2 * i] | codes[2 * i + 1] << 4))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_is_the_least_that_fits() {
        for byte in 1..=252 {
            let limit = 6. * e8m0::decode(byte);
            assert_eq!([limit, limit.next_up()].map(|value| scale_for(value.to_bits())), [byte, byte + 1]);
        }
        assert_eq!([0., f32::INFINITY, f32::NAN].map(|value| scale_for(value.to_bits())), [0, 255, 255]);
    }
}

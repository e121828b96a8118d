//! Quantizes to block FP8 with vLLM's arithmetic. csrc/common/fp8_block.cuh does the same on a GPU.

use super::float::GPU_NAN;
use super::{BlockScales, Codec, DType, RUN, e4m3, mxfp8};

/// The number of consecutive values of a row that share a scale. In weights, the quantizer also gives this
/// many rows the same scale.
pub const BLOCK: usize = mxfp8::SPAN;

pub const BLOCK_SCALES: BlockScales =
    BlockScales { block: BLOCK, dtype: DType::F32, bytes: size_of::<f32>() };

pub static CODEC: Codec = Codec {
    bits: 8,
    packing: 1,
    dtypes: &[DType::E4m3, DType::U8],
    block_scales: Some(BLOCK_SCALES),
    has_global_scales: false,
    decode: |row, run, scale, factor| {
        let combined = f32::from_bits(scale) * factor;
        row.as_chunks::<RUN>().0[run].map(|code| e4m3::decode(code) * combined)
    },
};

/// Quantizes one block. A block that holds NaN or Inf gets a NaN scale, and codes of zero.
#[derive(Clone, Copy)]
pub struct Quantizer {
    pub scale: f32,
    divides: bool,
}

impl Quantizer {
    pub fn of_activations(amax: f32) -> Self {
        Self { scale: if amax.is_finite() { amax.max(1e-10) * (1. / 448.) } else { GPU_NAN }, divides: true }
    }

    pub fn of_weights(amax: f32) -> Self {
        Self { scale: if amax.is_finite() { amax.max(1e-4) / 448. } else { GPU_NAN }, divides: false }
    }

    #[inline]
    pub fn encode(self, value: f32) -> u8 {
        let scaled = if self.divides { value / self.scale } else { value * self.scale.recip() };
        if self.scale.is_nan() { 0 } else { e4m3::encode(scaled) }
    }
}

/// Returns the largest magnitude, or NaN if any value is NaN.
#[inline]
pub fn amax(values: impl Iterator<Item = f32>) -> f32 {
    f32::from_bits(values.map(|value| value.abs().to_bits()).fold(0, u32::max))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Division is slow on a GPU, so the kernel multiplies by the reciprocal and corrects the product once by
    /// its remainder. This test shows that the result equals the true quotient.
    #[test]
    fn one_correction_gives_the_quotient_of_any_two_bf16_values() {
        let floats = |bits: std::ops::Range<u32>| bits.map(|bits| f32::from_bits(bits << 16));
        // The first range covers the amaxes around the lower limit of 1e-10, and the second the largest ones.
        // Other ranges need no test, since the exponent does not affect the rounding.
        for largest in floats(0x2E80..0x2F80).chain(floats(0x7F00..0x7F80)) {
            let scale = Quantizer::of_activations(largest).scale;
            let first = (largest.to_bits() >> 16) - (22 << 7);
            for value in floats(first..(largest.to_bits() >> 16) + 1) {
                let product = value * scale.recip();
                assert_eq!((-product.mul_add(scale, -value)).mul_add(scale.recip(), product), value / scale);
            }
        }
    }
}

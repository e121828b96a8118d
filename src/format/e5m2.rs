//! Encodes and decodes E5M2, which is the high byte of an FP16 value. 0x7B is 57344, 0x7C is Inf, and 0x7D to
//! 0x7F are NaN.

use half::f16;

const NAN: u8 = 0x7F;
pub const LARGEST: f32 = 57344.;
const SMALLEST_NORMAL: f32 = 1. / (1 << 14) as f32;
const DROPPED_BITS: u32 = 21;
const BIAS_DIFFERENCE: u32 = (127 - 15) << 2;

/// Rounds to nearest even. It keeps subnormals, and saturates even an Inf.
#[inline]
pub fn encode(value: f32) -> u8 {
    // Adding this constant rounds a small value to a multiple of the smallest subnormal, and leaves that
    // multiple in the float's low bits.
    const ROUND: f32 = (1 << DROPPED_BITS) as f32 * SMALLEST_NORMAL;
    let magnitude = value.abs().min(LARGEST);
    let bits = magnitude.to_bits();
    let rounded = (bits + (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS;
    let byte =
        if magnitude < SMALLEST_NORMAL { (magnitude + ROUND).to_bits() } else { rounded - BIAS_DIFFERENCE };
    if value.is_nan() { NAN } else { byte as u8 | ((value.to_bits() >> 24) as u8 & 0x80) }
}

#[inline]
pub fn decode(byte: u8) -> f32 {
    f16::from_bits(u16::from(byte) << 8).to_f32_const()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_is_to_nearest_even_and_saturates() {
        for byte in 0..0x7B {
            let midpoint = (decode(byte) + decode(byte + 1)) / 2.;
            let around = [decode(byte), midpoint.next_down(), midpoint, midpoint.next_up()];
            assert_eq!(around.map(encode), [byte, byte, byte + byte % 2, byte + 1]);
        }
        assert_eq!([7e4, f32::NEG_INFINITY, f32::NAN].map(encode), [0x7B, 0xFB, 0x7F]);
    }
}

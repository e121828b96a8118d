//! Encodes and decodes E4M3 as torch's `float8_e4m3fn` defines it: there is no Inf, 0x7E is 448, and 0x7F is
//! NaN.

pub const NAN: u8 = 0x7F;
/// Any code becomes zero when it is halved this many times.
pub const MOST_HALVINGS: u8 = 19;
const SUBNORMAL_STEPS: f32 = 512.;
const SMALLEST_NORMAL: f32 = 8. / SUBNORMAL_STEPS;
const DROPPED_BITS: u32 = 20;
const BIAS_DIFFERENCE: u32 = (127 - 7) << 3;

/// Rounds a non-negative value to the nearest E4M3, with ties to even. It keeps subnormals, and saturates.
#[inline]
pub fn encode_magnitude(magnitude: f32) -> u8 {
    // Adding this constant rounds a small value to a multiple of the smallest subnormal, and leaves that
    // multiple in the float's low bits.
    const ROUND: f32 = (1 << 23) as f32 / SUBNORMAL_STEPS;
    let bits = magnitude.min(448.).to_bits();
    let rounded = (bits + (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS;
    let byte = if magnitude < SMALLEST_NORMAL {
        (magnitude + ROUND).to_bits()
    } else {
        rounded.wrapping_sub(BIAS_DIFFERENCE)
    };
    if magnitude.is_nan() { NAN } else { byte as u8 }
}

#[inline]
pub fn encode(value: f32) -> u8 {
    encode_magnitude(value.abs()) | ((value.to_bits() >> 24) as u8 & 0x80)
}

#[inline]
pub fn decode(byte: u8) -> f32 {
    static VALUES: [f32; 256] = {
        let (mut values, mut byte) = ([f32::NAN; 256], 0);
        while byte < NAN as usize {
            let normal = f32::from_bits((byte as u32 + BIAS_DIFFERENCE) << DROPPED_BITS);
            values[byte] = if byte < 8 { byte as f32 / SUBNORMAL_STEPS } else { normal };
            values[byte + 0x80] = -values[byte];
            byte += 1;
        }
        values
    };
    VALUES[usize::from(byte)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn landmarks_decode_to_their_values() {
        assert_eq!([0x01, 0x08, 0x38, 0x7E, 0xB8].map(decode), [1. / 512., 1. / 64., 1., 448., -1.]);
        assert!(decode(0x7F).is_nan() && decode(0xFF).is_nan());
    }

    #[test]
    fn rounding_is_to_nearest_even_and_saturates() {
        for byte in 0..0x7E {
            let midpoint = (decode(byte) + decode(byte + 1)) / 2.;
            let around = [decode(byte), midpoint.next_down(), midpoint, midpoint.next_up()];
            assert_eq!(around.map(encode_magnitude), [byte, byte, byte + byte % 2, byte + 1]);
        }
        assert_eq!([465., f32::INFINITY, f32::NAN].map(encode_magnitude), [0x7E, 0x7E, 0x7F]);
    }
}

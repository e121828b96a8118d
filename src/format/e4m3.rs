//! E4M3, the "fn" kind: 0x7E is 448 and 0x7F is NaN.

const NAN: u8 = 0x7F;
const SUBNORMAL_STEPS: f32 = 512.;
const SMALLEST_NORMAL: f32 = 8. / SUBNORMAL_STEPS;
const DROPPED_BITS: u32 = 20;
const BIAS_DIFFERENCE: u32 = (127 - 7) << 3;

/// Rounds a value that is not negative to nearest even, keeping subnormals and saturating.
#[inline]
pub fn encode_magnitude(magnitude: f32) -> u8 {
    if magnitude.is_nan() {
        return NAN;
    }
    if magnitude < SMALLEST_NORMAL {
        return (magnitude * SUBNORMAL_STEPS).round_ties_even() as u8;
    }
    let bits = magnitude.min(448.).to_bits();
    let rounded = (bits + (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS;
    (rounded - BIAS_DIFFERENCE) as u8
}

#[inline]
pub fn decode(byte: u8) -> f32 {
    let magnitude = match byte & 0x7F {
        NAN => f32::NAN,
        low @ 0..8 => f32::from(low) / SUBNORMAL_STEPS,
        low => f32::from_bits((u32::from(low) + BIAS_DIFFERENCE) << DROPPED_BITS),
    };
    if byte & 0x80 == 0 { magnitude } else { -magnitude }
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

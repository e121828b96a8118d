//! Encodes and decodes E2M1, the 4-bit float of NVFP4. A code is a sign bit above an index into eight
//! magnitudes.

const VALUES: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// Rounds to the nearest code, with ties to the even index, and saturates. NaN gives code 7, which stands for
/// 6.
#[inline]
pub fn encode(value: f32) -> u8 {
    // Before rounding, the index of a magnitude a is min(2a, a + 2, a / 2 + 4). Adding 2^23 rounds each of
    // the three terms to an integer, and leaves that integer in the float's low bits.
    const ROUND: f32 = (1 << 23) as f32;
    let least = |a: f32, b: f32| if a < b { a } else { b };
    let a = least(value.abs(), 6.);
    let index = least(least(a + a + ROUND, a + (ROUND + 2.)), 0.5 * a + (ROUND + 4.)).to_bits() & 7;
    (if value.is_nan() { 7 } else { index | value.to_bits() >> 31 << 3 }) as u8
}

/// Equals `decode(encode(magnitude))`, but is written so that the compiler can vectorize it.
#[inline]
pub fn nearest_magnitude(magnitude: f32) -> f32 {
    let magnitude = if magnitude < 6. { magnitude } else { 6. };
    // One ulp of `round` is the distance between the two codes around the magnitude: half of the magnitude's
    // power of two, and at least 0.5. So adding and subtracting `round` rounds to a code.
    let power = f32::from_bits(magnitude.to_bits() & f32::INFINITY.to_bits());
    let round = (if power > 1. { power } else { 1. }) * (1 << 22) as f32;
    magnitude + round - round
}

/// Returns the value of the code in the low nibble.
#[inline]
pub fn decode(code: u8) -> f32 {
    VALUES[usize::from(code & 15)]
}

/// Decodes 16 codes, two from each byte, starting with the low nibble.
#[inline]
pub fn decode_run(bytes: &[u8; 8]) -> [f32; 16] {
    std::array::from_fn(|i| decode(bytes[i / 2] >> (i % 2 * 4)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_survives_a_round_trip() {
        assert!((0..16).all(|code| encode(decode(code)) == code));
    }

    #[test]
    fn midpoints_go_to_the_even_code_and_their_neighbours_to_the_nearer() {
        for code in 0..7 {
            let midpoint = (decode(code) + decode(code + 1)) / 2.;
            assert_eq!(encode(midpoint), code + code % 2);
            assert_eq!((encode(midpoint.next_down()), encode(midpoint.next_up())), (code, code + 1));
        }
    }

    #[test]
    fn the_nearest_magnitude_is_that_of_the_code() {
        let near = (0..64u8)
            .map(|eighths| f32::from(eighths) / 8.)
            .flat_map(|at| [at, at.next_up(), at.next_down().abs()]);
        for magnitude in near.chain([f32::INFINITY, f32::NAN]) {
            assert_eq!(nearest_magnitude(magnitude), decode(encode(magnitude)));
        }
    }

    #[test]
    fn extremes_saturate_and_keep_their_sign() {
        let values = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -f32::NAN, -1e-30];
        assert_eq!(values.map(encode), [7, 15, 7, 7, 8]);
    }
}

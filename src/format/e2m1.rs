//! E2M1: a sign bit over an index into eight magnitudes.

const VALUES: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// Rounds to the nearest code, ties to the even index, saturating. NaN gives 7.
#[inline]
pub fn encode(value: f32) -> u8 {
    let a = value.abs();
    let below = [a <= 0.25, a < 0.75, a <= 1.25, a < 1.75, a <= 2.5, a < 3.5, a <= 5.];
    let negative = value.is_sign_negative() & !value.is_nan();
    (7 - below.map(u32::from).iter().sum::<u32>() + 8 * u32::from(negative)) as u8
}

/// The value of the low nibble.
#[inline]
pub fn decode(code: u8) -> f32 {
    VALUES[usize::from(code & 15)]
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
    fn extremes_saturate_and_keep_their_sign() {
        let values = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -f32::NAN, -1e-30];
        assert_eq!(values.map(encode), [7, 15, 7, 7, 8]);
    }
}

//! Encodes and decodes E8M0, the block scale of MXFP8. Byte `e` stands for 2^(e - 127), and 255 is NaN.

pub const NAN: u8 = 255;
pub const LARGEST: u8 = 254;

#[inline]
pub fn decode(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.,
        NAN => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << 23),
    }
}

/// Returns the smallest scale that brings an amax, given as FP32 bits, within E4M3's largest value of 448.
/// torchao calls this rounding RCEIL.
#[inline]
pub fn for_largest(bits: u32) -> u8 {
    match bits.cmp(&f32::INFINITY.to_bits()) {
        // 448 is 1.75 * 2^8. The addition carries into the exponent if the significand is above 1.75.
        std::cmp::Ordering::Less => ((bits + 0x1F_FFFF) >> 23).saturating_sub(8) as u8,
        std::cmp::Ordering::Equal => LARGEST,
        std::cmp::Ordering::Greater => NAN,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_is_the_least_that_fits() {
        for byte in 1..=246 {
            let limit = 448. * decode(byte);
            assert_eq!([limit, limit.next_up()].map(|value| for_largest(value.to_bits())), [byte, byte + 1]);
        }
        assert_eq!(
            [0., 1e-40, f32::INFINITY, f32::NAN].map(|value| for_largest(value.to_bits())),
            [0, 0, 254, 255]
        );
    }
}

//! The arithmetic that all tensor-core instructions share.
//!
//! The manual leaves the order and the precision of a sum open. Here one instruction sums in FP64 and rounds
//! once, so a result has a chip's bits only where its sums are exact.

use std::sync::LazyLock;

use crate::types::{BF16, E2M1, E4M3, E5M2, F16, Float, power_of_two};

/// Every tensor-core instruction sums over this many bytes of each row.
pub const K_BYTES: usize = 32;

/// How `kind::mxf8f6f4` pads a code of four bits to eight.
#[derive(Clone, Copy)]
pub enum Padding {
    /// In a register, each code lies in the middle four bits of a byte.
    AroundEachCode,
    /// In shared memory, sixteen packed codes are followed by eight unused bytes.
    AfterSixteenCodes,
}

/// A format of operands, with the value of each of its codes.
#[derive(Clone, Copy)]
pub struct Element {
    /// The room that a code takes, with any padding.
    pub bits: usize,
    padding: Option<Padding>,
    values: &'static [f64],
}

impl Element {
    pub fn new(float: Float) -> Self {
        const FLOATS: [Float; 5] = [F16, BF16, E4M3, E5M2, E2M1];
        static VALUES: LazyLock<[Vec<f64>; 5]> = LazyLock::new(|| {
            FLOATS.map(|float| (0..1 << float.bits()).map(|code| float.decode(code)).collect())
        });
        let index = FLOATS.iter().position(|&own| own == float).expect("a format of the tensor cores");
        Self { bits: float.bits() as usize, padding: None, values: &VALUES[index] }
    }

    pub fn padded_e2m1(padding: Padding) -> Self {
        Self { bits: 8, padding: Some(padding), ..Self::new(E2M1) }
    }

    /// The number of values of a row that one instruction sums over.
    pub fn k(self) -> usize {
        8 * K_BYTES / self.bits
    }

    /// Decodes one instruction's share of a row. In a 4-bit format, a byte's first code is its low nibble.
    pub fn decode(self, bytes: &[u8; K_BYTES], values: &mut [f64]) {
        for (index, value) in values.iter_mut().enumerate() {
            let nibble = |byte: u8| usize::from(byte >> (index % 2 * 4) & 15);
            *value = self.values[match (self.padding, self.bits) {
                // The manual does not say that the padding is ignored, so a set bit there gives NaN.
                (Some(Padding::AroundEachCode), _) if bytes[index] & 0xC3 != 0 => {
                    *value = f64::NAN;
                    continue;
                }
                (Some(Padding::AroundEachCode), _) => usize::from(bytes[index] >> 2),
                (Some(Padding::AfterSixteenCodes), _) => nibble(bytes[index / 16 * 16 + index % 16 / 2]),
                (None, 4) => nibble(bytes[index / 2]),
                (None, 8) => usize::from(bytes[index]),
                _ => usize::from(u16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]])),
            }];
        }
    }
}

#[derive(Clone, Copy)]
pub enum Scale {
    Ue4m3,
    Ue8m0,
}

impl Scale {
    pub fn decode(self, byte: u8) -> f64 {
        match (self, byte) {
            (Self::Ue4m3, ..=0x7F) => E4M3.decode(byte.into()),
            (Self::Ue8m0, ..=0xFE) => power_of_two(i32::from(byte) - 127),
            // The manual says that the top bit of a UE4M3 is zero, and not what happens if it is set, so that
            // gives NaN. Byte 0xFF of UE8M0 is NaN by definition.
            _ => f64::NAN,
        }
    }
}

/// Multiplies each of the `count` equal blocks of a row by its scale.
pub fn scale(values: &mut [f64], count: usize, scales: impl Iterator<Item = f64>) {
    for (block, scale) in values.chunks_mut(values.len() / count).zip(scales) {
        block.iter_mut().for_each(|value| *value *= scale);
    }
}

/// Returns `addend` plus the dot product of `a` and `b`. The addend and the result are the bits of FP32
/// numbers.
#[inline]
pub fn accumulate(addend: u32, a: &[f64], b: &[f64]) -> u32 {
    // Separate sums let the compiler use vector instructions.
    let mut sums = [0.; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        sums = std::array::from_fn(|index| sums[index] + a[index] * b[index]);
    }
    let sum: f64 = [0, 1].map(|i| (sums[i] + sums[i + 2]) + (sums[i + 4] + sums[i + 6])).iter().sum();
    ((sum + f64::from(f32::from_bits(addend))) as f32).to_bits()
}

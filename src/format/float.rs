//! The unquantized types.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug)]
pub enum Float {
    Bf16,
    F16,
    F32,
}

/// The NaN that a GPU writes.
pub const GPU_NAN: f32 = f32::from_bits(0x7FFF_FFFF);

pub trait Value: Copy + Send + Sync {
    fn widen(self) -> f32;

    fn round(value: f32) -> Self;

    /// Rounds to nearest even, with the bits that a GPU gives to NaN.
    #[inline]
    fn narrow(value: f32) -> Self {
        Self::round(if value.is_nan() { GPU_NAN } else { value })
    }
}

macro_rules! value {
    ($type:ty, $widen:expr, $round:expr) => {
        impl Value for $type {
            #[inline]
            fn widen(self) -> f32 {
                $widen(self)
            }

            #[inline]
            fn round(value: f32) -> Self {
                $round(value)
            }
        }
    };
}
// `bf16::to_f32` branches on NaN.
value!(bf16, |value: bf16| f32::from_bits(u32::from(value.to_bits()) << 16), bf16::from_f32);
value!(f16, f16::to_f32, f16::from_f32);
value!(f32, f32::from, f32::from);

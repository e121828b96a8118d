//! The floating-point types that have no block scales, and conversions between them and FP32.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Codec, DType, RUN, e4m3, e5m2};

pub static BF16: Codec = Codec {
    bits: 16,
    packing: 1,
    dtypes: &[DType::Bf16],
    block_scales: None,
    has_global_scales: false,
    decode: |row, run, _, factor| {
        from_fn(|i| bf16::from_ne_bytes(row.as_chunks().0[run * RUN + i]).widen() * factor)
    },
};
pub static E4M3: Codec = Codec {
    bits: 8,
    packing: 1,
    dtypes: &[DType::E4m3],
    block_scales: None,
    has_global_scales: false,
    decode: |row, run, _, factor| from_fn(|i| e4m3::decode(row[run * RUN + i]) * factor),
};
pub static E5M2: Codec = Codec {
    bits: 8,
    packing: 1,
    dtypes: &[DType::E5m2],
    block_scales: None,
    has_global_scales: false,
    decode: |row, run, _, factor| from_fn(|i| e5m2::decode(row[run * RUN + i]) * factor),
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    Bf16,
    F16,
    F32,
    E4m3,
    E5m2,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct E4m3(pub u8);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct E5m2(pub u8);

/// Evaluates the body with `$type` as an alias of the [`Value`] type that matches a run-time [`Float`].
macro_rules! with_float {
    ($float:expr, $type:ident => $body:expr) => {
        with_float!($float, $type => $body; Bf16 half::bf16, F16 half::f16, F32 f32,
            E4m3 $crate::format::float::E4m3, E5m2 $crate::format::float::E5m2)
    };
    ($float:expr, $type:ident => $body:expr; $($name:ident $value:ty),*) => {
        match $float {
            $($crate::format::float::Float::$name => {
                type $type = $value;
                $body
            })*
        }
    };
}
pub(crate) use with_float;

/// The NaN that GPU arithmetic produces. The CPU writes the same bits, so that outputs match byte for byte.
pub const GPU_NAN: f32 = f32::from_bits(0x7FFF_FFFF);

pub trait Value: Copy + Send + Sync {
    const LARGEST: f32;

    fn widen(self) -> f32;

    /// Rounds to nearest even. The FP8 types saturate.
    fn round(value: f32) -> Self;

    /// Rounds as `round` does, but first replaces any NaN with [`GPU_NAN`].
    #[inline]
    fn narrow(value: f32) -> Self {
        Self::round(if value.is_nan() { GPU_NAN } else { value })
    }
}

macro_rules! value {
    ($type:ty, $largest:expr, $widen:expr, $round:expr) => {
        impl Value for $type {
            const LARGEST: f32 = $largest;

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
// BF16 is widened by a shift, because `bf16::to_f32` has a branch for NaN.
value!(
    bf16,
    bf16::MAX.to_f32_const(),
    |value: bf16| f32::from_bits(u32::from(value.to_bits()) << 16),
    bf16::from_f32
);
value!(f16, f16::MAX.to_f32_const(), f16::to_f32, f16::from_f32);
value!(f32, f32::MAX, f32::from, f32::from);
value!(E4m3, 448., |value: E4m3| e4m3::decode(value.0), |value| E4m3(e4m3::encode(value)));
value!(E5m2, e5m2::LARGEST, |value: E5m2| e5m2::decode(value.0), |value| E5m2(e5m2::encode(value)));

//! Rounding to any floating-point type: of another tensor, or of a GEMM's FP32 partials.

use super::view::Address;
use crate::format::float::Float;

/// A tensor whose type the call picks.
#[derive(Clone, Copy, Debug)]
pub struct Typed {
    pub address: Address,
    pub float: Float,
}

/// As `PkCastTarget`, with `count` values.
#[derive(Clone, Copy, Debug)]
pub struct CastTarget {
    pub values: Typed,
    pub count: usize,
    pub scale: Address,
    pub amax: Address,
}

/// As `PkPartials`.
#[derive(Clone, Copy, Debug)]
pub struct Partials {
    pub partials: Address,
    pub splits: usize,
    /// With the factor that multiplies it.
    pub addend: Option<(Typed, f32)>,
}

impl CastTarget {
    pub fn bf16(address: Address, count: usize) -> Self {
        let values = Typed { address, float: Float::Bf16 };
        Self { values, count, scale: Address::default(), amax: Address::default() }
    }
}

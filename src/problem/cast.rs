//! Rounding to any floating-point type: of another tensor, or of the sums that a GEMM has kept.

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

/// As `PkSums`.
#[derive(Clone, Copy, Debug)]
pub struct Partials {
    pub partials: Address,
    pub splits: usize,
    /// With its factor.
    pub addend: Option<(Typed, f32)>,
}

impl CastTarget {
    pub fn bf16(address: Address, count: usize) -> Self {
        let values = Typed { address, float: Float::Bf16 };
        Self { values, count, scale: Address::default(), amax: Address::default() }
    }
}

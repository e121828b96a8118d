//! Describes casts to a floating-point type. The source is either another tensor or a GEMM's FP32 partial
//! sums.

use super::view::Address;
use crate::format::float::Float;

/// A tensor whose floating-point type is known only at run time.
#[derive(Clone, Copy, Debug)]
pub struct Typed {
    pub address: Address,
    pub float: Float,
}

/// The output of a cast. `values` receives `count` input values times `scale`, and `amax` receives the
/// input's largest magnitude. `scale` and `amax` each point to one FP32 value, or are null.
#[derive(Clone, Copy, Debug)]
pub struct CastTarget {
    pub values: Typed,
    pub count: usize,
    pub scale: Address,
    pub amax: Address,
}

/// A GEMM's result as `splits` FP32 matrices, which are summed in order.
#[derive(Clone, Copy, Debug)]
pub struct Partials {
    pub partials: Address,
    pub splits: usize,
    /// A tensor to add to the sum, and the factor to multiply it by first, like BLAS's C and beta.
    pub addend: Option<(Typed, f32)>,
}

impl CastTarget {
    pub fn bf16(address: Address, count: usize) -> Self {
        let values = Typed { address, float: Float::Bf16 };
        Self { values, count, scale: Address::default(), amax: Address::default() }
    }
}

//! The jobs that keep quantized copies of weights current, without waiting for the GPU.
//!
//! One job hashes a sample of each weight into a fingerprint, and sets a flag on the device if the
//! fingerprint has changed. The jobs that refill a copy do nothing unless its flag is set. Each type has a
//! counterpart in csrc/abi/refresh.h, whose name starts with `Pk` and which documents the fields.

use super::cast::Typed;
use super::view::Address;
use crate::format::fingerprint::Sample;

/// The most tensors in one job.
pub const WATCHED_TENSORS: usize = 32;

/// A tensor to hash, and the address of its last fingerprint. `data` need not be aligned. `salt` is mixed
/// into the hash, so a change that the host knows of changes the fingerprint too.
#[derive(Clone, Copy, Debug)]
pub struct Watched {
    pub data: Address,
    pub sample: Sample,
    pub salt: u64,
    pub fingerprint: Address,
}

/// Hashes each tensor, and flags those whose fingerprints differ from the stored ones. The addresses need
/// only be aligned to the size of one value.
#[derive(Clone, Debug)]
pub struct FindChanges {
    pub tensors: Vec<Watched>,
    pub expected: Address,
    pub found: Address,
    pub changed: Address,
    pub any_changed: Address,
}

/// Copies weights that have any strides and floating-point type into dense BF16, which the quantizers can
/// read.
#[derive(Clone, Copy, Debug)]
pub struct PackWeights {
    pub source: Typed,
    pub shape: [usize; 3],
    pub strides: [usize; 3],
    pub bf16: Address,
    pub target_rows: usize,
    pub only_if: Address,
}

/// A weight, and its copy in plain FP8 with one scale.
#[derive(Clone, Copy, Debug)]
pub struct Fp8Copy {
    pub weight: Typed,
    pub count: usize,
    pub codes: Address,
    pub scale: Address,
    pub amax: Address,
}

/// Casts each weight whose flag in `changed` is set. The copy's new scale is
/// `(amax + least_range) * scale_per_range`.
#[derive(Clone, Debug)]
pub struct Fp8Copies {
    pub copies: Vec<Fp8Copy>,
    pub changed: Address,
    pub least_range: f32,
    pub scale_per_range: f32,
}

//! The jobs that keep quantized copies of weights current. csrc/abi.h describes each.

use super::cast::Typed;
use super::view::Address;
use crate::format::fingerprint::Sample;

/// The most tensors in one job.
pub const WATCHED_TENSORS: usize = 32;

/// As `PkWatched`. The data need not be aligned.
#[derive(Clone, Copy, Debug)]
pub struct Watched {
    pub data: Address,
    pub sample: Sample,
    pub salt: u64,
    pub fingerprint: Address,
}

/// As `PkFindChanges`. Its results need only the alignment of their values.
#[derive(Clone, Debug)]
pub struct FindChanges {
    pub tensors: Vec<Watched>,
    pub expected: Address,
    pub found: Address,
    pub changed: Address,
    pub any_changed: Address,
}

/// As `PkPackWeights`.
#[derive(Clone, Copy, Debug)]
pub struct PackWeights {
    pub source: Typed,
    pub shape: [usize; 3],
    pub strides: [usize; 3],
    pub bf16: Address,
    pub target_rows: usize,
    pub only_if: Address,
}

/// As `PkFp8Copy`.
#[derive(Clone, Copy, Debug)]
pub struct Fp8Copy {
    pub weight: Typed,
    pub count: usize,
    pub codes: Address,
    pub scale: Address,
    pub amax: Address,
}

/// As `PkFp8Copies`.
#[derive(Clone, Debug)]
pub struct Fp8Copies {
    pub copies: Vec<Fp8Copy>,
    pub changed: Address,
    pub least_range: f32,
    pub scale_per_range: f32,
}

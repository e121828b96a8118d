//! Rounding to any floating-point type. csrc/dense/cast.cu does the same on a GPU.

use rayon::prelude::*;

use crate::format::float::{GPU_NAN, Value};

const CHUNK: usize = 1 << 14;

/// The largest magnitude so far, which is NaN if any value was.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amax(u32);

impl Amax {
    /// Magnitudes order as their bits do, with NaN on top.
    #[inline]
    pub fn include(&mut self, value: f32) {
        self.0 = self.0.max(value.abs().to_bits());
    }

    pub fn value(self) -> f32 {
        Some(f32::from_bits(self.0)).filter(|value| !value.is_nan()).unwrap_or(GPU_NAN)
    }
}

/// Replaces each value with `round` of what `compute` makes of its index and itself.
fn fill<T: Value>(
    target: &mut [T],
    compute: impl Fn(usize, T) -> f32 + Sync,
    round: impl Fn(f32) -> f32 + Sync,
) -> Amax {
    let fill_chunk = |(chunk, target): (usize, &mut [T])| {
        let mut amax = Amax::default();
        for (index, target) in (chunk * CHUNK..).zip(target) {
            let value = compute(index, *target);
            amax.include(value);
            *target = T::narrow(round(value));
        }
        amax
    };
    target.par_chunks_mut(CHUNK).enumerate().map(fill_chunk).max().unwrap_or_default()
}

pub fn cast<S: Value, T: Value>(source: &[S], scale: f32, target: &mut [T]) -> Amax {
    let saturate = |value: f32| {
        if value.is_infinite() { value * scale } else { (value * scale).clamp(-T::LARGEST, T::LARGEST) }
    };
    fill(target, |index, _| source[index].widen(), saturate)
}

/// `addend` takes an index and the target's own value there.
pub fn reduce_partials<T: Value>(
    partials: &[f32],
    addend: impl Fn(usize, T) -> f32 + Sync,
    beta: Option<f32>,
    scale: f32,
    target: &mut [T],
) -> Amax {
    let sum = |index: usize, target| {
        beta.map_or(partials[index], |beta| beta.mul_add(addend(index, target), partials[index]))
    };
    // Saturating would hide an Inf.
    fill(
        target,
        sum,
        |value| if size_of::<T>() == 1 && value.is_infinite() { f32::NAN } else { value * scale },
    )
}

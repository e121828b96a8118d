//! Casts to any floating-point type, with a scale and an amax. csrc/dense/cast.cu does the same on a GPU.

use rayon::prelude::*;

use crate::format::float::{GPU_NAN, Value};

const CHUNK: usize = 1 << 14;

/// The largest magnitude so far, which is NaN if any value was.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amax(u32);

impl Amax {
    /// Magnitudes compare in the same order as their bits, with NaN above Inf.
    #[inline]
    pub fn include(&mut self, value: f32) {
        self.0 = self.0.max(value.abs().to_bits());
    }

    pub fn value(self) -> f32 {
        Some(f32::from_bits(self.0)).filter(|value| !value.is_nan()).unwrap_or(GPU_NAN)
    }
}

/// Sets each element of `target` to `round(compute(index, old_value))`, converted to `T`. Returns the amax of
/// the values that `compute` returned.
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

/// Casts `(partials + beta * addend) * scale` into `target`. The function `addend` gets an index and the
/// target's old value there, so that the target can be its own addend.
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
    // The conversion to FP8 would saturate an Inf and so hide it. NaN keeps the error visible.
    fill(
        target,
        sum,
        |value| if size_of::<T>() == 1 && value.is_infinite() { f32::NAN } else { value * scale },
    )
}

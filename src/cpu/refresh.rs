//! Runs the jobs that keep quantized copies of weights current. Each function has the same safety
//! requirements as [`super::run`].

use half::bf16;
use rayon::prelude::*;

use super::cast::{self, Amax};
use super::{slice, slice_mut};
use crate::format::fingerprint::salted;
use crate::format::float::{E4m3, Value, with_float};
use crate::problem::{Address, FindChanges, Fp8Copies, PackWeights, Watched};

/// Returns whether a job can be skipped, because it has an `only_if` flag and that flag is zero.
pub unsafe fn is_needless(only_if: Address) -> bool {
    // SAFETY: a flag that is not null is one integer.
    unsafe { slice::<i32>(only_if, &[1]) == [0] }
}

pub unsafe fn find_changes(job: &FindChanges) {
    let count = &[job.tensors.len()];
    // SAFETY: the job's lists have an entry for each tensor, and each sample gives its tensor's size.
    unsafe {
        let stored: Vec<u64> = job.tensors.iter().map(|tensor| slice(tensor.fingerprint, &[1])[0]).collect();
        let is_known = slice::<u64>(job.expected, count) == stored;
        let (found, changed) = (slice_mut::<u64>(job.found, count), slice_mut::<i32>(job.changed, count));
        for (index, &Watched { data, sample, salt, fingerprint }) in job.tensors.iter().enumerate() {
            let bytes = slice::<u8>(data, &[sample.bytes]);
            let hashes = (0..sample.count)
                .into_par_iter()
                .with_min_len(1 << 12)
                .map(|index| sample.hash(bytes, index));
            found[index] =
                if is_known { stored[index] } else { salted(hashes.reduce(|| 0, u64::wrapping_add), salt) };
            changed[index] = (found[index] != stored[index]).into();
            slice_mut(fingerprint, &[1])[0] = found[index];
        }
        slice_mut::<i32>(job.any_changed, &[1])[0] = changed.contains(&1).into();
    }
}

pub unsafe fn pack_weights(job: &PackWeights) {
    let PackWeights { shape: [experts, rows, width], strides, target_rows, .. } = *job;
    let extent = 1 + (0..3).map(|axis| (job.shape[axis] - 1) * strides[axis]).sum::<usize>();
    // SAFETY: the target ends with the last expert's `rows` rows, so it has at least this many values.
    let target = unsafe { slice_mut::<bf16>(job.bf16, &[(experts - 1) * target_rows + rows, width]) };
    with_float!(job.source.float, T => {
        // SAFETY: with these strides, the source spans `extent` values.
        let source = unsafe { slice::<T>(job.source.address, &[extent]) };
        target.par_chunks_mut(width).enumerate().filter(|(row, _)| row % target_rows < rows).for_each(|(row, target)| {
            let first = row / target_rows * strides[0] + row % target_rows * strides[1];
            for (column, value) in target.iter_mut().enumerate() {
                *value = bf16::narrow(source[first + column * strides[2]].widen());
            }
        });
    })
}

pub unsafe fn recast_fp8_copies(job: &Fp8Copies) {
    // SAFETY: there is a flag for each copy, whose count gives the sizes of its weight and its codes.
    unsafe {
        let changed = slice::<i32>(job.changed, &[job.copies.len()]);
        for (copy, _) in job.copies.iter().zip(changed).filter(|(_, changed)| **changed != 0) {
            with_float!(copy.weight.float, T => {
                let (weight, mut amax) = (slice::<T>(copy.weight.address, &[copy.count]), Amax::default());
                weight.iter().for_each(|value| amax.include(value.widen()));
                let scale = (amax.value() + job.least_range) * job.scale_per_range;
                cast::cast::<T, E4m3>(weight, 1. / scale, slice_mut(copy.codes, &[copy.count]));
                (slice_mut(copy.amax, &[1])[0], slice_mut(copy.scale, &[1])[0]) = (amax.value(), scale);
            })
        }
    }
}

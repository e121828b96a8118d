//! Adds a residual and applies RMSNorm. The squares are added in the same order as in csrc/dense/rmsnorm.cu,
//! so both give the same bits.

use half::bf16;
use rayon::prelude::*;

use crate::format::float::Value;
use crate::problem::RmsNorm;

pub fn add(input: &[bf16], residual: &[bf16], sum: &mut [bf16]) {
    (input, residual, sum)
        .into_par_iter()
        .for_each(|(input, residual, sum)| *sum = bf16::narrow(input.widen() + residual.widen()));
}

pub fn normalize(job: &RmsNorm, values: &[bf16], weight: &[bf16]) -> Vec<bf16> {
    let mut out = vec![bf16::ZERO; values.len()];
    (values.par_chunks(weight.len()), out.par_chunks_mut(weight.len())).into_par_iter().for_each(
        |(row, out)| {
            let factor = 1. / (sum_of_squares(row, job.lanes()) * job.inverse_width() + job.epsilon).sqrt();
            for ((out, value), weight) in out.iter_mut().zip(row).zip(weight) {
                *out = bf16::narrow(value.widen() * factor * weight.widen());
            }
        },
    );
    out
}

/// Adds the squares as a GPU does with `lanes` threads to a row: each thread sums its own parts, and then the
/// threads' sums are added in pairs.
fn sum_of_squares(row: &[bf16], lanes: usize) -> f32 {
    let mut sums = vec![0.; lanes];
    for (part, values) in row.chunks(RmsNorm::PART_VALUES).enumerate() {
        sums[part % lanes] += values.iter().fold(0., |sum, value| value.widen().mul_add(value.widen(), sum));
    }
    while sums.len() > 1 {
        sums = sums.chunks(2).map(|pair| pair[0] + pair[1]).collect();
    }
    sums[0]
}

//! Compares the two ways in which sm_100 and sm_110 multiply BF16 activations by four-bit weights.
//!
//! With few rows, the portable kernel decodes the weights in registers and runs `mma.sync`. With many, a pass
//! decodes them and CUTLASS runs `tcgen05.mma`. A token's bits must not depend on its batch, and NVIDIA does
//! not say whether the two instructions round their sums alike.

use half::bf16;

use super::gemms::shape_of;
use super::trial::{block_scale, disagreement, is_same};
use super::{Finding, blaming_the_kernel};
use crate::backend::{Backend, Gpu};
use crate::error::Result;
use crate::format::Format::{self, Bf16, Mxfp4, Nvfp4};
use crate::format::scale_layout::TILE_ROWS;
use crate::lower::{Host, Lowering};
use crate::problem::{Address, Gemm, Operand, Product};
use crate::registry::{GpuPath, Registry};

const SIZES: [usize; 2] = [200, 71];
const COLUMNS: usize = 256;
const K: usize = 512;

/// Repeats each run of `half` values, passing the repeat through `second`.
fn doubled<T: Copy>(values: &[T], half: usize, second: impl Fn(T) -> T) -> Vec<T> {
    let runs = values.chunks(half);
    runs.flat_map(|run| run.iter().copied().chain(run.iter().map(|&value| second(value)))).collect()
}

/// Turns a random byte into an activation. The values span about 26 powers of two, so that their sums are not
/// exact in FP32.
fn activation(byte: u8) -> bf16 {
    bf16::from_bits(0x3800 + 13 * u16::from(byte))
}

impl<H: Host + Clone> Lowering<H> {
    pub(super) fn find_decoding_difference(&self, gpu: &'static Gpu) -> Result<Finding> {
        match self.compare_decodings(gpu, Nvfp4)? {
            None => self.compare_decodings(gpu, Mxfp4),
            difference => Ok(difference),
        }
    }

    /// Runs one problem both ways, and describes any difference in the bits. Rounding to BF16 would hide
    /// nearly every difference in an FP32 sum. So in this problem the second half of K cancels the first, and
    /// each result is nothing but the rounding error of its sum.
    fn compare_decodings(&self, gpu: &'static Gpu, format: Format) -> Result<Finding> {
        let shape = shape_of([Bf16, format], Product::Forward { k: K }, &SIZES, COLUMNS);
        let mut gemm = Gemm::new(shape, Address::default(), Default::default());
        if !self.queue.backend.decodes_b(&gemm) || !Registry::get()?.has_op("grouped_bf16_gemm") {
            return Ok(None);
        }
        let (mut trial, weights) = (self.trial(gpu), shape.layouts()[1]);
        let rows = trial.draw(shape.rows * K / 2, activation);
        let codes = trial.draw(weights.rows.total() * weights.row_bytes() / 2, |byte| byte);
        let scales = trial.draw(weights.block_scale_bytes() / 2, |byte| block_scale(format, byte));
        gemm.offsets = trial.offsets(&SIZES)?;
        gemm.a = Operand::bf16(trial.upload(&doubled(&rows, K / 2, |value| -value))?);
        gemm.b = Operand {
            data: trial.upload(&doubled(&codes, weights.row_bytes() / 2, |code| code))?,
            // The scales of each `TILE_ROWS` rows lie together, in the order of K. So repeating half of those
            // bytes repeats the scales of the first half of K.
            block_scales: trial
                .upload(&doubled(&scales, TILE_ROWS * weights.row_blocks() / 2, |scale| scale))?,
            global_scales: trial.factors(SIZES.len())?,
            ..Operand::default()
        };
        // SAFETY: the trial holds the tensors, and the shape gave each its size.
        let want = unsafe { trial.multiply(gemm, &self.on(Backend::Gpu(gpu, GpuPath::Sm80))) }?;
        blaming_the_kernel(|| {
            // SAFETY: as above.
            let got = unsafe { trial.multiply(gemm, self) }?;
            Ok(disagreement([&got, &want], COLUMNS, "those of the portable kernel", is_same))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_way_of_rounding_changes_most_results() {
        let mut random = fastrand::Rng::with_seed(0);
        let differs = |_: &usize| {
            let half: Vec<f64> = (0..K / 2)
                .map(|_| activation(random.u8(..)).to_f64() * f64::from(random.i8(-60..=60)))
                .collect();
            let products = doubled(&half, K / 2, |product| -product);
            // A tensor core adds `step` products to the accumulator, and then rounds.
            let [sixteen, eight] = [16, 8].map(|step| {
                let steps = products.chunks(step).map(|step| step.iter().sum::<f64>());
                bf16::from_f32(steps.fold(0., |sum: f32, step| (f64::from(sum) + step) as f32))
            });
            sixteen != eight
        };
        assert!((0..100).filter(differs).count() > 80);
    }
}

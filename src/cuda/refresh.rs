//! Launches the kernels that keep quantized copies of weights current. `problem/refresh.rs` describes the
//! jobs.

use super::abi::*;
use crate::error::Result;
use crate::format::fingerprint::PIECE_BYTES;
use crate::problem::{Address, FindChanges, Fp8Copies, PackWeights, WATCHED_TENSORS};

const _: () =
    assert!(WATCHED_TENSORS == PK_WATCHED_TENSORS as usize && PIECE_BYTES == PK_SAMPLE_BYTES as usize);

/// The thread blocks for each SM in a kernel that refills a copy. Such a kernel usually finds that nothing
/// has changed and returns at once, so a small grid keeps it cheap.
pub const BLOCKS_PER_SM: usize = 8;

/// Returns the number of thread blocks that hash each tensor. Each thread block writes one partial sum.
pub fn hashing_grid(job: &FindChanges) -> usize {
    const MOST_BLOCKS: u32 = 1024;
    let samples = job.tensors.iter().map(|tensor| tensor.sample.count).max().unwrap_or(0);
    samples.div_ceil(PK_QUANTIZE_THREADS * PK_SAMPLES_PER_THREAD).clamp(1, MOST_BLOCKS) as usize
}

impl Launcher {
    pub(super) fn find_changes(&self, job: &FindChanges, scratch: Address) -> Result<()> {
        let mut parameters = PkFindChanges {
            count: job.tensors.len() as i32,
            expected: job.expected.pointer(),
            partials: scratch.pointer(),
            found: job.found.pointer(),
            changed: job.changed.pointer(),
            any_changed: job.any_changed.pointer(),
            ..Default::default()
        };
        for (target, tensor) in parameters.tensors.iter_mut().zip(&job.tensors) {
            *target = PkWatched {
                data: tensor.data.pointer(),
                bytes: tensor.sample.bytes as i64,
                samples: tensor.sample.count,
                row_pieces: tensor.sample.row_pieces,
                row_bytes: tensor.sample.row_bytes as i64,
                row_step: tensor.sample.row_step,
                salt: tensor.salt,
                fingerprint: tensor.fingerprint.pointer(),
            };
        }
        launch!(pk_find_changes(&parameters, hashing_grid(job) as i32, self.stream))
    }

    pub(super) fn pack_weights(&self, job: &PackWeights) -> Result<()> {
        let [experts, rows, width] = job.shape.map(|size| size as i32);
        let parameters = PkPackWeights {
            source: job.source.into(),
            strides: job.strides.map(|stride| stride as i64),
            bf16: job.bf16.pointer(),
            experts,
            rows,
            width,
            target_rows: job.target_rows as i32,
            only_if: job.only_if.pointer(),
        };
        launch!(pk_pack_weights(&parameters, (BLOCKS_PER_SM * self.multiprocessors) as i32, self.stream))
    }

    pub(super) fn recast_fp8_copies(&self, job: &Fp8Copies) -> Result<()> {
        let mut parameters = PkFp8Copies {
            count: job.copies.len() as i32,
            changed: job.changed.pointer(),
            least_range: job.least_range,
            scale_per_range: job.scale_per_range,
            ..Default::default()
        };
        for (target, copy) in parameters.copies.iter_mut().zip(&job.copies) {
            *target = PkFp8Copy {
                weight: copy.weight.into(),
                count: copy.count as i64,
                codes: copy.codes.pointer(),
                scale: copy.scale.pointer(),
                amax: copy.amax.pointer(),
            };
        }
        let grid = (BLOCKS_PER_SM * self.multiprocessors).div_ceil(job.copies.len().max(1));
        launch!(pk_recast_fp8_copies(&parameters, grid as i32, self.stream))
    }
}

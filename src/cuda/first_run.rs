//! Before a path that has never run on hardware is used, its GEMMs are compared with the portable ones.

use cudarc::driver::{result, sys};
use half::bf16;

use super::device::{Gpu, failed};
use super::gemm_plan::GemmKernel;
use crate::backend::{GemmPlan, Job};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::format::scale_layout::padded_rows;
use crate::problem::{Address, Gemm, GemmShape, Layout, Operand, Precision, Product, Rows};
use crate::registry::{GpuPath, Registry};

pub const ARENA_BYTES: usize = 16 << 20;
const ARENA_ALIGNMENT: usize = 256;

/// Group sizes that take the narrow tiles, and the wide ones. No extent is whole tiles.
const ROUTINGS: [[usize; 4]; 2] = [[3, 0, 130, 1], [0, 517, 0, 290]];
const PADDING_ROWS: usize = 5;
const K: usize = 544;
const COLUMNS: usize = 328;

/// Each GEMM, with an op that has it.
const GEMMS: [(&str, Precision, Product); 6] = [
    ("grouped_nvfp4_gemm", Precision::Nvfp4, Product::Forward { k: K }),
    ("grouped_mxfp8_gemm", Precision::Mxfp8, Product::Forward { k: K }),
    ("grouped_mxfp8_weight_gradient", Precision::Mxfp8, Product::WeightGradient { out_rows: K }),
    ("grouped_bf16_gemm", Precision::Bf16, Product::Forward { k: K }),
    ("grouped_bf16_gemm", Precision::Bf16, Product::InputGradient { k: K }),
    ("grouped_bf16_weight_gradient", Precision::Bf16, Product::WeightGradient { out_rows: K }),
];

/// Not while the stream is being captured into a graph.
pub fn may_synchronize(gpu: &Gpu, stream: Address) -> Result<bool> {
    // SAFETY: the stream belongs to this GPU's context.
    let ask = || unsafe { result::stream::is_capturing(stream.pointer()) };
    let status = gpu.in_context(|| ask().map_err(failed("cuStreamIsCapturing")))?;
    Ok(status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// Records whether `path` can be trusted on `gpu`. If not, the first caller gets a warning for the user.
///
/// # Safety
/// `arena` is [`ARENA_BYTES`] of this GPU's memory, which only `stream` uses.
pub unsafe fn check(gpu: &Gpu, path: GpuPath, stream: Address, arena: Address) -> Result<Option<String>> {
    let registry = Registry::get()?;
    let fault = gpu.in_context(|| {
        for (op, precision, product) in GEMMS.into_iter().filter(|(op, ..)| registry.has_op(op)) {
            for sizes in ROUTINGS {
                let rows = sizes.iter().sum::<usize>() + PADDING_ROWS;
                let shape = GemmShape { precision, product, groups: sizes.len(), rows, columns: COLUMNS };
                let mut trial = Trial { gpu, stream, arena, used: 0, random: 1 };
                if let Some(fault) = trial.compare(shape, &sizes, path)? {
                    return Ok(Some(format!(
                        "in {op} ({product:?}, {COLUMNS} columns, groups of {sizes:?} rows), {fault}"
                    )));
                }
            }
        }
        Ok(None)
    })?;
    let is_first = gpu.record_verdict(path, fault.is_none());
    Ok(fault.filter(|_| is_first).map(|fault| {
        format!(
            "The {} back end of prime-kernels failed its first run on this GPU (compute capability {}, CUDA {}): \
             {fault}. The slower sm80 back end takes its place. Please send us the file that `make report` writes.",
            path.name(),
            gpu.capability,
            gpu.driver
        )
    }))
}

/// One random problem in the arena. Only `check` makes one, so its caller vouches for the memory.
struct Trial<'a> {
    gpu: &'a Gpu,
    stream: Address,
    arena: Address,
    used: usize,
    random: u32,
}

impl Trial<'_> {
    fn compare(&mut self, shape: GemmShape, sizes: &[usize], path: GpuPath) -> Result<Option<String>> {
        if self.kernel(&shape, path)? == self.kernel(&shape, GpuPath::Sm80)? {
            return Ok(None);
        }
        let ends: Vec<i32> =
            (1..=sizes.len()).map(|count| sizes[..count].iter().sum::<usize>() as i32).collect();
        let (a, b) = match (shape.packed_layouts(), shape.product) {
            (Some([a, b]), _) => (self.packed(a, sizes)?, self.packed(b, sizes)?),
            (_, Product::WeightGradient { .. }) => {
                (self.bf16(shape.rows * K)?, self.bf16(shape.rows * COLUMNS)?)
            }
            _ => (self.bf16(shape.rows * K)?, self.bf16(shape.groups * COLUMNS * K)?),
        };
        let gemm = Gemm::plain(shape, self.upload(&ends)?, [a, b], Address::default());
        let want = self.multiply(gemm, GpuPath::Sm80)?;
        Ok(match self.multiply(gemm, path) {
            Ok(got) => disagreement(&got, &want),
            Err(error) => Some(error.to_string()),
        })
    }

    fn kernel(&self, shape: &GemmShape, path: GpuPath) -> Result<GemmKernel> {
        GemmKernel::choose(shape, path, self.gpu.multiprocessors, false)
    }

    fn multiply(&mut self, mut gemm: Gemm, path: GpuPath) -> Result<Vec<bf16>> {
        let mut out = vec![bf16::NAN; gemm.shape.total_out_rows() * COLUMNS];
        gemm.out = self.upload(&out)?;
        let plan = GemmPlan::Gpu {
            kernel: self.kernel(&gemm.shape, path)?,
            multiprocessors: self.gpu.multiprocessors,
        };
        let job = Job::Gemm { gemm, plan, scratch: self.reserve(plan.scratch_bytes(&gemm))? };
        // SAFETY: each tensor was made to the job's shape, in the arena, and `out` outlives the copy into it.
        unsafe {
            super::run(&job, self.gpu, path, self.stream)?;
            result::memcpy_dtoh_async(&mut out, gemm.out.0 as u64, self.stream.pointer())
                .and_then(|()| result::stream::synchronize(self.stream.pointer()))
                .map_err(failed("reading the result"))?;
        }
        Ok(out)
    }

    fn bf16(&mut self, count: usize) -> Result<Operand> {
        let values = self.draw(count, |byte| bf16::from_f32(f32::from(byte) / 64.0 - 2.0));
        Ok(Operand::bf16(self.upload(&values)?))
    }

    fn packed(&mut self, layout: Layout, sizes: &[usize]) -> Result<Operand> {
        let is_nvfp4 = layout.format == Format::Nvfp4;
        // MXFP8 codes stay under 2, and so are never NaN.
        let mut codes = self
            .draw(layout.rows.total() * layout.row_bytes(), |byte| if is_nvfp4 { byte } else { byte & 0xBF });
        if let Rows::Plain(_) = layout.rows {
            // Along columns, there are zeros between the groups.
            let live: Vec<bool> =
                sizes.iter().flat_map(|&size| (0..padded_rows(size)).map(move |row| row < size)).collect();
            for own_row in codes.chunks_mut(layout.row_bytes()) {
                own_row.iter_mut().zip(&live).for_each(|(code, &is_live)| *code *= u8::from(is_live));
            }
        }
        let scale_bytes = layout.block_scales_shape().iter().product();
        let block_scales =
            self.draw(scale_bytes, |byte| if is_nvfp4 { 0x30 + byte % 16 } else { 125 + byte % 4 });
        let global_scales = self.draw(layout.rows.total(), |byte| 0.5 + f32::from(byte) / 256.0);
        Ok(Operand {
            data: self.upload(&codes)?,
            block_scales: self.upload(&block_scales)?,
            global_scales: self.upload(&global_scales)?,
            // One routing tries each kind.
            per_row_global_scales: matches!(layout.rows, Rows::Experts { .. }) && sizes[0] == 0,
        })
    }

    fn draw<T>(&mut self, count: usize, from_byte: impl Fn(u8) -> T) -> Vec<T> {
        let next = || {
            self.random = self.random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            from_byte((self.random >> 24) as u8)
        };
        std::iter::repeat_with(next).take(count).collect()
    }

    fn upload<T>(&mut self, values: &[T]) -> Result<Address> {
        let address = self.reserve(size_of_val(values))?;
        // SAFETY: the space is reserved, and the wait makes `values` outlive the copy.
        unsafe {
            result::memcpy_htod_async(address.0 as u64, values, self.stream.pointer())
                .and_then(|()| result::stream::synchronize(self.stream.pointer()))
                .map_err(failed("writing an operand"))?;
        }
        Ok(address)
    }

    fn reserve(&mut self, bytes: usize) -> Result<Address> {
        let address = Address(self.arena.0 + self.used);
        self.used += bytes.next_multiple_of(ARENA_ALIGNMENT);
        if self.used > ARENA_BYTES {
            Err(Error::system("the first run", "its problem outgrew its memory"))
        } else {
            Ok(address)
        }
    }
}

/// The two paths may sum in another order, and so round the other way.
fn disagreement(got: &[bf16], want: &[bf16]) -> Option<String> {
    let is_close = |index: &usize| {
        let (got, want) = (got[*index].to_f32(), want[*index].to_f32());
        (got - want).abs() <= want.abs() / 128.0 + 1e-2
    };
    let mut wrong = (0..want.len()).filter(|index| !is_close(index));
    let first = wrong.next()?;
    let (count, row, column) = (1 + wrong.count(), first / COLUMNS, first % COLUMNS);
    Some(format!(
        "{count} of {} values differ from sm80's, first in row {row} and column {column}: {} for {}",
        want.len(),
        got[first],
        want[first]
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_bit_may_differ() {
        let compare =
            |got: f32| disagreement(&[bf16::ONE, bf16::from_f32(got)], &[bf16::ONE, bf16::from_f32(16.0)]);
        assert_eq!([16.0, 16.125, 15.9375].map(compare), [None, None, None]);
        for wrong in [0.0, 16.25, -16.0, f32::NAN] {
            assert!(compare(wrong).unwrap().starts_with("1 of 2 values differ"));
        }
    }

    #[test]
    fn the_routings_take_both_of_cutlasss_tiles() {
        let (_, precision, product) = GEMMS[0];
        let kernels = ROUTINGS.map(|sizes| {
            let rows = sizes.iter().sum::<usize>() + PADDING_ROWS;
            GemmKernel::choose(
                &GemmShape { precision, product, groups: sizes.len(), rows, columns: COLUMNS },
                GpuPath::Sm100,
                148,
                false,
            )
            .unwrap()
        });
        assert_eq!(kernels, [true, false].map(|narrow| GemmKernel::Cutlass { narrow }));
    }
}

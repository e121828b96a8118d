//! Before a path that has never run on hardware is used, its GEMMs are compared with the portable ones.

use half::bf16;

use super::{Host, Lowering, Scratch};
use crate::backend::{Backend, Gpu, Queue};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::format::scale_layout::padded_rows;
use crate::problem::{Address, Gemm, GemmShape, Layout, Operand, Product, Rows};
use crate::registry::{GpuPath, Registry};

/// Group sizes that take the narrow tiles, and the wide ones. No extent is whole tiles.
const ROUTINGS: [[usize; 4]; 2] = [[3, 0, 130, 1], [0, 517, 0, 290]];
const PADDING_ROWS: usize = 5;
const K: usize = 544;
const COLUMNS: usize = 328;

/// Each GEMM, with an op that has it.
const GEMMS: [(&str, Format, Product); 6] = [
    ("grouped_nvfp4_gemm", Format::Nvfp4, Product::Forward { k: K }),
    ("grouped_mxfp8_gemm", Format::Mxfp8, Product::Forward { k: K }),
    ("grouped_mxfp8_weight_gradient", Format::Mxfp8, Product::TransposedWeightGradient { out_rows: K }),
    ("grouped_bf16_gemm", Format::Bf16, Product::Forward { k: K }),
    ("grouped_bf16_gemm", Format::Bf16, Product::InputGradient { k: K }),
    ("grouped_bf16_weight_gradient", Format::Bf16, Product::WeightGradient { out_rows: K }),
];

impl<H: Host + Clone> Lowering<H> {
    /// Comes before any GEMM. It moves the queue to the portable path, unless its own has been seen to work. The
    /// first caller to find a fault gets a warning for the user.
    pub fn check_first_run(&mut self) -> Result<Option<String>> {
        let Backend::Gpu(gpu, path) = self.queue.backend else { return Ok(None) };
        let mut warning = None;
        // The check waits for the GPU, which a stream cannot do while it is captured.
        if gpu.is_trusted(path).is_none() && !gpu.is_capturing(self.queue.stream)? {
            let fault = self.find_fault(gpu)?;
            let is_first = gpu.record_verdict(path, fault.is_none());
            warning = fault.filter(|_| is_first).map(|fault| {
                format!(
                    "The {} back end of prime-kernels failed its first run on this GPU (compute capability {}, CUDA {}): \
                     {fault}. The slower sm80 back end takes its place. Please send us the file that `make report` writes.",
                    path.name(),
                    gpu.capability,
                    gpu.driver
                )
            });
        }
        if gpu.is_trusted(path) != Some(true) {
            self.queue.backend = Backend::Gpu(gpu, GpuPath::Sm80);
        }
        Ok(warning)
    }

    fn find_fault(&self, gpu: &'static Gpu) -> Result<Option<String>> {
        let (registry, backend) = (Registry::get()?, Backend::Gpu(gpu, GpuPath::Sm80));
        let portable = Self { queue: Queue { backend, ..self.queue }, host: self.host.clone() };
        for (op, format, product) in GEMMS.into_iter().filter(|(op, ..)| registry.has_op(op)) {
            for sizes in ROUTINGS {
                let mut trial = Trial { gpu, stream: self.queue.stream, scratch: self.scratch(), random: 1 };
                if let Some(fault) =
                    trial.compare(shape(format, product, &sizes), &sizes, [self, &portable])?
                {
                    return Ok(Some(format!(
                        "in {op} ({product:?}, {COLUMNS} columns, groups of {sizes:?} rows), {fault}"
                    )));
                }
            }
        }
        Ok(None)
    }
}

fn shape(format: Format, product: Product, sizes: &[usize]) -> GemmShape {
    let rows = sizes.iter().sum::<usize>() + PADDING_ROWS;
    GemmShape { a: format, b: format, exact: false, product, groups: sizes.len(), rows, columns: COLUMNS }
}

/// One random problem.
struct Trial<'a, H: Host> {
    gpu: &'a Gpu,
    stream: Address,
    scratch: Scratch<'a, H>,
    random: u32,
}

impl<H: Host> Trial<'_, H> {
    fn compare(
        &mut self,
        shape: GemmShape,
        sizes: &[usize],
        [own, portable]: [&Lowering<H>; 2],
    ) -> Result<Option<String>> {
        let mut gemm = Gemm::new(shape, Address::default(), Default::default());
        if own.queue.backend.plan(&gemm, false)? == portable.queue.backend.plan(&gemm, false)? {
            return Ok(None);
        }
        let ends: Vec<i32> =
            (1..=sizes.len()).map(|count| sizes[..count].iter().sum::<usize>() as i32).collect();
        let [a, b] = shape.layouts();
        (gemm.a, gemm.b, gemm.offsets) =
            (self.operand(a, sizes)?, self.operand(b, sizes)?, self.upload(&ends)?);
        let want = self.multiply(gemm, portable)?;
        match self.multiply(gemm, own) {
            Ok(got) => Ok(disagreement(&got, &want)),
            // Running out of memory is no fault of the kernel's.
            Err(error @ Error::Host(_)) => Err(error),
            Err(error) => Ok(Some(error.to_string())),
        }
    }

    fn multiply(&mut self, mut gemm: Gemm, lowering: &Lowering<H>) -> Result<Vec<bf16>> {
        let (gpu, stream, mut out) =
            (self.gpu, self.stream, vec![bf16::NAN; gemm.shape.total_out_rows() * COLUMNS]);
        gemm.out = self.upload(&out)?;
        // SAFETY: each tensor was made to the GEMM's shape, and `self` holds them.
        unsafe {
            lowering.gemm(gemm, false)?;
            self.scratch.host.unlocked(|| gpu.download(&mut out, gemm.out, stream))?;
        }
        Ok(out)
    }

    fn operand(&mut self, layout: Layout, sizes: &[usize]) -> Result<Operand> {
        if layout.format == Format::Bf16 {
            let values = self.draw(layout.rows.total() * layout.width, |byte| {
                bf16::from_f32(f32::from(byte) / 64.0 - 2.0)
            });
            return self.upload(&values).map(Operand::bf16);
        }
        let is_nvfp4 = layout.format == Format::Nvfp4;
        // MXFP8 codes stay under 2, and so are never NaN.
        let mut codes = self
            .draw(layout.rows.total() * layout.row_bytes(), |byte| if is_nvfp4 { byte } else { byte & 0xBF });
        if let Rows::Plain(_) = layout.rows {
            // Along columns, there are zeros between the groups.
            let live: Vec<bool> =
                sizes.iter().flat_map(|&size| (0..padded_rows(size)).map(move |row| row < size)).collect();
            for row in codes.chunks_mut(layout.row_bytes()) {
                row.iter_mut().zip(&live).for_each(|(code, &is_live)| *code *= u8::from(is_live));
            }
        }
        let block_scales =
            self.draw(
                layout.block_scale_bytes(),
                |byte| if is_nvfp4 { 0x30 + byte % 16 } else { 125 + byte % 4 },
            );
        let global_scales = self.draw(layout.rows.total(), |byte| 0.5 + f32::from(byte) / 256.0);
        Ok(Operand {
            data: self.upload(&codes)?,
            block_scales: self.upload(&block_scales)?,
            global_scales: self.upload(&global_scales)?,
            // One routing tries each kind.
            per_row_global_scales: matches!(layout.rows, Rows::Experts { .. }) && sizes[0] == 0,
            ..Operand::default()
        })
    }

    fn draw<T>(&mut self, count: usize, from_byte: impl Fn(u8) -> T) -> Vec<T> {
        let next = || {
            self.random = self.random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            from_byte((self.random >> 24) as u8)
        };
        std::iter::repeat_with(next).take(count).collect()
    }

    fn upload<T: Sync>(&mut self, values: &[T]) -> Result<Address> {
        let (gpu, stream, address) = (self.gpu, self.stream, self.scratch.take::<T>(values.len())?);
        // SAFETY: the memory is new, on this GPU, and of the values' size.
        self.scratch.host.unlocked(|| unsafe { gpu.upload(values, address, stream) }).map(|()| address)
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
    use crate::cuda::GemmKernel;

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
        let (_, format, product) = GEMMS[0];
        let kernels = ROUTINGS.map(|sizes| {
            GemmKernel::choose(&shape(format, product, &sizes), GpuPath::Sm100, 148, false).unwrap()
        });
        assert_eq!(kernels, [true, false].map(|narrow| GemmKernel::Cutlass { narrow }));
    }
}

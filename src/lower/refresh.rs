//! Refills a cache of quantized weights in place. Each job does nothing unless a flag on the device says that
//! the weights have changed, so the host never waits for the GPU.

use half::bf16;

use super::{Host, Lowering};
use crate::error::Result;
use crate::format::float::Float;
use crate::format::{Format, mxfp8, nvfp4};
use crate::problem::{ALIGNMENT, Address, FindChanges, Job, Layout, Operand, PackWeights, Typed, Values};

/// Unquantized weights `[E, N, K]` with any strides, which count values. The tensor may hold only one half of
/// each expert's rows: the gate or the up projection.
#[derive(Clone, Copy)]
pub struct Strided {
    pub values: Typed,
    pub strides: [usize; 3],
}

/// The weights behind one entry of the cache, and the quantized forms to make from them.
pub struct Refill {
    /// The layout of `rows`, whether or not `rows` is written, with the format that the forward multiplies.
    pub layout: Layout,
    /// The unquantized weights, in one tensor or in two halves. If this is empty, `rows` is the input, and
    /// only `columns` is written.
    pub original: Vec<Strided>,
    /// The weights quantized along K, for the forward pass. They are written only if `writes_rows`.
    pub rows: Operand,
    pub writes_rows: bool,
    /// The weights quantized along N, for the input gradient, if the cache has that form. They are made from
    /// `rows` if `columns_from_rows`, and otherwise from `original`.
    pub columns: Option<Operand>,
    pub columns_from_rows: bool,
    pub nvfp4: nvfp4::Recipe,
    pub mxfp8: mxfp8::Recipe,
    /// The address of an int32 flag on the device. Nothing is written if the flag is zero.
    pub only_if: Address,
}

impl<H: Host> Lowering<H> {
    /// # Safety
    /// Every address must meet the contract of [`crate::backend::Queue::run`].
    pub unsafe fn find_changes(&self, job: FindChanges) -> Result<()> {
        let mut memory = self.scratch();
        let scratch = memory.take::<u64>(self.queue.backend.fingerprint_partials(&job))?;
        // SAFETY: the caller vouches for the job's tensors, and the scratch memory has the size that the back
        // end asked for.
        unsafe { self.run(&Job::FindChanges { job, scratch }) }
    }

    /// # Safety
    /// As for [`crate::backend::Queue::run`], except that the tensors in `original` need not be dense or
    /// aligned. Their strides must stay inside their memory.
    pub unsafe fn refill(&self, job: &Refill) -> Result<()> {
        let (&Refill { layout, only_if, .. }, mut scratch) = (job, self.scratch());
        let (experts, all_rows) = layout.rows.stack();
        let (shape, null) =
            ([experts, all_rows / job.original.len().max(1), layout.width], Address::default());
        let mut values = Values { only_if, ..Values::new(layout, null, null) };
        // The quantizers read only dense, aligned BF16. Any other weights are first copied into that form.
        let is_readable = |part: &Strided| {
            let is_dense = part.strides[1..] == [shape[2], 1]
                && (experts == 1 || part.strides[0] == shape[1] * shape[2]);
            part.values.float == Float::Bf16 && is_dense && part.values.address.0.is_multiple_of(ALIGNMENT)
        };
        // SAFETY: the caller vouches for the weights and the forms, and the layout gives the copy its size.
        unsafe {
            match job.original[..] {
                [] => {}
                [whole] if is_readable(&whole) => values.bf16 = whole.values.address,
                [gate, up]
                    if is_readable(&gate) && is_readable(&up) && self.queue.backend.quantizes_halves() =>
                {
                    (values.bf16, values.up) = (gate.values.address, up.values.address);
                }
                _ => {
                    values.bf16 = scratch.take::<bf16>(layout.rows.total() * layout.width)?;
                    for (half, &Strided { values: source, strides }) in job.original.iter().enumerate() {
                        let bf16 = Address(values.bf16.0 + half * shape[1] * shape[2] * size_of::<bf16>());
                        let pack =
                            PackWeights { source, shape, strides, bf16, target_rows: all_rows, only_if };
                        self.run(&Job::PackWeights(pack))?;
                    }
                }
            }
            if layout.format == Format::Fp8Block && job.writes_rows {
                return self.run(&Job::QuantizeFp8Block { values, rows: job.rows, columns: job.columns });
            }
            match layout.format {
                _ if !job.writes_rows => {}
                Format::Nvfp4 | Format::RoundedNvfp4 => self.quantize_nvfp4(values, job.rows, job.nvfp4)?,
                Format::Mxfp4 => self.run(&Job::QuantizeMxfp4 { values, out: job.rows })?,
                _ => {}
            }
            let rows = Some(job.rows).filter(|_| job.writes_rows && layout.format == Format::Mxfp8);
            let forms = [rows, job.columns.filter(|_| !job.columns_from_rows)];
            if forms.iter().any(Option::is_some) {
                values.layout.format = Format::Mxfp8;
                self.run(&Job::QuantizeMxfp8 { values, gather: None, forms, recipe: job.mxfp8 })?;
            }
            match job.columns.filter(|_| job.columns_from_rows) {
                Some(out) => self.requantize_weights(job.rows, layout, out, job.mxfp8, only_if),
                None => Ok(()),
            }
        }
    }
}

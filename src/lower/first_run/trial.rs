//! The tensors of one random problem on the GPU, and the comparison of its results.

use half::bf16;

use crate::backend::Gpu;
use crate::error::Result;
use crate::format::Format;
use crate::format::scale_layout::padded_rows;
use crate::lower::{Host, Lowering, Scratch};
use crate::problem::{Address, Gemm, Layout, Operand, Rows};

/// Holds the GPU memory of one problem. Every trial draws the same sequence of values.
pub(super) struct Trial<'a, H: Host> {
    gpu: &'a Gpu,
    stream: Address,
    pub scratch: Scratch<'a, H>,
    random: u32,
}

impl<H: Host> Lowering<H> {
    pub(super) fn trial(&self, gpu: &'static Gpu) -> Trial<'_, H> {
        Trial { gpu, stream: self.queue.stream, scratch: self.scratch(), random: 1 }
    }
}

impl<H: Host> Trial<'_, H> {
    /// Makes `count` values, each from one random byte.
    pub fn draw<T>(&mut self, count: usize, from_byte: impl Fn(u8) -> T) -> Vec<T> {
        let next = || {
            self.random = self.random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            from_byte((self.random >> 24) as u8)
        };
        std::iter::repeat_with(next).take(count).collect()
    }

    pub fn upload<T: Sync>(&mut self, values: &[T]) -> Result<Address> {
        let (gpu, stream, address) = (self.gpu, self.stream, self.scratch.take::<T>(values.len())?);
        // SAFETY: the memory is new, lies on this GPU, and has the size of the values.
        self.scratch.host.unlocked(|| unsafe { gpu.upload(values, address, stream) }).map(|()| address)
    }

    /// Uploads `values`, runs `work` on their address, and returns what the memory holds afterwards.
    pub fn update<T: Send + Sync>(
        &mut self,
        mut values: Vec<T>,
        work: impl FnOnce(Address) -> Result<()>,
    ) -> Result<Vec<T>> {
        let (gpu, stream, address) = (self.gpu, self.stream, self.upload(&values)?);
        work(address)?;
        // SAFETY: the memory was allocated for `values`, so it has their size.
        self.scratch.host.unlocked(|| unsafe { gpu.download(&mut values, address, stream) }).map(|()| values)
    }

    /// Uploads the offsets of groups that have these numbers of rows.
    pub fn offsets(&mut self, sizes: &[usize]) -> Result<Address> {
        let ends: Vec<i32> =
            (1..=sizes.len()).map(|count| sizes[..count].iter().sum::<usize>() as i32).collect();
        self.upload(&ends)
    }

    /// Uploads random BF16 values between -2 and 2.
    pub fn bf16(&mut self, count: usize) -> Result<Address> {
        let values = self.draw(count, |byte| bf16::from_f32(f32::from(byte) / 64.0 - 2.0));
        self.upload(&values)
    }

    /// Uploads random FP32 factors between 0.5 and 1.5.
    pub fn factors(&mut self, count: usize) -> Result<Address> {
        let values = self.draw(count, |byte| 0.5 + f32::from(byte) / 256.0);
        self.upload(&values)
    }

    /// Uploads a random operand of a GEMM whose groups have `sizes` rows.
    pub fn operand(&mut self, layout: Layout, sizes: &[usize]) -> Result<Operand> {
        if layout.format == Format::Bf16 {
            return self.bf16(layout.rows.total() * layout.width).map(Operand::bf16);
        }
        // The mask keeps MXFP8's codes under 2, so that none is NaN.
        let mask = if layout.format == Format::Mxfp8 { 0xBF } else { 0xFF };
        let mut codes = self.draw(layout.rows.total() * layout.row_bytes(), |byte| byte & mask);
        if let Rows::Plain(_) = layout.rows {
            // An operand that was quantized along its columns has zeros between the groups.
            let live: Vec<bool> =
                sizes.iter().flat_map(|&size| (0..padded_rows(size)).map(move |row| row < size)).collect();
            for row in codes.chunks_mut(layout.row_bytes()) {
                row.iter_mut().zip(&live).for_each(|(code, &is_live)| *code *= u8::from(is_live));
            }
        }
        let block_scales = self.draw(layout.block_scale_bytes(), |byte| block_scale(layout.format, byte));
        Ok(Operand {
            data: self.upload(&codes)?,
            block_scales: self.upload(&block_scales)?,
            global_scales: self.factors(layout.rows.total())?,
            // To cover both kinds of global scale, the weights have one for each row if the first group is
            // empty, and otherwise one for each expert.
            per_row_global_scales: matches!(layout.rows, Rows::Experts { .. }) && sizes[0] == 0,
            ..Operand::default()
        })
    }

    /// Runs a GEMM that has no output yet, and returns its result.
    ///
    /// # Safety
    /// This trial holds each of the GEMM's tensors, which are at least as large as the GEMM's shape needs.
    pub unsafe fn multiply(&mut self, gemm: Gemm, lowering: &Lowering<H>) -> Result<Vec<bf16>> {
        let unwritten = vec![bf16::NAN; gemm.shape.total_out_rows() * gemm.shape.columns];
        // SAFETY: the caller vouches for the inputs, and the shape gave the output its size.
        self.update(unwritten, |out| unsafe { lowering.gemm(Gemm { out, ..gemm }, false) })
    }
}

/// Turns a random byte into a block scale between 1/4 and 2.
pub fn block_scale(format: Format, byte: u8) -> u8 {
    if format == Format::Nvfp4 { 0x30 + byte % 16 } else { 125 + byte % 4 }
}

/// Allows one BF16 ulp, and a little more near zero. Two kernels may sum in different orders, so one may
/// round up where the other rounds down.
pub fn is_close(got: bf16, want: bf16) -> bool {
    (got.to_f32() - want.to_f32()).abs() <= want.to_f32().abs() / 128.0 + 1e-2
}

pub fn is_same(got: bf16, want: bf16) -> bool {
    got.to_bits() == want.to_bits()
}

/// Describes how two matrices of `columns` columns differ, if they do. `whose` says where `want` came from.
pub fn disagreement(
    [got, want]: [&[bf16]; 2],
    columns: usize,
    whose: &str,
    agree: impl Fn(bf16, bf16) -> bool,
) -> Option<String> {
    let mut wrong = (0..want.len()).filter(|&index| !agree(got[index], want[index]));
    let first = wrong.next()?;
    let (count, row, column) = (1 + wrong.count(), first / columns, first % columns);
    Some(format!(
        "{count} of {} values differ from {whose}, first in row {row} and column {column}: {} for {}",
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
        let compare = |got: f32| {
            let [got, want] = [got, 16.0].map(|value| [bf16::ONE, bf16::from_f32(value)]);
            disagreement([&got, &want], 2, "", is_close)
        };
        assert_eq!([16.0, 16.125, 15.9375].map(compare), [None, None, None]);
        for wrong in [0.0, 16.25, -16.0, f32::NAN] {
            assert!(compare(wrong).unwrap().starts_with("1 of 2 values differ"));
        }
    }
}

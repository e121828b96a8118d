//! A path's GEMMs, against the portable ones.

use half::bf16;

use super::Trial;
use crate::backend::{Backend, GemmPlan, Gpu};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::format::scale_layout::padded_rows;
use crate::lower::{Host, Lowering};
use crate::problem::{Address, Gemm, GemmShape, Layout, Operand, Product, Rows};
use crate::registry::{GpuPath, Registry};

/// No extent is whole tiles.
const PADDING_ROWS: usize = 5;
const K: usize = 544;
const COLUMNS: usize = 328;
/// More padding gives the same groups a taller tile: it takes the mean group past each of these.
const TILE_ROWS: [usize; 2] = [64, 128];

type ProductOf = fn(usize) -> Product;

/// Each GEMM, with an op that has it.
const GEMMS: [(&str, Format, ProductOf); 6] = [
    ("grouped_nvfp4_gemm", Format::Nvfp4, |k| Product::Forward { k }),
    ("grouped_mxfp8_gemm", Format::Mxfp8, |k| Product::Forward { k }),
    ("grouped_mxfp8_weight_gradient", Format::Mxfp8, |k| Product::TransposedWeightGradient { out_rows: k }),
    ("grouped_bf16_gemm", Format::Bf16, |k| Product::Forward { k }),
    ("grouped_bf16_gemm", Format::Bf16, |k| Product::InputGradient { k }),
    ("grouped_bf16_weight_gradient", Format::Bf16, |k| Product::WeightGradient { out_rows: k }),
];

/// Each problem's group sizes and K.
fn problems(format: Format, multiprocessors: usize) -> [(Vec<usize>, usize); 3] {
    // Each thread block takes three tiles or more, of several groups. A K of three stages goes round its pipeline.
    let crowded = [1, 70, 0, 9, 130, 33, 2].into_iter().cycle().take(multiprocessors).collect();
    [(vec![3, 0, 130, 1], K), (vec![0, 517, 0, 290], K), (crowded, 2048 / format.codec().bits + 32)]
}

impl<H: Host + Clone> Lowering<H> {
    pub(super) fn find_gemm_fault(&self, gpu: &'static Gpu) -> Result<Option<String>> {
        let (registry, portable) = (Registry::get()?, self.on(Backend::Gpu(gpu, GpuPath::Sm80)));
        for (op, format, product) in GEMMS.into_iter().filter(|(op, ..)| registry.has_op(op)) {
            for (sizes, k) in problems(format, gpu.size.multiprocessors) {
                let (product, groups) = (product(k), sizes.len());
                let rows = sizes.iter().sum::<usize>() + PADDING_ROWS;
                let shape =
                    GemmShape { a: format, b: format, exact: false, product, groups, rows, columns: COLUMNS };
                if let Some(fault) = self.trial(gpu).compare(shape, &sizes, [self, &portable])? {
                    return Ok(Some(format!(
                        "in {op} ({product:?}, {COLUMNS} columns, {groups} groups that start with {:?} rows), {fault}",
                        &sizes[..groups.min(7)]
                    )));
                }
            }
        }
        Ok(None)
    }

    fn plan_of(&self, shape: GemmShape) -> Result<GemmPlan> {
        self.queue.backend.plan(&Gemm::new(shape, Address::default(), Default::default()), false)
    }

    /// The same groups, with the padding that gives them each of this path's other tiles.
    fn other_tiles(&self, shape: GemmShape) -> Result<Vec<GemmShape>> {
        let (mut shapes, mut last) = (Vec::new(), self.plan_of(shape)?);
        for rows in TILE_ROWS.map(|rows| shape.rows.max(shape.groups * rows + 1)) {
            let padded = GemmShape { rows, ..shape };
            if std::mem::replace(&mut last, self.plan_of(padded)?) != last {
                shapes.push(padded);
            }
        }
        Ok(shapes)
    }
}

impl<H: Host + Clone> Trial<'_, H> {
    fn compare(
        &mut self,
        shape: GemmShape,
        sizes: &[usize],
        [checked, portable]: [&Lowering<H>; 2],
    ) -> Result<Option<String>> {
        if checked.plan_of(shape)? == portable.plan_of(shape)? {
            return Ok(None);
        }
        let others = checked.other_tiles(shape)?;
        let ends: Vec<i32> =
            (1..=sizes.len()).map(|count| sizes[..count].iter().sum::<usize>() as i32).collect();
        let [a, b] = others.last().unwrap_or(&shape).layouts();
        let mut gemm = Gemm::new(shape, self.upload(&ends)?, Default::default());
        (gemm.a, gemm.b) = (self.operand(a, sizes)?, self.operand(b, sizes)?);
        let want = self.multiply(gemm, portable)?;
        match self.find_fault(gemm, &others, &want, checked) {
            // Running out of memory is no fault of the kernel's.
            Err(error @ Error::Host(_)) => Err(error),
            Err(error) => Ok(Some(error.to_string())),
            found => found,
        }
    }

    fn find_fault(
        &mut self,
        gemm: Gemm,
        others: &[GemmShape],
        want: &[bf16],
        checked: &Lowering<H>,
    ) -> Result<Option<String>> {
        let got = self.multiply(gemm, checked)?;
        if let Some(fault) = disagreement(&got, want, "sm80's", is_close) {
            return Ok(Some(fault));
        }
        // A row's bits may not depend on its batch, which picks the tile.
        for &shape in others {
            let again = self.multiply(Gemm { shape, ..gemm }, checked)?;
            if let Some(fault) = disagreement(&again, &got, "those of a smaller tile", is_same) {
                return Ok(Some(fault));
            }
        }
        Ok(None)
    }

    fn multiply(&mut self, gemm: Gemm, lowering: &Lowering<H>) -> Result<Vec<bf16>> {
        let unwritten = vec![bf16::NAN; gemm.shape.total_out_rows() * COLUMNS];
        // SAFETY: each tensor was made to the GEMM's shape or with more padding, and `self` holds them.
        self.update(unwritten, |out| unsafe { lowering.gemm(Gemm { out, ..gemm }, false) })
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
}

/// Two paths may sum in another order, and so round the other way.
fn is_close(got: bf16, want: bf16) -> bool {
    (got.to_f32() - want.to_f32()).abs() <= want.to_f32().abs() / 128.0 + 1e-2
}

fn is_same(got: bf16, want: bf16) -> bool {
    got.to_bits() == want.to_bits()
}

fn disagreement(
    got: &[bf16],
    want: &[bf16],
    whose: &str,
    agree: impl Fn(bf16, bf16) -> bool,
) -> Option<String> {
    let mut wrong = (0..want.len()).filter(|&index| !agree(got[index], want[index]));
    let first = wrong.next()?;
    let (count, row, column) = (1 + wrong.count(), first / COLUMNS, first % COLUMNS);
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
            disagreement(&[bf16::ONE, bf16::from_f32(got)], &[bf16::ONE, bf16::from_f32(16.0)], "", is_close)
        };
        assert_eq!([16.0, 16.125, 15.9375].map(compare), [None, None, None]);
        for wrong in [0.0, 16.25, -16.0, f32::NAN] {
            assert!(compare(wrong).unwrap().starts_with("1 of 2 values differ"));
        }
    }
}

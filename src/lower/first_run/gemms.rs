//! Compares each GEMM of a back end with the portable one.

use super::trial::{Trial, disagreement, is_close, is_same};
use super::{Finding, blaming_the_kernel};
use crate::backend::{Backend, GemmPlan, Gpu};
use crate::cuda::MXFP4_K_MULTIPLE;
use crate::error::Result;
use crate::format::Format::{self, Bf16, Mxfp4, Mxfp8, Nvfp4};
use crate::lower::{Host, Lowering};
use crate::problem::{Address, Gemm, GemmShape, Product};
use crate::registry::{GpuPath, Registry};

// None of these sizes is a whole number of tiles.
const PADDING_ROWS: usize = 5;
const K: usize = 544;
const COLUMNS: usize = 328;
/// sm_100 and sm_110 take a taller tile each time that the mean group grows past one of these numbers of
/// rows.
const TILE_ROWS: [usize; 2] = [64, 128];

type ProductOf = fn(usize) -> Product;

/// The formats and the product of each GEMM. A build has the GEMM if it has the op.
const GEMMS: [(&str, [Format; 2], ProductOf); 9] = [
    ("grouped_nvfp4_gemm", [Nvfp4; 2], |k| Product::Forward { k }),
    ("grouped_mxfp8_gemm", [Mxfp8; 2], |k| Product::Forward { k }),
    ("grouped_mxfp8_weight_gradient", [Mxfp8; 2], |k| Product::TransposedWeightGradient { out_rows: k }),
    ("grouped_bf16_gemm", [Bf16; 2], |k| Product::Forward { k }),
    ("grouped_bf16_gemm", [Bf16; 2], |k| Product::InputGradient { k }),
    ("grouped_bf16_weight_gradient", [Bf16; 2], |k| Product::WeightGradient { out_rows: k }),
    ("grouped_nvfp4_weight_only_gemm", [Bf16, Nvfp4], |k| Product::Forward { k }),
    ("_quantize_mxfp4_weights", [Bf16, Mxfp4], |k| Product::Forward { k }),
    ("_infer", [Mxfp8, Mxfp4], |k| Product::Forward { k }),
];

/// The group sizes and the K of a problem in which each thread block takes three tiles or more, from several
/// groups. K fills two stages of 1024 bits a row and part of a third, so over those tiles the pipeline's ring
/// of stages wraps around.
pub(super) fn crowded(format: Format, gpu: &Gpu) -> (Vec<usize>, usize) {
    let sizes = [1, 70, 0, 9, 130, 33, 2].into_iter().cycle().take(gpu.size.multiprocessors).collect();
    (sizes, 2048 / format.codec().bits + 32)
}

pub(super) fn shape_of([a, b]: [Format; 2], product: Product, sizes: &[usize], columns: usize) -> GemmShape {
    let rows = sizes.iter().sum::<usize>() + PADDING_ROWS;
    GemmShape { a, b, exact: false, product, groups: sizes.len(), rows, columns }
}

/// Names a GEMM for the user. MXFP4's GEMMs have no public op.
pub(super) fn name_of(op: &str, [a, b]: [Format; 2]) -> String {
    if op.starts_with('_') { format!("the GEMM of {b:?} weights by {a:?} activations") } else { op.into() }
}

impl<H: Host + Clone> Lowering<H> {
    /// Returns the first K from `k` on that this back end's own kernel takes. With any other, a check would
    /// only see the portable kernel.
    pub(super) fn native_k(&self, formats: [Format; 2], k: usize) -> usize {
        match (self.queue.backend, formats) {
            (Backend::Gpu(_, GpuPath::Sm100 | GpuPath::Sm110), [Mxfp8, Mxfp4]) => {
                k.next_multiple_of(MXFP4_K_MULTIPLE)
            }
            _ => k,
        }
    }

    pub(super) fn find_gemm_fault(&self, gpu: &'static Gpu) -> Result<Finding> {
        let (registry, portable) = (Registry::get()?, self.on(Backend::Gpu(gpu, GpuPath::Sm80)));
        for (op, formats, product) in GEMMS.into_iter().filter(|(op, ..)| registry.has_op(op)) {
            for (sizes, k) in [(vec![3, 0, 130, 1], K), (vec![0, 517, 0, 290], K), crowded(formats[0], gpu)] {
                let (product, groups) = (product(self.native_k(formats, k)), sizes.len());
                let shape = shape_of(formats, product, &sizes, COLUMNS);
                if let Some(fault) = self.trial(gpu).compare(shape, &sizes, [self, &portable])? {
                    return Ok(Some(format!(
                        "in {} ({product:?}, {COLUMNS} columns, {groups} groups that start with {:?} rows), {fault}",
                        name_of(op, formats),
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

    /// Shapes that have the same groups, and enough rows of padding after them to get each of the taller
    /// tiles.
    pub(super) fn taller_tiles(&self, shape: GemmShape) -> Result<Vec<GemmShape>> {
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
    /// A GEMM with random operands and no output.
    pub fn gemm(&mut self, shape: GemmShape, sizes: &[usize]) -> Result<Gemm> {
        let [a, b] = shape.layouts();
        Ok(Gemm::new(shape, self.offsets(sizes)?, [self.operand(a, sizes)?, self.operand(b, sizes)?]))
    }

    fn compare(
        &mut self,
        shape: GemmShape,
        sizes: &[usize],
        [checked, portable]: [&Lowering<H>; 2],
    ) -> Result<Finding> {
        if checked.plan_of(shape)? == portable.plan_of(shape)? {
            return Ok(None);
        }
        let taller = checked.taller_tiles(shape)?;
        let gemm = self.gemm(*taller.last().unwrap_or(&shape), sizes)?;
        // SAFETY: the operands were made for the shape that has the most rows.
        let mut multiply = |shape, lowering| unsafe { self.multiply(Gemm { shape, ..gemm }, lowering) };
        let want = multiply(shape, portable)?;
        blaming_the_kernel(|| {
            let got = multiply(shape, checked)?;
            let mut fault = disagreement([&got, &want], COLUMNS, "sm80's", is_close);
            // The size of the batch picks the tile, and a row's bits must not depend on its batch.
            for &shape in &taller {
                if fault.is_none() {
                    let again = multiply(shape, checked)?;
                    fault = disagreement([&again, &got], COLUMNS, "those of a smaller tile", is_same);
                }
            }
            Ok(fault)
        })
    }
}

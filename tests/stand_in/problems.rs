//! Grouped GEMMs for the tests to run.

use prime_kernels::backend::Backend;
use prime_kernels::format::{DType, Format};
use prime_kernels::problem::{Gemm, GemmShape, OperandViews, Product};

use crate::tensors::{Match, Tensors, compare_with_cpu, view};

#[derive(Clone, Copy, Debug)]
pub struct Problem<'a> {
    /// Of A and of B.
    pub formats: [Format; 2],
    pub product: Product,
    /// The rows of each group, and those after the last.
    pub sizes: &'a [usize],
    pub padding: usize,
    pub columns: usize,
}

impl Problem<'_> {
    pub fn shape(self) -> GemmShape {
        // Only a check can make a shape, so this starts from the least that passes one.
        let data = view(DType::E4m3, &[32, 32]);
        let views =
            || OperandViews { format: Format::E4m3, data: &data, block_scales: None, global_scales: None };
        let mut shape = GemmShape::fp8(&[views(), views()], false).unwrap();
        [shape.a, shape.b] = self.formats;
        (shape.product, shape.groups, shape.columns) = (self.product, self.sizes.len(), self.columns);
        shape.rows = self.sizes.iter().sum::<usize>() + self.padding;
        shape
    }

    /// With operands whose sums are exact, and with an output.
    pub fn gemm(self, tensors: &mut Tensors) -> Gemm {
        let shape = self.shape();
        let operands = shape.layouts().map(|layout| tensors.operand(layout, self.sizes));
        let out = tensors.output(shape.total_out_rows() * shape.columns, Match::Exactly);
        Gemm { out, ..Gemm::new(shape, tensors.offsets(self.sizes), operands) }
    }

    pub fn compare_with_cpu(self, backend: Backend) -> Result<(), String> {
        self.compare_with(backend, |_, _| ())
    }

    /// `add` puts more into the GEMM, such as an epilogue. It must give each new tensor its right size.
    pub fn compare_with(self, backend: Backend, add: impl Fn(&mut Gemm, &mut Tensors)) -> Result<(), String> {
        let outcome = compare_with_cpu(backend, |lowering, tensors| {
            let mut gemm = self.gemm(tensors);
            add(&mut gemm, tensors);
            // SAFETY: the shape gave each tensor its size.
            unsafe { lowering.gemm(gemm, false) }
        });
        outcome.map_err(|error| format!("{self:?}: {error}"))
    }
}

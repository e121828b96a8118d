//! Grouped GEMMs for the tests to run.

use prime_kernels::backend::Backend;
use prime_kernels::format::{DType, Format};
use prime_kernels::problem::{Gemm, GemmShape, OperandViews, Product};

use crate::tensors::{Match, Tensors, compare_with_cpu, view};

#[derive(Clone, Copy, Debug)]
pub struct Problem<'a> {
    /// The formats of A and of B.
    pub formats: [Format; 2],
    pub product: Product,
    /// The rows of each group. `padding` more rows follow the last group.
    pub sizes: &'a [usize],
    pub padding: usize,
    pub columns: usize,
}

impl Problem<'_> {
    pub fn shape(self) -> GemmShape {
        // Outside its crate, a `GemmShape` can come only from a function that checks tensors. So this makes a
        // small valid one, and then overwrites its fields.
        let data = view(DType::E4m3, &[32, 32]);
        let views =
            || OperandViews { format: Format::E4m3, data: &data, block_scales: None, global_scales: None };
        let mut shape = GemmShape::fp8(&[views(), views()], false).unwrap();
        [shape.a, shape.b] = self.formats;
        (shape.product, shape.groups, shape.columns) = (self.product, self.sizes.len(), self.columns);
        shape.rows = self.sizes.iter().sum::<usize>() + self.padding;
        shape
    }

    /// Makes the GEMM, with an output and with operands whose sums are exact.
    pub fn gemm(self, tensors: &mut Tensors) -> Gemm {
        let shape = self.shape();
        let operands = shape.layouts().map(|layout| tensors.operand(layout, self.sizes));
        let out = tensors.output(shape.total_out_rows() * shape.columns, Match::Exactly);
        Gemm { out, ..Gemm::new(shape, tensors.offsets(self.sizes), operands) }
    }

    pub fn compare_with_cpu(self, backend: Backend) -> Result<(), String> {
        self.compare_with(backend, |_, _| ())
    }

    /// Runs the GEMM on `backend` and on the CPU, and compares the results. `add` first adds to the GEMM, for
    /// example an epilogue. It must give each new tensor its right size.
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

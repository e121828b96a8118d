//! Running a GEMM: its first-run check, its scratch memory, and whatever of it the back end does not fuse.

use std::ffi::CString;

use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;

use super::tensor::{Call, Input, Object};
use crate::backend::{Backend, Job, first_run};
use crate::problem::{
    Address, CastTarget, DType, GatherRows, Gemm, GemmShape, Operand, Partials, Precision, Product, Values,
};
use crate::registry::GpuPath;

impl<'py> Call<'py> {
    /// Allocates a plain GEMM's output, and runs it.
    ///
    /// # Safety
    /// The operands came from this call, and `shape` was checked against them and `offsets`.
    pub unsafe fn multiply(
        mut self,
        shape: GemmShape,
        operands: [Operand; 2],
        offsets: &Input<'py>,
    ) -> PyResult<Object<'py>> {
        let (result, out) = self.empty(&shape.out_shape(), &DType::Bf16)?;
        let gemm = Gemm::plain(shape, self.dense(offsets)?, operands, out);
        // SAFETY: the caller vouches for the inputs, and `shape` gave the output its size.
        unsafe { self.run_gemm(gemm, false) }?;
        Ok(result)
    }

    /// `may_split` is as in [`Backend::plan`], for a GEMM that keeps no sums of its own.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn run_gemm(&mut self, mut gemm: Gemm, may_split: bool) -> PyResult<()> {
        self.check_first_run()?;
        if let Some(layout) = self.backend.dequantized_b(&gemm.shape) {
            let bf16 = self.empty(&layout.bf16_shape(), &DType::Bf16)?.1;
            let values = Values { layout, offsets: Address::default(), bf16 };
            // SAFETY: the caller vouches for the operand, which has this layout.
            unsafe { self.run(&Job::Dequantize { source: gemm.b, values }) }?;
            (gemm.b, gemm.shape.precision) = (Operand::bf16(bf16), Precision::Bf16);
        }
        let plan = self.backend.plan(&gemm.shape, may_split)?;
        let (shape, offsets, fusion) = (gemm.shape, gemm.offsets, plan.fusion(&gemm));
        if let Some(gather) = gemm.gather.filter(|_| !(fusion.gathers_data && fusion.gathers_scales)) {
            let (operand, width, format) = match shape.product {
                _ if gather.is_b => (&mut gemm.b, shape.columns, None),
                Product::WeightGradient { out_rows } => (&mut gemm.a, out_rows, None),
                Product::Forward { k } | Product::InputGradient { k } => {
                    (&mut gemm.a, k, shape.precision.a_format())
                }
            };
            let (groups, rows, target) = (shape.groups, shape.rows, Operand::default());
            let job = GatherRows { gather, source: *operand, target, offsets, format, groups, rows, width };
            // SAFETY: the caller vouches for the operand, which has this width and format.
            *operand = unsafe { self.gather(job, !fusion.gathers_data) }?;
            gemm.gather.take_if(|_| !fusion.gathers_data);
        }
        let epilogue = gemm.epilogue.take_if(|_| !fusion.has_epilogue);
        if epilogue.is_some() && gemm.out.is_null() {
            gemm.out = self.empty(&shape.out_shape(), &DType::Bf16)?.1;
        }
        let (scratch, splits, count) =
            (self.scratch(plan.scratch_bytes(&gemm))?, plan.splits(), shape.rows * shape.columns);
        if splits > 1 {
            gemm.partials = self.scratch(splits * count * size_of::<f32>())?;
        }
        // SAFETY: the caller vouches for the GEMM, and what was added has the sizes that its shape gives.
        unsafe {
            self.run(&Job::Gemm { gemm, plan, scratch })?;
            if splits > 1 {
                let partials = Partials { partials: gemm.partials, splits, addend: None };
                self.run(&Job::ReducePartials { partials, target: CastTarget::bf16(gemm.out, count) })?;
            }
            epilogue.map_or(Ok(()), |epilogue| {
                self.run(&Job::Epilogue { epilogue, shape, offsets, result: gemm.out })
            })
        }
    }

    /// Gathers into new tensors. Unless `with_data`, the operand that comes back has the source's data.
    ///
    /// # Safety
    /// As for [`Self::run`], but for the job's target.
    pub unsafe fn gather(&mut self, mut job: GatherRows, with_data: bool) -> PyResult<Operand> {
        if with_data {
            job.target.data = self.scratch(job.rows * job.row_bytes())?;
        }
        if let Some(layout) = job.target_layout() {
            job.target.block_scales = self.scratch(layout.block_scales_shape().iter().product())?;
        }
        if !job.source.global_scales.is_null() {
            job.target.global_scales = self.scratch(job.rows * size_of::<f32>())?;
        }
        // SAFETY: the caller vouches for the source, and the job gave the target its sizes.
        unsafe { self.run(&Job::GatherRows(job)) }?;
        Ok(Operand { data: if with_data { job.target.data } else { job.source.data }, ..job.target })
    }

    /// Leaves this call on the portable path, unless its own has been seen to work.
    fn check_first_run(&mut self) -> PyResult<()> {
        let Backend::Gpu(gpu, path) = self.backend else { return Ok(()) };
        if gpu.is_trusted(path).is_none() && first_run::may_synchronize(gpu, self.stream()?)? {
            let (stream, arena) = (self.stream()?, self.scratch(first_run::ARENA_BYTES)?);
            // SAFETY: `arena` is a new tensor of that size on this GPU, which `self` holds.
            let check = || unsafe { first_run::check(gpu, path, stream, arena) };
            if let Some(warning) = self.py.detach(check)? {
                PyErr::warn(self.py, &self.py.get_type::<PyRuntimeWarning>(), &CString::new(warning)?, 1)?;
            }
        }
        if gpu.is_trusted(path) != Some(true) {
            self.backend = Backend::Gpu(gpu, GpuPath::Sm80);
        }
        Ok(())
    }
}

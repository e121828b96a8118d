//! Compares the activations that sm_100 and sm_110 fuse with the pass that runs them after the GEMM. The
//! epilogues of the other back ends have run on Hopper.

use half::bf16;

use super::gemms::{crowded, name_of, shape_of};
use super::trial::{Trial, disagreement, is_same};
use super::{Finding, blaming_the_kernel};
use crate::backend::{Backend, Gpu};
use crate::error::Result;
use crate::format::Format::{self, Bf16, Mxfp4, Mxfp8, Nvfp4};
use crate::format::activation::Activation;
use crate::lower::{Host, Lowering};
use crate::problem::{Address, Backward, DOT_VALUES, Epilogue, Gemm, Job, Product};
use crate::registry::{GpuPath, Registry};

/// The activation's width. A gated activation is fused only if its width is a whole number of tiles.
const WIDTH: usize = 256;

/// The epilogues to check. Each entry has an op that shows whether this build has the GEMM, the formats, and
/// whether the epilogue is the activation's derivative.
const EPILOGUES: [(&str, [Format; 2], bool); 6] = [
    ("grouped_nvfp4_gemm", [Nvfp4; 2], false),
    ("grouped_mxfp8_gemm", [Mxfp8; 2], false),
    ("grouped_mxfp8_gemm", [Mxfp8; 2], true),
    ("grouped_bf16_gemm", [Bf16; 2], false),
    ("grouped_bf16_gemm", [Bf16; 2], true),
    ("_infer", [Mxfp8, Mxfp4], false),
];

impl<H: Host + Clone> Lowering<H> {
    pub(super) fn find_epilogue_fault(&self, gpu: &'static Gpu) -> Result<Finding> {
        let registry = Registry::get()?;
        // The unfused pass is built only with the expert layer's ops, such as `_gather_activate`. A build
        // without them never asks for an epilogue.
        if !matches!(self.queue.backend, Backend::Gpu(_, GpuPath::Sm100 | GpuPath::Sm110))
            || !registry.has_op("_gather_activate")
        {
            return Ok(None);
        }
        for (op, formats, is_backward) in EPILOGUES.into_iter().filter(|(op, ..)| registry.has_op(op)) {
            let (sizes, k) = crowded(formats[0], gpu);
            let k = self.native_k(formats, k);
            // MXFP8's input gradient is a forward product, by the transposed weights.
            let product = if is_backward && formats == [Bf16; 2] {
                Product::InputGradient { k }
            } else {
                Product::Forward { k }
            };
            let shape = shape_of(formats, product, &sizes, if is_backward { WIDTH } else { 2 * WIDTH });
            for shape in [shape].into_iter().chain(self.taller_tiles(shape)?) {
                let mut trial = self.trial(gpu);
                let gemm = trial.gemm(shape, &sizes)?;
                if let Some(fault) = blaming_the_kernel(|| trial.compare_epilogues(gemm, is_backward, self))?
                {
                    let name = if is_backward { "derivative" } else { "activation" };
                    let op = name_of(op, formats);
                    return Ok(Some(format!("in the {name} after {op} ({} rows), {fault}", shape.rows)));
                }
            }
        }
        Ok(None)
    }
}

impl<H: Host + Clone> Trial<'_, H> {
    fn compare_epilogues(
        &mut self,
        gemm: Gemm,
        is_backward: bool,
        lowering: &Lowering<H>,
    ) -> Result<Finding> {
        let (groups, rows, null) = (gemm.shape.groups, gemm.shape.rows, Address::default());
        let mut inputs = Epilogue::activating(Activation::SwiGlu, 2 * WIDTH)?;
        inputs.bias = self.bf16(groups * 2 * WIDTH)?;
        if is_backward {
            let (hidden, row_weights) = (self.bf16(rows * 2 * WIDTH)?, self.factors(rows)?);
            inputs.backward =
                Some(Backward { hidden, used: null, row_weights, grad_hidden: null, dots: null });
        }
        if !lowering.queue.backend.plan(&Gemm { epilogue: Some(inputs), ..gemm }, false)?.fusion.has_epilogue
        {
            return Ok(None);
        }
        // One buffer holds `out`, then `grad_hidden`, then `dots`. Each FP32 dot takes the room of two
        // values.
        let values = rows * if is_backward { 3 * WIDTH + 2 * WIDTH / DOT_VALUES } else { WIDTH };
        let writing = |out: Address| {
            let after = |widths: usize| Address(out.0 + widths * rows * WIDTH * size_of::<bf16>());
            let backward =
                inputs.backward.map(|saved| Backward { grad_hidden: after(1), dots: after(3), ..saved });
            Epilogue { out, backward, ..inputs }
        };
        let result = self.scratch.take::<bf16>(rows * gemm.shape.columns)?;
        // SAFETY: this trial holds every tensor, and made each to the size that the GEMM's shape gives it.
        let unfused = self.update(vec![bf16::NAN; values], |out| unsafe {
            lowering.gemm(Gemm { out: result, ..gemm }, false)?;
            lowering.run(&Job::Epilogue {
                epilogue: writing(out),
                groups,
                rows,
                offsets: gemm.offsets,
                result,
            })
        })?;
        // SAFETY: as above.
        let fused = self.update(vec![bf16::NAN; values], |out| unsafe {
            lowering.gemm(Gemm { epilogue: Some(writing(out)), ..gemm }, false)
        })?;
        Ok(disagreement([&fused, &unfused], WIDTH, "those of the unfused pass", is_same))
    }
}

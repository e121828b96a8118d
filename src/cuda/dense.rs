//! Launches the kernels of dense models other than their GEMMs: casts, the sum of split-K partials, RMSNorm
//! and AdamW.

use super::abi::*;
use super::plan;
use crate::error::Result;
use crate::format::mxfp8::{SLAB_ROWS, SPAN};
use crate::problem::{AdamW, AdamWOptions, AdamWTensor, CastTarget, Partials, RmsNorm, Typed, WeightCopy};

impl Launcher {
    pub(super) fn cast(&self, source: Typed, target: CastTarget) -> Result<()> {
        let (count, grid) =
            (target.count as i64, target.count.div_ceil(PK_CAST_BLOCK_VALUES as usize) as i32);
        launch!(pk_cast(PkValues::from(source), PkCastTarget::from(target), count, grid, self.stream))
    }

    pub(super) fn reduce_partials(&self, job: Partials, target: CastTarget) -> Result<()> {
        let (addend, beta) = job.addend.map(|(addend, beta)| (addend.into(), beta)).unwrap_or_default();
        let partials = PkPartials {
            partials: job.partials.pointer(),
            splits: job.splits as i32,
            count: target.count as i64,
            addend,
            beta,
        };
        let grid = plan::items_grid(target.count / plan::VECTOR_VALUES);
        launch!(pk_reduce_partials(&partials, PkCastTarget::from(target), grid, self.stream))
    }

    pub(super) fn rmsnorm(&self, job: &RmsNorm) -> Result<()> {
        let rows = job.layout.rows.total();
        let parameters = PkRmsNorm {
            input: job.input.pointer(),
            residual: job.residual.pointer(),
            weight: job.weight.pointer(),
            sum: job.sum.pointer(),
            out: job.out.into(),
            format: format(job.layout.format),
            recipe: job.recipe.into(),
            epsilon: job.epsilon,
            inverse_width: job.inverse_width(),
            rows: rows as i32,
            width: job.layout.width as i32,
            scale_rows: job.layout.rows.scale_rows() as i32,
            log2_threads_per_row: job.lanes().ilog2() as i32,
        };
        // The scales are padded to whole tiles, and the kernel zeroes the padding. With few rows that is much
        // of the work, so the grid has at least one thread block for each SM.
        let grid = plan::items_grid(rows * job.lanes()).max(self.multiprocessors as i32);
        launch!(pk_rmsnorm_quantize(&parameters, grid, self.stream))
    }

    pub(super) fn adamw(&self, job: &AdamW) -> Result<()> {
        for tensors in job.tensors.chunks(PK_ADAMW_TENSORS as usize) {
            let mut parameters = PkAdamW {
                options: job.options.into(),
                weight_type: float(job.weight_float),
                gradient_type: float(job.gradient_float),
                moment_type: float(job.moment_float),
                rounds_stochastically: job.options.rounds_stochastically.into(),
                tensor_count: tensors.len() as i32,
                ..Default::default()
            };
            let mut grid = 0;
            for (index, tensor) in tensors.iter().enumerate() {
                (parameters.first_blocks[index], parameters.tensors[index]) = (grid as u32, tensor.into());
                // A span is 128 values. With an MXFP8 copy, each thread block takes one slab, which is the
                // same span of 32 rows, so a matrix's rows are rounded up to whole slabs.
                let spans = match tensor.copy {
                    Some(WeightCopy::Mxfp8 { layout, .. }) => {
                        let (matrices, rows) = layout.rows.stack();
                        matrices * rows.next_multiple_of(SLAB_ROWS) * layout.width.div_ceil(SPAN)
                    }
                    _ => tensor.count.div_ceil(SPAN),
                };
                grid += spans.div_ceil(PK_ADAMW_BLOCK_SPANS as usize);
            }
            if grid > 0 {
                launch!(pk_adamw(&parameters, grid as i32, self.stream))?;
            }
        }
        Ok(())
    }
}

impl From<CastTarget> for PkCastTarget {
    fn from(target: CastTarget) -> Self {
        Self { values: target.values.into(), scale: target.scale.pointer(), amax: target.amax.pointer() }
    }
}

impl From<AdamWOptions> for PkAdamWOptions {
    fn from(options: AdamWOptions) -> Self {
        let [beta1, beta2] = options.betas;
        Self {
            rate_tensor: options.rate_tensor.pointer(),
            rate: options.rate as f32,
            mean_gain: (1. - beta1) as f32,
            square_gain: (1. - beta2) as f32,
            beta1: beta1 as f32,
            beta2: beta2 as f32,
            log_beta1: beta1.ln() as f32,
            log_beta2: beta2.ln() as f32,
            epsilon: options.epsilon as f32,
            weight_decay: options.weight_decay as f32,
            gradient_sign: if options.maximize { -1. } else { 1. },
        }
    }
}

impl From<&AdamWTensor> for PkAdamWTensor {
    fn from(tensor: &AdamWTensor) -> Self {
        let plain = Self {
            weight: tensor.weight.pointer(),
            gradient: tensor.gradient.pointer(),
            mean: tensor.mean.pointer(),
            square: tensor.square.pointer(),
            largest_square: tensor.largest_square.pointer(),
            step: tensor.step.pointer(),
            count: tensor.count as i64,
            seed: tensor.seed,
            ..Self::default()
        };
        match tensor.copy {
            None => plain,
            Some(WeightCopy::Fp8 { codes, scale, amax }) => {
                Self { codes: codes.pointer(), scale: scale.pointer(), amax: amax.pointer(), ..plain }
            }
            Some(WeightCopy::Mxfp8 { codes, block_scales, layout }) => Self {
                codes: codes.pointer(),
                block_scales: block_scales.pointer(),
                rows: layout.rows.stack().1 as i32,
                width: layout.width as i32,
                ..plain
            },
        }
    }
}

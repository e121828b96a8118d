//! Runs the dense jobs other than GEMMs: casts, RMSNorm and AdamW. Each function has the same safety
//! requirements as [`super::run`].

use half::bf16;
use rayon::prelude::*;

use super::adamw::{self, Moments, Nearest, Stochastic};
use super::cast::{self, Amax};
use super::gemm::Scaling;
use super::groups::Group;
use super::{mxfp8, nvfp4, packed_mut, rmsnorm, slice, slice_mut};
use crate::format::Format;
use crate::format::float::{E4m3, Float, Value, with_float};
use crate::format::mxfp8::{Rebase, Recipe};
use crate::problem::{
    AdamW, AdamWOptions, AdamWTensor, Address, CastTarget, Gemm, Operand, Partials, RmsNorm, Typed,
    WeightCopy,
};

/// Rebases only where no value changes, so that every back end can write the same bytes.
const MXFP8: Recipe = Recipe { rebase: Rebase::Lossless, inf_is_nan: true };

pub unsafe fn cast(source: Typed, target: CastTarget) {
    // SAFETY: both tensors have `target.count` values, each of the type that its description names.
    unsafe {
        let (scale, count) = (scalar(target.scale).unwrap_or(1.), &[target.count]);
        let amax = with_float!(source.float, S => with_float!(target.values.float, T => {
            cast::cast::<S, T>(slice(source.address, count), scale, slice_mut(target.values.address, count))
        }));
        write_amax(target.amax, amax);
    }
}

/// The CPU never splits K, so `job.partials` holds one matrix.
pub unsafe fn reduce_partials(job: Partials, target: CastTarget) {
    let (count, (addend, beta)) = (&[target.count], job.addend.unzip());
    // SAFETY: every tensor has `target.count` values. If the addend is the target, it is read only through
    // the target's slice, so no two slices alias.
    unsafe {
        let other = addend
            .filter(|addend| addend.address != target.values.address)
            .map(|addend| widened(addend, target.count));
        let (partials, scale) = (slice(job.partials, count), scalar(target.scale).unwrap_or(1.));
        let amax = with_float!(target.values.float, T => {
            let addend = |index: usize, target: T| other.as_ref().map_or(target.widen(), |other| other[index]);
            cast::reduce_partials(partials, addend, beta, scale, slice_mut(target.values.address, count))
        });
        write_amax(target.amax, amax);
    }
}

/// Reads the scales and the bias of a plain FP8 GEMM. Returns `None` for any other format.
pub unsafe fn scaling(gemm: &Gemm) -> Option<Scaling> {
    let (Format::E4m3 | Format::E5m2) = gemm.shape.b else { return None };
    let (rows, columns) = (gemm.shape.rows, gemm.shape.columns);
    // SAFETY: the operands say how many scales they have, and the bias has one value for each column.
    unsafe {
        let scales = |operand: Operand, count| match operand.per_row_global_scales {
            true => slice(operand.global_scales, &[count]).to_vec(),
            false => vec![scalar(operand.global_scales).unwrap_or(1.); count],
        };
        Some(Scaling {
            rows: scales(gemm.a, rows),
            columns: scales(gemm.b, columns).iter().map(|scale| scale * gemm.alpha).collect(),
            bias: gemm.bias.map_or_else(|| vec![0.; columns], |bias| widened(bias, columns)),
        })
    }
}

pub unsafe fn rmsnorm(job: &RmsNorm) {
    let (layout, shape) = (job.layout, &job.layout.bf16_shape());
    // SAFETY: the layout gives every size, and `sum` is read only once it has been written.
    unsafe {
        let mut values = slice(job.input, shape);
        if !job.residual.is_null() {
            rmsnorm::add(values, slice(job.residual, shape), slice_mut(job.sum, shape));
            values = slice(job.sum, shape);
        }
        let values = rmsnorm::normalize(job, values, slice(job.weight, &[layout.width]));
        let (groups, out) = (Group::equal(1, layout.rows.total()), packed_mut(layout, &job.out));
        match layout.format {
            Format::Nvfp4 => nvfp4::quantize(&groups, &values, job.recipe, out),
            _ => mxfp8::quantize_along_rows(&groups, &values, MXFP8, out),
        }
    }
}

pub unsafe fn adamw(job: &AdamW) {
    // SAFETY: the job gives the types of its tensors, and `update` is called with those types.
    unsafe {
        let rate = scalar(job.options.rate_tensor).map_or(job.options.rate, f64::from);
        let options = AdamWOptions { rate, ..job.options };
        for tensor in &job.tensors {
            with_float!(job.weight_float, W => match (job.gradient_float, job.moment_float) {
                (Float::F32, Float::Bf16) => update::<W, f32, bf16>(&options, tensor),
                (Float::F32, _) => update::<W, f32, f32>(&options, tensor),
                (_, Float::Bf16) => update::<W, W, bf16>(&options, tensor),
                _ => update::<W, W, f32>(&options, tensor),
            });
        }
    }
}

unsafe fn update<W: Value, G: Value, M: Value>(options: &AdamWOptions, tensor: &AdamWTensor) {
    let count = &[tensor.count];
    // SAFETY: each tensor has `tensor.count` values, except for the scalars, and for the block scales, whose
    // size `layout` gives.
    unsafe {
        let [means, squares, largest_squares] =
            [tensor.mean, tensor.square, tensor.largest_square].map(|moment| slice_mut::<M>(moment, count));
        let (weights, step) = (slice_mut::<W>(tensor.weight, count), scalar(tensor.step).unwrap_or(1.));
        let moments = Moments { means, squares, largest_squares };
        let gradients = slice::<G>(tensor.gradient, count);
        if options.rounds_stochastically {
            adamw::update(&Stochastic::new(options, step, tensor.seed), weights, gradients, moments);
        } else {
            adamw::update(&Nearest::new(options, step), weights, gradients, moments);
        }
        match tensor.copy {
            None => {}
            Some(WeightCopy::Fp8 { codes, scale, amax }) => {
                let scale = 1. / scalar(scale).unwrap_or(1.);
                let mut largest = cast::cast::<W, E4m3>(weights, scale, slice_mut(codes, count));
                largest.include(scalar(amax).unwrap_or(0.));
                write_amax(amax, largest);
            }
            Some(WeightCopy::Mxfp8 { codes, block_scales, layout }) => {
                let rounded: Vec<_> = weights.par_iter().map(|weight| bf16::narrow(weight.widen())).collect();
                let out = packed_mut(layout, &Operand { data: codes, block_scales, ..Operand::default() });
                let (experts, rows) = layout.rows.stack();
                mxfp8::quantize_along_rows(&Group::equal(experts, rows), &rounded, MXFP8, out);
            }
        }
    }
}

unsafe fn scalar(address: Address) -> Option<f32> {
    // SAFETY: the caller passes the address of one FP32 value, or null.
    unsafe { slice(address, &[1]) }.first().copied()
}

unsafe fn write_amax(address: Address, amax: Amax) {
    // SAFETY: the caller passes the address of one FP32 output, or null.
    unsafe { slice_mut(address, &[1]) }.fill(amax.value());
}

unsafe fn widened(tensor: Typed, count: usize) -> Vec<f32> {
    // SAFETY: the caller passes the number of values that the tensor has.
    with_float!(tensor.float, T => unsafe { slice::<T>(tensor.address, &[count]) }.par_iter().map(|value| value.widen()).collect())
}

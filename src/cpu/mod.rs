//! Every op on the CPU. This file, layer.rs and dense.rs turn addresses into slices; the rest is safe code.

mod activation;
mod adamw;
mod cast;
mod dense;
mod gemm;
mod groups;
mod layer;
mod mxfp8;
mod nvfp4;
mod packed;
mod pool;
mod rmsnorm;
mod routing;

use half::bf16;
use ndarray::{ArrayView2, ArrayViewMut2};

use crate::backend::Job;
use crate::error::{Error, Result};
use crate::format::float::{Value, with_float};
use crate::format::mxfp8::BLOCK;
use crate::problem::{Address, Gemm, Layout, Mxfp8Rows, Operand, Precision, Product, Rows, Values};
use gemm::Matrix;
use groups::Group;
use packed::{Packed, PackedMut};

/// # Safety
/// As for [`crate::backend::Queue::run`].
pub unsafe fn run(job: &Job, threads: usize) -> Result<()> {
    // SAFETY: the caller vouches for every tensor of the job.
    pool::with_threads(threads)?.install(|| unsafe {
        match *job {
            Job::QuantizeNvfp4 { values, out, recipe, .. } => {
                let source = slice(values.bf16, &values.layout.bf16_shape());
                nvfp4::quantize(&groups(&values)?, source, recipe, packed_mut(values.layout, &out));
            }
            Job::QuantizeMxfp8 { values, along_rows, along_columns, recipe, .. } => {
                let (layout, groups) = (values.layout, groups(&values)?);
                let source = slice(values.bf16, &layout.bf16_shape());
                if let Some(out) = along_rows {
                    mxfp8::quantize_along_rows(&groups, source, recipe, packed_mut(layout, &out));
                }
                if let Some(out) = along_columns {
                    mxfp8::quantize_along_columns(
                        layout,
                        &groups,
                        source,
                        recipe,
                        packed_mut(layout.transposed(), &out),
                    );
                }
            }
            Job::Dequantize { source, values } => {
                let out = slice_mut(values.bf16, &values.layout.bf16_shape());
                packed(values.layout, &source).dequantize(&groups(&values)?, out);
            }
            Job::ConvertMxfp8Rows { tensor, quantize } => {
                with_float!(tensor.shape.float, T => convert_rows::<T>(&tensor, quantize))
            }
            Job::Gemm { ref gemm, .. } if gemm.partials.is_null() => multiply::<bf16>(gemm, gemm.out)?,
            Job::Gemm { ref gemm, .. } => multiply::<f32>(gemm, gemm.partials)?,
            Job::Sort { ref sort, .. } => layer::sort(sort)?,
            Job::Unsort(ref sort) => layer::unsort(sort)?,
            Job::RoundRows { .. } => return Err(Error::system("rounding rows", "only a GPU does that")),
            Job::GatherRows(ref job) => layer::gather_rows(job)?,
            Job::Epilogue { ref epilogue, ref shape, offsets, result } => {
                layer::epilogue(epilogue, shape, offsets, result)?
            }
            Job::Combine(ref job) => layer::combine(job),
            Job::SumDots(ref job) => layer::sum_dots(job),
            Job::Cast { source, target } => dense::cast(source, target),
            Job::ReducePartials { partials, target } => dense::reduce_partials(partials, target),
            Job::RmsNorm(ref job) => dense::rmsnorm(job),
            Job::AdamW(ref job) => dense::adamw(job),
        }
        Ok(())
    })
}

unsafe fn convert_rows<T: Value>(tensor: &Mxfp8Rows, quantize: bool) {
    let Mxfp8Rows { shape, values, codes, scales } = *tensor;
    let (blocks, all) = (&[shape.blocks()], &[shape.blocks(), BLOCK]);
    // SAFETY: `shape` gives the sizes of the three tensors, and the direction says which are outputs.
    unsafe {
        if quantize {
            mxfp8::quantize_rows::<T>(slice(values, all), slice_mut(codes, all), slice_mut(scales, blocks));
        } else {
            mxfp8::dequantize_rows::<T>(slice_mut(values, all), slice(codes, all), slice(scales, blocks));
        }
    }
}

unsafe fn multiply<T: Value>(gemm: &Gemm, out: Address) -> Result<()> {
    let Gemm { shape, offsets, a, b, .. } = gemm;
    let (count, rows, columns) = (shape.groups, shape.rows, shape.columns);
    let mismatch = |error| Error::system("viewing a tensor", error);
    // SAFETY: these are the shapes that `Product` documents, which the caller vouches for.
    unsafe {
        let dense = |operand: &Operand, rows, width| {
            ArrayView2::<bf16>::from_shape((rows, width), slice(operand.data, &[rows, width]))
                .map_err(mismatch)
        };
        let groups = Group::from_offsets(slice(*offsets, &[count]), rows)?;
        let scaling = dense::scaling(gemm);
        let out_shape = (shape.total_out_rows(), columns);
        let out = ArrayViewMut2::from_shape(out_shape, slice_mut::<T>(out, &shape.out_shape()))
            .map_err(mismatch)?;
        let (a, b) = match (shape.packed_layouts(), shape.product) {
            (Some([a_layout, b_layout]), _) if shape.precision.a_format().is_none() => {
                (Matrix::Bf16(dense(a, rows, a_layout.width)?), Matrix::Packed(packed(b_layout, b)))
            }
            (Some([a_layout, b_layout]), _) => {
                (Matrix::Packed(packed(a_layout, a)), Matrix::Packed(packed(b_layout, b)))
            }
            (_, Product::Forward { k }) => (
                Matrix::Bf16(dense(a, rows, k)?),
                match shape.precision {
                    Precision::Fp8(float) => {
                        let codes = ArrayView2::from_shape((columns, k), slice(b.data, &[columns, k]));
                        Matrix::Fp8(codes.map_err(mismatch)?, float)
                    }
                    _ => Matrix::Bf16(dense(b, count * columns, k)?),
                },
            ),
            (_, Product::InputGradient { k }) => {
                (Matrix::Bf16(dense(a, rows, k)?), Matrix::TransposedBf16(dense(b, count * k, columns)?))
            }
            (_, Product::WeightGradient { out_rows }) => (
                Matrix::TransposedBf16(dense(a, rows, out_rows)?),
                Matrix::TransposedBf16(dense(b, rows, columns)?),
            ),
        };
        gemm::multiply(shape, &groups, [&a, &b], scaling.as_ref(), out);
    }
    Ok(())
}

unsafe fn groups(values: &Values) -> Result<Vec<Group>> {
    match values.layout.rows {
        Rows::Grouped { groups, rows } => {
            // SAFETY: grouped rows come with one offset for each group.
            Group::from_offsets(unsafe { slice(values.offsets, &[groups]) }, rows)
        }
        other => Ok(Group::equal(other.stack().0, other.stack().1)),
    }
}

unsafe fn packed<'a>(layout: Layout, operand: &Operand) -> Packed<'a> {
    let global_scales =
        if operand.per_row_global_scales { layout.rows.total() } else { layout.global_scale_count() };
    // SAFETY: `layout` gives the shapes of the operand's tensors.
    unsafe {
        Packed {
            layout,
            codes: slice(operand.data, &layout.codes_shape()),
            block_scales: slice(operand.block_scales, &layout.block_scales_shape()),
            global_scales: slice(operand.global_scales, &[global_scales]),
            per_row_global_scales: operand.per_row_global_scales
                || matches!(layout.rows, Rows::Grouped { .. }),
        }
    }
}

unsafe fn packed_mut<'a>(layout: Layout, operand: &Operand) -> PackedMut<'a> {
    // SAFETY: as in `packed`, and these are outputs.
    unsafe {
        PackedMut {
            layout,
            codes: slice_mut(operand.data, &layout.codes_shape()),
            block_scales: slice_mut(operand.block_scales, &layout.block_scales_shape()),
            global_scales: slice_mut(operand.global_scales, &[layout.global_scale_count()]),
        }
    }
}

unsafe fn slice<'a, T>(address: Address, shape: &[usize]) -> &'a [T] {
    match shape.iter().product() {
        // An optional tensor that was not given.
        _ if address.is_null() => &[],
        0 => &[],
        // SAFETY: the caller names a live, dense, aligned tensor of this shape.
        length => unsafe { std::slice::from_raw_parts(address.pointer(), length) },
    }
}

unsafe fn slice_mut<'a, T>(address: Address, shape: &[usize]) -> &'a mut [T] {
    match shape.iter().product() {
        _ if address.is_null() => &mut [],
        0 => &mut [],
        // SAFETY: as in `slice`, and an output overlaps nothing.
        length => unsafe { std::slice::from_raw_parts_mut(address.pointer(), length) },
    }
}

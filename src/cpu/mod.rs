//! The CPU back end, which runs every op. This file, layer.rs, low_rank.rs, dense.rs and refresh.rs turn
//! addresses into slices, and pass them to safe code. The only other unsafe code is in pool.rs.

mod activation;
mod adamw;
mod cast;
mod dense;
mod fp8_block;
mod gemm;
mod groups;
mod layer;
mod low_rank;
mod mxfp4;
mod mxfp8;
mod nvfp4;
mod packed;
mod pool;
mod refresh;
mod rmsnorm;
mod routing;

use half::bf16;
use ndarray::{ArrayView2, ArrayViewMut2};

use crate::error::{Error, Result};
use crate::format::Format;
use crate::format::float::{Value, with_float};
use crate::format::mxfp8::BLOCK;
use crate::problem::{
    Address, GatherRows, Gemm, Job, Layout, Mxfp8Rows, Operand, PackWeights, Product, Rows, Values,
};
use gemm::Matrix;
use groups::Group;
use packed::{Packed, PackedMut};

/// # Safety
/// As for [`crate::backend::Queue::run`].
pub unsafe fn run(job: &Job, threads: usize) -> Result<()> {
    // SAFETY: the caller vouches for every tensor of the job.
    pool::with_threads(threads)?.install(|| unsafe {
        match *job {
            Job::QuantizeNvfp4 { values: Values { only_if, .. }, .. }
            | Job::QuantizeMxfp8 { values: Values { only_if, .. }, .. }
            | Job::QuantizeMxfp4 { values: Values { only_if, .. }, .. }
            | Job::QuantizeFp8Block { values: Values { only_if, .. }, .. }
            | Job::TransposeFp8Block { only_if, .. }
            | Job::Dequantize { values: Values { only_if, .. }, .. }
            | Job::PackWeights(PackWeights { only_if, .. })
                if refresh::is_needless(only_if) => {}
            Job::QuantizeNvfp4 { values, out, recipe, .. } => {
                let source = slice(values.bf16, &values.layout.bf16_shape());
                nvfp4::quantize(
                    &groups(values.layout.rows, values.offsets)?,
                    source,
                    recipe,
                    packed_mut(values.layout, &out),
                );
            }
            Job::QuantizeMxfp8 { values, forms: [along_rows, along_columns], recipe, .. } => {
                let (layout, groups) = (values.layout, groups(values.layout.rows, values.offsets)?);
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
            Job::QuantizeMxfp4 { values, out } => {
                let (layout, groups) = (values.layout, groups(values.layout.rows, values.offsets)?);
                mxfp4::quantize(&groups, slice(values.bf16, &layout.bf16_shape()), packed_mut(layout, &out));
            }
            Job::QuantizeFp8Block { values, rows, columns } => {
                let (layout, groups) = (values.layout, groups(values.layout.rows, values.offsets)?);
                fp8_block::quantize_along_rows(
                    &groups,
                    slice(values.bf16, &layout.bf16_shape()),
                    packed_mut(layout, &rows),
                );
                if let Some(out) = columns {
                    fp8_block::transpose(&packed(layout, &rows), packed_mut(layout.transposed(), &out));
                }
            }
            Job::TransposeFp8Block { source, layout, out, .. } => {
                fp8_block::transpose(&packed(layout, &source), packed_mut(layout.transposed(), &out))
            }
            Job::Dequantize { source, values } => {
                let out = slice_mut(values.bf16, &values.layout.bf16_shape());
                packed(values.layout, &source).dequantize(&groups(values.layout.rows, values.offsets)?, out);
            }
            Job::Shuffle { source, target, layout } => {
                let bytes = &[layout.rows.total(), layout.row_bytes()];
                nvfp4::shuffle(slice(source, bytes), slice_mut(target, bytes), layout.format);
            }
            Job::ConvertMxfp8Rows { tensor, quantize } => {
                with_float!(tensor.shape.float, T => convert_rows::<T>(&tensor, quantize))
            }
            Job::Sort { ref sort, .. } => layer::sort(sort)?,
            Job::Unsort(ref sort) => layer::unsort(sort)?,
            Job::RoundRows { .. }
            | Job::Decode { .. }
            | Job::TransposeMxfp8 { .. }
            | Job::GatherRows(GatherRows { gather: None, .. } | GatherRows { interleaves: true, .. }) => {
                return Err(Error::system("converting rows for a GEMM", "only a GPU does that"));
            }
            Job::GatherRows(ref job @ GatherRows { gather: Some(gather), .. }) => {
                layer::gather_rows(job, gather)?
            }
            Job::AddLowRank(ref gemm) => low_rank::add(gemm)?,
            Job::Epilogue { ref epilogue, groups, rows, offsets, result } => {
                layer::epilogue(epilogue, groups, rows, offsets, result)?
            }
            Job::Combine(ref job) => layer::combine(job),
            Job::SumDots(ref job) => layer::sum_dots(job),
            Job::Cast { source, target } => dense::cast(source, target),
            Job::ReducePartials { partials, target } => dense::reduce_partials(partials, target),
            Job::RmsNorm(ref job) => dense::rmsnorm(job),
            Job::AdamW(ref job) => dense::adamw(job),
            Job::FindChanges { ref job, .. } => refresh::find_changes(job),
            Job::PackWeights(ref job) => refresh::pack_weights(job),
            Job::RecastFp8Copies(ref job) => refresh::recast_fp8_copies(job),
        }
        Ok(())
    })
}

/// # Safety
/// As for [`crate::backend::Queue::multiply`].
pub unsafe fn multiply(gemm: &Gemm, threads: usize) -> Result<()> {
    // SAFETY: the caller vouches for every tensor of the GEMM.
    pool::with_threads(threads)?.install(|| unsafe {
        let dims = [gemm.shape.total_out_rows(), gemm.shape.columns];
        if gemm.partials.is_null() {
            multiply_into::<bf16>(gemm, slice_mut(gemm.out, &dims))
        } else {
            multiply_into::<f32>(gemm, slice_mut(gemm.partials, &dims))
        }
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

unsafe fn multiply_into<T: Value>(gemm: &Gemm, out: &mut [T]) -> Result<()> {
    let (shape, [a, b]) = (&gemm.shape, gemm.shape.layouts());
    let mismatch = |error| Error::system("viewing a tensor", error);
    // SAFETY: the shape gives the layouts of the tensors, which the caller vouches for.
    unsafe {
        let matrix = |operand: &Operand, layout: Layout, k_major: bool| {
            if layout.format != Format::Bf16 {
                return Ok(Matrix::Packed(packed(layout, operand)));
            }
            let dims = [layout.rows.total(), layout.width];
            let values = ArrayView2::from_shape(dims, slice(operand.data, &dims)).map_err(mismatch)?;
            Result::Ok(if k_major { Matrix::Bf16(values) } else { Matrix::TransposedBf16(values) })
        };
        let a = matrix(&gemm.a, a, !matches!(shape.product, Product::WeightGradient { .. }))?;
        let b = matrix(&gemm.b, b, matches!(shape.product, Product::Forward { .. }))?;
        let groups = Group::from_offsets(slice(gemm.offsets, &[shape.groups]), shape.rows)?;
        let dims = [shape.total_out_rows(), shape.columns];
        let out = ArrayViewMut2::from_shape(dims, out).map_err(mismatch)?;
        gemm::multiply(shape, &groups, [&a, &b], dense::scaling(gemm).as_ref(), out);
    }
    Ok(())
}

unsafe fn groups(rows: Rows, offsets: Address) -> Result<Vec<Group>> {
    match rows {
        Rows::Grouped { groups, rows } => {
            // SAFETY: grouped rows come with one offset for each group.
            Group::from_offsets(unsafe { slice(offsets, &[groups]) }, rows)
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
            codes: slice(operand.data, &[layout.rows.total(), layout.row_bytes()]),
            block_scales: slice(operand.block_scales, &[layout.block_scale_bytes()]),
            global_scales: slice(operand.global_scales, &[global_scales]),
            per_row_global_scales: operand.per_row_global_scales
                || matches!(layout.rows, Rows::Grouped { .. }),
        }
    }
}

unsafe fn packed_mut<'a>(layout: Layout, operand: &Operand) -> PackedMut<'a> {
    // SAFETY: `layout` gives the shapes of the operand's tensors, which are outputs and overlap nothing.
    unsafe {
        PackedMut {
            layout,
            codes: slice_mut(operand.data, &[layout.rows.total(), layout.row_bytes()]),
            block_scales: slice_mut(operand.block_scales, &[layout.block_scale_bytes()]),
            global_scales: slice_mut(operand.global_scales, &[layout.global_scale_count()]),
        }
    }
}

unsafe fn slice<'a, T>(address: Address, shape: &[usize]) -> &'a [T] {
    match shape.iter().product() {
        // A null address is an optional tensor that was not given.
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
        // SAFETY: the caller names a live, dense, aligned tensor of this shape, which overlaps no other.
        length => unsafe { std::slice::from_raw_parts_mut(address.pointer(), length) },
    }
}

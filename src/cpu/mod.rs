//! Every op on the CPU. This file turns addresses into slices; the rest is safe code.

mod convert;
mod gemm;
mod groups;
mod pool;

use half::bf16;
use ndarray::{ArrayView2, ArrayViewMut2};

use crate::backend::Job;
use crate::error::{Error, Result};
use crate::problem::{Address, Conversion, Format, Gemm, Layout, Operand, Product};
use convert::Nvfp4Mut;
use gemm::Matrix;
use groups::{Group, Nvfp4};

/// # Safety
/// As for [`crate::backend::Queue::run`].
pub unsafe fn run(job: &Job, threads: usize) -> Result<()> {
    // SAFETY: the caller vouches for every tensor of the job.
    pool::with_threads(threads)?.install(|| unsafe {
        match job {
            Job::Quantize { tensor, recipe, .. } => {
                let Conversion { layout, offsets, bf16, nvfp4 } = *tensor;
                let out = Nvfp4Mut {
                    codes: slice_mut(nvfp4.data, &layout.codes_shape()),
                    block_scales: slice_mut(nvfp4.block_scales, &layout.block_scales_shape()),
                    global_scales: slice_mut(nvfp4.global_scales, &[layout.global_scale_count()]),
                };
                convert::quantize(
                    layout,
                    &groups(layout, offsets)?,
                    slice(bf16, &layout.bf16_shape()),
                    *recipe,
                    out,
                );
            }
            Job::Dequantize(Conversion { layout, offsets, bf16, nvfp4 }) => {
                let out = slice_mut(*bf16, &layout.bf16_shape());
                convert::dequantize(&packed(*layout, nvfp4), &groups(*layout, *offsets)?, out);
            }
            Job::Gemm { gemm, .. } => multiply(gemm)?,
        }
        Ok(())
    })
}

unsafe fn multiply(gemm: &Gemm) -> Result<()> {
    let Gemm { shape, offsets, left, right, out } = gemm;
    let (count, rows, columns) = (shape.groups, shape.rows, shape.columns);
    let mismatch = |error| Error::system("viewing a tensor", error);
    // SAFETY: these are the shapes that `Product` documents, which the caller vouches for.
    unsafe {
        let dense = |operand: &Operand, rows, width| {
            ArrayView2::<bf16>::from_shape((rows, width), slice(operand.data, &[rows, width]))
                .map_err(mismatch)
        };
        let groups = Group::from_offsets(slice(*offsets, &[count]), rows)?;
        let out_shape = (shape.total_out_rows(), columns);
        let out =
            ArrayViewMut2::from_shape(out_shape, slice_mut(*out, &shape.out_shape())).map_err(mismatch)?;
        let (left, right) = match (shape.format, shape.product) {
            (Format::Nvfp4, Product::Forward { depth: width }) => (
                Matrix::Nvfp4(packed(Layout::Activations { groups: count, rows, width }, left)),
                Matrix::Nvfp4(packed(Layout::Weights { experts: count, rows: columns, width }, right)),
            ),
            (_, Product::Forward { depth }) => {
                (Matrix::Bf16(dense(left, rows, depth)?), Matrix::Bf16(dense(right, count * columns, depth)?))
            }
            (_, Product::InputGradient { depth }) => (
                Matrix::Bf16(dense(left, rows, depth)?),
                Matrix::TransposedBf16(dense(right, count * depth, columns)?),
            ),
            (_, Product::WeightGradient { out_rows }) => (
                Matrix::TransposedBf16(dense(left, rows, out_rows)?),
                Matrix::TransposedBf16(dense(right, rows, columns)?),
            ),
        };
        gemm::multiply(shape, &groups, &left, &right, out);
    }
    Ok(())
}

unsafe fn groups(layout: Layout, offsets: Address) -> Result<Vec<Group>> {
    match layout {
        Layout::Activations { groups, rows, .. } => {
            // SAFETY: activations come with one offset for each group.
            Group::from_offsets(unsafe { slice(offsets, &[groups]) }, rows)
        }
        Layout::Weights { experts, rows, .. } => Ok(Group::equal(experts, rows)),
    }
}

unsafe fn packed<'a>(layout: Layout, operand: &Operand) -> Nvfp4<'a> {
    let global_scales =
        if operand.per_row_global_scales { layout.total_rows() } else { layout.global_scale_count() };
    // SAFETY: `layout` gives the shapes of the operand's three tensors.
    unsafe {
        Nvfp4 {
            width: layout.width(),
            codes: slice(operand.data, &layout.codes_shape()),
            block_scales: slice(operand.block_scales, &layout.block_scales_shape()),
            global_scales: slice(operand.global_scales, &[global_scales]),
            per_row_global_scales: operand.per_row_global_scales
                || matches!(layout, Layout::Activations { .. }),
        }
    }
}

unsafe fn slice<'a, T>(address: Address, shape: &[usize]) -> &'a [T] {
    match shape.iter().product() {
        // An empty tensor's address is null.
        0 => &[],
        // SAFETY: the caller names a live, dense, aligned tensor of this shape.
        length => unsafe { std::slice::from_raw_parts(address.pointer(), length) },
    }
}

unsafe fn slice_mut<'a, T>(address: Address, shape: &[usize]) -> &'a mut [T] {
    match shape.iter().product() {
        0 => &mut [],
        // SAFETY: as in `slice`, and an output overlaps nothing.
        length => unsafe { std::slice::from_raw_parts_mut(address.pointer(), length) },
    }
}

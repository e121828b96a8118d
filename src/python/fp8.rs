//! The ops on FP8 with no block scales.

use pyo3::prelude::*;

use super::tensor::{Call, Input, Object, dtype_of};
use crate::backend::Job;
use crate::format::float::Float;
use crate::problem::{
    Address, CastTarget, DType, Fp8Scaling, Gemm, GemmShape, Operand, Partials, Typed, View,
};

/// A new tensor to round into, then its amax if that is wanted.
fn empty_target<'py>(
    call: &mut Call<'py>,
    shape: &[usize],
    (name, dtype): (&'static str, Object<'py>),
    scale: Option<Input<'py>>,
    with_amax: bool,
    beside: &View,
) -> PyResult<(Vec<Object<'py>>, CastTarget)> {
    let dtype = dtype_of(&dtype)?;
    let float = dtype.float(name, DType::FLOATS)?;
    scale.as_ref().map(|scale| scale.view.check_one_or_each(DType::F32, &[], beside)).transpose()?;
    let (result, address) = call.empty(shape, &dtype)?;
    let (largest, amax) = with_amax.then(|| call.empty(&[], &DType::F32)).transpose()?.unzip();
    let (count, scale) = (shape.iter().product(), call.dense_if_given(scale.as_ref())?);
    let target =
        CastTarget { values: Typed { address, float }, count, scale, amax: amax.unwrap_or_default() };
    Ok(([result].into_iter().chain(largest).collect(), target))
}

#[pyfunction]
#[pyo3(signature = (x, dtype, scale=None, with_amax=false))]
pub fn cast_fp8<'py>(
    x: Object<'py>,
    dtype: Object<'py>,
    scale: Option<Object<'py>>,
    with_amax: bool,
) -> PyResult<Vec<Object<'py>>> {
    let (x, scale) = (Input::new("x", x)?, Input::optional("scale", scale)?);
    let mut call = Call::new("cast_fp8", &x)?;
    let (results, target) =
        empty_target(&mut call, &x.view.shape, ("dtype", dtype), scale, with_amax, &x.view)?;
    let source = call.typed(&x, DType::FLOATS)?;
    // SAFETY: the target has the source's shape.
    unsafe { call.run(&Job::Cast { source, target }) }?;
    Ok(results)
}

/// A checked GEMM that has no output yet.
struct Matmul<'py> {
    call: Call<'py>,
    a: Input<'py>,
    gemm: Gemm,
}

impl<'py> Matmul<'py> {
    fn new(
        op: &str,
        [a, b]: [Object<'py>; 2],
        [scale_a, scale_b, bias]: [Option<Object<'py>>; 3],
        alpha: f32,
    ) -> PyResult<Self> {
        let (a, b) = (Input::new("a", a)?, Input::new("b", b)?);
        let shape = GemmShape::fp8(&a.view, &b.view)?;
        let (mut call, GemmShape { rows, columns, .. }) = (Call::new(op, &a)?, shape);
        let mut scaled = |name, scale, shapes: &[&[usize]]| {
            let Some(scale) = Input::optional(name, scale)? else { return Ok(Operand::default()) };
            let per_row_global_scales = scale.view.check_one_or_each(DType::F32, shapes, &a.view)?;
            PyResult::Ok(Operand {
                global_scales: call.dense(&scale)?,
                per_row_global_scales,
                ..Operand::default()
            })
        };
        let a_scales = scaled("scale_a", scale_a, &[&[rows, 1], &[rows]])?;
        let b_scales = scaled("scale_b", scale_b, &[&[1, columns], &[columns]])?;
        let bias = Input::optional("bias", bias)?.map(|bias| {
            bias.view.check_like(bias.view.dtype.clone(), &[columns], &a.view)?;
            call.typed(&bias, DType::WIDE_FLOATS)
        });
        let scaling = Fp8Scaling { alpha, bias: bias.transpose()? };
        let operands = [a_scales, Operand { data: call.dense_transposed(&b)?, ..b_scales }];
        let gemm = Gemm { scaling, ..Gemm::plain(shape, Address::default(), operands, Address::default()) };
        Ok(Self { call, a, gemm })
    }

    fn check_addend(&self, c: &Input) -> PyResult<Float> {
        c.view.check_like(c.view.dtype.clone(), &self.gemm.shape.out_shape(), &self.a.view)?;
        Ok(c.view.float(DType::WIDE_FLOATS)?)
    }

    /// # Safety
    /// The target and the addend came from this call, and have the shape of the product.
    unsafe fn run(&mut self, target: CastTarget, addend: Option<(Typed, f32)>) -> PyResult<()> {
        let Self { call, a, gemm } = self;
        // As in BLAS, nothing that a beta of zero multiplies is read.
        let addend = addend.filter(|&(_, beta)| beta != 0.);
        let is_fused = target.values.float == Float::Bf16
            && addend.is_none()
            && target.scale.is_null()
            && target.amax.is_null();
        if is_fused {
            gemm.out = target.values.address;
        } else {
            gemm.partials = call.scratch(target.count * size_of::<f32>())?;
        }
        let source = call.typed(a, DType::FP8)?;
        gemm.a.data = call.empty(&a.view.shape, &DType::Bf16)?.1;
        // SAFETY: `new` checked the operands, what was added has their sizes, and the caller vouches for the rest.
        unsafe {
            call.run(&Job::Cast { source, target: CastTarget::bf16(gemm.a.data, a.view.count()) })?;
            call.run_gemm(*gemm, false)?;
            if !is_fused {
                call.run(&Job::ReducePartials {
                    partials: Partials { partials: gemm.partials, splits: 1, addend },
                    target,
                })?;
            }
        }
        Ok(())
    }
}

#[pyfunction]
#[pyo3(signature = (a, b, out_dtype, scale_a=None, scale_b=None, bias=None, alpha=1., c=None, beta=1., out_scale=None, with_amax=false))]
#[allow(clippy::too_many_arguments)]
pub fn fp8_matmul<'py>(
    a: Object<'py>,
    b: Object<'py>,
    out_dtype: Object<'py>,
    scale_a: Option<Object<'py>>,
    scale_b: Option<Object<'py>>,
    bias: Option<Object<'py>>,
    alpha: f32,
    c: Option<Object<'py>>,
    beta: f32,
    out_scale: Option<Object<'py>>,
    with_amax: bool,
) -> PyResult<Vec<Object<'py>>> {
    let mut matmul = Matmul::new("fp8_matmul", [a, b], [scale_a, scale_b, bias], alpha)?;
    let addend = Input::optional("c", c)?
        .map(|c| {
            PyResult::Ok((Typed { float: matmul.check_addend(&c)?, address: matmul.call.dense(&c)? }, beta))
        })
        .transpose()?;
    let (shape, scale) = (matmul.gemm.shape.out_shape(), Input::optional("out_scale", out_scale)?);
    let (results, target) =
        empty_target(&mut matmul.call, &shape, ("out_dtype", out_dtype), scale, with_amax, &matmul.a.view)?;
    // SAFETY: the addend was checked, and the target made, to the product's shape.
    unsafe { matmul.run(target, addend) }?;
    Ok(results)
}

#[pyfunction]
#[pyo3(signature = (c, a, b, scale_a=None, scale_b=None, bias=None, alpha=1., beta=1.))]
#[allow(clippy::too_many_arguments)]
pub fn fp8_accumulate<'py>(
    c: Object<'py>,
    a: Object<'py>,
    b: Object<'py>,
    scale_a: Option<Object<'py>>,
    scale_b: Option<Object<'py>>,
    bias: Option<Object<'py>>,
    alpha: f32,
    beta: f32,
) -> PyResult<()> {
    let (c, mut matmul) =
        (Input::new("c", c)?, Matmul::new("fp8_accumulate", [a, b], [scale_a, scale_b, bias], alpha)?);
    let values = Typed { float: matmul.check_addend(&c)?, address: matmul.call.writable(&c)? };
    let target = CastTarget { values, ..CastTarget::bf16(values.address, c.view.count()) };
    // SAFETY: `c` was checked against the product's shape.
    unsafe { matmul.run(target, Some((values, beta))) }?;
    matmul.call.write_back()
}

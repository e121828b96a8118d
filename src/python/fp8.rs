//! The ops on plain FP8, which has no block scales: a cast and two dense GEMMs.

use pyo3::prelude::*;

use super::gemm::GemmCall;
use super::operand::OperandInput;
use super::tensor::{Call, Input, Object, dtype_of};
use crate::format::float::Float;
use crate::format::{DType, Format};
use crate::problem::{CastTarget, GemmShape, Job, Typed, View};

/// Allocates the output of a cast. The returned tensors are the output, and then an FP32 scalar for the amax
/// if `with_amax`. Any `scale` must be on the device of `beside`.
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
    unsafe { call.lower.run(&Job::Cast { source, target }) }?;
    Ok(results)
}

/// Reads an operand whose format follows from its dtype, which must be one of `dtypes`.
fn operand<'py>(name: &'static str, object: Object<'py>, dtypes: &[DType]) -> PyResult<OperandInput<'py>> {
    let mut operand = OperandInput::new(Format::E4m3, [(name, object)])?;
    operand.format = match operand.data.view.float(dtypes)? {
        Float::E4m3 => Format::E4m3,
        Float::E5m2 => Format::E5m2,
        _ => Format::Bf16,
    };
    Ok(operand)
}

/// Checks the arguments that both GEMM ops share, and returns the GEMM without an output.
fn matmul<'py>(
    op: &str,
    [a, b]: [Object<'py>; 2],
    [scale_a, scale_b, bias]: [Option<Object<'py>>; 3],
    alpha: f32,
    exact: bool,
) -> PyResult<GemmCall<'py>> {
    let operands = [operand("a", a, &[DType::E4m3, DType::E5m2, DType::Bf16])?, operand("b", b, DType::FP8)?];
    let shape @ GemmShape { rows, columns, .. } =
        GemmShape::fp8(&operands.each_ref().map(OperandInput::views), exact)?;
    // SAFETY: `GemmShape::fp8` has just checked the operands.
    let mut matmul = unsafe { GemmCall::new(op, shape, &operands, None) }?;
    let GemmCall { call, gemm, first } = &mut matmul;
    for (operand, name, scale, shapes) in [
        (&mut gemm.a, "scale_a", scale_a, [&[rows, 1][..], &[rows]]),
        (&mut gemm.b, "scale_b", scale_b, [&[1, columns], &[columns]]),
    ] {
        if let Some(scale) = Input::optional(name, scale)? {
            operand.per_row_global_scales = scale.view.check_one_or_each(DType::F32, &shapes, first)?;
            operand.global_scales = call.dense(&scale)?;
        }
    }
    if let Some(bias) = Input::optional("bias", bias)? {
        bias.view.check_like(bias.view.dtype.clone(), &[columns], first)?;
        gemm.bias = Some(call.typed(&bias, DType::WIDE_FLOATS)?);
    }
    gemm.alpha = alpha;
    Ok(matmul)
}

fn check_addend(matmul: &GemmCall, c: &Input) -> PyResult<Float> {
    c.view.check_like(c.view.dtype.clone(), &matmul.gemm.shape.out_shape(), &matmul.first)?;
    Ok(c.view.float(DType::WIDE_FLOATS)?)
}

#[pyfunction]
#[pyo3(signature = (a, b, out_dtype, scale_a=None, scale_b=None, bias=None, alpha=1., c=None, beta=1., out_scale=None, with_amax=false, exact=false))]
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
    exact: bool,
) -> PyResult<Vec<Object<'py>>> {
    let mut matmul = matmul("fp8_matmul", [a, b], [scale_a, scale_b, bias], alpha, exact)?;
    let addend = Input::optional("c", c)?
        .map(|c| {
            PyResult::Ok((Typed { float: check_addend(&matmul, &c)?, address: matmul.call.dense(&c)? }, beta))
        })
        .transpose()?;
    let (shape, scale) = (matmul.gemm.shape.out_shape(), Input::optional("out_scale", out_scale)?);
    let (results, target) =
        empty_target(&mut matmul.call, &shape, ("out_dtype", out_dtype), scale, with_amax, &matmul.first)?;
    // SAFETY: the addend was checked against the product's shape, and the target was allocated in that shape.
    unsafe { matmul.call.lower.gemm_into(matmul.gemm, target, addend) }?;
    Ok(results)
}

#[pyfunction]
#[pyo3(signature = (c, a, b, scale_a=None, scale_b=None, bias=None, alpha=1., beta=1., exact=false))]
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
    exact: bool,
) -> PyResult<()> {
    let (c, mut matmul) =
        (Input::new("c", c)?, matmul("fp8_accumulate", [a, b], [scale_a, scale_b, bias], alpha, exact)?);
    let values = Typed { float: check_addend(&matmul, &c)?, address: matmul.call.writable(&c)? };
    let target = CastTarget { values, ..CastTarget::bf16(values.address, c.view.count()) };
    // SAFETY: `c` was checked against the product's shape.
    unsafe { matmul.call.lower.gemm_into(matmul.gemm, target, Some((values, beta))) }?;
    matmul.call.write_back()
}

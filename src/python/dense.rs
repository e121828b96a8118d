//! The ops of dense layers: `linear`, and RMSNorm fused with a quantizer.

use pyo3::prelude::*;

use super::gemm::GemmCall;
use super::operand::{OperandInput, empty_operand};
use super::tensor::{Call, Input, Object};
use crate::error::{Error, choose};
use crate::format::activation::Activation;
use crate::format::forward::ForwardRecipe;
use crate::format::nvfp4::Recipe;
use crate::format::{DType, Format};
use crate::problem::{Bounded, Epilogue, GemmShape, Job, Layout, RmsNorm, Rows};

const WEIGHT: [&str; 3] = ["weight", "weight.block_scales", "weight.global_scales"];

/// Computes `activation(x @ weight.T + bias)`. If `x` is in BF16, it is first quantized as the recipe says.
///
/// Returns the result in BF16. With `bounds`, which stand in for each output row's amax, it returns the
/// result's three NVFP4 tensors instead. If `keep_hidden`, the product before the bias and the activation
/// follows.
#[pyfunction]
#[allow(clippy::too_many_arguments)]
pub fn _linear<'py>(
    x_format: &str,
    x: Vec<Object<'py>>,
    weight_format: &str,
    weight: Vec<Object<'py>>,
    bias: Option<Object<'py>>,
    activation: Option<&str>,
    bounds: Option<Object<'py>>,
    batch_invariant: bool,
    keep_hidden: bool,
    recipe: &str,
) -> PyResult<Vec<Object<'py>>> {
    let (activation, bounds) = (Activation::of_dense_layer(activation)?, Input::optional("bounds", bounds)?);
    let ForwardRecipe { rows: format, weights, exact, quantizer: recipe, .. } = recipe.parse()?;
    let operands = [
        OperandInput::tagged("x", x_format, x)?,
        OperandInput::stored(WEIGHT, weight_format, weight, weights)?,
    ];
    let mut linear = GemmCall::by_weights("_linear", operands, true, None, None, exact)?;
    let GemmShape { rows, columns: width, .. } = linear.gemm.shape;
    let bias = linear.input("bias", bias, DType::Bf16, &[width])?;
    let mut epilogue = Epilogue { bias, is_dense: true, ..Epilogue::activating(activation, width)? };
    let mut results = Vec::new();
    if let Some(bounds) = &bounds {
        let per_row = bounds.view.check_one_or_each(DType::Bf16, &[&[rows]], &linear.first)?;
        let layout = Layout { format: Format::Nvfp4, rows: Rows::Grouped { groups: 1, rows }, width };
        if layout.padded_width() != width {
            return Err(
                Error::argument("weight", "have N a multiple of 32 to quantize the output", width).into()
            );
        }
        let out;
        (results, out) = empty_operand(&mut linear.call, layout)?;
        if rows == 0 {
            // With no rows no kernel runs, so the block scales, which are all padding, are zeroed here.
            results[1].call_method0("zero_")?;
        }
        let (bounds, block_scales, global_scales) =
            (linear.call.dense(bounds)?, out.block_scales, out.global_scales);
        (epilogue.out, epilogue.bounded) =
            (out.data, Some(Bounded { layout, bounds, per_row, block_scales, global_scales }));
    }
    let has_epilogue =
        activation != Activation::Identity || !bias.is_null() || bounds.is_some() || keep_hidden;
    if has_epilogue && bounds.is_none() {
        let result;
        (result, epilogue.out) = linear.output(width, DType::Bf16)?;
        results.push(result);
    }
    if keep_hidden || !has_epilogue {
        let hidden;
        (hidden, linear.gemm.out) = linear.output(width, DType::Bf16)?;
        results.push(hidden);
    }
    linear.gemm.epilogue = has_epilogue.then_some(epilogue);
    let GemmCall { call, mut gemm, .. } = linear;
    // SAFETY: the inputs were checked against the GEMM's shape, which also gave each output its size.
    unsafe {
        if gemm.shape.a == Format::Bf16 && format != Format::Bf16 {
            gemm.shape = gemm.shape.with_a(format)?;
            call.lower.quantize_and_multiply(gemm, recipe, !batch_invariant)?;
        } else {
            call.lower.gemm(gemm, !batch_invariant)?;
        }
    }
    Ok(results)
}

#[pyfunction]
#[pyo3(signature = (x, weight, residual=None, eps=1e-6, format="nvfp4", four_over_six=false, arithmetic="flashinfer", bound=448, error="mae"))]
#[allow(clippy::too_many_arguments)]
pub fn rmsnorm_quantize<'py>(
    x: Object<'py>,
    weight: Object<'py>,
    residual: Option<Object<'py>>,
    eps: f32,
    format: &str,
    four_over_six: bool,
    arithmetic: &str,
    bound: i64,
    error: &str,
) -> PyResult<Vec<Object<'py>>> {
    let (x, weight, residual) =
        (Input::new("x", x)?, Input::new("weight", weight)?, Input::optional("residual", residual)?);
    let format = choose("format", format, [("nvfp4", Format::Nvfp4), ("mxfp8", Format::Mxfp8)])?;
    let recipe = Recipe::new(four_over_six, arithmetic, bound, error)?;
    let layout =
        RmsNorm::layout(format, &x.view, &weight.view, residual.as_ref().map(|input| &input.view), eps)?;
    let mut call = Call::new("rmsnorm_quantize", &x)?;
    let (mut results, out) = empty_operand(&mut call, layout)?;
    let (result, sum) =
        residual.as_ref().map(|_| call.empty(&x.view.shape, &DType::Bf16)).transpose()?.unzip();
    results.extend(result);
    let (input, residual, weight) =
        (call.dense(&x)?, call.dense_if_given(residual.as_ref())?, call.dense(&weight)?);
    let job =
        RmsNorm { layout, input, residual, weight, sum: sum.unwrap_or_default(), out, recipe, epsilon: eps };
    // SAFETY: `layout` was checked against the inputs, and gave the outputs their shapes.
    unsafe { call.lower.run(&Job::RmsNorm(job)) }?;
    Ok(results)
}

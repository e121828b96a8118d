//! The ops that quantize, dequantize, shuffle and multiply NVFP4. docs/rollouts.md defines the shuffled
//! layout.

use pyo3::prelude::*;

use super::gemm::GemmCall;
use super::halves::Source;
use super::operand::{OperandInput, empty_operand};
use super::tensor::{Call, Input, Object};
use crate::format::Format;
use crate::format::forward::ForwardRecipe;
use crate::format::nvfp4::Recipe;
use crate::problem::{Job, Layout, OperandViews};

// The names by which errors refer to an operand's codes, block scales and global scales.
const DEQUANTIZED: [&str; 3] = ["packed", "block_scales", "global_scales"];
const ACTIVATIONS: [&str; 3] = ["activations", "activation_block_scales", "activation_token_scales"];
const WEIGHT: [&str; 3] = ["weight", "weight_block_scales", "weight_expert_scales"];

fn nvfp4<'py>(names: [&'static str; 3], parts: [Object<'py>; 3]) -> PyResult<OperandInput<'py>> {
    OperandInput::new(Format::Nvfp4, names.into_iter().zip(parts))
}

type Quantized<'py> = (Object<'py>, Object<'py>, Object<'py>);

#[pyfunction]
#[pyo3(signature = (matrix, offsets, four_over_six=false, arithmetic="flashinfer", inf_is_nan=false, bound=448, error="mae"))]
pub fn quantize_nvfp4_activations<'py>(
    matrix: Object<'py>,
    offsets: Object<'py>,
    four_over_six: bool,
    arithmetic: &str,
    inf_is_nan: bool,
    bound: i64,
    error: &str,
) -> PyResult<Quantized<'py>> {
    let recipe = Recipe { inf_is_nan, ..Recipe::new(four_over_six, arithmetic, bound, error)? };
    quantize("quantize_nvfp4_activations", &Source::activations(Format::Nvfp4, matrix, offsets)?, recipe)
}

#[pyfunction]
#[pyo3(signature = (weight_rows, four_over_six=false, arithmetic="flashinfer", up_rows=None, bound=448, error="mae", scale_search=false, for_fp8=false))]
#[allow(clippy::too_many_arguments)]
pub fn quantize_nvfp4_weights<'py>(
    weight_rows: Object<'py>,
    four_over_six: bool,
    arithmetic: &str,
    up_rows: Option<Object<'py>>,
    bound: i64,
    error: &str,
    scale_search: bool,
    for_fp8: bool,
) -> PyResult<Quantized<'py>> {
    let recipe = Recipe::new(four_over_six, arithmetic, bound, error)?.for_weights(scale_search, for_fp8);
    quantize("quantize_nvfp4_weights", &Source::weights(Format::Nvfp4, weight_rows, up_rows)?, recipe)
}

/// Quantizes weights straight into the shuffled layout.
#[pyfunction]
pub fn _quantize_shuffled<'py>(weight_rows: Object<'py>, recipe: &str) -> PyResult<Quantized<'py>> {
    let ForwardRecipe { weight_quantizer, .. } = recipe.parse()?;
    quantize(
        "_quantize_shuffled",
        &Source::weights(Format::ShuffledNvfp4, weight_rows, None)?,
        weight_quantizer,
    )
}

/// Converts NVFP4 weights' codes from the standard layout to the shuffled one, or back if `undoes`. Returns a
/// new tensor.
#[pyfunction]
pub fn _shuffle<'py>(codes: Object<'py>, undoes: bool) -> PyResult<Object<'py>> {
    let mut formats = [Format::Nvfp4, Format::ShuffledNvfp4];
    formats.rotate_left(usize::from(undoes));
    let codes = Input::new("codes", codes)?;
    let views =
        OperandViews { format: formats[0], data: &codes.view, block_scales: None, global_scales: None };
    let (layout, mut call) = (Layout::of_packed_weights(&views)?, Call::new("_shuffle", &codes)?);
    let (shape, source) = (Layout { format: formats[1], ..layout }.codes_shape(), call.dense(&codes)?);
    let (result, target) = call.empty(&shape, &formats[1].codec().dtypes[0])?;
    // SAFETY: `layout` was checked against the codes, and both layouts have the same size.
    unsafe { call.lower.run(&Job::Shuffle { source, target, layout }) }?;
    Ok(result)
}

fn quantize<'py>(op: &str, source: &Source<'py>, recipe: Recipe) -> PyResult<Quantized<'py>> {
    let mut call = Call::new(op, &source.first)?;
    let (parts, out) = empty_operand(&mut call, source.layout)?;
    let values = source.values(&mut call)?;
    // SAFETY: the layout was checked against the inputs, and gave the outputs their shapes.
    unsafe { call.lower.quantize_nvfp4(values, out, recipe) }?;
    Ok((parts[0].clone(), parts[1].clone(), parts[2].clone()))
}

#[pyfunction]
pub fn dequantize_nvfp4_activations<'py>(
    packed: Object<'py>,
    block_scales: Object<'py>,
    global_scales: Object<'py>,
    offsets: Object<'py>,
) -> PyResult<Object<'py>> {
    let input = nvfp4(DEQUANTIZED, [packed, block_scales, global_scales])?;
    input.dequantize("dequantize_nvfp4_activations", Some(&Input::new("offsets", offsets)?))
}

#[pyfunction]
pub fn dequantize_nvfp4_weights<'py>(
    packed: Object<'py>,
    block_scales: Object<'py>,
    global_scales: Object<'py>,
) -> PyResult<Object<'py>> {
    nvfp4(DEQUANTIZED, [packed, block_scales, global_scales])?.dequantize("dequantize_nvfp4_weights", None)
}

#[pyfunction]
pub fn grouped_nvfp4_gemm<'py>(
    activations: Object<'py>,
    weight: Object<'py>,
    activation_block_scales: Object<'py>,
    weight_block_scales: Object<'py>,
    offsets: Object<'py>,
    activation_token_scales: Object<'py>,
    weight_expert_scales: Object<'py>,
) -> PyResult<Object<'py>> {
    let a = nvfp4(ACTIVATIONS, [activations, activation_block_scales, activation_token_scales])?;
    let b = nvfp4(WEIGHT, [weight, weight_block_scales, weight_expert_scales])?;
    GemmCall::by_weights("grouped_nvfp4_gemm", [a, b], true, Some(offsets), None, false)?.result()
}

#[pyfunction]
pub fn grouped_nvfp4_weight_only_gemm<'py>(
    matrix: Object<'py>,
    weight: Object<'py>,
    weight_block_scales: Object<'py>,
    offsets: Object<'py>,
    weight_expert_scales: Object<'py>,
) -> PyResult<Object<'py>> {
    let operands = [
        OperandInput::bf16("matrix", matrix)?,
        nvfp4(WEIGHT, [weight, weight_block_scales, weight_expert_scales])?,
    ];
    GemmCall::by_weights("grouped_nvfp4_weight_only_gemm", operands, true, Some(offsets), None, false)?
        .result()
}

#[pyfunction]
pub fn grouped_nvfp4_input_gradient<'py>(
    gradient: Object<'py>,
    weight: Object<'py>,
    weight_block_scales: Object<'py>,
    offsets: Object<'py>,
    weight_expert_scales: Object<'py>,
) -> PyResult<Object<'py>> {
    let operands = [
        OperandInput::bf16("gradient", gradient)?,
        nvfp4(WEIGHT, [weight, weight_block_scales, weight_expert_scales])?,
    ];
    GemmCall::by_weights("grouped_nvfp4_input_gradient", operands, false, Some(offsets), None, false)?
        .result()
}

//! The ops that quantize, dequantize and multiply MXFP8.

use pyo3::prelude::*;

use super::gemm::GemmCall;
use super::halves::Source;
use super::operand::{OperandInput, empty_operand};
use super::tensor::{Call, Input, Object, dtype_of};
use crate::error::{Error, choose};
use crate::format::forward::ForwardRecipe;
use crate::format::mxfp8::{Rebase, Recipe};
use crate::format::{DType, Format};
use crate::problem::{Address, Gather, Job, Layout, Mxfp8Rows, RowsShape, Values};

fn mxfp8<'py>(
    codes: (&'static str, Object<'py>),
    block_scales: (&'static str, Object<'py>),
) -> PyResult<OperandInput<'py>> {
    OperandInput::new(Format::Mxfp8, [codes, block_scales])
}

#[pyfunction]
pub fn quantize_mxfp8_rows(x: Object<'_>) -> PyResult<(Object<'_>, Object<'_>)> {
    let x = Input::new("x", x)?;
    let shape = RowsShape::of_values(&x.view)?;
    let mut call = Call::new("quantize_mxfp8_rows", &x)?;
    let (data, codes) = call.empty(&x.view.shape, &DType::E4m3)?;
    let (block_scales, scales) = call.empty(&shape.scales_shape(), &DType::E8m0)?;
    let tensor = Mxfp8Rows { shape, values: call.dense(&x)?, codes, scales };
    // SAFETY: `shape` was checked against the input, and gave the outputs their shapes.
    unsafe { call.lower.run(&Job::ConvertMxfp8Rows { tensor, quantize: true }) }?;
    Ok((data, block_scales))
}

#[pyfunction]
pub fn dequantize_mxfp8_rows<'py>(
    data: Object<'py>,
    scales: Object<'py>,
    dtype: Object<'py>,
) -> PyResult<Object<'py>> {
    let (data, scales, dtype) = (Input::new("data", data)?, Input::new("scales", scales)?, dtype_of(&dtype)?);
    let shape = RowsShape::of_codes(&data.view, &scales.view, &dtype)?;
    let mut call = Call::new("dequantize_mxfp8_rows", &data)?;
    let (out, values) = call.empty(&data.view.shape, &dtype)?;
    let tensor = Mxfp8Rows { shape, values, codes: call.dense(&data)?, scales: call.dense(&scales)? };
    // SAFETY: `shape` was checked against the inputs, and the output has their shape and its dtype.
    unsafe { call.lower.run(&Job::ConvertMxfp8Rows { tensor, quantize: false }) }?;
    Ok(out)
}

#[pyfunction]
#[pyo3(signature = (matrix, offsets, along="rows", rebase="never", inf_is_nan=false))]
pub fn quantize_mxfp8_activations<'py>(
    matrix: Object<'py>,
    offsets: Object<'py>,
    along: &str,
    rebase: &str,
    inf_is_nan: bool,
) -> PyResult<Vec<Object<'py>>> {
    let source = Source::activations(Format::Mxfp8, matrix, offsets)?;
    quantize("quantize_mxfp8_activations", &source, along, rebase, inf_is_nan)
}

#[pyfunction]
#[pyo3(signature = (weight_rows, along="rows", rebase="never", inf_is_nan=false, up_rows=None))]
pub fn quantize_mxfp8_weights<'py>(
    weight_rows: Object<'py>,
    along: &str,
    rebase: &str,
    inf_is_nan: bool,
    up_rows: Option<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    let source = Source::weights(Format::Mxfp8, weight_rows, up_rows)?;
    quantize("quantize_mxfp8_weights", &source, along, rebase, inf_is_nan)
}

/// Quantizes `source` along its rows, its columns or both. Returns the codes and the scales of each form,
/// with the form along rows first. To `rebase` is to give the four blocks of a span of 128 values one scale,
/// which Hopper's FP8 tensor cores need (see docs/numerics.md).
fn quantize<'py>(
    op: &str,
    source: &Source<'py>,
    along: &str,
    rebase: &str,
    inf_is_nan: bool,
) -> PyResult<Vec<Object<'py>>> {
    let layout = source.layout;
    let (rows, columns) = choose(
        "along",
        along,
        [("rows", (true, false)), ("columns", (false, true)), ("both", (true, true))],
    )?;
    let mut call = Call::new(op, &source.first)?;
    let rebases = [
        ("never", Rebase::Never),
        ("lossless", Rebase::Lossless),
        ("gemm", call.lower.queue.backend.gemm_rebase(false)),
    ];
    let recipe = Recipe { rebase: choose("rebase", rebase, rebases)?, inf_is_nan };
    let mut outputs = Vec::new();
    let mut empty = |layout| {
        let (tensors, operand) = empty_operand(&mut call, layout)?;
        outputs.extend(tensors);
        PyResult::Ok(operand)
    };
    let along_rows = rows.then(|| empty(layout)).transpose()?;
    let along_columns = columns.then(|| empty(layout.transposed())).transpose()?;
    let values = source.values(&mut call)?;
    // SAFETY: `layout` was checked against the inputs, and gave the outputs their shapes.
    unsafe {
        call.lower.run(&Job::QuantizeMxfp8 {
            values,
            gather: None,
            forms: [along_rows, along_columns],
            recipe,
        })
    }?;
    Ok(outputs)
}

/// Gathers the rows `tokens` of a BF16 matrix and quantizes them along their columns, for a weight gradient.
#[pyfunction]
pub fn _quantize_gathered_columns<'py>(
    matrix: Object<'py>,
    offsets: Object<'py>,
    tokens: Object<'py>,
    exact: bool,
) -> PyResult<Vec<Object<'py>>> {
    let (matrix, offsets, tokens) =
        (Input::new("matrix", matrix)?, Input::new("offsets", offsets)?, Input::new("tokens", tokens)?);
    let layout = Layout::of_source(Format::Mxfp8, &matrix.view.gathered(&tokens.view)?, Some(&offsets.view))?;
    let mut call = Call::new("_quantize_gathered_columns", &matrix)?;
    let (result, out) = empty_operand(&mut call, layout.transposed())?;
    let values = Values::new(layout, call.dense(&offsets)?, call.dense(&matrix)?);
    let gather = Gather { sources: call.dense(&tokens)?, rows: matrix.view.shape[0], is_b: false };
    // SAFETY: `layout` was checked against the inputs, and gave the outputs their shapes.
    unsafe { call.lower.quantize_mxfp8(values, Some(gather), [None, Some(out)], exact) }?;
    Ok(result)
}

/// Takes a matrix that is quantized along its rows, and quantizes it again along its columns, for a weight
/// gradient. Any `tokens` gather the rows first.
#[pyfunction]
pub fn _transpose_rows<'py>(
    codes: Object<'py>,
    scales: Object<'py>,
    offsets: Object<'py>,
    tokens: Option<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    let rows = mxfp8(("codes", codes), ("scales", scales))?;
    let (offsets, tokens) = (Input::new("offsets", offsets)?, Input::optional("tokens", tokens)?);
    let layout = match &tokens {
        Some(tokens) => Layout::of_gathered_activations(&rows.views(), &offsets.view, &tokens.view)?,
        None => Layout::of_packed_activations(&rows.views(), &offsets.view)?,
    };
    let mut call = Call::new("_transpose_rows", &rows.data)?;
    let (result, out) = empty_operand(&mut call, layout.transposed())?;
    let values = Values::new(layout, call.dense(&offsets)?, Address::default());
    let sources = tokens.map(|tokens| call.dense(&tokens)).transpose()?;
    let gather = sources.map(|sources| Gather { sources, rows: rows.data.view.shape[0], is_b: false });
    let source = rows.operand(&mut call, false)?;
    // SAFETY: `layout` was checked against the inputs, and gave the outputs their shapes.
    unsafe { call.lower.transpose_mxfp8(values, gather, [source, out]) }?;
    Ok(result)
}

/// Takes NVFP4, MXFP4 or MXFP8 weights that are quantized along K. Quantizes the values that the recipe's
/// forward multiplies to MXFP8 along N, for the input gradient.
#[pyfunction]
pub fn _requantize_weights<'py>(
    format: &str,
    weight: Vec<Object<'py>>,
    recipe: &str,
) -> PyResult<Vec<Object<'py>>> {
    let ForwardRecipe { rows, exact, .. } = recipe.parse()?;
    let weight = OperandInput::tagged("weight", format, weight)?;
    if weight.format == Format::Fp8Block {
        return Err(Error::argument("format", "be 'nvfp4', 'mxfp4' or 'mxfp8'", format).into());
    }
    let layout =
        Layout { format: weight.format.multiplying(rows), ..Layout::of_packed_weights(&weight.views())? };
    let mut call = Call::new("_requantize_weights", &weight.data)?;
    let (result, out) = empty_operand(&mut call, Layout { format: Format::Mxfp8, ..layout }.transposed())?;
    let source = weight.operand(&mut call, false)?;
    let recipe = Recipe { rebase: call.lower.queue.backend.gemm_rebase(exact), inf_is_nan: true };
    // SAFETY: `layout` was checked against the inputs, and gave the outputs their shapes.
    unsafe { call.lower.requantize_weights(source, layout, out, recipe, Address::default()) }?;
    Ok(result)
}

#[pyfunction]
pub fn dequantize_mxfp8_weights<'py>(data: Object<'py>, block_scales: Object<'py>) -> PyResult<Object<'py>> {
    mxfp8(("data", data), ("block_scales", block_scales))?.dequantize("dequantize_mxfp8_weights", None)
}

#[pyfunction]
#[pyo3(signature = (activations, weight, activation_block_scales, weight_block_scales, offsets, exact=false))]
pub fn grouped_mxfp8_gemm<'py>(
    activations: Object<'py>,
    weight: Object<'py>,
    activation_block_scales: Object<'py>,
    weight_block_scales: Object<'py>,
    offsets: Object<'py>,
    exact: bool,
) -> PyResult<Object<'py>> {
    let a = mxfp8(("activations", activations), ("activation_block_scales", activation_block_scales))?;
    let b = mxfp8(("weight", weight), ("weight_block_scales", weight_block_scales))?;
    GemmCall::by_weights("grouped_mxfp8_gemm", [a, b], true, Some(offsets), None, exact)?.result()
}

#[pyfunction]
#[pyo3(signature = (gradient, matrix, gradient_block_scales, matrix_block_scales, offsets, exact=false))]
pub fn grouped_mxfp8_weight_gradient<'py>(
    gradient: Object<'py>,
    matrix: Object<'py>,
    gradient_block_scales: Object<'py>,
    matrix_block_scales: Object<'py>,
    offsets: Object<'py>,
    exact: bool,
) -> PyResult<Object<'py>> {
    let a = mxfp8(("gradient", gradient), ("gradient_block_scales", gradient_block_scales))?;
    let b = mxfp8(("matrix", matrix), ("matrix_block_scales", matrix_block_scales))?;
    GemmCall::weight_gradient("grouped_mxfp8_weight_gradient", [a, b], offsets, None, false, exact)?.result()
}

//! The ops that quantize, transpose and dequantize block FP8. The format has no GEMM op of its own: it uses
//! those that take any format, such as `_multiply`.

use pyo3::prelude::*;

use super::halves::Source;
use super::operand::{OperandInput, empty_operand};
use super::tensor::{Call, Object};
use crate::format::Format;
use crate::problem::{Address, Job, Layout};

fn weights<'py>(data: Object<'py>, block_scales: Object<'py>) -> PyResult<OperandInput<'py>> {
    OperandInput::new(Format::Fp8Block, [("data", data), ("block_scales", block_scales)])
}

#[pyfunction]
pub fn _quantize_fp8_block_activations<'py>(
    matrix: Object<'py>,
    offsets: Object<'py>,
) -> PyResult<Vec<Object<'py>>> {
    quantize(
        "_quantize_fp8_block_activations",
        &Source::activations(Format::Fp8Block, matrix, offsets)?,
        false,
    )
}

#[pyfunction]
#[pyo3(signature = (weight_rows, with_transposed=false, up_rows=None))]
pub fn _quantize_fp8_block_weights<'py>(
    weight_rows: Object<'py>,
    with_transposed: bool,
    up_rows: Option<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    quantize(
        "_quantize_fp8_block_weights",
        &Source::weights(Format::Fp8Block, weight_rows, up_rows)?,
        with_transposed,
    )
}

/// Returns the codes and scales of `source` along its rows. If `with_transposed`, those along its columns
/// follow.
fn quantize<'py>(op: &str, source: &Source<'py>, with_transposed: bool) -> PyResult<Vec<Object<'py>>> {
    let mut call = Call::new(op, &source.first)?;
    let (mut results, rows) = empty_operand(&mut call, source.layout)?;
    let (more, columns) =
        with_transposed.then(|| empty_operand(&mut call, source.layout.transposed())).transpose()?.unzip();
    results.extend(more.into_iter().flatten());
    let values = source.values(&mut call)?;
    // SAFETY: the layout was checked against the inputs, and gave the outputs their shapes.
    unsafe { call.lower.run(&Job::QuantizeFp8Block { values, rows, columns }) }?;
    Ok(results)
}

#[pyfunction]
pub fn _transpose_fp8_block_weights<'py>(
    data: Object<'py>,
    block_scales: Object<'py>,
) -> PyResult<Vec<Object<'py>>> {
    let weight = weights(data, block_scales)?;
    let layout = Layout::of_packed_weights(&weight.views())?;
    let mut call = Call::new("_transpose_fp8_block_weights", &weight.data)?;
    let (results, out) = empty_operand(&mut call, layout.transposed())?;
    let source = weight.operand(&mut call, false)?;
    // SAFETY: `layout` was checked against the inputs, and gave the outputs their shapes.
    unsafe { call.lower.run(&Job::TransposeFp8Block { source, layout, out, only_if: Address::default() }) }?;
    Ok(results)
}

#[pyfunction]
pub fn _dequantize_fp8_block_weights<'py>(
    data: Object<'py>,
    block_scales: Object<'py>,
) -> PyResult<Object<'py>> {
    weights(data, block_scales)?.dequantize("_dequantize_fp8_block_weights", None)
}

//! The ops that quantize and dequantize MXFP4 weights. The format has no GEMM op of its own: it uses those that
//! take any format, such as `_multiply`.

use pyo3::prelude::*;

use super::halves::Source;
use super::operand::{OperandInput, empty_operand};
use super::tensor::{Call, Object};
use crate::format::Format;
use crate::problem::Job;

#[pyfunction]
#[pyo3(signature = (weight_rows, up_rows=None))]
pub fn _quantize_mxfp4_weights<'py>(
    weight_rows: Object<'py>,
    up_rows: Option<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    let source = Source::weights(Format::Mxfp4, weight_rows, up_rows)?;
    let mut call = Call::new("_quantize_mxfp4_weights", &source.first)?;
    let (parts, out) = empty_operand(&mut call, source.layout)?;
    let values = source.values(&mut call)?;
    // SAFETY: the layout was checked against the inputs, and gave the outputs their shapes.
    unsafe { call.lower.run(&Job::QuantizeMxfp4 { values, out }) }?;
    Ok(parts)
}

#[pyfunction]
pub fn _dequantize_mxfp4_weights<'py>(data: Object<'py>, block_scales: Object<'py>) -> PyResult<Object<'py>> {
    OperandInput::new(Format::Mxfp4, [("data", data), ("block_scales", block_scales)])?
        .dequantize("_dequantize_mxfp4_weights", None)
}

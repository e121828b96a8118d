//! The BF16 GEMMs, which the backward pass runs.

use pyo3::prelude::*;

use super::tensor::{Call, Input, Object};
use crate::problem::{FactorViews, GemmShape, Operand};

#[pyfunction]
pub fn grouped_bf16_gemm<'py>(
    matrix: Object<'py>,
    weight: Object<'py>,
    offsets: Object<'py>,
) -> PyResult<Object<'py>> {
    let (matrix, weight) = (Input::new("matrix", matrix)?, Input::new("weight", weight)?);
    let offsets = Input::new("offsets", offsets)?;
    let transposed = weight.is_transposed;
    let factors = [&matrix.view, &weight.view].map(FactorViews::Bf16);
    let shape = GemmShape::of_factors(&factors, Some(&offsets.view), None, transposed, false)?;
    let mut call = Call::new("grouped_bf16_gemm", &offsets)?;
    let b = if transposed { call.dense_transposed(&weight)? } else { call.dense(&weight)? };
    let operands = [call.dense(&matrix)?, b].map(Operand::bf16);
    // SAFETY: `shape` was checked against these operands.
    unsafe { call.multiply(shape, operands, &offsets) }
}

#[pyfunction]
pub fn grouped_bf16_weight_gradient<'py>(
    gradient: Object<'py>,
    matrix: Object<'py>,
    offsets: Object<'py>,
) -> PyResult<Object<'py>> {
    let (gradient, matrix) = (Input::new("gradient", gradient)?, Input::new("matrix", matrix)?);
    let offsets = Input::new("offsets", offsets)?;
    let shape = GemmShape::bf16_weight_gradient(&gradient.view, &matrix.view, &offsets.view)?;
    let mut call = Call::new("grouped_bf16_weight_gradient", &offsets)?;
    let operands = [call.dense(&gradient)?, call.dense(&matrix)?].map(Operand::bf16);
    // SAFETY: `shape` was checked against these operands.
    unsafe { call.multiply(shape, operands, &offsets) }
}

//! The NVFP4 ops.

use pyo3::prelude::*;

use super::packed::{PackedInput, empty_operand, source_layout};
use super::tensor::{Call, Input, Object};
use crate::backend::Job;
use crate::format::Format;
use crate::format::nvfp4::Recipe;
use crate::problem::{FactorViews, GemmShape, Operand, Values};

type Quantized<'py> = (Object<'py>, Object<'py>, Object<'py>);

#[pyfunction]
#[pyo3(signature = (matrix, offsets, four_over_six=false, arithmetic="flashinfer", inf_is_nan=false))]
pub fn quantize_nvfp4_activations<'py>(
    matrix: Object<'py>,
    offsets: Object<'py>,
    four_over_six: bool,
    arithmetic: &str,
    inf_is_nan: bool,
) -> PyResult<Quantized<'py>> {
    let (matrix, offsets) = (Input::new("matrix", matrix)?, Input::new("offsets", offsets)?);
    let recipe = Recipe { arithmetic: arithmetic.parse()?, four_over_six, inf_is_nan };
    quantize("quantize_nvfp4_activations", &matrix, Some(&offsets), recipe)
}

#[pyfunction]
#[pyo3(signature = (weight_rows, four_over_six=false, arithmetic="flashinfer"))]
pub fn quantize_nvfp4_weights<'py>(
    weight_rows: Object<'py>,
    four_over_six: bool,
    arithmetic: &str,
) -> PyResult<Quantized<'py>> {
    let recipe = Recipe { arithmetic: arithmetic.parse()?, four_over_six, inf_is_nan: false };
    quantize("quantize_nvfp4_weights", &Input::new("weight_rows", weight_rows)?, None, recipe)
}

fn quantize<'py>(
    op: &str,
    input: &Input<'py>,
    offsets: Option<&Input<'py>>,
    recipe: Recipe,
) -> PyResult<Quantized<'py>> {
    let layout = source_layout(Format::Nvfp4, input, offsets)?;
    let mut call = Call::new(op, input)?;
    let (parts, out) = empty_operand(&mut call, layout)?;
    let scratch = call.scratch(call.backend.nvfp4_scratch_bytes(layout))?;
    let values = Values { layout, offsets: call.dense_if_given(offsets)?, bf16: call.dense(input)? };
    // SAFETY: `layout` was checked against the inputs, and gave the outputs their shapes.
    unsafe { call.run(&Job::QuantizeNvfp4 { values, out, recipe, scratch }) }?;
    Ok((parts[0].clone(), parts[1].clone(), parts[2].clone()))
}

fn dequantize_input<'py>(
    (packed, block_scales, global_scales): Quantized<'py>,
) -> PyResult<PackedInput<'py>> {
    PackedInput::nvfp4(("packed", packed), ("block_scales", block_scales), ("global_scales", global_scales))
}

#[pyfunction]
pub fn dequantize_nvfp4_activations<'py>(
    packed: Object<'py>,
    block_scales: Object<'py>,
    global_scales: Object<'py>,
    offsets: Object<'py>,
) -> PyResult<Object<'py>> {
    let input = dequantize_input((packed, block_scales, global_scales))?;
    input.dequantize("dequantize_nvfp4_activations", Some(&Input::new("offsets", offsets)?))
}

#[pyfunction]
pub fn dequantize_nvfp4_weights<'py>(
    packed: Object<'py>,
    block_scales: Object<'py>,
    global_scales: Object<'py>,
) -> PyResult<Object<'py>> {
    dequantize_input((packed, block_scales, global_scales))?.dequantize("dequantize_nvfp4_weights", None)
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
    let a = PackedInput::nvfp4(
        ("activations", activations),
        ("activation_block_scales", activation_block_scales),
        ("activation_token_scales", activation_token_scales),
    )?;
    let b = weight_input(weight, weight_block_scales, weight_expert_scales)?;
    let offsets = Input::new("offsets", offsets)?;
    let factors = [a.views(), b.views()].map(FactorViews::Packed);
    let shape = GemmShape::of_factors(&factors, Some(&offsets.view), None, true, false)?;
    let mut call = Call::new("grouped_nvfp4_gemm", &offsets)?;
    let operands = [a.operand(&mut call, false)?, b.operand(&mut call, true)?];
    // SAFETY: `shape` was checked against these operands.
    unsafe { call.multiply(shape, operands, &offsets) }
}

#[pyfunction]
pub fn grouped_nvfp4_weight_only_gemm<'py>(
    matrix: Object<'py>,
    weight: Object<'py>,
    weight_block_scales: Object<'py>,
    offsets: Object<'py>,
    weight_expert_scales: Object<'py>,
) -> PyResult<Object<'py>> {
    let weight = weight_input(weight, weight_block_scales, weight_expert_scales)?;
    multiply_by_weight(
        "grouped_nvfp4_weight_only_gemm",
        &Input::new("matrix", matrix)?,
        &weight,
        offsets,
        true,
    )
}

#[pyfunction]
pub fn grouped_nvfp4_input_gradient<'py>(
    gradient: Object<'py>,
    weight: Object<'py>,
    weight_block_scales: Object<'py>,
    offsets: Object<'py>,
    weight_expert_scales: Object<'py>,
) -> PyResult<Object<'py>> {
    let weight = weight_input(weight, weight_block_scales, weight_expert_scales)?;
    multiply_by_weight(
        "grouped_nvfp4_input_gradient",
        &Input::new("gradient", gradient)?,
        &weight,
        offsets,
        false,
    )
}

fn multiply_by_weight<'py>(
    op: &str,
    matrix: &Input<'py>,
    weight: &PackedInput<'py>,
    offsets: Object<'py>,
    transposed: bool,
) -> PyResult<Object<'py>> {
    let offsets = Input::new("offsets", offsets)?;
    let factors = [FactorViews::Bf16(&matrix.view), FactorViews::Packed(weight.views())];
    let shape = GemmShape::of_factors(&factors, Some(&offsets.view), None, transposed, false)?;
    let mut call = Call::new(op, &offsets)?;
    let operands = [Operand::bf16(call.dense(matrix)?), weight.operand(&mut call, transposed)?];
    // SAFETY: `shape` was checked against these operands.
    unsafe { call.multiply(shape, operands, &offsets) }
}

fn weight_input<'py>(
    codes: Object<'py>,
    block_scales: Object<'py>,
    scales: Object<'py>,
) -> PyResult<PackedInput<'py>> {
    PackedInput::nvfp4(
        ("weight", codes),
        ("weight_block_scales", block_scales),
        ("weight_expert_scales", scales),
    )
}

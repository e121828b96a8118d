//! The NVFP4 ops.

use pyo3::prelude::*;

use super::tensor::{Call, Input, Object};
use crate::backend::Job;
use crate::format::nvfp4::Recipe;
use crate::problem::{Conversion, DType, GemmShape, Layout, Nvfp4Views, Operand};

pub const KERNEL: &str = "nvfp4_moe";

type Quantized<'py> = (Object<'py>, Object<'py>, Object<'py>);

struct Nvfp4Input<'py> {
    codes: Input<'py>,
    block_scales: Input<'py>,
    global_scales: Input<'py>,
}

impl<'py> Nvfp4Input<'py> {
    fn new(names: [&'static str; 3], (codes, block_scales, global_scales): Quantized<'py>) -> PyResult<Self> {
        Ok(Self {
            codes: Input::new(names[0], codes)?,
            block_scales: Input::new(names[1], block_scales)?,
            global_scales: Input::new(names[2], global_scales)?,
        })
    }

    fn views(&self) -> Nvfp4Views<'_> {
        Nvfp4Views {
            codes: &self.codes.view,
            block_scales: &self.block_scales.view,
            global_scales: &self.global_scales.view,
        }
    }

    fn operand(&self, call: &mut Call<'py>, transposed: bool) -> PyResult<Operand> {
        Ok(Operand {
            data: if transposed { call.dense_transposed(&self.codes)? } else { call.dense(&self.codes)? },
            block_scales: call.dense(&self.block_scales)?,
            global_scales: call.dense(&self.global_scales)?,
            per_row_global_scales: self.global_scales.view.shape.len() == 2,
        })
    }
}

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
    let layout = Layout::of_bf16_activations(&matrix.view, &offsets.view)?;
    quantize(
        layout,
        &matrix,
        Some(&offsets),
        Recipe { arithmetic: arithmetic.parse()?, four_over_six, inf_is_nan },
    )
}

#[pyfunction]
#[pyo3(signature = (weight_rows, four_over_six=false, arithmetic="flashinfer"))]
pub fn quantize_nvfp4_weights<'py>(
    weight_rows: Object<'py>,
    four_over_six: bool,
    arithmetic: &str,
) -> PyResult<Quantized<'py>> {
    let weight = Input::new("weight_rows", weight_rows)?;
    let layout = Layout::of_bf16_weights(&weight.view)?;
    quantize(
        layout,
        &weight,
        None,
        Recipe { arithmetic: arithmetic.parse()?, four_over_six, inf_is_nan: false },
    )
}

fn quantize<'py>(
    layout: Layout,
    input: &Input<'py>,
    offsets: Option<&Input<'py>>,
    recipe: Recipe,
) -> PyResult<Quantized<'py>> {
    let mut call = Call::new(KERNEL, input)?;
    let (codes, data) = call.empty(&layout.codes_shape(), &DType::U8)?;
    let (blocks, block_scales) = call.empty(&layout.block_scales_shape(), &DType::E4m3)?;
    let (globals, global_scales) = call.empty(&[layout.global_scale_count()], &DType::F32)?;
    let scratch = call.scratch(call.backend.quantize_scratch_bytes(layout))?;
    let tensor = Conversion {
        layout,
        offsets: offsets.map(|offsets| call.dense(offsets)).transpose()?.unwrap_or_default(),
        bf16: call.dense(input)?,
        nvfp4: Operand { data, block_scales, global_scales, per_row_global_scales: false },
    };
    // SAFETY: `layout` was checked against the inputs, and gave the outputs their shapes.
    unsafe { call.run(&Job::Quantize { tensor, recipe, scratch }) }?;
    Ok((codes, blocks, globals))
}

const DEQUANTIZE_NAMES: [&str; 3] = ["packed", "block_scales", "global_scales"];

#[pyfunction]
pub fn dequantize_nvfp4_activations<'py>(
    packed: Object<'py>,
    block_scales: Object<'py>,
    global_scales: Object<'py>,
    offsets: Object<'py>,
) -> PyResult<Object<'py>> {
    let input = Nvfp4Input::new(DEQUANTIZE_NAMES, (packed, block_scales, global_scales))?;
    let offsets = Input::new("offsets", offsets)?;
    dequantize(Layout::of_nvfp4_activations(&input.views(), &offsets.view)?, &input, Some(&offsets))
}

#[pyfunction]
pub fn dequantize_nvfp4_weights<'py>(
    packed: Object<'py>,
    block_scales: Object<'py>,
    global_scales: Object<'py>,
) -> PyResult<Object<'py>> {
    let input = Nvfp4Input::new(DEQUANTIZE_NAMES, (packed, block_scales, global_scales))?;
    dequantize(Layout::of_nvfp4_weights(&input.views())?, &input, None)
}

fn dequantize<'py>(
    layout: Layout,
    input: &Nvfp4Input<'py>,
    offsets: Option<&Input<'py>>,
) -> PyResult<Object<'py>> {
    let mut call = Call::new(KERNEL, &input.codes)?;
    let (out, bf16) = call.empty(&layout.bf16_shape(), &DType::Bf16)?;
    let offsets = offsets.map(|offsets| call.dense(offsets)).transpose()?.unwrap_or_default();
    let tensor = Conversion { layout, offsets, bf16, nvfp4: input.operand(&mut call, false)? };
    // SAFETY: `layout` was checked against the inputs, and gave the output its shape.
    unsafe { call.run(&Job::Dequantize(tensor)) }?;
    Ok(out)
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
    let left = Nvfp4Input::new(
        ["activations", "activation_block_scales", "activation_token_scales"],
        (activations, activation_block_scales, activation_token_scales),
    )?;
    let right = Nvfp4Input::new(
        ["weight", "weight_block_scales", "weight_expert_scales"],
        (weight, weight_block_scales, weight_expert_scales),
    )?;
    let offsets = Input::new("offsets", offsets)?;
    let shape = GemmShape::nvfp4(&left.views(), &right.views(), &offsets.view)?;
    let mut call = Call::new(KERNEL, &offsets)?;
    let operands = [left.operand(&mut call, false)?, right.operand(&mut call, true)?];
    // SAFETY: `shape` was checked against these operands.
    unsafe { call.multiply(shape, operands, &offsets) }
}

//! The ops of the fused layer: its whole forward pass, and for training its GEMMs and their epilogues.

use pyo3::prelude::*;

use super::gemm::GemmCall;
use super::operand::{OperandInput, empty_operand};
use super::tensor::{Call, Input, Object, host_error};
use crate::format::DType;
use crate::format::activation::Activation;
use crate::format::forward::ForwardRecipe;
use crate::problem::{
    Address, Backward, DOT_VALUES, Epilogue, GemmShape, Layer, LayerShape, Quantized, SortShape,
};

const GATE_UP: [&str; 3] = ["gate_up", "gate_up.block_scales", "gate_up.global_scales"];
const DOWN: [&str; 3] = ["down", "down.block_scales", "down.global_scales"];

/// An eager call on frozen weights comes here with no check in Python, so these errors are the ones that users read.
#[pyfunction]
#[allow(clippy::too_many_arguments)]
pub fn _infer<'py>(
    x_format: &str,
    x: Vec<Object<'py>>,
    gate_up: Vec<Object<'py>>,
    down: Vec<Object<'py>>,
    topk_ids: Object<'py>,
    topk_weights: Object<'py>,
    gate_up_bias: Option<Object<'py>>,
    down_bias: Option<Object<'py>>,
    activation: &str,
    recipe: &str,
) -> PyResult<Object<'py>> {
    let ForwardRecipe { rows, weights, exact, quantizer: recipe } = recipe.parse()?;
    let (x, ids) = (OperandInput::tagged("x", x_format, x)?, Input::new("topk_ids", topk_ids)?);
    let weights =
        [OperandInput::stored(GATE_UP, weights, gate_up)?, OperandInput::stored(DOWN, weights, down)?];
    let views = weights.each_ref().map(|weight| (weight.views(), weight.is_k_major(true)));
    let shape = LayerShape::new(&x.views(), views, &ids.view, activation.parse()?, rows, exact)?;
    let (SortShape { tokens, top_k, experts, .. }, [hidden, width]) =
        (shape.sort, shape.gemms.map(|gemm| gemm.columns));

    let (mut call, first) = (Call::for_gemm("_infer", &x.data)?, &x.data.view);
    let mut weight = |index: usize| weights[index].operand(&mut call, weights[index].is_k_major(true));
    let layer = Layer {
        shape,
        weights: [weight(0)?, weight(1)?],
        x: x.operand(&mut call, false)?,
        biases: [
            call.checked("gate_up_bias", gate_up_bias, DType::Bf16, &[experts, hidden], first)?,
            call.checked("down_bias", down_bias, DType::Bf16, &[experts, width], first)?,
        ],
        topk_ids: call.dense(&ids)?,
        topk_weights: call.checked(
            "topk_weights",
            Some(topk_weights),
            DType::F32,
            &[tokens, top_k],
            first,
        )?,
        recipe,
    };
    let mut result = call.py.None().into_bound(call.py);
    let out = || {
        let address;
        (result, address) = call.lower.host.empty(&[tokens, width], &DType::Bf16).map_err(host_error)?;
        Ok(address)
    };
    // SAFETY: each tensor was checked against the shape, which also gives the output its size.
    unsafe { call.lower.layer(&layer, out) }?;
    Ok(result)
}

#[pyfunction]
#[pyo3(signature = (matrix_format, matrix, weight_format, weight, offsets, tokens, bias, activation, exact, keeps_hidden, to_mxfp8, inner=None, outer=None))]
#[allow(clippy::too_many_arguments)]
pub fn _gather_activate<'py>(
    matrix_format: &str,
    matrix: Vec<Object<'py>>,
    weight_format: &str,
    weight: Vec<Object<'py>>,
    offsets: Object<'py>,
    tokens: Option<Object<'py>>,
    bias: Option<Object<'py>>,
    activation: &str,
    exact: bool,
    keeps_hidden: bool,
    to_mxfp8: bool,
    inner: Option<Object<'py>>,
    outer: Option<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    let operands = [
        OperandInput::tagged("matrix", matrix_format, matrix)?,
        OperandInput::weights("weight", weight_format, weight, true)?,
    ];
    let mut gemm = GemmCall::by_weights("_gather_activate", operands, true, Some(offsets), tokens, exact)?
        .adding(inner, outer)?;
    let GemmShape { groups, rows, columns, .. } = gemm.gemm.shape;
    let mut epilogue = Epilogue::activating(activation.parse()?, columns)?;
    epilogue.bias = gemm.input("bias", bias, DType::Bf16, &[groups, columns])?;
    let mut results = outputs(&mut gemm.call, &mut epilogue, [groups, rows], to_mxfp8)?;
    if keeps_hidden {
        let hidden;
        (hidden, gemm.gemm.out) = gemm.output(columns, DType::Bf16)?;
        results.push(hidden);
    }
    gemm.gemm.epilogue = Some(epilogue);
    // SAFETY: each tensor has the width that `Epilogue` documents.
    unsafe { gemm.call.lower.gemm(gemm.gemm, false) }?;
    Ok(results)
}

#[pyfunction]
#[pyo3(signature = (matrix_format, matrix, weight_format, weight, blocks_along_k, offsets, tokens, bias, activation, exact, hidden, used, row_weights, to_mxfp8, inner=None, outer=None))]
#[allow(clippy::too_many_arguments)]
pub fn _gather_differentiate<'py>(
    matrix_format: &str,
    matrix: Vec<Object<'py>>,
    weight_format: &str,
    weight: Vec<Object<'py>>,
    blocks_along_k: bool,
    offsets: Object<'py>,
    tokens: Option<Object<'py>>,
    bias: Option<Object<'py>>,
    activation: &str,
    exact: bool,
    hidden: Object<'py>,
    used: Option<Object<'py>>,
    row_weights: Object<'py>,
    to_mxfp8: bool,
    inner: Option<Object<'py>>,
    outer: Option<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    let activation: Activation = activation.parse()?;
    let operands = [
        OperandInput::tagged("matrix", matrix_format, matrix)?,
        OperandInput::tagged("weight", weight_format, weight)?,
    ];
    let mut gemm = GemmCall::by_weights(
        "_gather_differentiate",
        operands,
        blocks_along_k,
        Some(offsets),
        tokens,
        exact,
    )?
    .adding(inner, outer)?;
    let GemmShape { groups, rows, columns, .. } = gemm.gemm.shape;
    let hidden_width = columns * activation.inputs();
    let mut epilogue = Epilogue::activating(activation, hidden_width)?;
    epilogue.bias = gemm.input("bias", bias, DType::Bf16, &[groups, hidden_width])?;
    let hidden = gemm.input("hidden", Some(hidden), DType::Bf16, &[rows, hidden_width])?;
    let used = gemm.input("used", used, DType::Bf16, &[rows, columns])?;
    let row_weights = gemm.input("row_weights", Some(row_weights), DType::F32, &[rows])?;
    let (row_dots, dots) = gemm.output(columns.div_ceil(DOT_VALUES), DType::F32)?;
    epilogue.backward = Some(Backward { hidden, used, row_weights, grad_hidden: Address::default(), dots });
    let mut results = outputs(&mut gemm.call, &mut epilogue, [groups, rows], to_mxfp8)?;
    results.push(row_dots);
    gemm.gemm.epilogue = Some(epilogue);
    // SAFETY: each tensor has the width that `Epilogue` documents.
    unsafe { gemm.call.lower.gemm(gemm.gemm, false) }?;
    Ok(results)
}

/// Allocates the epilogue's `out`, then any `grad_hidden`. In MXFP8 they are the forms along columns that the
/// backward has, then the one along rows.
fn outputs<'py>(
    call: &mut Call<'py>,
    epilogue: &mut Epilogue,
    [groups, rows]: [usize; 2],
    to_mxfp8: bool,
) -> PyResult<Vec<Object<'py>>> {
    let (layouts, mut results) = (epilogue.mxfp8_layouts(groups, rows), Vec::new());
    if !to_mxfp8 {
        let mut bf16 = |side: usize| {
            let (tensor, address) = call.empty(&layouts[side].bf16_shape(), &DType::Bf16)?;
            results.push(tensor);
            PyResult::Ok(address)
        };
        epilogue.out = bf16(0)?;
        if let Some(backward) = &mut epilogue.backward {
            backward.grad_hidden = bf16(1)?;
        }
        return Ok(results);
    }
    let mut empty = |layout| {
        let (tensors, operand) = empty_operand(call, layout)?;
        results.extend(tensors);
        PyResult::Ok(operand)
    };
    let is_backward = epilogue.backward.is_some();
    let mut along_columns = |side: usize| is_backward.then(|| empty(layouts[side].transposed())).transpose();
    let columns = [along_columns(0)?, along_columns(1)?];
    epilogue.quantized =
        Some(Quantized { layouts, columns, rows: empty(layouts[usize::from(is_backward)])? });
    Ok(results)
}

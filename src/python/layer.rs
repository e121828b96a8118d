//! The ops of the expert layer. `_infer` is the whole forward pass, for calls that need no gradient. The
//! other two are the GEMMs with fused epilogues that training uses.

use pyo3::prelude::*;

use super::gemm::GemmCall;
use super::operand::{OperandInput, empty_operand};
use super::tensor::{Call, Input, Object, host_error};
use crate::error::Error;
use crate::format::activation::Activation;
use crate::format::forward::ForwardRecipe;
use crate::format::{DType, Format};
use crate::problem::{
    Adapters, Address, Backward, DOT_VALUES, Epilogue, GemmShape, Layer, LayerShape, Lora, Quantized,
    SortShape, View,
};

const GATE_UP: [&str; 3] = ["gate_up", "gate_up.block_scales", "gate_up.global_scales"];
const DOWN: [&str; 3] = ["down", "down.block_scales", "down.global_scales"];

/// Runs an expert layer's whole forward pass, and returns its BF16 output `[T, K]`.
///
/// An eager call on frozen weights, which are quantized once and not trained, comes here with no check in
/// Python. Users therefore read this op's errors, which must name the arguments as `moe` does.
///
/// LoRA A is `[E, r, K]` and LoRA B is `[E, N, r]`. With `adapter_ids`, they hold `adapter_count` adapters
/// side by side along `r`.
#[pyfunction]
#[pyo3(signature = (x_format, x, gate_up_format, gate_up, down_format, down, topk_ids, topk_weights, gate_up_bias, down_bias, activation, recipe, gate_up_a=None, gate_up_b=None, down_a=None, down_b=None, adapter_ids=None, adapter_count=1))]
#[allow(clippy::too_many_arguments)]
pub fn _infer<'py>(
    x_format: &str,
    x: Vec<Object<'py>>,
    gate_up_format: &str,
    gate_up: Vec<Object<'py>>,
    down_format: &str,
    down: Vec<Object<'py>>,
    topk_ids: Object<'py>,
    topk_weights: Object<'py>,
    gate_up_bias: Option<Object<'py>>,
    down_bias: Option<Object<'py>>,
    activation: &str,
    recipe: &str,
    gate_up_a: Option<Object<'py>>,
    gate_up_b: Option<Object<'py>>,
    down_a: Option<Object<'py>>,
    down_b: Option<Object<'py>>,
    adapter_ids: Option<Object<'py>>,
    adapter_count: usize,
) -> PyResult<Object<'py>> {
    let ForwardRecipe { rows, weights, exact, quantizer: recipe, .. } = recipe.parse()?;
    let (x, ids) = (OperandInput::tagged("x", x_format, x)?, Input::new("topk_ids", topk_ids)?);
    let weights = [
        OperandInput::stored(GATE_UP, gate_up_format, gate_up, weights)?,
        OperandInput::stored(DOWN, down_format, down, weights)?,
    ];
    let views = weights.each_ref().map(|weight| (weight.views(), weight.is_k_major(true)));
    let shape = LayerShape::new(&x.views(), views, &ids.view, activation.parse()?, rows, exact)?;
    let (SortShape { tokens, top_k, experts, .. }, [hidden, width]) =
        (shape.sort, shape.gemms.map(|gemm| gemm.columns));

    let (mut call, first) = (Call::for_gemm("_infer", &x.data)?, &x.data.view);
    let adapters = match Input::optional("adapter_ids", adapter_ids)? {
        Some(ids) => Some(Adapters::new(&ids.view, call.dense(&ids)?, adapter_count, tokens, first)?),
        None => None,
    };
    let count = adapters.map_or(1, |adapters| adapters.count);
    let lora = [
        lora_of(&mut call, &shape, 0, [gate_up_a, gate_up_b], count, first)?,
        lora_of(&mut call, &shape, 1, [down_a, down_b], count, first)?,
    ];
    let mut weight = |index: usize| weights[index].operand(&mut call, weights[index].is_k_major(true));
    let layer = Layer {
        shape,
        weights: [weight(0)?, weight(1)?],
        x: x.operand(&mut call, false)?,
        biases: [
            call.checked("gate_up_bias", gate_up_bias, DType::Bf16, &[experts, hidden], first)?,
            call.checked("down_bias", down_bias, DType::Bf16, &[experts, width], first)?,
        ],
        lora,
        adapters,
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

/// Checks the LoRA A and B of one projection, if they are given. `projection` is 0 for gate-up and 1 for
/// down, and `first` gives the device.
fn lora_of<'py>(
    call: &mut Call<'py>,
    shape: &LayerShape,
    projection: usize,
    pair: [Option<Object<'py>>; 2],
    adapters: usize,
    first: &View,
) -> PyResult<Option<Lora>> {
    let names = [["gate_up_lora[0]", "gate_up_lora[1]"], ["down_lora[0]", "down_lora[1]"]][projection];
    let (a, b) = match pair {
        [None, None] => return Ok(None),
        [Some(a), Some(b)] => (a, b),
        _ => return Err(Error::argument(names[0], "be given with its LoRA B", "only one of the two").into()),
    };
    let shrink = shape.shrink(projection, &Input::new(names[0], a.clone())?.view, adapters)?;
    let (GemmShape { groups, columns, .. }, rank) = (shape.gemms[projection], shrink.columns);
    let a =
        call.checked(names[0], Some(a), DType::Bf16, &[groups, rank, shrink.layouts()[0].width], first)?;
    let b = call.checked(names[1], Some(b), DType::Bf16, &[groups, columns, rank], first)?;
    Ok(Some(Lora { a, b, shrink }))
}

/// Runs the first GEMM of a training forward pass: it gathers the rows by `tokens`, multiplies them by the
/// weights, adds the bias and applies the activation.
///
/// Returns the activation, in BF16 or, if `quantizes`, as codes and scales in the matrix's FP8 format.
/// Those are laid out as the GEMM's own kernel reads its A (see `Backend::format_of_a`). If
/// `keeps_hidden`, the GEMM's own result follows, for the backward pass.
#[pyfunction]
#[pyo3(signature = (matrix_format, matrix, weight_format, weight, offsets, tokens, bias, activation, exact, keeps_hidden, quantizes, inner=None, outer=None))]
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
    quantizes: bool,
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
    let format = gemm.gemm.shape.a;
    if quantizes && !matches!(format, Format::Mxfp8 | Format::Fp8Block) {
        return Err(Error::argument(
            "matrix_format",
            "be 'mxfp8' or 'fp8_block' to quantize the result",
            matrix_format,
        )
        .into());
    }
    let mut results = outputs(&mut gemm.call, &mut epilogue, [groups, rows], quantizes.then_some(format))?;
    if let Some(forms) = &mut epilogue.quantized {
        // Both layouts of the activations take the same bytes.
        forms.layouts[0].format = gemm.call.lower.queue.backend.format_of_a(&gemm.gemm.shape);
    }
    if keeps_hidden {
        let hidden;
        (hidden, gemm.gemm.out) = gemm.output(columns, DType::Bf16)?;
        results.push(hidden);
    }
    gemm.gemm.epilogue = Some(epilogue);
    // SAFETY: the operands were checked against the GEMM's shape, and the epilogue's tensors have the shapes
    // that `PkEpilogue` in csrc/abi/epilogue.h documents.
    unsafe { gemm.call.lower.gemm(gemm.gemm, false) }?;
    Ok(results)
}

/// Runs the down projection's input gradient, with the activation's derivative as its epilogue. `matrix` is
/// the gradient of the layer's output, and `Backward` explains `hidden`, `used` and `row_weights`.
///
/// Returns the tensors that `outputs` lists, and then each row's partial dot products, from which `_sum_dots`
/// makes the gradient of the routing weights.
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
    let mut results =
        outputs(&mut gemm.call, &mut epilogue, [groups, rows], to_mxfp8.then_some(Format::Mxfp8))?;
    results.push(row_dots);
    gemm.gemm.epilogue = Some(epilogue);
    // SAFETY: the operands were checked against the GEMM's shape, and the epilogue's tensors have the shapes
    // that `PkEpilogue` in csrc/abi/epilogue.h documents.
    unsafe { gemm.call.lower.gemm(gemm.gemm, false) }?;
    Ok(results)
}

/// Allocates an epilogue's outputs, sets their addresses in `epilogue`, and returns their tensors.
///
/// With no `format`, the outputs are in BF16: `out`, and in the backward pass `grad_hidden` after it.
///
/// With a `format`, each output is its codes and then its scales. The forward pass has `out` along rows. The
/// backward pass has `out` along columns, `grad_hidden` along columns, and `grad_hidden` along rows.
fn outputs<'py>(
    call: &mut Call<'py>,
    epilogue: &mut Epilogue,
    [groups, rows]: [usize; 2],
    format: Option<Format>,
) -> PyResult<Vec<Object<'py>>> {
    let (layouts, mut results) =
        (epilogue.quantized_layouts(format.unwrap_or(Format::Bf16), groups, rows), Vec::new());
    if format.is_none() {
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

//! The GEMMs of the fused layer.

use pyo3::prelude::*;

use super::packed::empty_operand;
use super::product::{Pass, Product};
use super::tensor::{Call, Input, Object};
use crate::backend::{Backend, Job};
use crate::error::Error;
use crate::format::activation::Activation;
use crate::format::{Format, mxfp8};
use crate::problem::{
    Address, Backward, DOT_VALUES, DType, Epilogue, Gather, GatherRows, Gemm, GemmShape, Layout, Operand,
    Values,
};

#[pyfunction]
pub fn _multiply<'py>(
    matrix: Vec<Object<'py>>,
    weight: Vec<Object<'py>>,
    offsets: Object<'py>,
    exact: bool,
) -> PyResult<Object<'py>> {
    let mut product =
        Product::new("_multiply", Pass::Forward, [&matrix, &weight], Some(offsets), None, exact)?;
    let result;
    (result, product.gemm.out) = product.output(product.gemm.shape.columns, DType::Bf16)?;
    // SAFETY: the output has the GEMM's columns.
    unsafe { product.run(false) }?;
    Ok(result)
}

#[pyfunction]
#[allow(clippy::too_many_arguments)]
pub fn _gather_activate<'py>(
    matrix: Vec<Object<'py>>,
    weight: Vec<Object<'py>>,
    offsets: Object<'py>,
    tokens: Object<'py>,
    bias: Option<Object<'py>>,
    activation: &str,
    exact: bool,
    keep_hidden: bool,
) -> PyResult<Vec<Object<'py>>> {
    let activation: Activation = activation.parse()?;
    let mut product = Product::new(
        "_gather_activate",
        Pass::Forward,
        [&matrix, &weight],
        Some(offsets),
        Some(tokens),
        exact,
    )?;
    let GemmShape { groups, columns, .. } = product.gemm.shape;
    if !columns.is_multiple_of(8 * activation.inputs()) {
        return Err(Error::argument("weight", "have a multiple of 8 columns in each half", columns).into());
    }
    let (width, bias) =
        (columns / activation.inputs(), product.input("bias", bias, DType::Bf16, &[groups, columns])?);
    let (activated, out) = product.output(width, DType::Bf16)?;
    let hidden = keep_hidden.then(|| product.output(columns, DType::Bf16)).transpose()?;
    product.gemm.out = hidden.as_ref().map_or(Address::default(), |hidden| hidden.1);
    product.gemm.epilogue = Some(Epilogue { activation, width, bias, out, backward: None, bounded: None });
    // SAFETY: each tensor has its documented width.
    unsafe { product.run(false) }?;
    Ok([activated].into_iter().chain(hidden.map(|hidden| hidden.0)).collect())
}

#[pyfunction]
#[allow(clippy::too_many_arguments)]
pub fn _gather_differentiate<'py>(
    matrix: Vec<Object<'py>>,
    weight: Vec<Object<'py>>,
    offsets: Object<'py>,
    tokens: Object<'py>,
    bias: Option<Object<'py>>,
    activation: &str,
    exact: bool,
    hidden: Object<'py>,
    used: Option<Object<'py>>,
    row_weights: Object<'py>,
) -> PyResult<(Object<'py>, Object<'py>, Object<'py>)> {
    let activation: Activation = activation.parse()?;
    let mut product = Product::new(
        "_gather_differentiate",
        Pass::Backward,
        [&matrix, &weight],
        Some(offsets),
        Some(tokens),
        exact,
    )?;
    let GemmShape { groups, rows, columns: width, .. } = product.gemm.shape;
    let hidden_width = width * activation.inputs();
    let bias = product.input("bias", bias, DType::Bf16, &[groups, hidden_width])?;
    let hidden = product.input("hidden", Some(hidden), DType::Bf16, &[rows, hidden_width])?;
    let used = product.input("used", used, DType::Bf16, &[rows, width])?;
    let row_weights = product.input("row_weights", Some(row_weights), DType::F32, &[rows])?;
    let (result, grad_hidden) = product.output(hidden_width, DType::Bf16)?;
    let (weighted, out) = product.output(width, DType::Bf16)?;
    let (row_dots, dots) = product.output(width.div_ceil(DOT_VALUES), DType::F32)?;
    let backward = Some(Backward { hidden, used, row_weights, grad_hidden, dots });
    product.gemm.epilogue = Some(Epilogue { activation, width, bias, out, backward, bounded: None });
    // SAFETY: each tensor has its documented width.
    unsafe { product.run(false) }?;
    Ok((result, weighted, row_dots))
}

#[pyfunction]
pub fn _gathered_weight_gradient<'py>(
    gradient: Object<'py>,
    matrix: Object<'py>,
    offsets: Object<'py>,
    tokens: Object<'py>,
    gathers_matrix: bool,
) -> PyResult<Object<'py>> {
    let inputs = [Input::new("gradient", gradient)?, Input::new("matrix", matrix)?];
    let (offsets, tokens) = (Input::new("offsets", offsets)?, Input::new("tokens", tokens)?);
    let (mut views, gathered) =
        (inputs.each_ref().map(|input| input.view.clone()), usize::from(gathers_matrix));
    views[gathered] = views[gathered].gathered(&tokens.view)?;
    let shape = GemmShape::bf16_weight_gradient(&views[0], &views[1], &offsets.view)?;
    let mut call = Call::new("_gathered_weight_gradient", &offsets)?;
    let (result, out) = call.empty(&shape.out_shape(), &DType::Bf16)?;
    let operands = [call.dense(&inputs[0])?, call.dense(&inputs[1])?].map(Operand::bf16);
    let gather =
        Gather { sources: call.dense(&tokens)?, rows: inputs[gathered].view.shape[0], is_b: gathers_matrix };
    let gemm = Gemm { gather: Some(gather), ..Gemm::plain(shape, call.dense(&offsets)?, operands, out) };
    // SAFETY: `shape` was checked against these operands, and gave the output its size.
    unsafe { call.run_gemm(gemm, false) }?;
    Ok(result)
}

#[pyfunction]
pub fn _quantize_gathered_columns<'py>(
    matrix: Object<'py>,
    offsets: Object<'py>,
    tokens: Object<'py>,
    exact: bool,
) -> PyResult<Vec<Object<'py>>> {
    let (matrix, offsets, tokens) =
        (Input::new("matrix", matrix)?, Input::new("offsets", offsets)?, Input::new("tokens", tokens)?);
    let layout =
        Layout::of_bf16_activations(Format::Mxfp8, &matrix.view.gathered(&tokens.view)?, &offsets.view)?;
    let mut call = Call::new("_quantize_gathered_columns", &matrix)?;
    let (result, out) = empty_operand(&mut call, layout.transposed())?;
    let mut values = Values { layout, offsets: call.dense(&offsets)?, bf16: call.dense(&matrix)? };
    let mut gather = Some(Gather { sources: call.dense(&tokens)?, rows: matrix.view.shape[0], is_b: false });
    let rebase = if exact { mxfp8::Rebase::Never } else { call.backend.gemm_rebase() };
    let recipe = mxfp8::Recipe { rebase, inf_is_nan: true };
    // SAFETY: `layout` was checked against the inputs, and gave the outputs their shapes.
    unsafe {
        if let Some(gather) = gather.take_if(|_| matches!(call.backend, Backend::Cpu)) {
            let (source, target) = (Operand::bf16(values.bf16), Operand::default());
            let (groups, rows, width) = (offsets.view.shape[0], layout.rows.total(), layout.width);
            let job = GatherRows {
                gather,
                source,
                target,
                offsets: values.offsets,
                format: None,
                groups,
                rows,
                width,
            };
            values.bf16 = call.gather(job, true)?.data;
        }
        call.run(&Job::QuantizeMxfp8 { values, gather, along_rows: None, along_columns: Some(out), recipe })?;
    }
    Ok(result)
}

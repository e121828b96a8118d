//! The GEMMs of the fused layer. An operand is a list: BF16 values, or codes, block scales and any global scales.
//! On a GPU, the first may also be NVFP4 that has been decoded to BF16, with its global scales.

use pyo3::prelude::*;

use super::packed::{PackedInput, empty_packed};
use super::tensor::{Call, Input, Object};
use crate::backend::{Backend, Job};
use crate::error::Error;
use crate::format::activation::Activation;
use crate::format::{Format, mxfp8};
use crate::problem::{
    Address, Backward, DOT_VALUES, DType, FactorViews, Gather, GatherRows, Gemm, GemmShape, Layout, Operand,
    Step, Values, View,
};

enum Factor<'py> {
    Bf16(Input<'py>),
    Packed(PackedInput<'py>),
}

impl<'py> Factor<'py> {
    fn new(name: &'static str, parts: &[Object<'py>]) -> PyResult<Self> {
        let part = |index: usize| (name, parts[index].clone());
        Ok(match parts.len() {
            1 => Self::Bf16(Input::new(name, parts[0].clone())?),
            2 => Self::Packed(PackedInput::mxfp8(part(0), part(1))?),
            3 => Self::Packed(PackedInput::nvfp4(part(0), part(1), part(2))?),
            count => return Err(Error::argument(name, "be from 1 to 3 tensors", count).into()),
        })
    }

    fn views(&self) -> FactorViews<'_> {
        match self {
            Self::Bf16(input) => FactorViews::Bf16(&input.view),
            Self::Packed(input) => FactorViews::Packed(input.views()),
        }
    }

    fn rows(&self) -> usize {
        match self.views() {
            FactorViews::Bf16(view) => view.shape[0],
            FactorViews::Packed(views) => views.codes.shape[0],
        }
    }

    fn operand(&self, call: &mut Call<'py>, transposed: bool) -> PyResult<Operand> {
        match self {
            Self::Bf16(input) if transposed => call.dense_transposed(input).map(Operand::bf16),
            Self::Bf16(input) => call.dense(input).map(Operand::bf16),
            Self::Packed(input) => input.operand(call, transposed),
        }
    }
}

/// A checked GEMM that has no output yet.
struct Product<'py> {
    call: Call<'py>,
    gemm: Gemm,
    offsets: View,
}

impl<'py> Product<'py> {
    fn new(
        op: &str,
        [matrix, weight]: [&[Object<'py>]; 2],
        offsets: Object<'py>,
        tokens: Option<Object<'py>>,
        exact: bool,
    ) -> PyResult<Self> {
        let is_decoded = matrix.len() == 2 && weight.len() == 3;
        let (matrix, global_scales) = matrix.split_at(if is_decoded { 1 } else { matrix.len() });
        let (left, right) = (Factor::new("matrix", matrix)?, Factor::new("weight", weight)?);
        let (offsets, tokens) = (Input::new("offsets", offsets)?, Input::optional("tokens", tokens)?);
        let transposed = if let Factor::Bf16(weight) = &right { weight.is_transposed()? } else { true };
        let sources = tokens.as_ref().map(|tokens| &tokens.view);
        let shape =
            GemmShape::of_factors(&[left.views(), right.views()], &offsets.view, sources, transposed, exact)?;
        let mut call = Call::new(op, &offsets)?;
        let operands = [left.operand(&mut call, false)?, right.operand(&mut call, transposed)?];
        let mut gemm = Gemm::plain(shape, call.dense(&offsets)?, operands, Address::default());
        if let Some(tokens) = tokens {
            gemm.gather = Some(Gather { sources: call.dense(&tokens)?, rows: left.rows(), of_right: false });
        }
        let mut product = Self { call, gemm, offsets: offsets.view };
        if is_decoded {
            if matches!(product.call.backend, Backend::Cpu) {
                return Err(Error::argument("matrix", "be 1 or 3 tensors on the CPU", 2).into());
            }
            product.gemm.left.global_scales =
                product.input("matrix", global_scales.first().cloned(), DType::F32, &[left.rows()])?;
        }
        Ok(product)
    }

    /// The address of a tensor that must have this dtype and shape, or null if it is not given.
    fn input(
        &mut self,
        name: &'static str,
        object: Option<Object<'py>>,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<Address> {
        let Some(input) = Input::optional(name, object)? else { return Ok(Address::default()) };
        input.view.check_like(dtype, shape, &self.offsets)?;
        self.call.dense(&input)
    }

    /// A new tensor with a row for each of the GEMM's.
    fn output(&mut self, width: usize, dtype: DType) -> PyResult<(Object<'py>, Address)> {
        self.call.empty(&[self.gemm.shape.rows, width], &dtype)
    }

    /// # Safety
    /// The GEMM's output and its step came from `input` and `output`, with the widths that [`Step`] documents.
    unsafe fn run(self) -> PyResult<()> {
        // SAFETY: `new` checked the operands, and the caller vouches for the rest.
        unsafe { self.call.run_gemm(self.gemm) }
    }
}

#[pyfunction]
pub fn _multiply<'py>(
    matrix: Vec<Object<'py>>,
    weight: Vec<Object<'py>>,
    offsets: Object<'py>,
    exact: bool,
) -> PyResult<Object<'py>> {
    let mut product = Product::new("_multiply", [&matrix, &weight], offsets, None, exact)?;
    let result;
    (result, product.gemm.out) = product.output(product.gemm.shape.columns, DType::Bf16)?;
    // SAFETY: the output has the GEMM's columns.
    unsafe { product.run() }?;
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
    let mut product = Product::new("_gather_activate", [&matrix, &weight], offsets, Some(tokens), exact)?;
    let GemmShape { groups, columns, .. } = product.gemm.shape;
    if !columns.is_multiple_of(8 * activation.inputs()) {
        return Err(Error::argument("weight", "have a multiple of 8 columns in each half", columns).into());
    }
    let (width, bias) =
        (columns / activation.inputs(), product.input("bias", bias, DType::Bf16, &[groups, columns])?);
    let (activated, out) = product.output(width, DType::Bf16)?;
    let hidden = keep_hidden.then(|| product.output(columns, DType::Bf16)).transpose()?;
    product.gemm.out = hidden.as_ref().map_or(Address::default(), |hidden| hidden.1);
    product.gemm.step = Some(Step { activation, width, bias, out, backward: None });
    // SAFETY: each tensor has its documented width.
    unsafe { product.run() }?;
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
    let mut product =
        Product::new("_gather_differentiate", [&matrix, &weight], offsets, Some(tokens), exact)?;
    let GemmShape { groups, rows, columns: width, .. } = product.gemm.shape;
    let hidden_width = width * activation.inputs();
    let bias = product.input("bias", bias, DType::Bf16, &[groups, hidden_width])?;
    let hidden = product.input("hidden", Some(hidden), DType::Bf16, &[rows, hidden_width])?;
    let used = product.input("used", used, DType::Bf16, &[rows, width])?;
    let row_weights = product.input("row_weights", Some(row_weights), DType::F32, &[rows])?;
    let (of_hidden, hidden_gradient) = product.output(hidden_width, DType::Bf16)?;
    let (weighted, out) = product.output(width, DType::Bf16)?;
    let (row_dots, dots) = product.output(width.div_ceil(DOT_VALUES), DType::F32)?;
    let backward = Some(Backward { hidden, used, row_weights, hidden_gradient, dots });
    product.gemm.step = Some(Step { activation, width, bias, out, backward });
    // SAFETY: each tensor has its documented width.
    unsafe { product.run() }?;
    Ok((of_hidden, weighted, row_dots))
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
    let gather = Gather {
        sources: call.dense(&tokens)?,
        rows: inputs[gathered].view.shape[0],
        of_right: gathers_matrix,
    };
    let gemm = Gemm { gather: Some(gather), ..Gemm::plain(shape, call.dense(&offsets)?, operands, out) };
    // SAFETY: `shape` was checked against these operands, and gave the output its size.
    unsafe { call.run_gemm(gemm) }?;
    Ok(result)
}

#[pyfunction]
pub fn _quantize_gathered_columns<'py>(
    matrix: Object<'py>,
    offsets: Object<'py>,
    tokens: Object<'py>,
    exact: bool,
) -> PyResult<[Object<'py>; 2]> {
    let (matrix, offsets, tokens) =
        (Input::new("matrix", matrix)?, Input::new("offsets", offsets)?, Input::new("tokens", tokens)?);
    let layout =
        Layout::of_bf16_activations(Format::Mxfp8, &matrix.view.gathered(&tokens.view)?, &offsets.view)?;
    let mut call = Call::new("_quantize_gathered_columns", &matrix)?;
    let (result, out) = empty_packed(&mut call, layout.transposed(), &DType::E4m3)?;
    let mut values = Values { layout, offsets: call.dense(&offsets)?, bf16: call.dense(&matrix)? };
    let mut gather =
        Some(Gather { sources: call.dense(&tokens)?, rows: matrix.view.shape[0], of_right: false });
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

//! Checks the arguments of every op that runs a GEMM, and defines the ops that are a GEMM alone, with no
//! epilogue.

use pyo3::prelude::*;

use super::operand::OperandInput;
use super::tensor::{Call, Input, Object};
use crate::error::Error;
use crate::format::{DType, Format};
use crate::problem::{Address, Gather, Gemm, GemmShape, LowRank, View};

/// A checked GEMM that has no output yet.
pub struct GemmCall<'py> {
    pub call: Call<'py>,
    pub gemm: Gemm,
    /// The view of A's data. Every other tensor must be on the same device.
    pub first: View,
}

impl<'py> GemmCall<'py> {
    /// Starts the call, and takes the operands' addresses. With no `offsets`, one group has all the rows.
    ///
    /// # Safety
    /// `shape` must have been checked against the operands and the offsets.
    pub unsafe fn new(
        op: &str,
        shape: GemmShape,
        [a, b]: &[OperandInput<'py>; 2],
        offsets: Option<&Input<'py>>,
    ) -> PyResult<Self> {
        let mut call = Call::for_gemm(op, &a.data)?;
        let is_transposed = shape.is_forward();
        let operands = [a.operand(&mut call, false)?, b.operand(&mut call, is_transposed)?];
        let gemm = Gemm::new(shape, call.dense_if_given(offsets)?, operands);
        Ok(Self { call, gemm, first: a.data.view.clone() })
    }

    /// Checks a GEMM of rows by weights `[E, K, N]`. If `tokens` is given, row `r` is row `tokens[r]` of the
    /// first operand. The blocks of quantized weights lie along K if `blocks_along_k`, and otherwise along N.
    pub fn by_weights(
        op: &str,
        operands: [OperandInput<'py>; 2],
        blocks_along_k: bool,
        offsets: Option<Object<'py>>,
        tokens: Option<Object<'py>>,
        exact: bool,
    ) -> PyResult<Self> {
        let (offsets, tokens) = (Input::optional("offsets", offsets)?, Input::optional("tokens", tokens)?);
        let [ends, sources] = [&offsets, &tokens].map(|input| input.as_ref().map(|input| &input.view));
        let (views, k_major) =
            (operands.each_ref().map(OperandInput::views), operands[1].is_k_major(blocks_along_k));
        let shape = GemmShape::by_weights(&views, ends, sources, k_major, exact)?;
        // SAFETY: `GemmShape::by_weights` has just checked the operands and the offsets.
        unsafe { Self::new(op, shape, &operands, offsets.as_ref()) }?.gathering(tokens, &operands, false)
    }

    /// Checks a weight gradient. If `tokens` is given, it gathers the rows of B if `gathers_b`, and otherwise
    /// those of A. The operands must then be in BF16.
    pub fn weight_gradient(
        op: &str,
        operands: [OperandInput<'py>; 2],
        offsets: Object<'py>,
        tokens: Option<Object<'py>>,
        gathers_b: bool,
        exact: bool,
    ) -> PyResult<Self> {
        let (offsets, tokens) = (Input::new("offsets", offsets)?, Input::optional("tokens", tokens)?);
        let (mut views, side) = (operands.each_ref().map(OperandInput::views), usize::from(gathers_b));
        let gathered = tokens.as_ref().map(|tokens| views[side].data.gathered(&tokens.view)).transpose()?;
        views[side].data = gathered.as_ref().unwrap_or(views[side].data);
        let shape = GemmShape::weight_gradient(&views, &offsets.view, exact)?;
        // SAFETY: `GemmShape::weight_gradient` has just checked the operands and the offsets.
        unsafe { Self::new(op, shape, &operands, Some(&offsets)) }?.gathering(tokens, &operands, gathers_b)
    }

    fn gathering(
        mut self,
        tokens: Option<Input<'py>>,
        operands: &[OperandInput; 2],
        is_b: bool,
    ) -> PyResult<Self> {
        if let Some(tokens) = tokens {
            let rows = operands[usize::from(is_b)].data.view.shape[0];
            self.gemm.gather = Some(Gather { sources: self.call.dense(&tokens)?, rows, is_b });
        }
        Ok(self)
    }

    /// Adds LoRA's term to a GEMM by weights, if it is given. The term is the product of `inner` `[M, r]` and
    /// `outer` `[E, N, r]`.
    pub fn adding(mut self, inner: Option<Object<'py>>, outer: Option<Object<'py>>) -> PyResult<Self> {
        let GemmShape { groups, rows, columns, .. } = self.gemm.shape;
        let (inner, outer) = match (inner, outer) {
            (None, None) => return Ok(self),
            (Some(inner), Some(outer)) => (inner, outer),
            _ => return Err(Error::argument("inner and outer", "be given together", "only one").into()),
        };
        let rank = LowRank::rank_of(&Input::new("inner", inner.clone())?.view)?;
        let inner = self.input("inner", Some(inner), DType::Bf16, &[rows, rank])?;
        let outer = self.input("outer", Some(outer), DType::Bf16, &[groups, columns, rank])?;
        self.gemm.low_rank = Some(LowRank { inner, outer, rank, adapters: None });
        Ok(self)
    }

    /// Checks that an optional tensor has this dtype and shape. Returns its address, or null if the tensor is
    /// absent.
    pub fn input(
        &mut self,
        name: &'static str,
        object: Option<Object<'py>>,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<Address> {
        self.call.checked(name, object, dtype, shape, &self.first)
    }

    /// Allocates a matrix that has the GEMM's number of rows, and `width` columns.
    pub fn output(&mut self, width: usize, dtype: DType) -> PyResult<(Object<'py>, Address)> {
        self.call.empty(&[self.gemm.shape.rows, width], &dtype)
    }

    /// Runs the GEMM with no epilogue, into a new tensor.
    pub fn result(self) -> PyResult<Object<'py>> {
        self.run(false)
    }

    fn run(mut self, may_split: bool) -> PyResult<Object<'py>> {
        let (result, out) = self.call.empty(&self.gemm.shape.out_shape(), &DType::Bf16)?;
        // SAFETY: the operands were checked against the shape, which gave the output its size.
        unsafe { self.call.lower.gemm(Gemm { out, ..self.gemm }, may_split) }?;
        Ok(result)
    }

    /// Like `result`, for the gradient of gate and up weights that are separate tensors. The result is
    /// `[2, E, N / 2, K]`, so that each half is contiguous. On a back end that cannot write this layout, a
    /// copy rearranges the result.
    fn result_in_halves(mut self) -> PyResult<Object<'py>> {
        let GemmShape { groups, columns, .. } = self.gemm.shape;
        let rows = self.gemm.shape.rows_per_group().unwrap_or(0);
        if !rows.is_multiple_of(64) {
            return Err(
                Error::argument("gradient", "have a multiple of 32 columns in each half", rows).into()
            );
        }
        let (halves, out) = self.call.empty(&[2, groups, rows / 2, columns], &DType::Bf16)?;
        if self.call.lower.queue.backend.writes_halves() {
            // SAFETY: the operands were checked against the shape, which gave the output its size.
            unsafe { self.call.lower.gemm(Gemm { out, in_halves: true, ..self.gemm }, false) }?;
        } else {
            let whole = self.result()?.call_method1("view", (groups, 2, rows / 2, columns))?;
            halves.call_method1("copy_", (whole.call_method1("transpose", (0, 1))?,))?;
        }
        Ok(halves)
    }
}

/// Multiplies rows by weights, each in any format. This op serves both the forward product and the input
/// gradient. `GemmCall::by_weights` and `GemmCall::adding` explain the arguments. `is_activated` says that
/// `matrix` is what `_gather_activate` quantized, under the same formats.
#[pyfunction]
#[pyo3(signature = (matrix_format, matrix, weight_format, weight, blocks_along_k, offsets, exact, tokens, inner=None, outer=None, is_activated=false))]
#[allow(clippy::too_many_arguments)]
pub fn _multiply<'py>(
    matrix_format: &str,
    matrix: Vec<Object<'py>>,
    weight_format: &str,
    weight: Vec<Object<'py>>,
    blocks_along_k: bool,
    offsets: Object<'py>,
    exact: bool,
    tokens: Option<Object<'py>>,
    inner: Option<Object<'py>>,
    outer: Option<Object<'py>>,
    is_activated: bool,
) -> PyResult<Object<'py>> {
    let operands = [
        OperandInput::tagged("matrix", matrix_format, matrix)?,
        OperandInput::weights("weight", weight_format, weight, blocks_along_k)?,
    ];
    let mut gemm = GemmCall::by_weights("_multiply", operands, blocks_along_k, Some(offsets), tokens, exact)?;
    if is_activated {
        gemm.gemm.shape.a = gemm.call.lower.queue.backend.format_of_a(&gemm.gemm.shape);
    }
    gemm.adding(inner, outer)?.result()
}

#[pyfunction]
pub fn grouped_bf16_gemm<'py>(
    matrix: Object<'py>,
    weight: Object<'py>,
    offsets: Object<'py>,
) -> PyResult<Object<'py>> {
    let operands = [OperandInput::bf16("matrix", matrix)?, OperandInput::bf16("weight", weight)?];
    GemmCall::by_weights("grouped_bf16_gemm", operands, true, Some(offsets), None, false)?.result()
}

#[pyfunction]
pub fn grouped_bf16_weight_gradient<'py>(
    gradient: Object<'py>,
    matrix: Object<'py>,
    offsets: Object<'py>,
) -> PyResult<Object<'py>> {
    let operands = [OperandInput::bf16("gradient", gradient)?, OperandInput::bf16("matrix", matrix)?];
    GemmCall::weight_gradient("grouped_bf16_weight_gradient", operands, offsets, None, false, false)?.result()
}

/// Computes each expert's weight gradient from the output's `gradient` and the input `matrix`. Any `tokens`
/// gather the rows of `matrix` if `gathers_matrix`, and otherwise those of `gradient`. `is_dense` promises
/// that one group has all the rows, which allows the sum over the rows to be split.
#[pyfunction]
#[allow(clippy::too_many_arguments)]
pub fn _weight_gradient<'py>(
    format: &str,
    gradient: Vec<Object<'py>>,
    matrix: Vec<Object<'py>>,
    offsets: Object<'py>,
    tokens: Option<Object<'py>>,
    gathers_matrix: bool,
    exact: bool,
    in_halves: bool,
    is_dense: bool,
) -> PyResult<Object<'py>> {
    let operands = [
        OperandInput::tagged("gradient", format, gradient)?,
        OperandInput::tagged("matrix", format, matrix)?,
    ];
    if !matches!(operands[0].format, Format::Bf16 | Format::Mxfp8) {
        return Err(Error::argument("format", "be 'bf16' or 'mxfp8'", format).into());
    }
    let may_split = is_dense && tokens.is_none();
    let gemm =
        GemmCall::weight_gradient("_weight_gradient", operands, offsets, tokens, gathers_matrix, exact)?;
    if in_halves { gemm.result_in_halves() } else { gemm.run(may_split) }
}

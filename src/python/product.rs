//! A GEMM whose operands are lists: BF16 values, or codes, block scales and any global scales. On a GPU, the
//! first may also be NVFP4 that has been decoded to BF16, with its global scales.

use pyo3::prelude::*;

use super::packed::PackedInput;
use super::tensor::{Call, Input, Object};
use crate::backend::Backend;
use crate::error::Error;
use crate::problem::{Address, DType, FactorViews, Gather, Gemm, GemmShape, Operand, View};

// Two live on the stack for the length of a call.
#[allow(clippy::large_enum_variant)]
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

    fn first(&self) -> &Input<'py> {
        match self {
            Self::Bf16(input) => input,
            Self::Packed(input) => &input.codes,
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

/// The backward pass takes NVFP4 weights as they are stored, `[E, N, K / 2]`, and sums over `N`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Forward,
    Backward,
}

/// A checked GEMM that has no output yet.
pub struct Product<'py> {
    pub call: Call<'py>,
    pub gemm: Gemm,
    pub matrix: View,
}

impl<'py> Product<'py> {
    /// With no `offsets`, one group has all the rows.
    pub fn new(
        op: &str,
        pass: Pass,
        [matrix, weight]: [&[Object<'py>]; 2],
        offsets: Option<Object<'py>>,
        tokens: Option<Object<'py>>,
        exact: bool,
    ) -> PyResult<Self> {
        let is_nvfp4 = weight.len() == 3;
        let is_decoded = is_nvfp4 && matrix.len() == 2 && pass == Pass::Forward;
        let (matrix, global_scales) = matrix.split_at(if is_decoded { 1 } else { matrix.len() });
        let (a, b) = (Factor::new("matrix", matrix)?, Factor::new("weight", weight)?);
        let (offsets, tokens) = (Input::optional("offsets", offsets)?, Input::optional("tokens", tokens)?);
        let transposed = match &b {
            Factor::Bf16(weight) => weight.is_transposed,
            Factor::Packed(_) => !is_nvfp4 || pass == Pass::Forward,
        };
        let [ends, sources] = [&offsets, &tokens].map(|input| input.as_ref().map(|input| &input.view));
        let shape = GemmShape::of_factors(&[a.views(), b.views()], ends, sources, transposed, exact)?;
        let (mut call, rows) = (Call::new(op, a.first())?, a.first().view.shape[0]);
        let operands = [a.operand(&mut call, false)?, b.operand(&mut call, transposed)?];
        let mut gemm =
            Gemm::plain(shape, call.dense_if_given(offsets.as_ref())?, operands, Address::default());
        if let Some(tokens) = tokens {
            gemm.gather = Some(Gather { sources: call.dense(&tokens)?, rows, is_b: false });
        }
        let mut product = Self { call, gemm, matrix: a.first().view.clone() };
        if is_decoded {
            if matches!(product.call.backend, Backend::Cpu) {
                return Err(Error::argument("matrix", "be 1 or 3 tensors on the CPU", 2).into());
            }
            product.gemm.a.global_scales =
                product.input("matrix", global_scales.first().cloned(), DType::F32, &[rows])?;
        }
        Ok(product)
    }

    /// The address of a tensor that must have this dtype and shape, or null if it is not given.
    pub fn input(
        &mut self,
        name: &'static str,
        object: Option<Object<'py>>,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<Address> {
        let Some(input) = Input::optional(name, object)? else { return Ok(Address::default()) };
        input.view.check_like(dtype, shape, &self.matrix)?;
        self.call.dense(&input)
    }

    /// A new tensor with a row for each of the GEMM's.
    pub fn output(&mut self, width: usize, dtype: DType) -> PyResult<(Object<'py>, Address)> {
        self.call.empty(&[self.gemm.shape.rows, width], &dtype)
    }

    /// # Safety
    /// The GEMM's output and its step came from `input` and `output`, with the widths that `Step` documents.
    pub unsafe fn run(mut self, may_split: bool) -> PyResult<()> {
        // SAFETY: `new` checked the operands, and the caller vouches for the rest.
        unsafe { self.call.run_gemm(self.gemm, may_split) }
    }
}

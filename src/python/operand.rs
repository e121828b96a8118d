//! Reads a GEMM operand from an op's arguments, and allocates new operands. An operand is its data and
//! whichever scales its format has.

use pyo3::prelude::*;

use super::halves::Halves;
use super::tensor::{Call, Input, Object};
use crate::error::Error;
use crate::format::{DType, Format};
use crate::problem::{Job, Layout, Operand, OperandViews, Values};

pub struct OperandInput<'py> {
    pub format: Format,
    pub data: Input<'py>,
    block_scales: Option<Input<'py>>,
    global_scales: Option<Input<'py>>,
    /// The up projection, if these are BF16 weights in two tensors. `data` is then the gate.
    halves: Option<Halves<'py>>,
}

impl<'py> OperandInput<'py> {
    /// Reads an operand from `parts`, which are the data and then the scales that the format has. Each part
    /// comes with the name that errors use for it.
    pub fn new(
        format: Format,
        parts: impl IntoIterator<Item = (&'static str, Object<'py>)>,
    ) -> PyResult<Self> {
        Self::of_inputs(format, &mut parts.into_iter().map(|(name, object)| Input::new(name, object)))
    }

    fn of_inputs(format: Format, parts: &mut impl Iterator<Item = PyResult<Input<'py>>>) -> PyResult<Self> {
        let too_few =
            || Error::argument("an operand", format!("have all the tensors of {format:?}"), "fewer");
        let mut next = || parts.next().ok_or_else(too_few)?;
        Ok(Self {
            format,
            data: next()?,
            block_scales: format.is_block_scaled().then(&mut next).transpose()?,
            global_scales: format.codec().has_global_scales.then(&mut next).transpose()?,
            halves: None,
        })
    }

    pub fn bf16(name: &'static str, object: Object<'py>) -> PyResult<Self> {
        Self::new(Format::Bf16, [(name, object)])
    }

    /// Reads an operand from the two arguments in which an internal op takes Python's `QuantizedTensor`: the
    /// format's name `tag`, and the list of tensors `parts`.
    pub fn tagged(name: &'static str, tag: &str, parts: Vec<Object<'py>>) -> PyResult<Self> {
        Self::new(Format::from_tag(name, tag)?, parts.into_iter().map(|part| (name, part)))
    }

    /// Like `tagged`, for a GEMM's weights `[E, K, N]`. BF16 weights may come in two tensors. The second
    /// tensor continues the first along N if `blocks_along_k`, and otherwise along K.
    pub fn weights(
        name: &'static str,
        tag: &str,
        parts: Vec<Object<'py>>,
        blocks_along_k: bool,
    ) -> PyResult<Self> {
        let second = parts.get(1).cloned();
        let format =
            if blocks_along_k { Format::of_weights(name, tag) } else { Format::from_tag(name, tag) }?;
        let mut weights = Self::new(format, parts.into_iter().map(|part| (name, part)))?;
        if let Some(up) = second.filter(|_| weights.format == Format::Bf16) {
            weights.halves = Some(Halves::new(&weights.data, Input::new(name, up)?, blocks_along_k)?);
        }
        Ok(weights)
    }

    /// Reads the weights of a forward product, and presents them as `[E, K, N]`. `parts` hold them as
    /// `[E, N, K]`, and may be the buffers of a `QuantizedExperts`. `names` are the names of the codes, the
    /// block scales and the global scales. The format `tag` must be the recipe's, in either layout.
    pub fn stored(
        names: [&'static str; 3],
        tag: &str,
        parts: Vec<Object<'py>>,
        recipe: Format,
    ) -> PyResult<Self> {
        let format = Format::of_weights(names[0], tag)?;
        if format.standard() != recipe {
            return Err(
                Error::argument(names[0], format!("be in {recipe:?}, as the recipe says"), tag).into()
            );
        }
        let mut parts = names.into_iter().zip(parts).map(|(name, part)| Input::of_buffer(name, part));
        let mut weights = Self::of_inputs(format, &mut parts)?;
        weights.data = weights.data.swapped();
        if format == Format::Bf16
            && let Some(up) = parts.next()
        {
            weights.halves = Some(Halves::new(&weights.data, up?.swapped(), true)?);
        }
        Ok(weights)
    }

    pub fn views(&self) -> OperandViews<'_> {
        let [block_scales, global_scales] = [&self.block_scales, &self.global_scales]
            .map(|scales| scales.as_ref().map(|scales| &scales.view));
        let data = self.halves.as_ref().map_or(&self.data.view, |halves| &halves.joined);
        OperandViews { format: self.format, data, block_scales, global_scales }
    }

    /// Whether the GEMM reads these weights `[E, K, N]` with K contiguous in memory. Quantized weights must
    /// be read along their blocks, and weights in two tensors follow `blocks_along_k` too. BF16 weights in
    /// one tensor are read whichever way they already lie, which saves a copy.
    pub fn is_k_major(&self, blocks_along_k: bool) -> bool {
        if self.format == Format::Bf16 && self.halves.is_none() {
            self.data.is_transposed
        } else {
            blocks_along_k
        }
    }

    /// Returns the operand's addresses, and copies any tensor that is not dense and aligned. If `transposed`,
    /// the data is made dense with its last two axes swapped.
    pub fn operand(&self, call: &mut Call<'py>, transposed: bool) -> PyResult<Operand> {
        if let Some(halves) = &self.halves {
            let apart = call.lower.queue.backend.multiplies_halves(halves.rows());
            let [data, up] = halves.addresses(&self.data, call, apart)?;
            return Ok(Operand { up, ..Operand::bf16(data) });
        }
        Ok(Operand {
            data: if transposed { call.dense_transposed(&self.data)? } else { call.dense(&self.data)? },
            block_scales: call.dense_if_given(self.block_scales.as_ref())?,
            global_scales: call.dense_if_given(self.global_scales.as_ref())?,
            per_row_global_scales: self
                .global_scales
                .as_ref()
                .is_some_and(|scales| scales.view.shape.len() == 2),
            ..Operand::default()
        })
    }

    /// Like `operand`, for quantized tensors that a job writes. A tensor that would need a copy is an error.
    pub fn in_place(&self, call: &mut Call<'py>) -> PyResult<Operand> {
        for part in
            [Some(&self.data), self.block_scales.as_ref(), self.global_scales.as_ref()].into_iter().flatten()
        {
            call.in_place(part)?;
        }
        self.operand(call, false)
    }

    /// Runs the op `op`, which dequantizes this operand into a new BF16 tensor. Activations come with
    /// `offsets`, and weights without.
    pub fn dequantize(&self, op: &str, offsets: Option<&Input<'py>>) -> PyResult<Object<'py>> {
        let layout = match offsets {
            Some(offsets) => Layout::of_packed_activations(&self.views(), &offsets.view)?,
            None => Layout::of_packed_weights(&self.views())?,
        };
        let mut call = Call::new(op, &self.data)?;
        let (out, bf16) = call.empty(&layout.bf16_shape(), &DType::Bf16)?;
        let values = Values::new(layout, call.dense_if_given(offsets)?, bf16);
        let source = self.operand(&mut call, false)?;
        // SAFETY: `layout` was checked against the inputs, and gave the output its shape.
        unsafe { call.lower.run(&Job::Dequantize { source, values }) }?;
        Ok(out)
    }
}

/// Allocates an operand, and returns its tensors and their addresses. The tensors are the data, and then the
/// scales that the layout's format has.
pub fn empty_operand<'py>(call: &mut Call<'py>, layout: Layout) -> PyResult<(Vec<Object<'py>>, Operand)> {
    let (codec, mut tensors, mut operand) = (layout.format.codec(), Vec::new(), Operand::default());
    let mut empty = |shape: &[usize], dtype: &DType| {
        let (tensor, address) = call.empty(shape, dtype)?;
        tensors.push(tensor);
        PyResult::Ok(address)
    };
    operand.data = empty(&layout.codes_shape(), &codec.dtypes[0])?;
    if let Some(scales) = &codec.block_scales {
        operand.block_scales = empty(&layout.block_scales_shape(), &scales.dtype)?;
    }
    if codec.has_global_scales {
        operand.global_scales = empty(&[layout.global_scale_count()], &DType::F32)?;
    }
    Ok((tensors, operand))
}

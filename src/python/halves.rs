//! Reads BF16 weights that come in two tensors, or "halves": one with each expert's gate rows, and one with
//! its up projection's rows. Also reads the input of a quantizer, which may be such weights.

use pyo3::prelude::*;

use super::tensor::{Call, Input, Object};
use crate::format::{DType, Format};
use crate::problem::{Address, Layout, Values, View};

/// The second of two halves. The first, the gate, is held by whoever holds this.
pub struct Halves<'py> {
    up: Input<'py>,
    /// Whether both halves have the shape `[E, K, N]`. Otherwise they are `[E, N, K]`.
    are_transposed: bool,
    /// The view that the halves would have as one tensor.
    pub joined: View,
}

impl<'py> Halves<'py> {
    pub fn new(gate: &Input<'py>, up: Input<'py>, are_transposed: bool) -> PyResult<Self> {
        let joined = gate.view.joined(&up.view, 1 + usize::from(are_transposed))?;
        Ok(Self { up, are_transposed, joined })
    }

    /// Returns the number of rows that each expert has in one half.
    pub fn rows(&self) -> usize {
        self.up.view.shape[1 + usize::from(self.are_transposed)]
    }

    /// If the kernel can read the halves `apart`, returns the address of each as a dense `[E, N, K]`.
    /// Otherwise copies both into one tensor, and returns that tensor's address and null.
    pub fn addresses(&self, gate: &Input<'py>, call: &mut Call<'py>, apart: bool) -> PyResult<[Address; 2]> {
        if apart {
            let mut dense =
                |half| if self.are_transposed { call.dense_transposed(half) } else { call.dense(half) };
            return Ok([dense(gate)?, dense(&self.up)?]);
        }
        let [experts, width] = [0, 2 - usize::from(self.are_transposed)].map(|axis| self.joined.shape[axis]);
        let (joined, address) = call.empty(&[experts, 2, self.rows(), width], &DType::Bf16)?;
        for (index, half) in [gate, &self.up].into_iter().enumerate() {
            half.copy_to(&joined.call_method1("select", (1, index))?, self.are_transposed)?;
        }
        Ok([address, Address::default()])
    }
}

/// The input of a quantizer: either activations with their offsets, or weights, which may come in halves.
pub struct Source<'py> {
    pub first: Input<'py>,
    offsets: Option<Input<'py>>,
    halves: Option<Halves<'py>>,
    pub layout: Layout,
}

impl<'py> Source<'py> {
    pub fn activations(format: Format, matrix: Object<'py>, offsets: Object<'py>) -> PyResult<Self> {
        let (first, offsets) = (Input::new("matrix", matrix)?, Input::new("offsets", offsets)?);
        let layout = Layout::of_source(format, &first.view, Some(&offsets.view))?;
        Ok(Self { first, offsets: Some(offsets), halves: None, layout })
    }

    pub fn weights(format: Format, rows: Object<'py>, up_rows: Option<Object<'py>>) -> PyResult<Self> {
        let first = Input::new("weight_rows", rows)?;
        let halves =
            Input::optional("up_rows", up_rows)?.map(|up| Halves::new(&first, up, false)).transpose()?;
        let layout =
            Layout::of_source(format, halves.as_ref().map_or(&first.view, |halves| &halves.joined), None)?;
        Ok(Self { first, offsets: None, halves, layout })
    }

    pub fn values(&self, call: &mut Call<'py>) -> PyResult<Values> {
        let apart = call.lower.queue.backend.quantizes_halves();
        let [bf16, up] = match &self.halves {
            Some(halves) => halves.addresses(&self.first, call, apart)?,
            None => [call.dense(&self.first)?, Address::default()],
        };
        Ok(Values { up, ..Values::new(self.layout, call.dense_if_given(self.offsets.as_ref())?, bf16) })
    }
}

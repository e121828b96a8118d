//! What the ops on quantized operands share, in either format.

use pyo3::prelude::*;

use super::tensor::{Call, Input, Object};
use crate::backend::Job;
use crate::format::Format;
use crate::problem::{DType, Layout, Operand, PackedViews, Values};

/// An argument with its name.
pub type Named<'py> = (&'static str, Object<'py>);

pub struct PackedInput<'py> {
    pub codes: Input<'py>,
    block_scales: Input<'py>,
    global_scales: Option<Input<'py>>,
}

impl<'py> PackedInput<'py> {
    pub fn mxfp8(codes: Named<'py>, block_scales: Named<'py>) -> PyResult<Self> {
        let (codes, block_scales) =
            (Input::new(codes.0, codes.1)?, Input::new(block_scales.0, block_scales.1)?);
        Ok(Self { codes, block_scales, global_scales: None })
    }

    pub fn nvfp4(
        codes: Named<'py>,
        block_scales: Named<'py>,
        (name, global_scales): Named<'py>,
    ) -> PyResult<Self> {
        Ok(Self {
            global_scales: Some(Input::new(name, global_scales)?),
            ..Self::mxfp8(codes, block_scales)?
        })
    }

    pub fn views(&self) -> PackedViews<'_> {
        PackedViews {
            format: if self.global_scales.is_some() { Format::Nvfp4 } else { Format::Mxfp8 },
            codes: &self.codes.view,
            block_scales: &self.block_scales.view,
            global_scales: self.global_scales.as_ref().map(|scales| &scales.view),
        }
    }

    pub fn operand(&self, call: &mut Call<'py>, transposed: bool) -> PyResult<Operand> {
        Ok(Operand {
            data: if transposed { call.dense_transposed(&self.codes)? } else { call.dense(&self.codes)? },
            block_scales: call.dense(&self.block_scales)?,
            global_scales: call.dense_if_given(self.global_scales.as_ref())?,
            per_row_global_scales: self
                .global_scales
                .as_ref()
                .is_some_and(|scales| scales.view.shape.len() == 2),
        })
    }

    /// Activations come with offsets, and weights without.
    pub fn dequantize(&self, op: &str, offsets: Option<&Input<'py>>) -> PyResult<Object<'py>> {
        let layout = match offsets {
            Some(offsets) => Layout::of_packed_activations(&self.views(), &offsets.view)?,
            None => Layout::of_packed_weights(&self.views())?,
        };
        let mut call = Call::new(op, &self.codes)?;
        let (out, bf16) = call.empty(&layout.bf16_shape(), &DType::Bf16)?;
        let values = Values { layout, offsets: call.dense_if_given(offsets)?, bf16 };
        let source = self.operand(&mut call, false)?;
        // SAFETY: `layout` was checked against the inputs, and gave the output its shape.
        unsafe { call.run(&Job::Dequantize { source, values }) }?;
        Ok(out)
    }
}

/// Checks a tensor that is to be quantized. Activations come with offsets, and weights without.
pub fn source_layout(format: Format, input: &Input, offsets: Option<&Input>) -> PyResult<Layout> {
    Ok(match offsets {
        Some(offsets) => Layout::of_bf16_activations(format, &input.view, &offsets.view)?,
        None => Layout::of_bf16_weights(format, &input.view)?,
    })
}

/// New codes, block scales and any global scales.
pub fn empty_operand<'py>(call: &mut Call<'py>, layout: Layout) -> PyResult<(Vec<Object<'py>>, Operand)> {
    let is_nvfp4 = layout.format == Format::Nvfp4;
    let (codes, data) =
        call.empty(&layout.codes_shape(), if is_nvfp4 { &DType::U8 } else { &DType::E4m3 })?;
    let (scales, block_scales) = call.empty(&layout.block_scales_shape(), &layout.block_scales_dtype())?;
    let (global, global_scales) =
        is_nvfp4.then(|| call.empty(&[layout.global_scale_count()], &DType::F32)).transpose()?.unzip();
    let operand = Operand {
        data,
        block_scales,
        global_scales: global_scales.unwrap_or_default(),
        ..Operand::default()
    };
    Ok(([codes, scales].into_iter().chain(global).collect(), operand))
}

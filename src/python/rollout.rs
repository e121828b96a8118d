//! What stands in for the layer's quantizers at rollout sizes. `_infer` alone calls these, so they are not ops.

use pyo3::prelude::*;

use super::packed::empty_operand;
use super::routing::{Routing, plain_sort, run_sort};
use super::tensor::{Call, Input, Object};
use crate::backend::Job;
use crate::format::Format;
use crate::format::mxfp8::Rebase;
use crate::format::nvfp4::Recipe;
use crate::problem::{DType, Operand, RoundRows};

const OP: &str = "_infer";

#[pyfunction]
pub fn rounds_rows(x: Object<'_>, rows: usize, experts: usize) -> PyResult<bool> {
    Ok(Call::new(OP, &Input::new("x", x)?)?.backend.rounds_rows(rows, experts))
}

/// The matrix as this GPU's GEMM reads it, and the sorted `ids` of so many experts if they are given. `nvfp4` is
/// the 4over6 flag and the arithmetic, or None for MXFP8.
#[pyfunction]
pub fn round_rows<'py>(
    matrix: Object<'py>,
    nvfp4: Option<(bool, String)>,
    exact: bool,
    ids: Option<(Object<'py>, i64)>,
) -> PyResult<(Vec<Object<'py>>, Option<Routing<'py>>)> {
    let matrix = Input::new("matrix", matrix)?;
    let format = if nvfp4.is_some() { Format::Nvfp4 } else { Format::Mxfp8 };
    let (four_over_six, arithmetic) = nvfp4.unwrap_or((false, "flashinfer".into()));
    let recipe = Recipe { arithmetic: arithmetic.parse()?, four_over_six, inf_is_nan: true };
    let layout = RoundRows::layout(format, &matrix.view)?;
    let mut call = Call::new(OP, &matrix)?;

    let (parts, out) = if format == Format::Mxfp8 && !exact && call.backend.gemm_rebase() == Rebase::Always {
        empty_operand(&mut call, layout)?
    } else {
        let (values, data) = call.empty(&layout.bf16_shape(), &DType::Bf16)?;
        let (mut parts, mut out) = (vec![values], Operand::bf16(data));
        if format == Format::Nvfp4 {
            let (scales, address) = call.empty(&[layout.global_scale_count()], &DType::F32)?;
            parts.push(scales);
            out.global_scales = address;
        }
        (parts, out)
    };
    let rows = RoundRows { layout, bf16: call.dense(&matrix)?, out, recipe };

    let sorted = ids.map(|(ids, experts)| {
        let ids = Input::new("topk_ids", ids)?;
        matrix.view.check_beside(&[&ids.view])?;
        plain_sort(&mut call, &ids, experts)
    });
    let (routing, mut sort) = sorted.transpose()?.unzip();
    // SAFETY: `layout` and the sort were checked against the inputs, and gave the outputs their shapes.
    unsafe {
        if let Some(sort) = sort.take_if(|sort| call.backend.sort_scratch_bytes(sort) > 0) {
            run_sort(&mut call, sort)?;
        }
        call.run(&Job::RoundRows { rows, sort })?;
    }
    Ok((parts, routing))
}

//! The functions that `formats/refresh.py` calls to keep quantized copies of weights current. They are not
//! registered as torch ops, because they write to their arguments without telling autograd.

use pyo3::prelude::*;

use super::operand::OperandInput;
use super::tensor::{Call, Input, Object};
use crate::error::Error;
use crate::format::fingerprint::Sample;
use crate::format::forward::ForwardRecipe;
use crate::format::mxfp8::{self, Rebase};
use crate::format::{DType, Format};
use crate::lower::{Refill, Strided};
use crate::problem::{
    Address, FindChanges, Fp8Copies, Fp8Copy, Job, Layout, Typed, WATCHED_TENSORS, Watched,
};

const OP: &str = "_refresh_weight";
const FLOATS: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];

/// Hashes a sample of each tensor into a fingerprint, which replaces the tensor's stored one.
///
/// Each entry of `tensors` is a tensor, the number of matrices in it, and a salt to mix into its hash. Taken
/// together, the tensors in `fingerprints` hold one int64 for each entry. If the stored fingerprints all
/// equal `expected`, no tensor is read.
///
/// Returns a copy of the new fingerprints, and int32 flags on the device. There is first one flag for each
/// tensor, which is set if the tensor changed. Then there is one for each run of 32 tensors, which is set if
/// any tensor in the run changed.
#[pyfunction]
pub fn find_changes<'py>(
    tensors: Vec<(Object<'py>, usize, i64)>,
    fingerprints: Vec<Object<'py>>,
    expected: Option<Object<'py>>,
) -> PyResult<(Object<'py>, Object<'py>)> {
    let (fingerprints, count) = (Input::all("fingerprints", fingerprints)?, tensors.len());
    let first =
        fingerprints.first().ok_or_else(|| Error::argument("fingerprints", "have a tensor", "none"))?;
    let (mut call, mut stored) = (Call::new(OP, first)?, Vec::new());
    for input in &fingerprints {
        input.view.check_like(DType::I64, &[input.view.count()], &first.view)?;
        let address = call.in_place(input)?;
        stored.extend((0..input.view.count()).map(|index| offset::<i64>(address, index)));
    }
    if stored.len() != count {
        return Err(Error::argument("fingerprints", format!("have {count} values"), stored.len()).into());
    }
    let mut watched = Vec::new();
    for ((object, matrices, salt), fingerprint) in tensors.into_iter().zip(stored) {
        let input = Input::new("tensors", object)?;
        first.view.check_beside(&[&input.view])?;
        let (data, [bytes, row_bytes]) = input.memory()?;
        watched.push(Watched {
            data,
            sample: Sample::new(bytes, row_bytes, matrices),
            salt: salt as u64,
            fingerprint,
        });
    }
    let expected = call.checked("expected", expected, DType::I64, &[count], &first.view)?;
    let chunks = count.div_ceil(WATCHED_TENSORS);
    let (found, changed) = (call.empty(&[count], &DType::I64)?, call.empty(&[count + chunks], &DType::I32)?);
    for (chunk, tensors) in watched.chunks(WATCHED_TENSORS).enumerate() {
        let start = chunk * WATCHED_TENSORS;
        let job = FindChanges {
            tensors: tensors.to_vec(),
            expected: if expected.is_null() { expected } else { offset::<i64>(expected, start) },
            found: offset::<i64>(found.1, start),
            changed: offset::<i32>(changed.1, start),
            any_changed: offset::<i32>(changed.1, count + chunk),
        };
        // SAFETY: each sample lies in its tensor, which the Python caller keeps alive. The fingerprints and
        // the flags have an entry for each tensor.
        unsafe { call.lower.find_changes(job) }?;
    }
    Ok((found.0, changed.0))
}

/// Quantizes the weights `original` in place into `rows`, their form along K, and `columns`, their form along
/// N. Nothing is written unless the last flag in `changed` is set.
///
/// `rows` is always given, but is written only if `writes_rows`. `columns` is empty if the cache has no such
/// form. `original` has one tensor or two halves, or is empty if `columns` is to be made from `rows`. With
/// `lossless`, MXFP8 spans are rebased only where that changes no value.
#[pyfunction]
#[allow(clippy::too_many_arguments)]
pub fn refill<'py>(
    changed: Object<'py>,
    original: Vec<Object<'py>>,
    rows: Vec<Object<'py>>,
    writes_rows: bool,
    columns: Vec<Object<'py>>,
    columns_from_rows: bool,
    recipe: &str,
    lossless: bool,
) -> PyResult<()> {
    let recipe: ForwardRecipe = recipe.parse()?;
    let rows = OperandInput::new(recipe.weights, rows.into_iter().map(|part| ("rows", part)))?;
    let format = recipe.weights.multiplying(recipe.rows);
    let layout = Layout { format, ..Layout::of_packed_weights(&rows.views())? };
    let changed = Input::new("changed", changed)?;
    changed.view.check_like(DType::I32, &[changed.view.count().max(1)], &rows.data.view)?;
    let (mut call, original) = (Call::new(OP, &rows.data)?, Input::all("original", original)?);
    let columns_from_rows = columns_from_rows || original.is_empty();
    if original.len() > 2 || (writes_rows && original.is_empty()) {
        return Err(Error::argument("original", "have one or two tensors", original.len()).into());
    }
    let (experts, all_rows) = layout.rows.stack();
    let strided = |input: &Input<'py>| {
        input.view.check_shape(&[experts, all_rows / original.len(), layout.width])?;
        rows.data.view.check_beside(&[&input.view])?;
        let values = Typed { address: input.memory()?.0, float: input.view.float(&FLOATS)? };
        PyResult::Ok(Strided { values, strides: input.strides()?.try_into().unwrap_or_default() })
    };
    let mut along_n = None;
    if !columns.is_empty() {
        let format = if layout.format == Format::Fp8Block { layout.format } else { Format::Mxfp8 };
        let columns = OperandInput::new(format, columns.into_iter().map(|part| ("columns", part)))?;
        let wanted = Layout { format, ..layout }.transposed();
        Layout::of_packed_weights(&columns.views())?;
        columns.data.view.check_like(
            columns.data.view.dtype.clone(),
            &wanted.codes_shape(),
            &rows.data.view,
        )?;
        along_n = Some(columns.in_place(&mut call)?);
    }
    let rebase = if lossless { Rebase::Lossless } else { call.lower.queue.backend.gemm_rebase(recipe.exact) };
    let job = Refill {
        layout,
        original: original.iter().map(strided).collect::<PyResult<_>>()?,
        rows: if writes_rows { rows.in_place(&mut call)? } else { rows.operand(&mut call, false)? },
        writes_rows,
        columns: along_n,
        columns_from_rows,
        nvfp4: recipe.weight_quantizer,
        mxfp8: mxfp8::Recipe { rebase, inf_is_nan: true },
        only_if: offset::<i32>(call.dense(&changed)?, changed.view.count() - 1),
    };
    // SAFETY: the layout was checked against every tensor. `original` keeps the unquantized weights alive,
    // and `call` keeps the rest.
    unsafe { call.lower.refill(&job) }?;
    Ok(())
}

/// Refreshes the plain FP8 copy of each weight whose flag in `changed` is set. It finds the weight's amax,
/// sets the scale to `(amax + least_range) * scale_per_range`, and casts the weight. Each entry of `copies`
/// is a weight, its codes, its scale and its amax.
#[pyfunction]
pub fn recast_fp8_copies<'py>(
    changed: Object<'py>,
    copies: Vec<[Object<'py>; 4]>,
    least_range: f32,
    scale_per_range: f32,
) -> PyResult<()> {
    let changed = Input::new("changed", changed)?;
    changed.view.check_like(DType::I32, &[changed.view.count().max(copies.len())], &changed.view)?;
    let (mut call, mut checked) = (Call::new("_refresh_fp8_copies", &changed)?, Vec::new());
    for [weight, codes, scale, amax] in copies {
        let weight = Input::new("params", weight)?;
        changed.view.check_beside(&[&weight.view])?;
        let mut target = |name, object, dtype, shape: &[usize]| {
            let input = Input::new(name, object)?;
            input.view.check_like(dtype, shape, &weight.view)?;
            call.in_place(&input)
        };
        let codes = target("codes", codes, DType::E4m3, &weight.view.shape)?;
        let (scale, amax) =
            (target("scales", scale, DType::F32, &[])?, target("amaxes", amax, DType::F32, &[])?);
        checked.push(Fp8Copy {
            weight: call.typed(&weight, &FLOATS)?,
            count: weight.view.count(),
            codes,
            scale,
            amax,
        });
    }
    let flags = call.dense(&changed)?;
    for (chunk, copies) in checked.chunks(WATCHED_TENSORS).enumerate() {
        let changed = offset::<i32>(flags, chunk * WATCHED_TENSORS);
        let job = Fp8Copies { copies: copies.to_vec(), changed, least_range, scale_per_range };
        // SAFETY: each copy was checked against its weight, and has a flag.
        unsafe { call.lower.run(&Job::RecastFp8Copies(job)) }?;
    }
    Ok(())
}

fn offset<T>(address: Address, index: usize) -> Address {
    Address(address.0 + index * size_of::<T>())
}

//! The optimizer's ops: one AdamW step on many tensors, and a check of that step's arguments.

use std::ops::Range;

use pyo3::prelude::*;

use super::tensor::{Call, Input, Object};
use crate::error::{Error, Result};
use crate::format::DType;
use crate::format::float::Float;
use crate::problem::{AdamW, AdamWOptions, AdamWTensor, AdamWViews, Address, Job, Layout, WeightCopy};

/// The names of `adamw_step`'s lists of tensors, in the order of its arguments.
const LISTS: [&str; 9] =
    ["params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "steps", "codes", "scales", "amaxes"];

#[pyfunction]
#[pyo3(signature = (
    params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, steps, codes, scales, amaxes,
    lr_tensor, lr, beta1, beta2, eps, weight_decay, maximize, seeds = None
))]
#[allow(clippy::too_many_arguments)]
pub fn adamw_step<'py>(
    params: Vec<Object<'py>>,
    grads: Vec<Object<'py>>,
    exp_avgs: Vec<Object<'py>>,
    exp_avg_sqs: Vec<Object<'py>>,
    max_exp_avg_sqs: Vec<Object<'py>>,
    steps: Vec<Object<'py>>,
    codes: Vec<Object<'py>>,
    scales: Vec<Object<'py>>,
    amaxes: Vec<Object<'py>>,
    lr_tensor: Option<Object<'py>>,
    lr: f64,
    beta1: f64,
    beta2: f64,
    eps: f64,
    weight_decay: f64,
    maximize: bool,
    seeds: Option<Vec<u32>>,
) -> PyResult<()> {
    let lists = [params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, steps, codes, scales, amaxes];
    let Some(Tensors { lists, floats: [weight_float, gradient_float, moment_float], layouts }) =
        Tensors::checked(lists)?
    else {
        return Ok(());
    };
    let first = &lists[0][0];
    if let Some(seeds) = &seeds {
        check_length("seeds", seeds.len(), layouts.len(), "numbers")?;
    }
    let (mut call, rate) = (Call::new("adamw_step", first)?, Input::optional("lr", lr_tensor)?);
    rate.as_ref().map(|rate| rate.view.check_one_or_each(DType::F32, &[], &first.view)).transpose()?;
    let options = AdamWOptions {
        rate: lr,
        rate_tensor: call.dense_if_given(rate.as_ref())?,
        betas: [beta1, beta2],
        epsilon: eps,
        weight_decay,
        maximize,
        rounds_stochastically: seeds.is_some(),
    };
    options.check()?;

    let mut tensors = Vec::with_capacity(layouts.len());
    for (index, layout) in layouts.into_iter().enumerate() {
        let mut addresses = [Address::default(); LISTS.len()];
        for (address, list) in addresses.iter_mut().zip(&lists) {
            if let Some(input) = list.get(index) {
                *address = if is_written(input) { call.writable(input) } else { call.dense(input) }?;
            }
        }
        let [weight, gradient, mean, square, largest_square, step, codes, scales, amax] = addresses;
        let copy = match layout {
            Some(layout) => Some(WeightCopy::Mxfp8 { codes, block_scales: scales, layout }),
            None => (!amax.is_null()).then_some(WeightCopy::Fp8 { codes, scale: scales, amax }),
        };
        let (count, seed) = (lists[0][index].view.count(), seeds.as_ref().map_or(0, |seeds| seeds[index]));
        tensors.push(AdamWTensor { weight, gradient, mean, square, largest_square, step, count, seed, copy });
    }
    let job = AdamW { options, weight_float, gradient_float, moment_float, tensors };
    // SAFETY: each tensor was checked against its weight, and none that is written overlaps another.
    unsafe { call.lower.run(&Job::AdamW(job)) }?;
    call.write_back()
}

/// Raises the errors that `adamw_step` would raise for its lists, and changes nothing. `tensors` holds the
/// nine lists one after another, and `lengths` has the length of each.
#[pyfunction]
pub fn _check_adamw_step(tensors: Vec<Object<'_>>, lengths: [usize; LISTS.len()]) -> PyResult<()> {
    let mut tensors = tensors.into_iter();
    if let Some(checked) = Tensors::checked(lengths.map(|length| tensors.by_ref().take(length).collect()))? {
        Call::new("adamw_step", &checked.lists[0][0])?;
    }
    Ok(())
}

/// The lists of tensors of one step, after they have been checked.
struct Tensors<'py> {
    lists: [Vec<Input<'py>>; LISTS.len()],
    /// The types of the weights, the gradients and the moments.
    floats: [Float; 3],
    /// For each weight, the layout of its MXFP8 copy, if it has one.
    layouts: Vec<Option<Layout>>,
}

impl<'py> Tensors<'py> {
    /// Checks the lists against one another. Returns `None` if there are no parameters.
    fn checked(objects: [Vec<Object<'py>>; LISTS.len()]) -> PyResult<Option<Self>> {
        let (count, has_copies) = (objects[0].len(), objects[6..].iter().any(|list| !list.is_empty()));
        let are_needed = [true, true, true, true, false, true, has_copies, has_copies, false];
        let mut lists: [Vec<Input>; LISTS.len()] = Default::default();
        for (index, objects) in objects.into_iter().enumerate() {
            if are_needed[index] || !objects.is_empty() {
                check_length(LISTS[index], objects.len(), count, "tensors")?;
            }
            lists[index] = Input::all(LISTS[index], objects)?;
        }
        if count == 0 {
            return Ok(None);
        }
        let [weights, gradients, means, squares, largest_squares, steps, codes, scales, amaxes] = &lists;
        let firsts @ [weight, gradient, moment] = [weights, gradients, means].map(|list| &list[0].view);
        let mut gradient_dtypes = vec![weight.dtype.clone(), DType::F32];
        gradient_dtypes.dedup();
        let floats = [
            weight.float(DType::WIDE_FLOATS)?,
            gradient.float(&gradient_dtypes)?,
            moment.float(&[DType::F32, DType::Bf16])?,
        ];
        let layouts = (0..count).map(|index| {
            let [mean, square, largest_square, codes, scales, amax] =
                [means, squares, largest_squares, codes, scales, amaxes]
                    .map(|list| list.get(index).map(|input| &input.view));
            let [weight, gradient, step] = [weights, gradients, steps].map(|list| &list[index].view);
            let moments = [mean, square, largest_square];
            AdamWViews { weight, gradient, moments, step, codes, scales, amax }.check(firsts)
        });
        let layouts = layouts.collect::<Result<_>>()?;
        check_no_overlap(&lists)?;
        Ok(Some(Self { lists, floats, layouts }))
    }
}

fn check_length(name: &'static str, length: usize, count: usize, things: &str) -> Result<()> {
    if length != count {
        return Err(Error::argument(name, format!("have {count} {things}, as params has"), length));
    }
    Ok(())
}

fn is_written(input: &Input) -> bool {
    !matches!(input.view.name, "grads" | "steps")
}

/// Checks that no tensor that the step writes shares memory with another tensor. Tensors that are only read
/// may overlap one another. Of a tensor that is not dense, only the first value is checked, since the step
/// works on a copy of such a tensor.
fn check_no_overlap(lists: &[Vec<Input>]) -> Result<()> {
    let mut spans: Vec<(Range<usize>, &Input, usize)> = lists
        .iter()
        .flat_map(|list| list.iter().enumerate())
        .map(|(index, input)| (input.certain_bytes(value_bytes(&input.view.dtype)), input, index))
        .filter(|(bytes, ..)| !bytes.is_empty())
        .collect();
    spans.sort_unstable_by_key(|(bytes, ..)| bytes.start);
    // The ranges are visited in order of their starts. `furthest` holds the two so far that end last: at
    // index 0 among the tensors that are only read, and at index 1 among those that are written.
    let mut furthest: [Option<&(Range<usize>, &Input, usize)>; 2] = [None; 2];
    for span @ (bytes, input, index) in &spans {
        let rivals = &furthest[usize::from(!is_written(input))..];
        if let Some((_, other, at)) = rivals.iter().flatten().find(|(other, ..)| other.end > bytes.start) {
            let got = format!("{}[{at}] and {}[{index}], which overlap", other.view.name, input.view.name);
            return Err(Error::argument(
                "params",
                "share no memory with one another, their gradients, moments or copies",
                got,
            ));
        }
        let last = &mut furthest[usize::from(is_written(input))];
        if last.is_none_or(|(other, ..)| other.end < bytes.end) {
            *last = Some(span);
        }
    }
    Ok(())
}

fn value_bytes(dtype: &DType) -> usize {
    match dtype {
        DType::F32 => 4,
        DType::Bf16 | DType::F16 => 2,
        _ => 1,
    }
}

//! The optimizer's op.

use pyo3::prelude::*;

use super::tensor::{Call, Input, Object};
use crate::error::Error;
use crate::format::DType;
use crate::problem::{AdamW, AdamWOptions, AdamWTensor, AdamWViews, Address, Job, WeightCopy};

#[pyfunction]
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
) -> PyResult<()> {
    let (count, has_copies) = (params.len(), [&codes, &scales, &amaxes].iter().any(|list| !list.is_empty()));
    let list = |name, objects: Vec<Object<'py>>, is_needed: bool| match objects.len() {
        length if length == count || (length == 0 && !is_needed) => Input::all(name, objects),
        length => Err(Error::argument(name, format!("have {count} tensors, as params has"), length).into()),
    };
    let (weights, gradients, steps) =
        (list("params", params, true)?, list("grads", grads, true)?, list("steps", steps, true)?);
    let moments = [
        list("exp_avgs", exp_avgs, true)?,
        list("exp_avg_sqs", exp_avg_sqs, true)?,
        list("max_exp_avg_sqs", max_exp_avg_sqs, false)?,
    ];
    let copies = [
        list("codes", codes, has_copies)?,
        list("scales", scales, has_copies)?,
        list("amaxes", amaxes, false)?,
    ];
    let Some((first, first_moment)) = weights.first().zip(moments[0].first()) else { return Ok(()) };
    let (weight_float, moment_float) =
        (first.view.float(DType::WIDE_FLOATS)?, first_moment.view.float(&[DType::F32, DType::Bf16])?);

    let (mut call, rate) = (Call::new("adamw_step", first)?, Input::optional("lr", lr_tensor)?);
    rate.as_ref().map(|rate| rate.view.check_one_or_each(DType::F32, &[], &first.view)).transpose()?;
    let rate_tensor = call.dense_if_given(rate.as_ref())?;
    let options =
        AdamWOptions { rate: lr, rate_tensor, betas: [beta1, beta2], epsilon: eps, weight_decay, maximize };
    options.check()?;

    let mut tensors = Vec::with_capacity(count);
    for (index, ((weight, gradient), step)) in weights.iter().zip(&gradients).zip(&steps).enumerate() {
        let (moments, copy) =
            (moments.each_ref().map(|list| list.get(index)), copies.each_ref().map(|list| list.get(index)));
        let [codes, scales, amax] = copy.map(|input| input.map(|input| &input.view));
        let views = AdamWViews {
            weight: &weight.view,
            gradient: &gradient.view,
            moments: moments.map(|input| input.map(|input| &input.view)),
            step: &step.view,
            codes,
            scales,
            amax,
        };
        let layout = views.check(&first.view, &first_moment.view)?;
        let mut written = [Address::default(); 7];
        for (address, input) in written.iter_mut().zip([Some(weight)].iter().chain(&moments).chain(&copy)) {
            *address = input.map_or(Ok(Address::default()), |input| call.writable(input))?;
        }
        let (gradient, step) = (call.dense(gradient)?, call.dense(step)?);
        if (0..written.len())
            .any(|i| !written[i].is_null() && (written[i] == gradient || written[..i].contains(&written[i])))
        {
            return Err(Error::argument(
                "params",
                "share no memory with their gradients, moments or copies",
                format!("one that does, at index {index}"),
            )
            .into());
        }
        let (count, [weight, mean, square, largest_square, codes, scales, amax]) =
            (weight.view.count(), written);
        let copy = match layout {
            Some(layout) => Some(WeightCopy::Mxfp8 { codes, block_scales: scales, layout }),
            None => has_copies.then_some(WeightCopy::Fp8 { codes, scale: scales, amax }),
        };
        tensors.push(AdamWTensor { weight, gradient, mean, square, largest_square, step, count, copy });
    }
    // SAFETY: each tensor was checked against its weight.
    unsafe { call.lower.run(&Job::AdamW(AdamW { options, weight_float, moment_float, tensors })) }?;
    call.write_back()
}

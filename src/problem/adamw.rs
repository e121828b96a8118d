//! Describes and checks one AdamW step on many tensors.

use super::layout::{Layout, OperandViews, Rows, check_packed_extent};
use super::view::{Address, View};
use crate::error::{Error, Result};
use crate::format::float::Float;
use crate::format::{DType, Format};

/// The most values in one tensor. The kernel works in spans of 128 values, and this limit keeps a span's
/// index within 32 bits however the tensor's rows are padded.
const MAX_VALUES: usize = 1 << 35;

#[derive(Clone, Copy, Debug)]
pub struct AdamWOptions {
    pub rate: f64,
    /// Unless null, an FP32 learning rate on the device, which is used instead of `rate`.
    pub rate_tensor: Address,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    pub maximize: bool,
    pub rounds_stochastically: bool,
}

/// One parameter and its state, as in `PkAdamWTensor` of csrc/abi/dense.h. `mean` and `square` are Adam's
/// first and second moments. `largest_square` is AMSGrad's running maximum, or null. `seed` is for stochastic
/// rounding.
#[derive(Clone, Copy, Debug)]
pub struct AdamWTensor {
    pub weight: Address,
    pub gradient: Address,
    pub mean: Address,
    pub square: Address,
    pub largest_square: Address,
    pub step: Address,
    pub count: usize,
    pub seed: u32,
    pub copy: Option<WeightCopy>,
}

/// A quantized copy of a weight, which the step writes together with the updated weight.
#[derive(Clone, Copy, Debug)]
pub enum WeightCopy {
    Fp8 { codes: Address, scale: Address, amax: Address },
    Mxfp8 { codes: Address, block_scales: Address, layout: Layout },
}

#[derive(Debug)]
pub struct AdamW {
    pub options: AdamWOptions,
    pub weight_float: Float,
    pub gradient_float: Float,
    pub moment_float: Float,
    pub tensors: Vec<AdamWTensor>,
}

/// The views of one parameter's tensors. A copy in MXFP8 has `codes` and `scales`, and a copy in plain FP8
/// has `amax` too.
pub struct AdamWViews<'a> {
    pub weight: &'a View,
    pub gradient: &'a View,
    pub moments: [Option<&'a View>; 3],
    pub step: &'a View,
    pub codes: Option<&'a View>,
    pub scales: Option<&'a View>,
    pub amax: Option<&'a View>,
}

impl AdamWOptions {
    pub fn check(&self) -> Result<()> {
        for (name, value) in [("lr", self.rate), ("eps", self.epsilon), ("weight_decay", self.weight_decay)] {
            if !(0.0..f64::INFINITY).contains(&value) {
                return Err(Error::argument(name, "be finite and not negative", value));
            }
        }
        if !self.betas.iter().all(|beta| (0.0..1.0).contains(beta)) {
            return Err(Error::argument("betas", "be at least 0 and under 1", format!("{:?}", self.betas)));
        }
        Ok(())
    }
}

impl AdamWViews<'_> {
    /// Checks these tensors against one another. The arguments are the call's first weight, gradient and
    /// moment, whose dtypes and device all others must share. Returns the layout of the MXFP8 copy, if there
    /// is one.
    pub fn check(&self, [first_weight, first_gradient, first_moment]: [&View; 3]) -> Result<Option<Layout>> {
        let (weight, shape) = (self.weight, &self.weight.shape);
        weight.check_like(first_weight.dtype.clone(), shape, first_weight)?;
        if weight.count() > MAX_VALUES {
            return Err(weight.wrong_shape(format!("have at most {MAX_VALUES} values")));
        }
        self.gradient.check_like(first_gradient.dtype.clone(), shape, weight)?;
        for moment in self.moments.into_iter().flatten() {
            moment.check_like(first_moment.dtype.clone(), shape, weight)?;
        }
        self.step.check_one_or_each(DType::F32, &[], weight)?;
        let Some((codes, scales)) = self.codes.zip(self.scales) else { return Ok(None) };
        if let Some(amax) = self.amax {
            codes.check_like(DType::E4m3, shape, weight)?;
            scales.check_one_or_each(DType::F32, &[], weight)?;
            return amax.check_one_or_each(DType::F32, &[], weight).map(|_| None);
        }
        let (&[rows, width] | &[_, rows, width]) = &shape[..] else {
            return Err(weight.wrong_shape("have shape [N, K] or [E, N, K], for a copy in MXFP8"));
        };
        let experts = shape[..shape.len() - 2].iter().product();
        check_packed_extent(weight, width)?;
        codes.check_like(DType::E4m3, &[experts, rows, width], weight)?;
        let views = OperandViews {
            format: Format::Mxfp8,
            data: codes,
            block_scales: Some(scales),
            global_scales: None,
        };
        views.layout(Rows::experts(weight, experts, rows, width)?, width).map(Some)
    }
}

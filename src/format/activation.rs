//! The activations and their derivatives. csrc/moe/activation.cuh does the same on a GPU.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::str::FromStr;

use crate::error::{Error, Result, choose};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    SwiGlu,
    ClampedSwiGlu,
    GeGlu,
    TanhGeGlu,
    Relu2,
    /// These three serve dense layers, and have no fused derivative.
    Identity,
    Gelu,
    TanhGelu,
}

pub struct Evaluated {
    pub value: f32,
    pub d_gate: f32,
    pub d_up: f32,
}

impl Activation {
    pub fn is_gated(self) -> bool {
        matches!(self, Self::SwiGlu | Self::ClampedSwiGlu | Self::GeGlu | Self::TanhGeGlu)
    }

    pub fn is_of_dense_layer(self) -> bool {
        matches!(self, Self::Identity | Self::Gelu | Self::TanhGelu)
    }

    pub fn of_dense_layer(name: Option<&str>) -> Result<Self> {
        name.map_or(Ok(Self::Identity), |name| {
            choose("activation", name, [("gelu", Self::Gelu), ("gelu_tanh", Self::TanhGelu)])
        })
    }

    /// The inputs for each output.
    pub fn inputs(self) -> usize {
        1 + usize::from(self.is_gated())
    }

    pub fn evaluate(self, gate: f32, up: f32) -> Evaluated {
        const PEAK: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.;
        match self {
            Self::SwiGlu => gated_by_sigmoid(gate, up, gate, 1.),
            Self::ClampedSwiGlu => {
                const LIMIT: f32 = 7.;
                const ALPHA: f32 = 1.702;
                let limited = gate.min(LIMIT);
                let inner = gated_by_sigmoid(limited, up.clamp(-LIMIT, LIMIT) + 1., ALPHA * limited, ALPHA);
                Evaluated {
                    value: poisoned(poisoned(inner.value, gate), up),
                    d_gate: if gate > LIMIT { 0. } else { poisoned(inner.d_gate, gate) },
                    d_up: if up.abs() > LIMIT { 0. } else { poisoned(inner.d_up, gate) },
                }
            }
            Self::GeGlu => {
                let x = gate * FRAC_1_SQRT_2;
                gated(gate, up, 0.5 * libm::erfcf(-x), (-x * x).exp() * PEAK)
            }
            Self::TanhGeGlu => {
                let (scale, cubic) = (4. * PEAK, 0.044715 * gate * gate);
                gated_by_sigmoid(gate, up, scale * gate * (1. + cubic), scale * (1. + 3. * cubic))
            }
            Self::Relu2 => {
                let positive = poisoned(gate.max(0.), gate);
                Evaluated { value: positive * positive, d_gate: 2. * positive, d_up: 0. }
            }
            Self::Identity => Evaluated { value: gate, d_gate: 1., d_up: 0. },
            Self::Gelu => Self::GeGlu.evaluate(gate, 1.),
            Self::TanhGelu => Self::TanhGeGlu.evaluate(gate, 1.),
        }
    }
}

/// `gate * share * up`, where `share` is a function of the gate with this slope.
fn gated(gate: f32, up: f32, share: f32, slope: f32) -> Evaluated {
    Evaluated { value: gate * share * up, d_gate: (share + gate * slope) * up, d_up: gate * share }
}

/// The share is the sigmoid of `x`, which is a function of the gate with this slope.
fn gated_by_sigmoid(gate: f32, up: f32, x: f32, slope: f32) -> Evaluated {
    let share = 1. / (1. + (-x).exp());
    gated(gate, up, share, share * (1. - share) * slope)
}

/// NaN unless `input` is finite. A clamp would hide that it is not.
fn poisoned(value: f32, input: f32) -> f32 {
    value + 0. * input
}

impl FromStr for Activation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let choices = [
            ("swiglu", Self::SwiGlu),
            ("swiglu_clamped", Self::ClampedSwiGlu),
            ("geglu", Self::GeGlu),
            ("geglu_tanh", Self::TanhGeGlu),
            ("relu2", Self::Relu2),
        ];
        choose("activation", text, choices)
    }
}

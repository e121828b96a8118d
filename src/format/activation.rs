//! The activation functions and their derivatives. csrc/moe/activation.cuh does the same on a GPU.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::str::FromStr;

use crate::error::{Error, Result, choose};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    SwiGlu,
    /// `PkSwiGlu` in csrc/abi/epilogue.h gives the formulas of this variant and the next.
    ClampedSwiGlu {
        gate_limit: f32,
        silu_limit: f32,
        up_limit: f32,
        slope: f32,
        offset: f32,
    },
    CappedSwiGlu {
        gate_limit: f32,
        up_limit: f32,
    },
    GeGlu,
    TanhGeGlu,
    Relu2,
    Gelu,
    TanhGelu,
    /// Only a dense layer has this variant.
    Identity,
}

/// An activation's value, and its derivatives with respect to the gate and the up input.
pub struct Evaluated {
    pub value: f32,
    pub d_gate: f32,
    pub d_up: f32,
}

impl Activation {
    pub fn is_gated(self) -> bool {
        !matches!(self, Self::Relu2 | Self::Gelu | Self::TanhGelu | Self::Identity)
    }

    pub fn of_dense_layer(name: Option<&str>) -> Result<Self> {
        name.map_or(Ok(Self::Identity), |name| {
            choose("activation", name, [("gelu", Self::Gelu), ("gelu_tanh", Self::TanhGelu)])
        })
    }

    /// The number of input values for each output value: two if the activation is gated, and otherwise one.
    pub fn inputs(self) -> usize {
        1 + usize::from(self.is_gated())
    }

    pub fn evaluate(self, gate: f32, up: f32) -> Evaluated {
        const PEAK: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.;
        match self {
            Self::SwiGlu => gated_by_sigmoid(gate, up, gate, 1.),
            Self::ClampedSwiGlu { gate_limit, silu_limit, up_limit, slope, offset } => {
                let (limited, linear) = (gate.min(gate_limit), up.min(up_limit).max(-up_limit) + offset);
                let inner = gated_by_sigmoid(limited, linear, slope * limited, slope);
                let opened = poisoned(inner.d_up.min(silu_limit), gate);
                let is_flat = gate > gate_limit || inner.d_up > silu_limit;
                Evaluated {
                    value: poisoned(opened * linear, up),
                    d_gate: if is_flat { 0. } else { poisoned(inner.d_gate, gate) },
                    d_up: if up.abs() > up_limit { 0. } else { opened },
                }
            }
            Self::CappedSwiGlu { gate_limit, up_limit } => {
                let ((first, first_slope), (second, second_slope)) =
                    (capped(gate, gate_limit), capped(up, up_limit));
                let share = 1. / (1. + (-gate).exp());
                Evaluated {
                    value: first * share * second,
                    d_gate: (first_slope + first * (1. - share)) * share * second,
                    d_up: first * share * second_slope,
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

/// Evaluates `gate * share * up`. `share` is a function of the gate, and `slope` is its derivative.
fn gated(gate: f32, up: f32, share: f32, slope: f32) -> Evaluated {
    Evaluated { value: gate * share * up, d_gate: (share + gate * slope) * up, d_up: gate * share }
}

/// Evaluates `gate * sigmoid(x) * up`. `x` is a function of the gate, and `slope` is its derivative.
fn gated_by_sigmoid(gate: f32, up: f32, x: f32, slope: f32) -> Evaluated {
    let share = 1. / (1. + (-x).exp());
    gated(gate, up, share, share * (1. - share) * slope)
}

/// Returns `limit * tanh(x / limit)` and its derivative. An infinite limit leaves `x` unchanged.
fn capped(x: f32, limit: f32) -> (f32, f32) {
    let share = (x / limit).tanh();
    (poisoned(if limit.is_infinite() { x } else { share * limit }, x), 1. - share * share)
}

/// Returns `value`, or NaN if `input` is not finite. Without this, a clamp would hide a NaN or an Inf.
fn poisoned(value: f32, input: f32) -> f32 {
    value + 0. * input
}

/// Parses an activation's name, followed by any parameters in the order of its fields, separated by spaces.
impl FromStr for Activation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut words = text.split(' ');
        let name = words.next();
        let numbers: Option<Vec<f32>> = words.map(|word| word.parse().ok()).collect();
        match (name, numbers.as_deref()) {
            (Some("clamped"), Some(&[gate_limit, silu_limit, up_limit, slope, offset])) => {
                Ok(Self::ClampedSwiGlu { gate_limit, silu_limit, up_limit, slope, offset })
            }
            (Some("capped"), Some(&[gate_limit, up_limit])) => {
                Ok(Self::CappedSwiGlu { gate_limit, up_limit })
            }
            _ => {
                let plain = [
                    ("swiglu", Self::SwiGlu),
                    ("geglu", Self::GeGlu),
                    ("geglu_tanh", Self::TanhGeGlu),
                    ("relu2", Self::Relu2),
                    ("gelu", Self::Gelu),
                    ("gelu_tanh", Self::TanhGelu),
                ];
                choose("activation", text, plain)
            }
        }
    }
}

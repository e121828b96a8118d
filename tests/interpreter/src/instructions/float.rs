//! Arithmetic on floats. Each result is worked out in FP64, and then rounded once.

use super::{in_each_lane, lanewise};
use crate::Result;
use crate::decoder::Decoder;
use crate::types::{Float, Rounding, Type};
use crate::warp::Action;

/// How an instruction reads and writes its floats.
#[derive(Clone, Copy)]
struct Mode {
    own: Type,
    float: Float,
    rounding: Rounding,
    flushes: bool,
    /// Whether results are clamped to the range from 0 to 1, as `.sat` asks.
    clamps: bool,
}

impl Mode {
    fn flush(self, code: u64) -> u64 {
        if self.flushes { self.float.flush(code) } else { code }
    }

    fn read(self, code: u64) -> f64 {
        self.float.decode(self.flush(code))
    }

    fn write(self, value: f64) -> u64 {
        let value = if self.clamps { clamp_to_unit(value) } else { value };
        self.flush(self.float.encode(value, self.rounding, false))
    }

    fn apply<const N: usize>(
        self,
        decoder: &mut Decoder,
        function: impl Fn([f64; N]) -> f64 + Send + Sync + 'static,
    ) -> Result<Action> {
        lanewise(decoder, move |inputs| {
            self.own.for_each_element(inputs, |codes| self.write(function(codes.map(|code| self.read(code)))))
        })
    }
}

/// Clamps to the range from 0 to 1, as `.sat` does. NaN gives zero.
pub fn clamp_to_unit(value: f64) -> f64 {
    if value > 0. { value.min(1.) } else { 0. }
}

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    let own = decoder.take_type()?;
    let Some(float) = own.float else { return decoder.unknown() };
    let rounding = decoder.rounding("").unwrap_or(Rounding::Nearest);
    let mode = Mode { own, float, rounding, flushes: decoder.has("ftz"), clamps: decoder.has("sat") };
    // The manual only bounds the error of `.approx` and `.full`, so a correctly rounded result serves for
    // both. `rcp.approx` alone can be given another model, by `Launch::reciprocal`.
    let is_approximate = decoder.one_of(&["approx", "full"]).is_some();
    match decoder.mnemonic {
        "add" => mode.apply(decoder, |[a, b]| sum(a, b)),
        "sub" => mode.apply(decoder, |[a, b]| sum(a, -b)),
        "mul" => mode.apply(decoder, |[a, b]| a * b),
        "fma" | "mad" => mode.apply(decoder, |[a, b, c]| sum(a * b, c)),
        "div" => mode.apply(decoder, |[a, b]| a / b),
        "rcp" if is_approximate => {
            let [result, input] = decoder.registers(0)?;
            in_each_lane(move |context, lane| {
                let value = mode.read(context.get(input, lane));
                let inverse = context.machine.reciprocal.map_or(1. / value, |own| own(value as f32).into());
                context.set(result, lane, mode.write(inverse));
                Ok(())
            })
        }
        "rcp" => mode.apply(decoder, |[a]| 1. / a),
        "sqrt" => mode.apply(decoder, |[a]| a.sqrt()),
        "rsqrt" => mode.apply(decoder, |[a]| 1. / a.sqrt()),
        "ex2" => mode.apply(decoder, |[a]| a.exp2()),
        "lg2" => mode.apply(decoder, |[a]| a.log2()),
        "tanh" => mode.apply(decoder, |[a]| a.tanh()),
        "abs" => mode.apply(decoder, |[a]| a.abs()),
        "neg" => mode.apply(decoder, |[a]| -a),
        "copysign" => lanewise(decoder, move |[sign, value]| sign & float.sign() | value & !float.sign()),
        name @ ("min" | "max") => {
            let (is_min, keeps_nan) = (name == "min", decoder.has("NaN"));
            mode.apply(decoder, move |[a, b]| match (a.is_nan(), b.is_nan()) {
                // Negative zero counts as less than positive zero.
                (false, false) if a.total_cmp(&b).is_lt() == is_min => a,
                (false, false) => b,
                _ if keeps_nan => f64::NAN,
                (true, _) => b,
                (_, true) => a,
            })
        }
        "setp" if own.elements == 1 => {
            let Some(holds) = decoder.take(comparison) else { return decoder.unknown() };
            lanewise(decoder, move |[a, b]| {
                holds[mode.read(a).partial_cmp(&mode.read(b)).map_or(3, |order| (order as i8 + 1) as usize)]
            })
        }
        _ => decoder.unknown(),
    }
}

/// Returns the result of the comparison `name` in four cases: a < b, a == b, a > b, and either is NaN.
fn comparison(name: &str) -> Option<[u64; 4]> {
    let (ordered, of_nan) = name.strip_suffix('u').map_or((name, 0), |ordered| (ordered, 1));
    Some(match ordered {
        "eq" => [0, 1, 0, of_nan],
        "ne" => [1, 0, 1, of_nan],
        "lt" => [1, 0, 0, of_nan],
        "le" => [1, 1, 0, of_nan],
        "gt" => [0, 0, 1, of_nan],
        "ge" => [0, 1, 1, of_nan],
        "num" => [1, 1, 1, 0],
        "nan" => [0, 0, 0, 1],
        _ => return None,
    })
}

/// Adds in FP64 and rounds to odd, so that rounding again to a shorter format gives what rounding the exact
/// sum would.
fn sum(a: f64, b: f64) -> f64 {
    let rounded = a + b;
    let part_of_b = rounded - a;
    let error = (a - (rounded - part_of_b)) + (b - part_of_b);
    match error {
        _ if rounded.to_bits() & 1 == 1 => rounded,
        _ if error > 0. => rounded.next_up(),
        _ if error < 0. => rounded.next_down(),
        _ => rounded,
    }
}

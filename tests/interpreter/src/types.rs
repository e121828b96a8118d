//! PTX's types. Every register has 64 bits here, and an instruction ignores the bits above the width of its
//! type.

#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    /// The width of one element.
    pub bits: u32,
    /// The number of elements: two in a packed type such as `.bf16x2`, and otherwise one.
    pub elements: u32,
    pub is_signed: bool,
    pub float: Option<Float>,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        let (name, elements) = name.strip_suffix("x2").map_or((name, 1), |name| (name, 2));
        let float =
            [("f32", F32), ("f16", F16), ("bf16", BF16), ("e4m3", E4M3), ("e5m2", E5M2), ("e2m1", E2M1)]
                .into_iter()
                .find_map(|(own, float)| (own == name).then_some(float));
        let bits = match float {
            Some(float) => float.bits(),
            None if name == "pred" => 1,
            None => name.strip_prefix(['b', 'u', 's'])?.parse().ok()?,
        };
        Some(Self { bits, elements, is_signed: name.starts_with('s'), float })
    }

    pub fn bytes(self) -> usize {
        (self.bits * self.elements) as usize / 8
    }

    /// A register's value as this type, extended to 64 bits by its sign or by zeros.
    pub fn extend(self, value: u64) -> u64 {
        let spare = 64u32.saturating_sub(self.bits * self.elements);
        if self.is_signed { ((value << spare) as i64 >> spare) as u64 } else { value << spare >> spare }
    }

    /// Like `extend`, but returns an `i128`, in which no sum or comparison can overflow.
    pub fn integer(self, value: u64) -> i128 {
        if self.is_signed { (self.extend(value) as i64).into() } else { self.extend(value).into() }
    }

    /// Applies `operation` to each element of a type that may be packed.
    pub fn for_each_element<const N: usize>(
        self,
        values: [u64; N],
        operation: impl Fn([u64; N]) -> u64,
    ) -> u64 {
        let mask = u64::MAX >> (64 - self.bits);
        let element = |shift: u32| (operation(values.map(|value| value >> shift & mask)) & mask) << shift;
        (0..self.elements).fold(0, |all, index| all | element(index * self.bits))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn named(name: &str) -> Option<Self> {
        let all = [("rn", Self::Nearest), ("rz", Self::Zero), ("rm", Self::Down), ("rp", Self::Up)];
        all.into_iter().find_map(|(own, rounding)| (own == name).then_some(rounding))
    }

    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

/// A binary floating-point format with a sign. Every value of these formats is exact in FP64.
#[derive(Clone, Copy, PartialEq)]
pub struct Float {
    exponent_bits: u32,
    mantissa_bits: u32,
    /// The code of the largest finite value. If the format has an infinity, that is the next code. Any higher
    /// codes are NaN.
    largest: u64,
    has_infinity: bool,
}

pub const F32: Float =
    Float { exponent_bits: 8, mantissa_bits: 23, largest: 0x7F7F_FFFF, has_infinity: true };
pub const F16: Float = Float { exponent_bits: 5, mantissa_bits: 10, largest: 0x7BFF, has_infinity: true };
pub const BF16: Float = Float { exponent_bits: 8, mantissa_bits: 7, largest: 0x7F7F, has_infinity: true };
pub const E5M2: Float = Float { exponent_bits: 5, mantissa_bits: 2, largest: 0x7B, has_infinity: true };
pub const E4M3: Float = Float { exponent_bits: 4, mantissa_bits: 3, largest: 0x7E, has_infinity: false };
pub const E2M1: Float = Float { exponent_bits: 2, mantissa_bits: 1, largest: 7, has_infinity: false };

pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Float {
    pub fn bits(self) -> u32 {
        1 + self.exponent_bits + self.mantissa_bits
    }

    pub fn sign(self) -> u64 {
        1 << (self.bits() - 1)
    }

    /// The exponent of the least normal value.
    fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// Turns a subnormal into a zero of its sign, as `.ftz` does.
    pub fn flush(self, code: u64) -> u64 {
        if (code & (self.sign() - 1)) >> self.mantissa_bits == 0 { code & self.sign() } else { code }
    }

    pub fn decode(self, code: u64) -> f64 {
        let magnitude = code & (self.sign() - 1);
        let value = if magnitude <= self.largest {
            // A subnormal has the least normal's exponent, and no leading one.
            let binade = (magnitude >> self.mantissa_bits).saturating_sub(1);
            let units = (magnitude - (binade << self.mantissa_bits)) as u32;
            f64::from(units) * power_of_two(self.least_exponent() + binade as i32 - self.mantissa_bits as i32)
        } else if self.has_infinity && magnitude == self.largest + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        f64::from_bits(value.to_bits() | u64::from(code & self.sign() != 0) << 63)
    }

    /// Rounds `value` to a code. NaN gets every bit set but the sign. In E2M1, which has no NaN, that is the
    /// largest value, as the manual asks.
    pub fn encode(self, value: f64, rounding: Rounding, saturates: bool) -> u64 {
        if value.is_nan() {
            return self.sign() - 1;
        }
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).clamp(self.least_exponent(), 200);
        let units = rounding.to_integer(value * power_of_two(self.mantissa_bits as i32 - exponent)).abs();
        // Units that round up to the next power of two carry into the exponent.
        let binade = (exponent - self.least_exponent()) as u64;
        let magnitude = (binade << self.mantissa_bits).saturating_add(units as u64);
        let rounds_inwards = value.is_finite() && rounding.to_integer(0.75f64.copysign(value)) == 0.;
        let limit = self.largest + u64::from(!saturates && !rounds_inwards);
        magnitude.min(limit) | if value.is_sign_negative() { self.sign() } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp32_is_the_processors() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..100_000 {
            let value = (random.f64() - 0.5) * power_of_two(random.i32(-160..140));
            let code = F32.encode(value, Rounding::Nearest, false);
            assert_eq!(code, u64::from((value as f32).to_bits()));
            assert_eq!(F32.decode(code), f64::from(value as f32));
            let [down, up] =
                [Rounding::Down, Rounding::Up].map(|way| F32.decode(F32.encode(value, way, false)));
            assert!(down <= value && value <= up && (down as f32).next_up() >= up as f32);
        }
    }

    #[test]
    fn the_small_formats_saturate_and_break_ties_to_even() {
        let rounded = |float: Float, value| float.decode(float.encode(value, Rounding::Nearest, true));
        let values = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5., -7., f64::INFINITY, f64::NAN];
        assert_eq!(values.map(|value| rounded(E2M1, value)), [0., 1., 1., 2., 2., 4., 4., -6., 6., 6.]);
        assert_eq!([0.002, 17., 19., 1e9].map(|value| rounded(E4M3, value)), [1. / 512., 16., 20., 448.]);
        assert!(rounded(E4M3, f64::NAN).is_nan());
    }
}

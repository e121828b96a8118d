//! The NVFP4 quantizers, which follow docs/numerics.md operation by operation. The types that
//! csrc/quantize/nvfp4_quantizers.cuh lists do the same on a GPU.

use std::str::FromStr;

use half::bf16;

use super::float::{GPU_NAN, Value};
use super::reciprocal::{approximate as rcp, flush};
use super::{BlockScales, Codec, DType, e2m1, e4m3};
use crate::error::{Error, choose};

pub const BLOCK: usize = 16;
pub const BLOCK_BYTES: usize = BLOCK / 2;

pub const BLOCK_SCALES: BlockScales = BlockScales { block: BLOCK, dtype: DType::E4m3, bytes: 1 };

pub static CODEC: Codec = Codec {
    bits: 4,
    packing: 2,
    dtypes: &[DType::U8, DType::E2m1Pair],
    block_scales: Some(BLOCK_SCALES),
    has_global_scales: true,
    decode: |row, run, scale, factor| {
        let combined = e4m3::decode(scale as u8) * factor;
        e2m1::decode_run(&row.as_chunks().0[run]).map(|code| code * combined)
    },
};

/// The same tensors, as they multiply FP8 activations: each code times its block scale is [`rounded`].
pub static ROUNDED_CODEC: Codec = Codec {
    decode: |row, run, scale, factor| {
        (CODEC.decode)(row, run, scale, 1.).map(|value| rounded(value) * factor)
    },
    block_scales: Some(BLOCK_SCALES),
    ..CODEC
};

/// Rounds a code times its block scale to 8 times an E4M3 value. Dividing by 8 brings the largest such product,
/// 6 * 448, within E4M3.
#[inline]
fn rounded(product: f32) -> f32 {
    // One ulp of `round` is the distance between the two such values around the product. So adding and
    // subtracting `round` rounds it. E4M3's smallest normal value is 1 / 64.
    let binade = f32::from_bits(product.to_bits() & f32::INFINITY.to_bits());
    let round = (if binade > 8. / 64. { binade } else { 8. / 64. }) * (1 << 20) as f32;
    (product.abs() + round - round).copysign(product)
}

const SIXTH: f32 = 1. / 6.;

/// Names the library whose bytes a quantizer reproduces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    FlashInfer,
    FlashInferExact,
    Prime,
}

impl FromStr for Arithmetic {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        choose(
            "arithmetic",
            name,
            [
                ("flashinfer", Self::FlashInfer),
                ("flashinfer-exact", Self::FlashInferExact),
                ("prime", Self::Prime),
            ],
        )
    }
}

/// How a block's scale is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    Plain,
    /// Each block maps its amax to 6 or to 4, whichever gives the smaller error. `bound` is the scale with
    /// which the block that holds the overall amax maps it to 6. `squares` compares squared errors instead of
    /// absolute ones.
    FourOverSix {
        bound: u16,
        squares: bool,
    },
    /// Each block takes the best of seven scales. This is for weights only, and has an arithmetic of its own.
    /// With `rounds`, the error is that of [`ROUNDED_CODEC`]'s values.
    Search {
        rounds: bool,
    },
}

impl Scales {
    pub const FOUR_OVER_SIX: Self = Self::FourOverSix { bound: 448, squares: false };
}

#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub arithmetic: Arithmetic,
    pub scales: Scales,
    /// Whether a row that holds Inf gets a NaN global scale. Without this, `FlashInferExact` saturates the
    /// Inf.
    pub inf_is_nan: bool,
}

impl Recipe {
    /// Builds the recipe for a GEMM's activations from an op's arguments. It sets `inf_is_nan`, because an
    /// Inf in the activations must make that row's result non-finite.
    pub fn new(four_over_six: bool, arithmetic: &str, bound: i64, error: &str) -> Result<Self, Error> {
        let (arithmetic, squares) =
            (arithmetic.parse()?, choose("error", error, [("mae", false), ("mse", true)])?);
        let scales = match bound {
            448 | 256 => Scales::FourOverSix { bound: bound as u16, squares },
            _ => return Err(Error::argument("bound", "be one of 448, 256", bound)),
        };
        if scales != Scales::FOUR_OVER_SIX && (!four_over_six || arithmetic == Arithmetic::Prime) {
            let unless =
                if four_over_six { "under arithmetic='prime'" } else { "unless four_over_six is True" };
            let (wanted, got) = (format!("be 448 and 'mae' {unless}"), format!("{bound} and '{error}'"));
            return Err(Error::argument("bound and error", wanted, got));
        }
        Ok(Self { arithmetic, scales: if four_over_six { scales } else { Scales::Plain }, inf_is_nan: true })
    }

    /// `rounds` says that the weights will multiply FP8 activations.
    pub fn for_weights(self, scale_search: bool, rounds: bool) -> Self {
        Self {
            scales: if scale_search { Scales::Search { rounds } } else { self.scales },
            inf_is_nan: false,
            ..self
        }
    }

    /// Returns the value to which the global scale maps the amax of a row or an expert.
    pub fn range(self) -> f32 {
        match self.scales {
            Scales::FourOverSix { bound, .. } => 6. * f32::from(bound),
            Scales::Plain | Scales::Search { .. } => 6. * 448.,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Activations,
    Weights,
}

/// The amax of some values, skipping NaN, and whether any of them was NaN.
#[derive(Clone, Copy, Default)]
pub struct Maximum {
    bits: i16,
    has_nan: bool,
}

impl Maximum {
    #[inline]
    pub fn of(values: &[bf16]) -> Self {
        // Magnitudes compare in the same order as their bits, with NaN above Inf. Unlike a maximum of floats,
        // a maximum of integers vectorizes.
        const INFINITY: i16 = bf16::INFINITY.to_bits() as i16;
        let magnitudes = || values.iter().map(|value| value.to_bits() as i16 & i16::MAX);
        match magnitudes().fold(0, i16::max) {
            bits @ ..=INFINITY => Self { bits, has_nan: false },
            _ => {
                Self { bits: magnitudes().filter(|&bits| bits <= INFINITY).fold(0, i16::max), has_nan: true }
            }
        }
    }

    pub fn merge(self, other: Self) -> Self {
        Self { bits: self.bits.max(other.bits), has_nan: self.has_nan | other.has_nan }
    }

    fn largest(self) -> f32 {
        bf16::from_bits(self.bits as u16).widen()
    }
}

/// Scales a block and packs its codes. If this were inlined among its caller's branches, it would not
/// vectorize.
#[inline(never)]
fn encode_block(values: &[f32; BLOCK], factor: f32) -> [u8; BLOCK_BYTES] {
    let mut codes = [0; BLOCK];
    for (code, value) in codes.iter_mut().zip(values) {
        *code = e2m1::encode(value * factor);
    }
    std::array::from_fn(|i| codes[2 * i] | codes[2 * i + 1] << 4)
}

/// Single FP32 operations that can flush subnormal results to zero, as FlashInfer's build does.
#[derive(Clone, Copy)]
struct Fp32 {
    flushes: bool,
}

impl Fp32 {
    #[inline]
    fn read(self, value: f32) -> f32 {
        if self.flushes { flush(value) } else { value }
    }

    #[inline]
    fn mul(self, a: f32, b: f32) -> f32 {
        self.read(a * b)
    }

    #[inline]
    fn div(self, a: f32, b: f32) -> f32 {
        self.read(a / b)
    }
}

/// A block scale, and the factor by which the block's values are multiplied before they are rounded to codes.
#[derive(Clone, Copy, Default)]
struct Choice {
    scale: u8,
    factor: f32,
}

/// Returns the candidate with the smallest squared error, out of seven scales near the byte `plain`. The
/// global scale must already have been divided out of `values`.
fn search<const ROUNDS: bool>(values: &[f32; BLOCK], plain: u8) -> Choice {
    // Step 2 is left out, because it would put the amax near 5, in the middle of E2M1's widest gap.
    const STEPS: [i8; 7] = [0, -1, 1, 3, 4, 5, 6];
    let bytes = STEPS.map(|step| plain.saturating_add_signed(step).clamp(1, e4m3::NAN - 1));
    // Each error must be summed in order, so the loop vectorizes across the candidates instead. An eighth,
    // unused candidate fills the vector.
    let scales: [f32; 8] = std::array::from_fn(|i| e4m3::decode(bytes[i % STEPS.len()]));
    let (factors, mut errors) = (scales.map(f32::recip), [0.; 8]);
    for magnitude in values.map(f32::abs) {
        for (i, error) in errors.iter_mut().enumerate() {
            let product = e2m1::nearest_magnitude(magnitude * factors[i]) * scales[i];
            let miss = if ROUNDS { rounded(product) } else { product } - magnitude;
            *error += miss * miss;
        }
    }
    let best = (1..STEPS.len()).fold(0, |best, i| if errors[i] < errors[best] { i } else { best });
    Choice { scale: bytes[best], factor: factors[best] }
}

/// Quantizes the blocks of one row of activations, or of one expert's weights.
pub struct Quantizer {
    recipe: Recipe,
    role: Role,
    fp: Fp32,
    largest: f32,
    encode: f32,
    decode: f32,
    pub global_scale: f32,
}

impl Quantizer {
    pub fn new(recipe: Recipe, role: Role, maximum: Maximum) -> Self {
        use Arithmetic::{FlashInfer, FlashInferExact, Prime};
        let (range, searches) = (recipe.range(), matches!(recipe.scales, Scales::Search { .. }));
        let fp = Fp32 { flushes: recipe.arithmetic != Prime && !searches };
        let largest = fp.read(maximum.largest());
        let (global, encode, decode) = match (recipe.arithmetic, role) {
            (Prime, _) if recipe.scales == Scales::Plain => {
                let global = largest / range;
                (global, rcp(6. * global), global)
            }
            (arithmetic, Role::Weights) => {
                let encode = range / largest.max(1e-8);
                let global = 1. / encode;
                (global, encode, if arithmetic == FlashInferExact { global } else { rcp(encode) })
            }
            (FlashInferExact, _) if recipe.scales != Scales::Plain && largest == 0. => {
                (0., 0., f32::INFINITY)
            }
            (FlashInferExact, _) => {
                let encode = if largest.is_infinite() { 1. } else { fp.div(range, largest).min(f32::MAX) };
                let global = fp.div(1., encode);
                (global, encode, global)
            }
            (Prime, _) => {
                let global = largest * (1. / range);
                (global, rcp(global), global)
            }
            (FlashInfer, _) => {
                let global = fp.mul(largest, 1. / range);
                let encode = if global == 0. { 0. } else { rcp(global) };
                (global, encode, rcp(encode))
            }
        };
        let poisoned = maximum.has_nan || (recipe.inf_is_nan && largest.is_infinite());
        Self {
            recipe,
            role,
            fp,
            largest,
            encode,
            decode,
            global_scale: if poisoned { GPU_NAN } else { global },
        }
    }

    /// Returns the block's scale byte and its packed codes.
    pub fn quantize(&self, block: &[bf16; BLOCK]) -> (u8, [u8; BLOCK_BYTES]) {
        let maximum = Maximum::of(block);
        let all_nan = maximum.has_nan && block.iter().all(|value| value.is_nan());
        let largest = if all_nan && self.fp.flushes { f32::NAN } else { self.fp.read(maximum.largest()) };
        let mut values = std::array::from_fn(|i| self.fp.read(block[i].widen()));
        let choice = match self.recipe.scales {
            Scales::Plain => self.choose_plain(largest),
            _ if largest == 0. => return Default::default(),
            Scales::FourOverSix { squares, .. } => self.choose_four_or_six(&values, largest, squares),
            Scales::Search { rounds } => {
                values = values.map(|value| value * self.encode);
                let search = if rounds { search::<true> } else { search::<false> };
                search(&values, e4m3::encode_magnitude(self.encode * (largest * SIXTH)))
            }
        };
        (choice.scale, encode_block(&values, choice.factor))
    }

    fn with_scale(&self, unrounded: f32) -> Choice {
        let scale = e4m3::encode_magnitude(unrounded);
        let combined = self.fp.mul(e4m3::decode(scale), self.decode);
        let exact = self.recipe.arithmetic == Arithmetic::FlashInferExact;
        Choice { scale, factor: if exact { self.fp.div(1., combined).min(f32::MAX) } else { rcp(combined) } }
    }

    fn choose_plain(&self, largest: f32) -> Choice {
        let fp = self.fp;
        let unless = |zero: bool, choice: Choice| if zero { Choice { factor: 0., ..choice } } else { choice };
        match self.recipe.arithmetic {
            Arithmetic::FlashInfer => {
                let choice = self.with_scale(fp.mul(self.encode, fp.mul(largest, SIXTH)));
                unless(choice.scale == 0, choice)
            }
            Arithmetic::FlashInferExact if largest == 0. => Choice::default(),
            Arithmetic::FlashInferExact => self.with_scale(fp.mul(largest, fp.mul(self.encode, SIXTH))),
            Arithmetic::Prime => {
                let choice = self.with_scale(if self.decode > 0. && largest > 0. {
                    largest * self.encode
                } else {
                    0.
                });
                let combined = e4m3::decode(choice.scale) * self.decode;
                unless(combined == 0. || combined.is_nan(), choice)
            }
        }
    }

    fn choose_four_or_six(&self, values: &[f32; BLOCK], largest: f32, squares: bool) -> Choice {
        let fp = self.fp;
        let exact = self.recipe.arithmetic == Arithmetic::FlashInferExact;
        let unrounded = fp.mul(self.encode, if exact { fp.div(largest, 6.) } else { fp.mul(largest, SIXTH) });
        let (six, four) = (self.with_scale(unrounded), self.with_scale(fp.mul(unrounded, 1.5)));
        if self.error(values, four, squares) < self.error(values, six, squares) { four } else { six }
    }

    fn error(&self, values: &[f32; BLOCK], choice: Choice, squares: bool) -> f32 {
        let (fp, scale) = (self.fp, e4m3::decode(choice.scale));
        let misses = values.map(|value| {
            let scaled = e2m1::decode(e2m1::encode(value * choice.factor)) * scale;
            let restored = match self.role {
                Role::Activations => fp.div(fp.mul(scaled, self.largest), self.recipe.range()),
                Role::Weights => fp.mul(scaled, self.decode),
            };
            let miss = fp.read(restored - value);
            if squares { fp.mul(miss, miss) } else { miss.abs() }
        });
        // The terms must be added one at a time, in order. Near ties are common, so another order would
        // change bytes.
        misses.iter().fold(0., |sum, miss| sum + miss)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_product_is_rounded_as_e4m3_rounds_an_eighth_of_it() {
        for (code, scale) in (0..16).flat_map(|code| (0..e4m3::NAN).map(move |scale| (code, scale))) {
            let product = e2m1::decode(code) * e4m3::decode(scale);
            assert_eq!(rounded(product).to_bits(), (e4m3::decode(e4m3::encode(product / 8.)) * 8.).to_bits());
        }
        assert!(rounded(f32::NAN).is_nan());
    }
}

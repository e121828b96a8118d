//! The NVFP4 recipes, operation by operation. csrc/quantize/nvfp4_recipe.cuh does the same on a GPU.

use std::str::FromStr;

use half::bf16;

use super::float::{GPU_NAN, Value};
use super::reciprocal::{approximate as rcp, flush};
use super::{Codec, DType, e2m1, e4m3};
use crate::error::{Error, choose};

pub const BLOCK: usize = 16;
pub const BLOCK_BYTES: usize = BLOCK / 2;

pub static CODEC: Codec = Codec {
    bits: 4,
    dtypes: &[DType::U8, DType::E2m1Pair],
    block_scales: Some((BLOCK, DType::E4m3)),
    has_global_scales: true,
    decode: |codes, scale, factor| {
        let (codes, combined) = (codes.as_chunks::<BLOCK_BYTES>().0[0], e4m3::decode(scale) * factor);
        std::array::from_fn(|i| e2m1::decode(codes[i / 2] >> (i % 2 * 4)) * combined)
    },
};

const RANGE: f32 = 6. * 448.;
const SIXTH: f32 = 1. / 6.;

/// Whose bytes a quantizer reproduces.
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

#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub arithmetic: Arithmetic,
    pub four_over_six: bool,
    /// Whether Inf gives a NaN global scale, as NaN does. `FlashInferExact` would otherwise saturate it.
    pub inf_is_nan: bool,
}

impl Recipe {
    /// For a GEMM's activations, in which an Inf must make the row's result non-finite.
    pub fn for_gemm(four_over_six: bool, arithmetic: &str) -> Result<Self, Error> {
        Ok(Self { arithmetic: arithmetic.parse()?, four_over_six, inf_is_nan: true })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Activations,
    Weights,
}

/// The largest magnitude that is not NaN, and whether there was a NaN.
#[derive(Clone, Copy, Default)]
pub struct Maximum {
    bits: i16,
    has_nan: bool,
}

impl Maximum {
    #[inline]
    pub fn of(values: &[bf16]) -> Self {
        // Magnitudes order as their bits do, with NaN on top. Integer maxima vectorize.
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

/// Inlined among its callers' branches, this would not vectorize.
#[inline(never)]
fn encode_block(values: &[f32; BLOCK], factor: f32) -> [u8; BLOCK_BYTES] {
    let mut codes = [0; BLOCK];
    for (code, value) in codes.iter_mut().zip(values) {
        *code = e2m1::encode(value * factor);
    }
    std::array::from_fn(|i| codes[2 * i] | codes[2 * i + 1] << 4)
}

/// Single FP32 operations, which FlashInfer's build runs with subnormals flushed to zero.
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

/// A block scale, and the factor that takes the block's elements to their codes.
#[derive(Clone, Copy, Default)]
struct Choice {
    scale: u8,
    factor: f32,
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
        let fp = Fp32 { flushes: recipe.arithmetic != Prime };
        let largest = fp.read(maximum.largest());
        let (global, encode, decode) = match (recipe.arithmetic, role) {
            (Prime, _) if !recipe.four_over_six => {
                let global = largest / RANGE;
                (global, rcp(6. * global), global)
            }
            (arithmetic, Role::Weights) => {
                let encode = RANGE / largest.max(1e-8);
                let global = 1. / encode;
                (global, encode, if arithmetic == FlashInferExact { global } else { rcp(encode) })
            }
            (FlashInferExact, _) if recipe.four_over_six && largest == 0. => (0., 0., f32::INFINITY),
            (FlashInferExact, _) => {
                let encode = if largest.is_infinite() { 1. } else { fp.div(RANGE, largest).min(f32::MAX) };
                let global = fp.div(1., encode);
                (global, encode, global)
            }
            (Prime, _) => {
                let global = largest * (1. / RANGE);
                (global, rcp(global), global)
            }
            (FlashInfer, _) => {
                let global = fp.mul(largest, 1. / RANGE);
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

    /// The block's scale byte and its packed codes.
    pub fn quantize(&self, block: &[bf16; BLOCK]) -> (u8, [u8; BLOCK_BYTES]) {
        let maximum = Maximum::of(block);
        let all_nan = maximum.has_nan && block.iter().all(|value| value.is_nan());
        let largest = if all_nan && self.fp.flushes { f32::NAN } else { self.fp.read(maximum.largest()) };
        let values = std::array::from_fn(|i| self.fp.read(block[i].widen()));
        let choice = match self.recipe.four_over_six {
            true if largest == 0. => return Default::default(),
            true => self.choose_four_or_six(&values, largest),
            false => self.choose_plain(largest),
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

    fn choose_four_or_six(&self, values: &[f32; BLOCK], largest: f32) -> Choice {
        let fp = self.fp;
        let exact = self.recipe.arithmetic == Arithmetic::FlashInferExact;
        let unrounded = fp.mul(self.encode, if exact { fp.div(largest, 6.) } else { fp.mul(largest, SIXTH) });
        let (six, four) = (self.with_scale(unrounded), self.with_scale(fp.mul(unrounded, 1.5)));
        if self.error(values, four) < self.error(values, six) { four } else { six }
    }

    fn error(&self, values: &[f32; BLOCK], choice: Choice) -> f32 {
        let (fp, scale) = (self.fp, e4m3::decode(choice.scale));
        let misses = values.map(|value| {
            let scaled = e2m1::decode(e2m1::encode(value * choice.factor)) * scale;
            let restored = match self.role {
                Role::Activations => fp.div(fp.mul(scaled, self.largest), RANGE),
                Role::Weights => fp.mul(scaled, self.decode),
            };
            fp.read(restored - value).abs()
        });
        // One at a time, in order: near ties are common, and another order changes bytes.
        misses.iter().fold(0., |sum, miss| sum + miss)
    }
}

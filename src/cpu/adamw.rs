//! Runs one AdamW step on one tensor. csrc/dense/adamw.cu does the same on a GPU.

use rayon::prelude::*;

use crate::format::float::Value;
use crate::problem::AdamWOptions;

const CHUNK: usize = 1 << 14;

/// A tensor's first and second moments. `largest_squares` is AMSGrad's running maximum, or empty without
/// AMSGrad.
pub struct Moments<'a, M> {
    pub means: &'a mut [M],
    pub squares: &'a mut [M],
    pub largest_squares: &'a mut [M],
}

/// The factors that are the same for every value of a tensor in one step.
pub struct Factors {
    gradient_sign: f32,
    betas: [f32; 2],
    /// 1 - beta, for each of the two betas.
    gains: [f32; 2],
    epsilon: f32,
    decay: f32,
    step_size: f32,
    root_correction: f32,
}

impl Factors {
    fn new(options: &AdamWOptions, decay: f32, step_size: f32, root_correction: f32) -> Self {
        Self {
            gradient_sign: if options.maximize { -1. } else { 1. },
            betas: options.betas.map(|beta| beta as f32),
            gains: gains(options),
            epsilon: options.epsilon as f32,
            decay,
            step_size,
            root_correction,
        }
    }
}

fn gains(options: &AdamWOptions) -> [f32; 2] {
    options.betas.map(|beta| (1. - beta) as f32)
}

#[derive(Clone, Copy)]
pub enum Role {
    Weight,
    Mean,
    Square,
}

pub trait Arithmetic: Sync {
    fn factors(&self) -> &Factors;

    /// Returns `mean / (sqrt(square) + epsilon)`, with the bias correction applied to the root.
    fn direction(&self, mean: f32, square: f32) -> f32;

    /// Rounds a result for storing. Stochastic rounding draws its noise from `role` and from `index`, the
    /// value's position in its tensor.
    fn round<T: Value>(&self, value: f32, role: Role, index: usize) -> T;
}

pub struct Nearest(Factors);

impl Nearest {
    pub fn new(options: &AdamWOptions, step: f32) -> Self {
        let [first, second] = options.betas.map(|beta| 1. - beta.powf(step.into()));
        let decay = 1. - options.rate * options.weight_decay;
        Self(Factors::new(options, decay as f32, (options.rate / first) as f32, second.powf(-0.5) as f32))
    }
}

impl Arithmetic for Nearest {
    fn factors(&self) -> &Factors {
        &self.0
    }

    #[inline]
    fn direction(&self, mean: f32, square: f32) -> f32 {
        mean / (square.sqrt() * self.0.root_correction + self.0.epsilon)
    }

    #[inline]
    fn round<T: Value>(&self, value: f32, _: Role, _: usize) -> T {
        T::narrow(value)
    }
}

/// Rounds BF16 results stochastically. It matches `Stochastic` in csrc/dense/adamw_arithmetic.cuh operation
/// for operation, and the comments there explain each step.
pub struct Stochastic {
    factors: Factors,
    key: u32,
}

impl Stochastic {
    pub fn new(options: &AdamWOptions, step: f32, seed: u32) -> Self {
        let (step, rate) = (step as u32, options.rate as f32);
        let either = |a: f32, b: f32| a + b * (1. - a);
        let [first, second] = gains(options).map(|gain| {
            (0..u32::BITS).rev().fold(0., |sum, bit| {
                if step >> bit & 1 == 1 { either(either(sum, sum), gain) } else { either(sum, sum) }
            })
        });
        let decay = 1. - rate * options.weight_decay as f32;
        Self {
            factors: Factors::new(options, decay, rate * first.recip(), second.sqrt().recip()),
            key: hash(seed.wrapping_add(hash(step))),
        }
    }
}

impl Arithmetic for Stochastic {
    fn factors(&self) -> &Factors {
        &self.factors
    }

    #[inline]
    fn direction(&self, mean: f32, square: f32) -> f32 {
        let root = if square < power_of_two(-64) {
            (square * power_of_two(64) + power_of_two(-100)).sqrt() * power_of_two(-32)
        } else {
            square.sqrt()
        };
        mean * (root * self.factors.root_correction + self.factors.epsilon).recip()
    }

    #[inline]
    fn round<T: Value>(&self, value: f32, role: Role, index: usize) -> T {
        if T::LARGEST != half::bf16::LARGEST || value.is_nan() {
            return T::narrow(value);
        }
        let bits = hash(index as u32 ^ self.key);
        let noise = match role {
            Role::Weight => bits >> 16,
            Role::Mean => bits & 0xFFFF,
            Role::Square => bits.wrapping_mul(0x9E37_79B9) >> 16,
        };
        T::round(f32::from_bits((value.to_bits() + noise) & 0xFFFF_0000))
    }
}

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// MurmurHash3's finalizer.
#[inline]
fn hash(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85EB_CA6B);
    let x = (x ^ x >> 13).wrapping_mul(0xC2B2_AE35);
    x ^ x >> 16
}

pub fn update<W: Value, G: Value, M: Value>(
    arithmetic: &impl Arithmetic,
    weights: &mut [W],
    gradients: &[G],
    moments: Moments<M>,
) {
    let &Factors { gradient_sign, betas, gains, decay, step_size, .. } = arithmetic.factors();
    let mut largest: Vec<_> = moments.largest_squares.chunks_mut(CHUNK).collect();
    largest.resize_with(weights.len().div_ceil(CHUNK), Default::default);
    let (means, squares) = (moments.means.par_chunks_mut(CHUNK), moments.squares.par_chunks_mut(CHUNK));
    let chunks = (weights.par_chunks_mut(CHUNK), gradients.par_chunks(CHUNK), means, squares, largest);
    chunks.into_par_iter().enumerate().for_each(|(chunk, (weights, gradients, means, squares, largest))| {
        for (i, weight) in weights.iter_mut().enumerate() {
            let (index, gradient) = (chunk * CHUNK + i, gradient_sign * gradients[i].widen());
            let mean = gains[0] * gradient + betas[0] * means[i].widen();
            let mut square = gains[1] * gradient * gradient + betas[1] * squares[i].widen();
            means[i] = arithmetic.round(mean, Role::Mean, index);
            squares[i] = arithmetic.round(square, Role::Square, index);
            if let Some(largest) = largest.get_mut(i) {
                square = if largest.widen() > square { largest.widen() } else { square };
                *largest = arithmetic.round(square, Role::Square, index);
            }
            let moved = weight.widen() * decay - step_size * arithmetic.direction(mean, square);
            *weight = arithmetic.round(moved, Role::Weight, index);
        }
    });
}

//! One AdamW step on one tensor. csrc/dense/adamw.cu does the same on a GPU.

use rayon::prelude::*;

use crate::format::float::Value;
use crate::problem::AdamWOptions;

const CHUNK: usize = 1 << 14;

/// `largest_squares` is empty without AMSGrad.
pub struct Moments<'a, M> {
    pub means: &'a mut [M],
    pub squares: &'a mut [M],
    pub largest_squares: &'a mut [M],
}

pub fn update<W: Value, M: Value>(
    options: &AdamWOptions,
    step: f64,
    weights: &mut [W],
    gradients: &[W],
    moments: Moments<M>,
) {
    let [beta1, beta2] = options.betas;
    let [decay, step_size, root_correction, mean_gain, square_gain, beta1, beta2, epsilon] = [
        1. - options.rate * options.weight_decay,
        options.rate / (1. - beta1.powf(step)),
        (1. - beta2.powf(step)).powf(-0.5),
        1. - beta1,
        1. - beta2,
        beta1,
        beta2,
        options.epsilon,
    ]
    .map(|value| value as f32);
    let sign = if options.maximize { -1. } else { 1. };

    let mut largest: Vec<_> = moments.largest_squares.chunks_mut(CHUNK).collect();
    largest.resize_with(weights.len().div_ceil(CHUNK), Default::default);
    let (means, squares) = (moments.means.par_chunks_mut(CHUNK), moments.squares.par_chunks_mut(CHUNK));
    let chunks = (weights.par_chunks_mut(CHUNK), gradients.par_chunks(CHUNK), means, squares, largest);
    chunks.into_par_iter().for_each(|(weights, gradients, means, squares, largest)| {
        for (i, weight) in weights.iter_mut().enumerate() {
            let gradient = sign * gradients[i].widen();
            let mean = mean_gain * gradient + beta1 * means[i].widen();
            let mut square = square_gain * gradient * gradient + beta2 * squares[i].widen();
            (means[i], squares[i]) = (M::narrow(mean), M::narrow(square));
            if let Some(largest) = largest.get_mut(i) {
                square = if largest.widen() > square { largest.widen() } else { square };
                *largest = M::narrow(square);
            }
            let spread = square.sqrt() * root_correction + epsilon;
            *weight = W::narrow(weight.widen() * decay - step_size * (mean / spread));
        }
    });
}

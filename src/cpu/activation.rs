//! Applies an activation or its derivative to the rows of a GEMM's result. `PkEpilogue` in csrc/abi/epilogue.h
//! describes the tensors.

use half::bf16;
use rayon::prelude::*;

use super::groups::Group;
use crate::format::activation::{Activation, Evaluated};
use crate::format::float::Value;
use crate::problem::DOT_VALUES;

/// The input of an activation whose output has `width` columns. `bias` is empty if there is none.
pub struct Hidden<'a> {
    pub activation: Activation,
    pub width: usize,
    pub groups: &'a [Group],
    pub values: &'a [bf16],
    pub bias: &'a [bf16],
}

/// The other inputs of the derivative. `gradient` is that of the activation's output, before the routing
/// weights are applied. `used` is the output as the forward's second GEMM saw it, after quantization. If
/// `used` is empty, the unquantized output is recomputed and takes its place.
pub struct Upstream<'a> {
    pub gradient: &'a [bf16],
    pub used: &'a [bf16],
    pub row_weights: &'a [f32],
}

impl Hidden<'_> {
    /// Evaluates the activation in each column of `row`. A row that belongs to no group yields nothing.
    fn evaluate(&self, row: usize) -> impl Iterator<Item = Evaluated> {
        let group = self.groups.partition_point(|group| group.rows.end <= row);
        let (width, hidden_width) = (self.width, self.width * self.activation.inputs());
        let input = move |column: usize| {
            let bias = self.bias.get(group * hidden_width + column).map_or(0., |bias| bias.widen());
            self.values[row * hidden_width + column].widen() + bias
        };
        let columns = if group < self.groups.len() { 0..width } else { 0..0 };
        columns
            .map(move |column| self.activation.evaluate(input(column), input(hidden_width - width + column)))
    }

    pub fn activate(&self, out: &mut [bf16]) {
        out.par_chunks_mut(self.width).enumerate().for_each(|(row, out)| {
            out.fill(bf16::ZERO);
            out.iter_mut()
                .zip(self.evaluate(row))
                .for_each(|(out, evaluated)| *out = bf16::narrow(evaluated.value));
        });
    }

    pub fn differentiate(
        &self,
        upstream: &Upstream,
        weighted: &mut [bf16],
        grad_hidden: &mut [bf16],
        dots: &mut [f32],
    ) {
        let width = self.width;
        let outputs = (
            weighted.par_chunks_mut(width),
            grad_hidden.par_chunks_mut(width * self.activation.inputs()),
            dots.par_chunks_mut(width.div_ceil(DOT_VALUES)),
        );
        outputs.into_par_iter().enumerate().for_each(|(row, (weighted, grad_hidden, dots))| {
            weighted.fill(bf16::ZERO);
            grad_hidden.fill(bf16::ZERO);
            dots.fill(0.);
            for (column, evaluated) in self.evaluate(row).enumerate() {
                let (index, weight) = (row * width + column, upstream.row_weights[row]);
                let gradient = upstream.gradient[index].widen();
                let used = upstream.used.get(index).copied().unwrap_or(bf16::narrow(evaluated.value)).widen();
                dots[column / DOT_VALUES] += gradient * used;
                weighted[column] = bf16::narrow(used * weight);
                grad_hidden[column] = bf16::narrow(gradient * weight * evaluated.d_gate);
                if let Some(grad_up) = grad_hidden.get_mut(width + column) {
                    *grad_up = bf16::narrow(gradient * weight * evaluated.d_up);
                }
            }
        });
    }
}

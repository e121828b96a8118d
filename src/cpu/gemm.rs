//! Runs grouped GEMMs on the CPU. Each output tile decodes its operands to FP32, one panel of K at a time,
//! and multiplies the panels. Decoding is exact, except that block FP8 rounds each code times its scale.

use std::ops::Range;

use half::bf16;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

use super::groups::Group;
use super::packed::Packed;
use crate::format::RUN;
use crate::format::float::Value;
use crate::problem::{GemmShape, Product};

const TILE_SIDE: usize = 512;
/// The K of a panel. It is fixed, so that a row is summed in the same order whatever else is in the batch.
const PANEL_K: usize = 256;

/// An operand with all its groups. It is indexed as `[mn, k]`, where `mn` is M for A and N for B.
pub enum Matrix<'a> {
    Bf16(ArrayView2<'a, bf16>),
    /// Stored as `[k, mn]`.
    TransposedBf16(ArrayView2<'a, bf16>),
    Packed(Packed<'a>),
}

/// The scales and the bias of a plain FP8 GEMM. `rows` has a factor for each row of the output. `columns` and
/// `bias` have a value for each column.
pub struct Scaling {
    pub rows: Vec<f32>,
    pub columns: Vec<f32>,
    pub bias: Vec<f32>,
}

/// The part of a `Matrix` that one tile reads.
struct Window<'a, 'm> {
    matrix: &'a Matrix<'m>,
    group: &'a Group,
    mn: Range<usize>,
    first_k: usize,
}

impl Window<'_, '_> {
    fn panel(&self, k: Range<usize>) -> Array2<f32> {
        let (mn, k) = (self.mn.clone(), self.first_k + k.start..self.first_k + k.end);
        match self.matrix {
            Matrix::Bf16(values) => widened(values.slice(s![mn, k])),
            Matrix::TransposedBf16(values) => widened(values.slice(s![k, mn])).reversed_axes(),
            Matrix::Packed(tensor) => {
                let mut panel = Array2::zeros((mn.len(), k.len()));
                for (row, mut values) in mn.zip(panel.rows_mut()) {
                    let values = values.as_slice_mut().unwrap_or_default();
                    let (whole, rest) = values.as_chunks_mut::<RUN>();
                    let mut runs = tensor.runs(self.group, row, k.start, 1.);
                    whole.iter_mut().zip(&mut runs).for_each(|(values, run)| *values = run);
                    rest.iter_mut().zip(runs.flatten()).for_each(|(value, decoded)| *value = decoded);
                }
                panel
            }
        }
    }

    fn global_scales(&self) -> Vec<f32> {
        match self.matrix {
            Matrix::Packed(tensor) => {
                self.mn.clone().map(|row| tensor.global_scale(self.group, row)).collect()
            }
            _ => vec![1.; self.mn.len()],
        }
    }
}

fn widened(values: ArrayView2<bf16>) -> Array2<f32> {
    let mut panel = Array2::zeros(values.dim());
    panel.zip_mut_with(&values, |wide, &value| *wide = value.widen());
    panel
}

struct Tile<'a, 'm, T> {
    a: Window<'a, 'm>,
    b: Window<'a, 'm>,
    k: usize,
    out: ArrayViewMut2<'a, T>,
}

impl<T: Value> Tile<'_, '_, T> {
    fn run(mut self, scaling: Option<&Scaling>) {
        let mut acc = Array2::zeros(self.out.dim());
        for k in pieces(0..self.k, PANEL_K) {
            general_mat_mul(1., &self.a.panel(k.clone()), &self.b.panel(k).t(), 1., &mut acc);
        }
        if let Some(Scaling { rows, columns, bias }) = scaling {
            for ((row, column), sum) in acc.indexed_iter_mut() {
                let (row, column) = (self.a.mn.start + row, self.b.mn.start + column);
                *sum = *sum * columns[column] * rows[row] + bias[column];
            }
        }
        let (row_scales, column_scales) = (self.a.global_scales(), self.b.global_scales());
        for ((out, acc), row_scale) in self.out.rows_mut().into_iter().zip(acc.rows()).zip(row_scales) {
            for ((out, sum), column_scale) in out.into_iter().zip(acc).zip(&column_scales) {
                *out = T::narrow(sum * column_scale * row_scale);
            }
        }
    }
}

fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

pub fn multiply<'m, T: Value>(
    shape: &GemmShape,
    groups: &[Group],
    [a, b]: [&Matrix<'m>; 2],
    scaling: Option<&Scaling>,
    mut out: ArrayViewMut2<T>,
) {
    let experts = Group::equal(shape.groups, shape.columns);
    let whole = Group { index: 0, rows: 0..0, first_scale_row: 0 };
    let mut rest = out.view_mut();
    let mut tiles = Vec::new();
    for (group, expert) in groups.iter().zip(&experts) {
        // The groups in which A and B look up their scales. A weight gradient's operands each count as one
        // group.
        let owners = if shape.rows_per_group().is_some() { [&whole; 2] } else { [group, expert] };
        let (rows, columns, first_ks, k) = match shape.product {
            Product::Forward { k } => (group.rows.clone(), expert.rows.clone(), [0, 0], k),
            Product::InputGradient { k } => (group.rows.clone(), 0..shape.columns, [0, group.index * k], k),
            Product::WeightGradient { out_rows } => {
                (0..out_rows, 0..shape.columns, [group.rows.start; 2], group.rows.len())
            }
            Product::TransposedWeightGradient { out_rows } => {
                (0..out_rows, 0..shape.columns, [group.first_scale_row; 2], group.rows.len())
            }
        };
        for rows in pieces(rows, TILE_SIDE) {
            let mut band;
            (band, rest) = rest.split_at(Axis(0), rows.len());
            for columns in pieces(columns.clone(), TILE_SIDE) {
                let out;
                (out, band) = band.split_at(Axis(1), columns.len());
                tiles.push(Tile {
                    a: Window { matrix: a, group: owners[0], mn: rows.clone(), first_k: first_ks[0] },
                    b: Window { matrix: b, group: owners[1], mn: columns, first_k: first_ks[1] },
                    k,
                    out,
                });
            }
        }
    }
    rest.fill(T::round(0.));
    tiles.into_par_iter().with_max_len(1).for_each(|tile| tile.run(scaling));
}

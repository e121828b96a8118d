//! Quantizes whole operands to block FP8 on the CPU.

use half::bf16;

use super::groups::Group;
use super::packed::{Band, Packed, PackedMut};
use crate::format::e4m3;
use crate::format::float::{GPU_NAN, Value};
use crate::format::fp8_block::{BLOCK, Quantizer, amax};
use crate::problem::{Layout, Rows};

pub fn quantize_along_rows(groups: &[Group], values: &[bf16], out: PackedMut) {
    let (layout, width) = (out.layout, out.layout.width);
    let are_weights = matches!(layout.rows, Rows::Experts { .. });
    out.fill_bands(groups, |mut band| {
        let rows = &values[band.rows.start * width..band.rows.end * width];
        for first in (0..width).step_by(BLOCK) {
            let span = |row: usize| {
                rows[row * width..][first..width.min(first + BLOCK)].iter().map(|value| value.widen())
            };
            let square =
                are_weights.then(|| Quantizer::of_weights(amax((0..band.rows.len()).flat_map(span))));
            for row in 0..band.rows.len() {
                let quantizer = square.unwrap_or_else(|| Quantizer::of_activations(amax(span(row))));
                write_span(
                    &mut band,
                    layout,
                    [row, first],
                    quantizer.scale,
                    span(row).map(|value| quantizer.encode(value)),
                );
            }
        }
    });
}

/// Makes the form along columns of weights that are already in block FP8. Each 128 x 128 square takes the
/// largest of its rows' scales. If the rows share one scale, no code changes. Otherwise, the codes of the
/// rows that have smaller scales are rescaled and rounded again.
pub fn transpose(source: &Packed, out: PackedMut) {
    let (layout, (experts, rows), width) = (out.layout, source.layout.rows.stack(), source.layout.width);
    let groups = Group::equal(experts, rows);
    out.fill_bands(&Group::equal(experts, width), |mut band| {
        let (expert, first_column) = (&groups[band.group.index], band.rows.start % width);
        for first in (0..rows).step_by(BLOCK) {
            let square = first..rows.min(first + BLOCK);
            let scale =
                |row| f32::from_bits(source.scale(expert.first_scale_row + row, first_column / BLOCK));
            let top = amax(square.clone().map(scale));
            let ratios: Vec<_> =
                square.clone().map(|row| if top == 0. { 0. } else { scale(row) / top }).collect();
            for column in 0..band.rows.len() {
                let codes = square.clone().zip(&ratios).map(|(row, ratio)| {
                    let code = source.codes[(expert.rows.start + row) * width + first_column + column];
                    if top.is_finite() {
                        e4m3::encode(bf16::narrow(e4m3::decode(code) * ratio).widen())
                    } else {
                        0
                    }
                });
                write_span(
                    &mut band,
                    layout,
                    [column, first],
                    if top.is_finite() { top } else { GPU_NAN },
                    codes,
                );
            }
        }
    });
}

fn write_span(
    band: &mut Band,
    layout: Layout,
    [row, first]: [usize; 2],
    scale: f32,
    codes: impl Iterator<Item = u8>,
) {
    band.scales[layout.scale_offset(row, first / BLOCK)..][..size_of::<f32>()]
        .copy_from_slice(&scale.to_ne_bytes());
    band.codes[row * layout.row_bytes() + first..].iter_mut().zip(codes).for_each(|(out, code)| *out = code);
}

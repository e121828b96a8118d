//! Groups of rows, and reading the rows of a packed tensor.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::format::nvfp4::{BLOCK, BLOCK_BYTES, decode_block};
use crate::format::{e4m3, scale_layout};

/// One group of activations, or one expert's weights.
#[derive(Clone, Debug)]
pub struct Group {
    pub index: usize,
    pub rows: Range<usize>,
    pub first_scale_row: usize,
}

impl Group {
    pub fn from_offsets(offsets: &[i32], rows: usize) -> Result<Vec<Self>> {
        let mut ends = Vec::with_capacity(offsets.len());
        for (index, &offset) in offsets.iter().enumerate() {
            let begin = ends.last().copied().unwrap_or(0);
            let end = usize::try_from(offset).ok().filter(|end| (begin..=rows).contains(end));
            ends.push(end.ok_or_else(|| {
                let wanted = format!("be running totals that never fall, from 0 to the {rows} rows");
                Error::argument("offsets", wanted, format!("{offset} at index {index}, after {begin}"))
            })?);
        }
        Ok(Self::ending_at(ends))
    }

    pub fn equal(count: usize, rows: usize) -> Vec<Self> {
        Self::ending_at((1..=count).map(|index| index * rows))
    }

    fn ending_at(ends: impl IntoIterator<Item = usize>) -> Vec<Self> {
        let (mut begin, mut first_scale_row) = (0, 0);
        let group = |(index, end)| {
            let group = Self { index, rows: begin..end, first_scale_row };
            first_scale_row += scale_layout::padded_rows(end - begin);
            begin = end;
            group
        };
        ends.into_iter().enumerate().map(group).collect()
    }
}

pub struct Nvfp4<'a> {
    pub width: usize,
    pub codes: &'a [u8],
    pub block_scales: &'a [u8],
    pub global_scales: &'a [f32],
    pub per_row_global_scales: bool,
}

impl Nvfp4<'_> {
    /// `row` counts from the start of the tensor, and belongs to `group`.
    pub fn global_scale(&self, group: &Group, row: usize) -> f32 {
        self.global_scales[if self.per_row_global_scales { row } else { group.index }]
    }

    /// `code * (block scale * factor)` for one block.
    #[inline]
    pub fn block(&self, group: &Group, row: usize, block: usize, factor: f32) -> [f32; BLOCK] {
        let blocks = self.width / BLOCK;
        let scale_row = group.first_scale_row + row - group.rows.start;
        let scale = e4m3::decode(self.block_scales[scale_layout::offset(scale_row, block, blocks)]);
        decode_block(&self.codes.as_chunks::<BLOCK_BYTES>().0[row * blocks + block], scale * factor)
    }
}

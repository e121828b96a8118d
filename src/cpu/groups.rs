//! Divides rows into groups, and checks the offsets that a caller gave.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::format::scale_layout;

/// One group of activations, or one expert's weights.
#[derive(Clone, Debug)]
pub struct Group {
    pub index: usize,
    pub rows: Range<usize>,
    /// The group's first row in the tensor of block scales, where each group starts at a multiple of 128.
    pub first_scale_row: usize,
}

impl Group {
    /// Checks the offsets and returns their groups. If there are no offsets, one group has all the rows.
    pub fn from_offsets(offsets: &[i32], rows: usize) -> Result<Vec<Self>> {
        if offsets.is_empty() {
            return Ok(Self::equal(1, rows));
        }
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

//! Checks the job that adds a residual, applies RMSNorm and quantizes the result.
//!
//! The CPU and the GPU sum a row's squares in the same order, which [`RmsNorm::PART_VALUES`] and
//! [`RmsNorm::lanes`] define.

use super::layout::{Layout, Operand, Rows, check_grouped_rows, check_packed_extent};
use super::view::{Address, View};
use crate::error::{Error, Result};
use crate::format::{DType, Format, mxfp8, nvfp4};

/// The longest row that one thread block of a GPU can hold in its registers.
const MAX_WIDTH: usize = 16384;
const PARTS_PER_LANE: usize = 4;

/// Computes `sum = input + residual` and `out = quantize(rms_norm(sum) * weight)`. Without a residual,
/// `residual` and `sum` are null.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm {
    pub layout: Layout,
    pub input: Address,
    pub residual: Address,
    pub weight: Address,
    pub sum: Address,
    pub out: Operand,
    pub recipe: nvfp4::Recipe,
    pub epsilon: f32,
}

impl RmsNorm {
    /// A row is cut into parts of this many values. The squares within a part are added one after another.
    pub const PART_VALUES: usize = 16;

    pub fn layout(
        format: Format,
        x: &View,
        weight: &View,
        residual: Option<&View>,
        epsilon: f32,
    ) -> Result<Layout> {
        let [rows, width] = x.dims(&[DType::Bf16], "[M, K]")?;
        check_packed_extent(x, width)?;
        if width > MAX_WIDTH {
            return Err(x.wrong_shape(format!("have K of at most {MAX_WIDTH}")));
        }
        let groups = check_grouped_rows(x, rows, None)?;
        weight.check_like(DType::Bf16, &[width], x)?;
        residual.map_or(Ok(()), |residual| residual.check_like(DType::Bf16, &x.shape, x))?;
        if !(0.0..f32::INFINITY).contains(&epsilon) {
            return Err(Error::argument("eps", "be finite and not negative", epsilon));
        }
        Ok(Layout { format, rows: Rows::Grouped { groups, rows }, width })
    }

    /// Returns the number of lanes that share a row. The sum of part `i` is added to lane `i % lanes`, and
    /// the lanes' sums are then added pairwise. On a GPU, each lane is a thread.
    pub fn lanes(&self) -> usize {
        let parts = self.layout.width / Self::PART_VALUES;
        parts.div_ceil(PARTS_PER_LANE).next_power_of_two().max(mxfp8::SPAN / Self::PART_VALUES)
    }

    pub fn inverse_width(&self) -> f32 {
        1. / self.layout.width as f32
    }
}

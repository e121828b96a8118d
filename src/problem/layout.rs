//! The shapes of activations and weights, in BF16 and in NVFP4, and the limits on them.

use super::view::{Address, DType, View};
use crate::error::Result;
use crate::format::nvfp4::BLOCK;
use crate::format::scale_layout::{grouped_rows, padded_blocks, padded_rows};

pub const MAX_GROUPS: usize = 1024;
/// These three keep every index of a row, a column or a block within an expert in 32 bits.
const MAX_ROWS: usize = 1 << 30;
const MAX_WIDTH: usize = 1 << 20;
const MAX_EXPERT_VALUES: usize = 1 << 34;

/// A packed row, and a BF16 row, is whole 16-byte vectors.
const NVFP4_WIDTH_STEP: usize = 2 * BLOCK;
const BF16_WIDTH_STEP: usize = 8;

pub(super) const PACKED: &[DType] = &[DType::U8, DType::E2m1Pair];

/// A matrix whose rows are quantized in blocks along `width`.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    /// `[rows, width]`, split into groups by offsets.
    Activations { groups: usize, rows: usize, width: usize },
    /// `[experts, rows, width]`.
    Weights { experts: usize, rows: usize, width: usize },
}

pub struct Nvfp4Views<'a> {
    pub codes: &'a View,
    pub block_scales: &'a View,
    pub global_scales: &'a View,
}

/// Where a tensor lies. A BF16 one has `data` alone.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operand {
    pub data: Address,
    pub block_scales: Address,
    pub global_scales: Address,
    /// Weights only: a global scale for each row of each expert, not one for each expert.
    pub per_row_global_scales: bool,
}

impl Operand {
    pub fn bf16(data: Address) -> Self {
        Self { data, ..Self::default() }
    }
}

/// One tensor in both forms. Weights have no offsets.
#[derive(Clone, Copy, Debug)]
pub struct Conversion {
    pub layout: Layout,
    pub offsets: Address,
    pub bf16: Address,
    pub nvfp4: Operand,
}

impl Layout {
    pub fn of_bf16_activations(matrix: &View, offsets: &View) -> Result<Self> {
        let [rows, width] = matrix.dims(&[DType::Bf16], "[M, K]")?;
        Self::activations(matrix, offsets, rows, width)
    }

    pub fn of_bf16_weights(weight: &View) -> Result<Self> {
        let [experts, rows, width] = weight.dims(&[DType::Bf16], "[E, N, K]")?;
        Self::weights(weight, experts, rows, width)
    }

    pub fn of_nvfp4_activations(views: &Nvfp4Views, offsets: &View) -> Result<Self> {
        let [rows, bytes] = views.codes.dims(PACKED, "[M, K/2]")?;
        Self::activations(views.codes, offsets, rows, bytes.saturating_mul(2))?.with_scales(views)
    }

    pub fn of_nvfp4_weights(views: &Nvfp4Views) -> Result<Self> {
        let [experts, rows, bytes] = views.codes.dims(PACKED, "[E, N, K/2]")?;
        Self::weights(views.codes, experts, rows, bytes.saturating_mul(2))?.with_scales(views)
    }

    fn activations(view: &View, offsets: &View, rows: usize, width: usize) -> Result<Self> {
        let groups = check_grouped_rows(view, rows, offsets)?;
        check_extent(view, "K", width, NVFP4_WIDTH_STEP)?;
        Ok(Self::Activations { groups, rows, width })
    }

    pub(super) fn weights(view: &View, experts: usize, rows: usize, width: usize) -> Result<Self> {
        check_group_count(view, experts)?;
        check_bf16_extent(view, "N", rows)?;
        check_extent(view, "K", width, NVFP4_WIDTH_STEP)?;
        if rows * width > MAX_EXPERT_VALUES {
            return Err(view.wrong_shape(format!("have at most {MAX_EXPERT_VALUES} values in an expert")));
        }
        Ok(Self::Weights { experts, rows, width })
    }

    pub(super) fn with_scales(self, views: &Nvfp4Views) -> Result<Self> {
        views.codes.check_beside(&[views.block_scales, views.global_scales])?;
        views.block_scales.check_dtype(&[DType::E4m3, DType::U8])?;
        views.block_scales.check_shape(&self.block_scales_shape())?;
        views.global_scales.check_dtype(&[DType::F32])?;
        if !matches!(self, Self::Weights { experts, rows, .. } if views.global_scales.shape == [experts, rows])
        {
            views.global_scales.check_shape(&[self.global_scale_count()])?;
        }
        Ok(self)
    }

    pub fn width(self) -> usize {
        let (Self::Activations { width, .. } | Self::Weights { width, .. }) = self;
        width
    }

    /// The rows of all groups or experts together.
    pub fn total_rows(self) -> usize {
        match self {
            Self::Activations { rows, .. } => rows,
            Self::Weights { experts, rows, .. } => experts * rows,
        }
    }

    pub fn bf16_shape(self) -> Vec<usize> {
        self.shape_with(self.width())
    }

    pub fn codes_shape(self) -> Vec<usize> {
        self.shape_with(self.width() / 2)
    }

    pub fn block_scales_shape(self) -> [usize; 2] {
        let blocks = padded_blocks(self.width() / BLOCK);
        match self {
            Self::Activations { groups, rows, .. } => [grouped_rows(rows, groups), blocks],
            Self::Weights { experts, rows, .. } => [experts, padded_rows(rows) * blocks],
        }
    }

    pub fn global_scale_count(self) -> usize {
        let (Self::Activations { rows: count, .. } | Self::Weights { experts: count, .. }) = self;
        count
    }

    fn shape_with(self, last: usize) -> Vec<usize> {
        match self {
            Self::Activations { rows, .. } => vec![rows, last],
            Self::Weights { experts, rows, .. } => vec![experts, rows, last],
        }
    }
}

/// Checks a matrix of `rows` rows with its offsets, and returns the number of groups.
pub(super) fn check_grouped_rows(matrix: &View, rows: usize, offsets: &View) -> Result<usize> {
    let [groups] = offsets.dims(&[DType::I32], "[E]")?;
    check_group_count(offsets, groups)?;
    matrix.check_beside(&[offsets])?;
    if rows > MAX_ROWS {
        return Err(matrix.wrong_shape(format!("have at most {MAX_ROWS} rows")));
    }
    Ok(groups)
}

pub(super) fn check_bf16_extent(view: &View, axis: &str, extent: usize) -> Result<()> {
    check_extent(view, axis, extent, BF16_WIDTH_STEP)
}

fn check_extent(view: &View, axis: &str, extent: usize, step: usize) -> Result<()> {
    if extent == 0 || !extent.is_multiple_of(step) {
        return Err(view.wrong_shape(format!("have {axis} a positive multiple of {step}, not {extent}")));
    }
    if extent > MAX_WIDTH {
        return Err(view.wrong_shape(format!("have {axis} of at most {MAX_WIDTH}")));
    }
    Ok(())
}

fn check_group_count(view: &View, groups: usize) -> Result<()> {
    match groups {
        1..=MAX_GROUPS => Ok(()),
        _ => Err(view.wrong_shape(format!("have from 1 to {MAX_GROUPS} experts"))),
    }
}

//! Describes how a GEMM's operand is stored, in BF16 or quantized, and checks the limits on its shape.

use super::layer::Gather;
use super::view::{Address, View};
use crate::error::{Error, Result};
use crate::format::scale_layout::{self, grouped_rows, padded_rows};
use crate::format::{DType, Format};

/// The most groups, or experts, in one call.
pub const MAX_GROUPS: usize = 1024;
/// This limit and the next two keep every index of a row, of a column, or of a block within an expert inside
/// 32 bits.
pub(super) const MAX_ROWS: usize = 1 << 30;
pub const MAX_WIDTH: usize = 1 << 20;
pub const MAX_EXPERT_VALUES: usize = 1 << 34;

/// The width of a quantized row must be a multiple of this, so that the row is a whole number of 16-byte
/// vectors.
pub const PACKED_WIDTH_MULTIPLE: usize = 32;
/// The width of a BF16 row must be a multiple of this, for the same reason.
pub const BF16_WIDTH_MULTIPLE: usize = 8;

/// How a tensor's rows are divided among groups or experts.
#[derive(Clone, Copy, Debug)]
pub enum Rows {
    /// Activations: `[rows, width]`, split into groups by offsets.
    Grouped { groups: usize, rows: usize },
    /// Weights: `[experts, rows, width]`.
    Experts { experts: usize, rows: usize },
    /// One matrix `[rows, width]`, with no groups.
    Plain(usize),
}

/// The shape and format of a stored tensor. `width` counts values, not bytes. In a block-scaled format, the
/// blocks lie along `width`.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub format: Format,
    pub rows: Rows,
    pub width: usize,
}

/// The views of an operand's tensors: its codes or BF16 values, and whichever scales its format has.
pub struct OperandViews<'a> {
    pub format: Format,
    pub data: &'a View,
    pub block_scales: Option<&'a View>,
    pub global_scales: Option<&'a View>,
}

/// The addresses of an operand's tensors. A scale that the operand's format lacks has a null address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operand {
    pub data: Address,
    pub block_scales: Address,
    pub global_scales: Address,
    /// For weights: whether each row of each expert has a global scale. Otherwise each expert has one.
    pub per_row_global_scales: bool,
    /// For BF16 weights in two tensors: the up projection, which is the second half of each expert's rows.
    /// `data` then holds only the first half, the gate. Null for weights in one tensor.
    pub up: Address,
}

impl Operand {
    pub fn bf16(data: Address) -> Self {
        Self { data, ..Self::default() }
    }
}

/// The BF16 tensor that a quantizer reads or a dequantizer writes. `layout` has the format of the quantized
/// side. `offsets` is null unless the rows are grouped.
#[derive(Clone, Copy, Debug)]
pub struct Values {
    pub layout: Layout,
    pub offsets: Address,
    pub bf16: Address,
    /// The second half of each expert's rows, as in [`Operand::up`]. Only a GPU's quantizers take it.
    pub up: Address,
    /// Quantized weights to read instead of `bf16`, and their format. Only a GPU's quantizers of MXFP8 and block
    /// FP8 take them.
    pub packed: Option<(Operand, Format)>,
    /// For weights: unless null, the address of an int32 flag on the device. The job does nothing if the flag
    /// is zero.
    pub only_if: Address,
}

impl Values {
    pub fn new(layout: Layout, offsets: Address, bf16: Address) -> Self {
        Self { layout, offsets, bf16, up: Address::default(), packed: None, only_if: Address::default() }
    }
}

impl OperandViews<'_> {
    /// Checks the data's dtype and rank, and returns its shape.
    pub(super) fn dims<const RANK: usize>(&self, axes: &str) -> Result<[usize; RANK]> {
        let packed = if self.format.packing() == 2 { ", with K packed in pairs" } else { "" };
        self.data.dims(self.format.codec().dtypes, format_args!("{axes}{packed}"))
    }

    /// Returns the number of values in a row of `elements` tensor elements, and checks that it is a valid K
    /// for a GEMM. An element holds several values in a 4-bit format.
    pub(super) fn width(&self, elements: usize) -> Result<usize> {
        let width = elements.saturating_mul(self.format.packing());
        let multiple = if self.format == Format::Bf16 { BF16_WIDTH_MULTIPLE } else { PACKED_WIDTH_MULTIPLE };
        check_extent(self.data, "K", width, multiple).map(|()| width)
    }

    /// Checks the scales' dtypes, shapes and device against data that has these `rows` and this `width`, and
    /// returns the operand's layout.
    pub(super) fn layout(&self, rows: Rows, width: usize) -> Result<Layout> {
        let layout = Layout { format: self.format, rows, width };
        if let Some((scales, described)) = self.block_scales.zip(self.format.codec().block_scales.as_ref()) {
            self.data.check_beside(&[scales])?;
            // Scales of one byte may also be passed as uint8.
            let or_bytes = [described.dtype.clone(), DType::U8];
            scales.check_dtype(&or_bytes[..if described.bytes == 1 { 2 } else { 1 }])?;
            scales.check_shape(&layout.block_scales_shape())?;
        }
        if let Some(scales) = self.global_scales {
            self.data.check_beside(&[scales])?;
            scales.check_dtype(&[DType::F32])?;
            if !matches!(rows, Rows::Experts { experts, rows } if scales.shape == [experts, rows]) {
                scales.check_shape(&[layout.global_scale_count()])?;
            }
        }
        Ok(layout)
    }
}

impl Rows {
    pub(super) fn grouped(matrix: &View, rows: usize, offsets: &View) -> Result<Self> {
        Ok(Self::Grouped { groups: check_grouped_rows(matrix, rows, offsets)?, rows })
    }

    pub(super) fn experts(view: &View, experts: usize, rows: usize, width: usize) -> Result<Self> {
        check_group_count(view, experts)?;
        check_bf16_extent(view, "N", rows)?;
        if rows * width > MAX_EXPERT_VALUES {
            return Err(view.wrong_shape(format!("have at most {MAX_EXPERT_VALUES} values in an expert")));
        }
        Ok(Self::Experts { experts, rows })
    }

    /// Returns the number of matrices in the tensor, and the number of rows in each.
    pub fn stack(self) -> (usize, usize) {
        match self {
            Self::Grouped { rows, .. } | Self::Plain(rows) => (1, rows),
            Self::Experts { experts, rows } => (experts, rows),
        }
    }

    pub fn total(self) -> usize {
        self.stack().0 * self.stack().1
    }

    /// Returns the number of rows of block scales. Each group or expert is padded to whole tiles of 128 rows.
    /// The offsets are not known here, so grouped rows get enough for the worst split.
    pub fn scale_rows(self) -> usize {
        match self {
            Self::Grouped { groups, rows } => grouped_rows(rows, groups),
            _ => self.stack().0 * padded_rows(self.stack().1),
        }
    }
}

impl Layout {
    /// Checks a tensor that is to be quantized. Activations come with offsets, and weights without.
    pub fn of_source(format: Format, source: &View, offsets: Option<&View>) -> Result<Self> {
        match offsets {
            Some(offsets) => Self::of_bf16_activations(format, source, offsets),
            None => Self::of_bf16_weights(format, source),
        }
    }

    fn of_bf16_activations(format: Format, matrix: &View, offsets: &View) -> Result<Self> {
        let [rows, width] = matrix.dims(&[DType::Bf16], "[M, K]")?;
        check_source_width(format, matrix, width)?;
        Ok(Self { format, rows: Rows::grouped(matrix, rows, offsets)?, width })
    }

    fn of_bf16_weights(format: Format, weight: &View) -> Result<Self> {
        let [experts, rows, width] = weight.dims(&[DType::Bf16], "[E, N, K]")?;
        check_source_width(format, weight, width)?;
        Ok(Self { format, rows: Rows::experts(weight, experts, rows, width)?, width })
    }

    pub fn of_packed_activations(views: &OperandViews, offsets: &View) -> Result<Self> {
        let [rows, bytes] = views.dims("[M, K]")?;
        views.layout(Rows::grouped(views.data, rows, offsets)?, views.width(bytes)?)
    }

    /// Checks quantized rows that are stored as one group. Returns the layout that they have once `sources`
    /// has gathered them into the groups of `offsets`.
    pub fn of_gathered_activations(views: &OperandViews, offsets: &View, sources: &View) -> Result<Self> {
        let [rows, bytes] = views.dims("[T, K]")?;
        let gathered = Rows::grouped(views.data, Gather::check(sources, views.data, rows)?, offsets)?;
        Ok(Self { rows: gathered, ..views.layout(Rows::Grouped { groups: 1, rows }, views.width(bytes)?)? })
    }

    pub fn of_packed_weights(views: &OperandViews) -> Result<Self> {
        let [experts, rows, bytes] = views.dims("[E, N, K]")?;
        if !views.format.is_block_scaled() {
            return Err(Error::argument(views.data.name, "be quantized", format!("{:?}", views.format)));
        }
        let width = views.width(bytes)?;
        views.layout(Rows::experts(views.data, experts, rows, width)?, width)
    }

    /// Returns the layout of the same values, quantized along the other axis and stored transposed. Groups
    /// then lie along the width, and each is padded so that it starts on a fresh tile of scales.
    pub fn transposed(self) -> Self {
        let (rows, width) = match self.rows {
            Rows::Grouped { .. } => (Rows::Plain(self.width), self.rows.scale_rows()),
            Rows::Experts { experts, rows } => (Rows::Experts { experts, rows: self.width }, rows),
            Rows::Plain(rows) => (Rows::Plain(self.width), rows),
        };
        Self { rows, width, ..self }
    }

    /// Returns the number of values that a stored row holds. A row of codes is padded with zeros to this
    /// length.
    pub fn padded_width(self) -> usize {
        if self.format.is_block_scaled() {
            self.width.next_multiple_of(PACKED_WIDTH_MULTIPLE)
        } else {
            self.width
        }
    }

    pub fn row_bytes(self) -> usize {
        self.format.bytes(self.padded_width())
    }

    /// Returns the bytes of one row's block scales. That equals the number of blocks, except in block FP8,
    /// whose FP32 scales take four bytes each.
    pub fn row_blocks(self) -> usize {
        self.format.codec().block_scales.as_ref().map_or(0, |scales| scales.row_bytes(self.padded_width()))
    }

    /// Returns the byte offset of one block's scale in the tensor of block scales. `scale_row` counts the
    /// padding rows too.
    #[inline]
    pub fn scale_offset(self, scale_row: usize, block: usize) -> usize {
        let bytes = self.format.codec().block_scales.as_ref().map_or(0, |scales| scales.bytes);
        scale_layout::offset(scale_row, block * bytes, self.row_blocks())
    }

    pub fn bf16_shape(self) -> Vec<usize> {
        self.shape_with(self.width)
    }

    pub fn codes_shape(self) -> Vec<usize> {
        self.shape_with(self.padded_width() / self.format.packing())
    }

    pub fn block_scales_shape(self) -> [usize; 2] {
        let Some(scales) = &self.format.codec().block_scales else { return [0, 0] };
        let shape = |rows| scales.shape(rows, self.padded_width());
        match self.rows {
            Rows::Experts { experts, rows } => [experts, shape(rows).iter().product()],
            Rows::Grouped { .. } => shape(self.rows.scale_rows()),
            Rows::Plain(rows) => shape(rows),
        }
    }

    pub fn block_scale_bytes(self) -> usize {
        let bytes = self.format.codec().block_scales.as_ref().map_or(0, |scales| scales.bytes);
        self.block_scales_shape().iter().product::<usize>() * bytes
    }

    pub fn global_scale_count(self) -> usize {
        match self.rows {
            _ if !self.format.codec().has_global_scales => 0,
            Rows::Experts { experts, .. } => experts,
            _ => self.rows.total(),
        }
    }

    fn shape_with(self, last: usize) -> Vec<usize> {
        match self.rows {
            Rows::Experts { experts, rows } => vec![experts, rows, last],
            _ => vec![self.rows.total(), last],
        }
    }
}

/// Checks the width of a tensor that is to be quantized. MXFP8 takes a smaller multiple than the other
/// formats, because it also quantizes gradients, which can have any width that a GEMM's output can.
fn check_source_width(format: Format, view: &View, width: usize) -> Result<()> {
    check_extent(
        view,
        "K",
        width,
        if format == Format::Mxfp8 { BF16_WIDTH_MULTIPLE } else { PACKED_WIDTH_MULTIPLE },
    )
}

/// Checks a matrix of `rows` rows and its offsets, and returns the number of groups. A matrix without offsets
/// is one group.
pub(super) fn check_grouped_rows<'a>(
    matrix: &View,
    rows: usize,
    offsets: impl Into<Option<&'a View>>,
) -> Result<usize> {
    let mut groups = 1;
    if let Some(offsets) = offsets.into() {
        [groups] = offsets.dims(&[DType::I32], "[E]")?;
        check_group_count(offsets, groups)?;
        matrix.check_beside(&[offsets])?;
    }
    if rows > MAX_ROWS {
        return Err(matrix.wrong_shape(format!("have at most {MAX_ROWS} rows")));
    }
    Ok(groups)
}

pub(super) fn check_bf16_extent(view: &View, axis: &str, extent: usize) -> Result<()> {
    check_extent(view, axis, extent, BF16_WIDTH_MULTIPLE)
}

pub(super) fn check_packed_extent(view: &View, width: usize) -> Result<()> {
    check_extent(view, "K", width, PACKED_WIDTH_MULTIPLE)
}

pub(super) fn check_extent(view: &View, axis: &str, extent: usize, multiple: usize) -> Result<()> {
    if extent == 0 || !extent.is_multiple_of(multiple) {
        return Err(view.wrong_shape(format!("have {axis} a positive multiple of {multiple}, not {extent}")));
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

//! Builds the tensor maps, or TMA descriptors, for the GEMMs of Hopper and of sm_120 (whose code has not run
//! on the chip). A "box" is the part of a tensor that one TMA copy moves. csrc/gemm/sm90/tma.cuh computes the
//! coordinates of boxes in these maps.

use cudarc::driver::sys::{
    self, CUtensorMapDataType as DataType, CUtensorMapL2promotion as Promotion, CUtensorMapSwizzle as Swizzle,
};

use super::narrow_plan::NarrowTile;
use crate::cuda::abi::*;
use crate::cuda::device::failed;
use crate::error::Result;
use crate::format::scale_layout::{self, TILE_BLOCKS, TILE_BYTES, TILE_ROWS};
use crate::format::{Format, mxfp8};
use crate::problem::{Address, Gemm, Layout, Operand, Product, Rows};

const SMEM_ROW_BYTES: usize = 128;
const RAGGED_ROWS: usize = PK_SM90_RAGGED_ROWS as usize;

/// A tensor's element type, and how a box of the tensor is fetched and laid out in shared memory. `box_width`
/// counts elements.
#[derive(Clone, Copy)]
struct Kind {
    data_type: DataType,
    element_bytes: usize,
    box_width: u32,
    swizzle: Swizzle,
    promotion: Promotion,
}

const BF16: Kind = Kind {
    data_type: DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    element_bytes: 2,
    box_width: PK_SM90_BOX,
    swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    promotion: Promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
};
/// The kind for block scales. One row of this map is a whole row of 512-byte tiles. Its elements are 32-bit
/// words, because a box can be at most 256 elements wide.
const SCALE_TILES: Kind = Kind {
    data_type: DataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
    element_bytes: 4,
    box_width: TILE_BYTES as u32 / 4,
    swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
    ..BF16
};

/// Returns the kind for quantized codes. A box is `stage_bytes` wide, which is what one pipeline stage holds
/// of a row, and has the swizzle of the same width.
fn codes(stage_bytes: usize) -> Kind {
    let swizzle = match stage_bytes {
        32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
        64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
        _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    };
    Kind {
        data_type: DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        element_bytes: 1,
        box_width: stage_bytes as u32,
        swizzle,
        ..BF16
    }
}

struct Map {
    kind: Kind,
    base: Address,
    /// The extents in elements, innermost first.
    dims: [usize; 4],
    /// The strides of all dimensions but the innermost.
    stride_bytes: [usize; 3],
    tensor_bytes: usize,
}

impl Map {
    /// Describes a dense tensor `[count, rows, width]`.
    fn stacked(kind: Kind, base: Address, [count, rows, width]: [usize; 3]) -> Self {
        let row = width * kind.element_bytes;
        Self {
            kind,
            base,
            dims: [width, rows, count, 1],
            stride_bytes: [row, rows * row, row],
            tensor_bytes: count * rows * row,
        }
    }

    /// Describes a dense matrix `[rows, width]` so that the kernel can make a box end at any row, such as a
    /// group's last. The hardware clips stores and zero-fills loads past that row. `ragged` in
    /// csrc/gemm/sm90/tma.cuh explains the four dimensions.
    fn ragged(kind: Kind, base: Address, [rows, width]: [usize; 2]) -> Self {
        let row = width * kind.element_bytes;
        // The kernel's coordinates overshoot by `RAGGED_ROWS` rows. At index `RAGGED_ROWS`, this stride wraps
        // around the address space and takes that many rows off again. Moving `base` back instead would
        // fault, because a box that leaves the map's bounds reads near the map's base.
        let wrapping = usize::MAX / RAGGED_ROWS + 1 - row;
        let dims = [width, RAGGED_ROWS, rows + 1, RAGGED_ROWS + 1];
        Self { kind, base, dims, stride_bytes: [row, row, wrapping], tensor_bytes: rows * row }
    }

    fn encode(&self, box_rows: u32) -> Result<PkTensorMap> {
        let mut map = PkTensorMap::default();
        // SAFETY: `map` has a CUtensorMap's size and alignment, and each array has the length that a rank of
        // 4 asks for. The driver does not read the tensor.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                self.kind.data_type,
                4,
                self.base.pointer(),
                self.dims.map(|dim| dim as u64).as_ptr(),
                self.stride_bytes.map(|stride| stride as u64).as_ptr(),
                [self.kind.box_width, box_rows, 1, 1].as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                self.kind.swizzle,
                self.kind.promotion,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()
        .map_err(failed("cuTensorMapEncodeTiled"))?;
        // Clear bit 21 of the second word for a tensor under 128 KiB, because copies fault if it is set.
        // Drivers up to CUDA 13.1 set it by mistake, and CUTLASS has the same workaround. Any driver sets it
        // for a ragged map, whose dimensions overstate the tensor's size. `tensor_bytes` is the real size.
        if self.tensor_bytes < 128 << 10 {
            map.opaque[1] &= !(1 << 21);
        }
        Ok(map)
    }
}

/// Builds the maps of Hopper's wide kernel. A is in BF16, unless `in_fp8` says that the GEMM runs on the FP8
/// tensor cores. The kernel does not use the map of an operand that it gathers.
pub fn for_gemm(gemm: &Gemm, in_fp8: bool) -> Result<PkGemmMaps> {
    let (shape, [a, b]) = (gemm.shape, gemm.shape.layouts());
    let ragged = |kind, operand: Operand, layout: Layout| {
        Map::ragged(kind, operand.data, [layout.rows.total(), layout.width])
    };
    let bf16_rows = |operand, layout| {
        Ok(PkOperandMaps { data: ragged(BF16, operand, layout).encode(PK_SM90_BOX)?, ..Default::default() })
    };
    let up = up_rows(&gemm.b, b, |half| Ok(weights(&Operand::bf16(gemm.b.up), half, 0)?.data))?;
    let (a, b) = match shape.product {
        _ if in_fp8 => {
            let maps = PkOperandMaps {
                data: ragged(codes(mxfp8::SPAN), gemm.a, a).encode(PK_SM90_TILE_ROWS / PK_SM90_CLUSTER)?,
                block_scales: a
                    .format
                    .is_block_scaled()
                    .then(|| scale_tiles(&gemm.a, a).encode(PK_SM90_FP8_SCALE_TILES))
                    .transpose()?
                    .unwrap_or_default(),
            };
            (maps, weights(&gemm.b, b, mxfp8::SPAN)?)
        }
        // With no rows the kernel loads nothing, and the empty operands have no address to build a map from.
        Product::WeightGradient { .. } if shape.rows == 0 => Default::default(),
        Product::WeightGradient { .. } => (bf16_rows(gemm.a, a)?, bf16_rows(gemm.b, b)?),
        _ => (bf16_rows(gemm.a, a)?, weights(&gemm.b, first_rows(&gemm.b, b), PK_GEMM_STAGE_K as usize)?),
    };
    Ok(PkGemmMaps { a, b, up, out: out(gemm)? })
}

/// Builds the maps of Hopper's wide kernel for four-bit weights on the FP8 tensor cores. Each stage holds one
/// span.
pub fn for_four_bit(gemm: &Gemm) -> Result<PkGemmMaps> {
    let [a, b] = gemm.shape.layouts();
    let rows = Map::ragged(codes(mxfp8::SPAN), gemm.a.data, [a.rows.total(), a.width]);
    let row_scales = scale_tiles(&gemm.a, a).encode(PK_SM90_TILE_ROWS / TILE_ROWS as u32)?;
    Ok(PkGemmMaps {
        a: PkOperandMaps { data: rows.encode(PK_SM90_BOX)?, block_scales: row_scales },
        b: weights(&gemm.b, b, mxfp8::SPAN)?,
        up: PkUpRows::default(),
        out: out(gemm)?,
    })
}

/// Builds the maps of sm_120's kernel. Each stage holds 128 bytes of each row of A, and as many values of each
/// row of B.
pub fn for_sm120(gemm: &Gemm) -> Result<PkGemmMaps> {
    let [a, b] = gemm.shape.layouts();
    let Some(block) = a.format.block() else { return for_gemm(gemm, false) };
    let stage_k = SMEM_ROW_BYTES * a.format.packing();
    let scales = |operand, layout, rows| {
        let mut map = scale_tiles(operand, layout);
        map.kind.box_width *= ((stage_k / block / TILE_BLOCKS) as u32).min(PK_SM120_BOX_SCALE_TILES);
        map.encode(rows)
    };
    let rows = Map::ragged(codes(SMEM_ROW_BYTES), gemm.a.data, [a.rows.total(), a.row_bytes()]);
    let (matrices, b_rows) = b.rows.stack();
    let columns =
        Map::stacked(codes(b.format.bytes(stage_k)), gemm.b.data, [matrices, b_rows, b.row_bytes()]);
    let a_tiles = PK_SM120_TILE_ROWS / TILE_ROWS as u32 + 1;
    Ok(PkGemmMaps {
        a: PkOperandMaps { data: rows.encode(PK_SM90_BOX)?, block_scales: scales(&gemm.a, a, a_tiles)? },
        b: PkOperandMaps { data: columns.encode(PK_SM90_BOX)?, block_scales: scales(&gemm.b, b, 1)? },
        up: PkUpRows::default(),
        out: out(gemm)?,
    })
}

fn out(gemm: &Gemm) -> Result<PkTensorMap> {
    match gemm.out.is_null() {
        true => Ok(PkTensorMap::default()),
        false => {
            Map::ragged(BF16, gemm.out, [gemm.shape.total_out_rows(), gemm.shape.columns]).encode(PK_SM90_BOX)
        }
    }
}

/// The bytes of each column of weights in one stage of a narrow kernel.
pub fn narrow_stage_bytes(weights: Format, tile: NarrowTile) -> usize {
    let is_short = weights.is_block_scaled() && !tile.has_long_stages;
    if is_short { weights.bytes(PK_NARROW_PACKED_K as usize) } else { SMEM_ROW_BYTES }
}

/// Builds the maps of Hopper's narrow kernel, which serves few rows a group. The weights are described as
/// bytes in every format. One box of them is one stage's share of K, for half of the tile's columns.
pub fn for_narrow(gemm: &Gemm, tile: NarrowTile) -> Result<PkNarrowMaps> {
    const LONG_ROW_BYTES: usize = 1 << 10;
    const LONG_STREAM_BYTES: usize = 64 << 20;
    let (shape, [_, layout]) = (gemm.shape, gemm.shape.layouts());
    let stage_bytes = narrow_stage_bytes(layout.format, tile);
    let mut kind = codes(stage_bytes);
    // L2 promotion to 256 bytes raises the bandwidth by up to 6%, but delays the first stages. It therefore
    // pays only when the kernel streams many long rows.
    let streamed = shape.groups.min(shape.rows) * shape.columns * layout.row_bytes();
    if shape.groups > 1 && layout.row_bytes() >= LONG_ROW_BYTES && streamed >= LONG_STREAM_BYTES {
        kind.promotion = Promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
    }
    let map = |base, layout: Layout| {
        Map::stacked(kind, base, [shape.groups, layout.rows.stack().1, layout.row_bytes()])
            .encode(tile.columns / 2)
    };
    let (data, up) = (
        map(gemm.b.data, first_rows(&gemm.b, layout))?,
        up_rows(&gemm.b, layout, |half| map(gemm.b.up, half))?,
    );
    let block_scales = match layout.format.block() {
        // These weights have no block scales, but the kernel prefetches both maps, so both must be valid.
        None => data,
        Some(_) => stage_scales(&gemm.b, layout, layout.format.values(stage_bytes))?,
    };
    let rows = Map::stacked(BF16, gemm.a.data, [1, shape.rows, layout.width]).encode(PK_NARROW_BOX_ROWS)?;
    Ok(PkNarrowMaps { weights: PkOperandMaps { data, block_scales }, up, rows })
}

/// Returns the layout of what `operand.data` holds. For weights in two tensors, that is the first half of
/// each expert's rows.
fn first_rows(operand: &Operand, layout: Layout) -> Layout {
    let (experts, rows) = layout.rows.stack();
    if operand.up.is_null() {
        layout
    } else {
        Layout { rows: Rows::Experts { experts, rows: rows / 2 }, ..layout }
    }
}

/// Describes the second tensor of weights that are in two, by calling `map` with the layout of one half. For
/// weights in one tensor, `first_row` is set beyond every row.
fn up_rows(
    operand: &Operand,
    layout: Layout,
    map: impl Fn(Layout) -> Result<PkTensorMap>,
) -> Result<PkUpRows> {
    if operand.up.is_null() {
        return Ok(PkUpRows { first_row: i32::MAX, ..Default::default() });
    }
    let half = first_rows(operand, layout);
    Ok(PkUpRows { map: map(half)?, first_row: half.rows.stack().1 as i32 })
}

fn weights(operand: &Operand, layout: Layout, stage_k: usize) -> Result<PkOperandMaps> {
    let kind = if layout.format == Format::Bf16 { BF16 } else { codes(layout.format.bytes(stage_k)) };
    let (count, rows) = layout.rows.stack();
    let data = Map::stacked(kind, operand.data, [count, rows, layout.row_bytes() / kind.element_bytes]);
    let block_scales = layout.format.is_block_scaled().then(|| stage_scales(operand, layout, stage_k));
    Ok(PkOperandMaps {
        data: data.encode(PK_SM90_BOX)?,
        block_scales: block_scales.transpose()?.unwrap_or_default(),
    })
}

/// Builds the map of the weights' block scales. A box holds the tiles that a stage of `stage_k` values needs, but
/// at most two.
fn stage_scales(operand: &Operand, layout: Layout, stage_k: usize) -> Result<PkTensorMap> {
    let mut scales = scale_tiles(operand, layout);
    scales.kind.box_width *=
        (Layout { width: stage_k, ..layout }.row_blocks() / TILE_BLOCKS).clamp(1, 2) as u32;
    scales.encode(1)
}

fn scale_tiles(operand: &Operand, layout: Layout) -> Map {
    let words = scale_layout::padded_blocks(layout.row_blocks()) * TILE_ROWS / SCALE_TILES.element_bytes;
    let count = layout.rows.stack().0;
    Map::stacked(
        SCALE_TILES,
        operand.block_scales,
        [count, layout.rows.scale_rows() / count / TILE_ROWS, words],
    )
}

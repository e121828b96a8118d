//! The TMA descriptors of Hopper's GEMMs. csrc/gemm/sm90/tma.cuh addresses them.

use cudarc::driver::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};

use super::abi::*;
use super::device::failed;
use super::narrow::NarrowTile;
use crate::error::Result;
use crate::format::mxfp8;
use crate::format::scale_layout::{self, TILE_BLOCKS, TILE_BYTES, TILE_ROWS};
use crate::problem::{Address, Gemm, Layout, Operand, Precision, Product};

const RAGGED_ROWS: usize = PK_SM90_RAGGED_ROWS as usize;

/// What a tensor is made of, and how a box of it lies in shared memory.
#[derive(Clone, Copy)]
struct Kind {
    data_type: DataType,
    element_bytes: usize,
    box_width: u32,
    swizzle: Swizzle,
}

const BF16: Kind = Kind {
    data_type: DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    element_bytes: 2,
    box_width: PK_SM90_BOX,
    swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
};
/// A "row" is a row of scale tiles. In words, since a box is at most 256 elements wide.
const SCALE_TILES: Kind = Kind {
    data_type: DataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
    element_bytes: 4,
    box_width: TILE_BYTES as u32 / 4,
    swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
};

/// A stage's share of a row of codes, under the swizzle of that width.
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
    }
}

struct Map {
    kind: Kind,
    base: Address,
    /// Innermost first.
    dims: [usize; 4],
    stride_bytes: [usize; 3],
    tensor_bytes: usize,
}

impl Map {
    /// A dense `[count, rows, width]`.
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

    /// A dense `[rows, width]` whose boxes can end at any row: see `ragged` in csrc/gemm/sm90/tma.cuh.
    fn ragged(kind: Kind, base: Address, [rows, width]: [usize; 2]) -> Self {
        let row = width * kind.element_bytes;
        // Moving `base` back instead would fault: a box that leaves the map's bounds reads near its base.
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
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()
        .map_err(failed("cuTensorMapEncodeTiled"))?;
        // The driver sets a bit that makes copies fault on small tensors: up to CUDA 13.1 by mistake (CUTLASS
        // clears it too), and for a ragged map because it cannot know the real size.
        if self.tensor_bytes < 128 << 10 {
            map.opaque[1] &= !(1 << 21);
        }
        Ok(map)
    }
}

/// A quantized left operand has been decoded to BF16, unless it is for the FP8 tensor cores. The map of a
/// gathered operand goes unused.
pub fn for_gemm(gemm: &Gemm) -> Result<PkGemmMaps> {
    let Gemm { shape, left, right, .. } = gemm;
    let (groups, rows, columns) = (shape.groups, shape.rows, shape.columns);
    let unscaled = |map: Map| Ok(PkOperandMaps { data: map.encode(PK_SM90_BOX)?, ..Default::default() });
    let (left, right) = match (shape.packed_layouts(), shape.product) {
        (Some([of_left, of_right]), _) if shape.precision == Precision::Mxfp8 => {
            let data = Map::ragged(codes(mxfp8::SPAN), left.data, [of_left.rows.total(), of_left.width]);
            let left = PkOperandMaps {
                data: data.encode(PK_SM90_TILE_ROWS / PK_SM90_CLUSTER)?,
                block_scales: scale_tiles(left, of_left).encode(PK_SM90_FP8_SCALE_TILES)?,
            };
            (left, packed_right(right, of_right, mxfp8::SPAN)?)
        }
        (Some([of_left, of_right]), _) => (
            unscaled(Map::ragged(BF16, left.data, [of_left.rows.total(), of_left.width]))?,
            packed_right(right, of_right, PK_GEMM_STAGE_DEPTH as usize)?,
        ),
        (_, Product::Forward { depth }) => {
            let kind =
                if shape.precision == Precision::Bf16 { BF16 } else { codes(PK_GEMM_STAGE_DEPTH as usize) };
            (
                unscaled(Map::ragged(BF16, left.data, [rows, depth]))?,
                unscaled(Map::stacked(kind, right.data, [groups, columns, depth]))?,
            )
        }
        (_, Product::InputGradient { depth }) => (
            unscaled(Map::ragged(BF16, left.data, [rows, depth]))?,
            unscaled(Map::stacked(BF16, right.data, [groups, depth, columns]))?,
        ),
        // With no rows nothing is loaded, and the operands have no address.
        (_, Product::WeightGradient { .. }) if rows == 0 => Default::default(),
        (_, Product::WeightGradient { out_rows }) => (
            unscaled(Map::ragged(BF16, left.data, [rows, out_rows]))?,
            unscaled(Map::ragged(BF16, right.data, [rows, columns]))?,
        ),
    };
    let out = match gemm.out.is_null() {
        true => PkTensorMap::default(),
        false => Map::ragged(BF16, gemm.out, [shape.total_out_rows(), columns]).encode(PK_SM90_BOX)?,
    };
    Ok(PkGemmMaps { left, right, out })
}

pub fn for_narrow(gemm: &Gemm, tile: NarrowTile, depth: usize) -> Result<PkNarrowMaps> {
    let rows = Map::stacked(BF16, gemm.left.data, [1, gemm.shape.rows, depth]).encode(PK_NARROW_BOX_ROWS)?;
    Ok(PkNarrowMaps { weights: narrow_weights(gemm, tile, depth)?, rows })
}

/// A box is a stage of one half of a tile, in bytes.
fn narrow_weights(gemm: &Gemm, tile: NarrowTile, depth: usize) -> Result<PkOperandMaps> {
    const LINE_BYTES: usize = 128;
    const MOST_SCALE_TILES: usize = 2;
    let (shape, right) = (gemm.shape, &gemm.right);
    let data = |stage_bytes, row_bytes| {
        Map::stacked(codes(stage_bytes), right.data, [shape.groups, shape.columns, row_bytes])
            .encode(tile.columns / 2)
    };
    let Some([_, layout]) = shape.packed_layouts() else {
        let value_bytes = if shape.precision == Precision::Bf16 { BF16.element_bytes } else { 1 };
        let data = data(LINE_BYTES, value_bytes * depth)?;
        // The kernel prefetches both.
        return Ok(PkOperandMaps { data, block_scales: data });
    };
    let (per_byte, mut scales) = (layout.format.codes_per_byte(), scale_tiles(right, layout));
    let stage_depth = if tile.deep { LINE_BYTES * per_byte } else { PK_NARROW_PACKED_DEPTH as usize };
    scales.kind.box_width *= (stage_depth / layout.format.block() / TILE_BLOCKS).min(MOST_SCALE_TILES) as u32;
    Ok(PkOperandMaps {
        data: data(stage_depth / per_byte, layout.row_bytes())?,
        block_scales: scales.encode(1)?,
    })
}

fn packed_right(operand: &Operand, layout: Layout, stage_depth: usize) -> Result<PkOperandMaps> {
    let (kind, (count, rows)) = (codes(stage_depth / layout.format.codes_per_byte()), layout.rows.stack());
    Ok(PkOperandMaps {
        data: Map::stacked(kind, operand.data, [count, rows, layout.row_bytes()]).encode(PK_SM90_BOX)?,
        block_scales: scale_tiles(operand, layout).encode(1)?,
    })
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

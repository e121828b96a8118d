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
    let Gemm { shape, a, b, .. } = gemm;
    let (groups, rows, columns) = (shape.groups, shape.rows, shape.columns);
    let unscaled = |map: Map| Ok(PkOperandMaps { data: map.encode(PK_SM90_BOX)?, ..Default::default() });
    let (a, b) = match (shape.packed_layouts(), shape.product) {
        (Some([a_layout, b_layout]), _) if shape.precision == Precision::Mxfp8 => {
            let data = Map::ragged(codes(mxfp8::SPAN), a.data, [a_layout.rows.total(), a_layout.width]);
            let a = PkOperandMaps {
                data: data.encode(PK_SM90_TILE_ROWS / PK_SM90_CLUSTER)?,
                block_scales: scale_tiles(a, a_layout).encode(PK_SM90_FP8_SCALE_TILES)?,
            };
            (a, packed_b(b, b_layout, mxfp8::SPAN)?)
        }
        (Some([a_layout, b_layout]), _) => (
            unscaled(Map::ragged(BF16, a.data, [a_layout.rows.total(), a_layout.width]))?,
            packed_b(b, b_layout, PK_GEMM_STAGE_K as usize)?,
        ),
        (_, Product::Forward { k }) => {
            let kind =
                if shape.precision == Precision::Bf16 { BF16 } else { codes(PK_GEMM_STAGE_K as usize) };
            (
                unscaled(Map::ragged(BF16, a.data, [rows, k]))?,
                unscaled(Map::stacked(kind, b.data, [groups, columns, k]))?,
            )
        }
        (_, Product::InputGradient { k }) => (
            unscaled(Map::ragged(BF16, a.data, [rows, k]))?,
            unscaled(Map::stacked(BF16, b.data, [groups, k, columns]))?,
        ),
        // With no rows nothing is loaded, and the operands have no address.
        (_, Product::WeightGradient { .. }) if rows == 0 => Default::default(),
        (_, Product::WeightGradient { out_rows }) => (
            unscaled(Map::ragged(BF16, a.data, [rows, out_rows]))?,
            unscaled(Map::ragged(BF16, b.data, [rows, columns]))?,
        ),
    };
    let out = match gemm.out.is_null() {
        true => PkTensorMap::default(),
        false => Map::ragged(BF16, gemm.out, [shape.total_out_rows(), columns]).encode(PK_SM90_BOX)?,
    };
    Ok(PkGemmMaps { a, b, out })
}

pub fn for_narrow(gemm: &Gemm, tile: NarrowTile, k: usize) -> Result<PkNarrowMaps> {
    let rows = Map::stacked(BF16, gemm.a.data, [1, gemm.shape.rows, k]).encode(PK_NARROW_BOX_ROWS)?;
    Ok(PkNarrowMaps { weights: narrow_weights(gemm, tile, k)?, rows })
}

/// A box is a stage of one half of a tile, in bytes.
fn narrow_weights(gemm: &Gemm, tile: NarrowTile, k: usize) -> Result<PkOperandMaps> {
    const SMEM_ROW_BYTES: usize = 128;
    const MOST_SCALE_TILES: usize = 2;
    let (shape, b) = (gemm.shape, &gemm.b);
    let data = |stage_bytes, row_bytes| {
        Map::stacked(codes(stage_bytes), b.data, [shape.groups, shape.columns, row_bytes])
            .encode(tile.columns / 2)
    };
    let Some([_, layout]) = shape.packed_layouts() else {
        let value_bytes = if shape.precision == Precision::Bf16 { BF16.element_bytes } else { 1 };
        let data = data(SMEM_ROW_BYTES, value_bytes * k)?;
        // The kernel prefetches both.
        return Ok(PkOperandMaps { data, block_scales: data });
    };
    let (per_byte, mut scales) = (layout.format.codes_per_byte(), scale_tiles(b, layout));
    let stage_k = if tile.deep { SMEM_ROW_BYTES * per_byte } else { PK_NARROW_PACKED_K as usize };
    scales.kind.box_width *= (stage_k / layout.format.block() / TILE_BLOCKS).min(MOST_SCALE_TILES) as u32;
    Ok(PkOperandMaps { data: data(stage_k / per_byte, layout.row_bytes())?, block_scales: scales.encode(1)? })
}

fn packed_b(operand: &Operand, layout: Layout, stage_k: usize) -> Result<PkOperandMaps> {
    let (kind, (count, rows)) = (codes(stage_k / layout.format.codes_per_byte()), layout.rows.stack());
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

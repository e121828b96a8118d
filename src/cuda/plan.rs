//! Works out grids and scratch sizes for the kernels other than GEMMs, and bounds a GEMM's number of tiles.
//! It uses shapes alone, because the offsets stay on the device and reading them would wait for the GPU.

use super::abi::*;
use crate::format::mxfp8;
use crate::format::nvfp4::BLOCK;
use crate::format::scale_layout::{TILE_BLOCKS, TILE_ROWS, padded_blocks, padded_rows};
use crate::problem::{GemmShape, Layout, Rows, RowsShape, SortShape};

const THREADS: usize = PK_QUANTIZE_THREADS as usize;
const BLOCKS_PER_THREAD: usize = PK_QUANTIZE_BLOCKS_PER_THREAD as usize;
/// The longest row that NVFP4's activation quantizer holds in registers. A longer row is read twice.
pub const MOST_HELD_VALUES: usize = THREADS * BLOCKS_PER_THREAD * BLOCK;
pub const WARP: usize = 32;
/// The BF16 values in one 16-byte load or store.
pub const VECTOR_VALUES: usize = 8;

/// The most thread blocks for each SM in a kernel that streams through memory. With fewer, the last thread
/// blocks run for long on a mostly idle GPU. With more, too much time goes into reading the offsets, which
/// each thread block does.
const BLOCKS_PER_MULTIPROCESSOR: usize = 36;
/// How far NVFP4's weight quantizer reads ahead between an expert's last chunk and quantizing that expert, in
/// chunks for each SM. This is about the number of chunks in flight, so an expert's amax is complete by the
/// time that a thread block needs it.
const SLACK: usize = 2;

pub struct ActivationsPlan {
    pub log2_threads_per_row: i32,
    pub runs: PkRowRuns,
}

/// Plans NVFP4's activation quantizer. A few threads share each row, and each thread block takes a run of
/// consecutive rows.
pub fn quantize_activations(
    groups: usize,
    rows: usize,
    width: usize,
    multiprocessors: usize,
) -> ActivationsPlan {
    let threads_per_row =
        (width / BLOCK).div_ceil(BLOCKS_PER_THREAD).next_power_of_two().clamp(TILE_BLOCKS, THREADS);
    let most_blocks = BLOCKS_PER_MULTIPROCESSOR * multiprocessors;
    let rows_per_block = rows.div_ceil(most_blocks).max(1).next_multiple_of(THREADS / threads_per_row);
    // Each group's padding rows of scales must be zeroed too, which is a thread block's work. So the grid
    // grows with the groups even if there are few rows.
    let grid = rows.div_ceil(rows_per_block).max(groups.min(most_blocks));
    let runs = PkRowRuns { grid: grid as i32, rows_per_block: rows_per_block as i32 };
    ActivationsPlan { log2_threads_per_row: threads_per_row.ilog2() as i32, runs }
}

/// The plan of NVFP4's weight quantizer, which reads each chunk of an expert twice in one launch: first for
/// the expert's amax, and then to quantize the chunk.
pub struct WeightsPlan {
    pub chunks_per_expert: i32,
    /// The number of chunks by which quantizing trails the search for the amax.
    pub lag: i32,
}

pub fn quantize_weights(experts: usize, rows: usize, width: usize, multiprocessors: usize) -> WeightsPlan {
    let chunks = (padded_rows(rows) * padded_blocks(width / BLOCK)).div_ceil(THREADS * BLOCKS_PER_THREAD);
    let lag = (chunks + SLACK * multiprocessors).min(experts * chunks);
    WeightsPlan { chunks_per_expert: chunks as i32, lag: lag as i32 }
}

pub fn nvfp4_scratch_bytes(layout: Layout) -> usize {
    match layout.rows {
        Rows::Grouped { .. } => 0,
        // Each expert has an entry for its amax. One more entry holds the counter from which thread blocks
        // draw their work when a cache is refilled.
        other => (other.stack().0 + 1) * size_of::<PkExpertMaximum>(),
    }
}

/// Returns the grid of a quantizer whose thread blocks take squares of 128 × 128 values.
pub fn mxfp8_operand_grid(layout: Layout, multiprocessors: usize) -> i32 {
    let squares = layout.rows.scale_rows() / mxfp8::SPAN * layout.width.div_ceil(mxfp8::SPAN);
    squares.min(BLOCKS_PER_MULTIPROCESSOR * multiprocessors) as i32
}

pub fn mxfp8_rows_grid(shape: RowsShape) -> i32 {
    (shape.rows * shape.width).div_ceil(PK_MXFP8_RUN_VALUES as usize) as i32
}

/// Returns the grid of a kernel in which each warp takes one row after another.
pub fn rows_grid(rows: usize, multiprocessors: usize) -> i32 {
    rows.div_ceil(THREADS / WARP).min(BLOCKS_PER_MULTIPROCESSOR * multiprocessors) as i32
}

/// Returns the base-2 logarithm of the threads that share a row in `RoundRows`. A row gets up to one thread
/// for each block of 16 values, but fewer if the threads of all rows would not fit on the GPU at once.
pub fn log2_rounding_threads(layout: Layout, multiprocessors: usize) -> i32 {
    const RESIDENT_THREADS: usize = 1024;
    let fitting = RESIDENT_THREADS * multiprocessors / layout.rows.total().max(1);
    (layout.width / BLOCK).next_power_of_two().min(fitting).clamp(mxfp8::SPAN / BLOCK, THREADS).ilog2() as i32
}

pub fn gather_grid(rows: usize, scale_rows: usize, multiprocessors: usize) -> i32 {
    let for_scales = (scale_rows / TILE_ROWS).min(BLOCKS_PER_MULTIPROCESSOR * multiprocessors);
    rows_grid(rows, multiprocessors).max(for_scales as i32)
}

/// Returns the grid of a kernel in which each thread takes one item.
pub fn items_grid(items: usize) -> i32 {
    items.div_ceil(THREADS) as i32
}

/// Returns the most output tiles that a GEMM can have, whatever its offsets are.
pub fn most_tiles(shape: &GemmShape, tile_rows: u32, tile_columns: u32) -> usize {
    // In the worst case, as many groups as possible get one row, which costs a tile each. Every further tile
    // then takes `tile_rows` more rows.
    let opened = shape.groups.min(shape.rows);
    let row_tiles = match shape.rows_per_group() {
        Some(rows) => shape.groups * rows.div_ceil(tile_rows as usize),
        None => opened + (shape.rows - opened) / tile_rows as usize,
    };
    row_tiles * shape.columns.div_ceil(tile_columns as usize)
}

/// The plan of the sort. The slots are cut into `runs` runs of `run_slots`, and a thread block takes each
/// run.
pub struct SortPlan {
    pub runs: i32,
    pub run_slots: i32,
    pub scratch_bytes: usize,
}

pub fn sort(shape: SortShape) -> SortPlan {
    // Up to this many slots, every thread block counts all the slots itself. That costs less than a separate
    // launch to count them, and needs no scratch memory.
    const FEW_SLOTS: usize = 8192;
    const LEAST_RUN_SLOTS: usize = 2048;
    const MOST_RUNS: usize = 128;
    let (slots, is_few) = (shape.slots(), shape.slots() <= FEW_SLOTS);
    let run_slots =
        if is_few { THREADS } else { slots.div_ceil(MOST_RUNS).next_multiple_of(LEAST_RUN_SLOTS) };
    let runs = slots.div_ceil(run_slots).max(1);
    let scratch_bytes = if is_few { 0 } else { runs * (shape.experts + 1) * size_of::<i32>() };
    SortPlan { runs: runs as i32, run_slots: run_slots as i32, scratch_bytes }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_fits_the_registers_of_its_threads_while_it_can() {
        let threads = |width| 1 << quantize_activations(1, 1, width, 132).log2_threads_per_row;
        assert_eq!([32, 768, 2048, 7168, 16384, 1 << 20].map(threads), [4, 16, 32, 128, 256, 256]);
    }

    #[test]
    fn weights_are_quantized_only_after_their_whole_expert_was_seen() {
        for (experts, rows, width) in [(1, 8, 32), (1, 4096, 7168), (1024, 8, 32), (128, 1536, 2048)] {
            let plan = quantize_weights(experts, rows, width, 132);
            assert!((plan.chunks_per_expert..=experts as i32 * plan.chunks_per_expert).contains(&plan.lag));
        }
    }
}

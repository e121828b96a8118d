//! Launch geometry, from shapes alone: the offsets stay on the device.

use super::abi::*;
use crate::format::mxfp8;
use crate::format::nvfp4::BLOCK;
use crate::format::scale_layout::{TILE_BLOCKS, TILE_ROWS, padded_blocks, padded_rows};
use crate::problem::{GemmShape, Layout, Rows, RowsShape, SortShape};

const THREADS: usize = PK_QUANTIZE_THREADS as usize;
const BLOCKS_PER_THREAD: usize = PK_QUANTIZE_BLOCKS_PER_THREAD as usize;
/// The longest row that the quantizer of activations holds in registers.
pub const MOST_HELD_VALUES: usize = THREADS * BLOCKS_PER_THREAD * BLOCK;
pub const WARP: usize = 32;
pub const VECTOR_VALUES: usize = 8;

/// Thread blocks of a streaming kernel for each multiprocessor. Fewer leave a long tail, and more repeat
/// the reading of the offsets too often.
const BLOCKS_PER_MULTIPROCESSOR: usize = 36;
/// How long the weight quantizer waits between reading an expert's last chunk and quantizing that expert, in chunks
/// for each multiprocessor. It is about the number in flight, so that no thread block has to wait for a maximum.
const SLACK: usize = 2;

pub struct ActivationsPlan {
    pub log2_threads_per_row: i32,
    pub runs: PkRowRuns,
}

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
    // Each group's padding has to be zeroed too, which takes a thread block.
    let grid = rows.div_ceil(rows_per_block).max(groups.min(most_blocks));
    let runs = PkRowRuns { grid: grid as i32, rows_per_block: rows_per_block as i32 };
    ActivationsPlan { log2_threads_per_row: threads_per_row.ilog2() as i32, runs }
}

pub struct WeightsPlan {
    pub chunks_per_expert: i32,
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
        // One more entry holds the counter of a refill.
        other => (other.stack().0 + 1) * size_of::<PkExpertMaximum>(),
    }
}

pub fn mxfp8_operand_grid(layout: Layout, multiprocessors: usize) -> i32 {
    let squares = layout.rows.scale_rows() / mxfp8::SPAN * layout.width.div_ceil(mxfp8::SPAN);
    squares.min(BLOCKS_PER_MULTIPROCESSOR * multiprocessors) as i32
}

pub fn mxfp8_rows_grid(shape: RowsShape) -> i32 {
    (shape.rows * shape.width).div_ceil(PK_MXFP8_RUN_VALUES as usize) as i32
}

/// For kernels that give a warp one row after another.
pub fn rows_grid(rows: usize, multiprocessors: usize) -> i32 {
    rows.div_ceil(THREADS / WARP).min(BLOCKS_PER_MULTIPROCESSOR * multiprocessors) as i32
}

/// As many threads for each row as have work, while all of them fit the GPU at once.
pub fn log2_rounding_threads(layout: Layout, multiprocessors: usize) -> i32 {
    const RESIDENT_THREADS: usize = 1024;
    let fitting = RESIDENT_THREADS * multiprocessors / layout.rows.total().max(1);
    (layout.width / BLOCK).next_power_of_two().min(fitting).clamp(mxfp8::SPAN / BLOCK, THREADS).ilog2() as i32
}

pub fn gather_grid(rows: usize, scale_rows: usize, multiprocessors: usize) -> i32 {
    let for_scales = (scale_rows / TILE_ROWS).min(BLOCKS_PER_MULTIPROCESSOR * multiprocessors);
    rows_grid(rows, multiprocessors).max(for_scales as i32)
}

/// For kernels that give each thread one item.
pub fn items_grid(items: usize) -> i32 {
    items.div_ceil(THREADS) as i32
}

/// The most tiles of a GEMM that any offsets can give.
pub fn most_tiles(shape: &GemmShape, tile_rows: u32, tile_columns: u32) -> usize {
    // A group's first row opens a tile, and each further tile takes a whole tile of rows to open.
    let opened = shape.groups.min(shape.rows);
    let row_tiles = match shape.rows_per_group() {
        Some(rows) => shape.groups * rows.div_ceil(tile_rows as usize),
        None => opened + (shape.rows - opened) / tile_rows as usize,
    };
    row_tiles * shape.columns.div_ceil(tile_columns as usize)
}

pub struct SortPlan {
    pub runs: i32,
    pub run_slots: i32,
    pub scratch_bytes: usize,
}

pub fn sort(shape: SortShape) -> SortPlan {
    // Up to here, a launch costs more than each run's counting of all the slots.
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

//! The swizzled layout of block scales: tiles of 128 rows by 4 blocks, 512 bytes each, row of tiles by row.

pub const TILE_ROWS: usize = 128;
pub const TILE_BLOCKS: usize = 4;
pub const TILE_BYTES: usize = TILE_ROWS * TILE_BLOCKS;

pub fn padded_rows(rows: usize) -> usize {
    rows.next_multiple_of(TILE_ROWS)
}

pub fn padded_blocks(blocks: usize) -> usize {
    blocks.next_multiple_of(TILE_BLOCKS)
}

/// Enough rows for any split of `rows` into `groups`, each of which starts on a fresh tile.
pub fn grouped_rows(rows: usize, groups: usize) -> usize {
    padded_rows(rows + (TILE_ROWS - 1) * groups)
}

/// Where the scale of `block` in `row` lies, when a row has `blocks` blocks.
#[inline]
pub fn offset(row: usize, block: usize, blocks: usize) -> usize {
    let tile = row / TILE_ROWS * blocks.div_ceil(TILE_BLOCKS) + block / TILE_BLOCKS;
    tile * TILE_BYTES + row % 32 * 16 + row % TILE_ROWS / 32 * 4 + block % TILE_BLOCKS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_fill_the_buffer_exactly_once() {
        let (rows, blocks) = (padded_rows(130), padded_blocks(10));
        let mut offsets: Vec<_> = (0..rows * blocks).map(|i| offset(i / blocks, i % blocks, 10)).collect();
        offsets.sort_unstable();
        assert!(offsets.into_iter().eq(0..256 * 12));
    }
}

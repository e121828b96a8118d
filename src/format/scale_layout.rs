//! Computes addresses in the swizzled layout of block scales. The scales lie in 512-byte tiles of 128 rows by
//! 4 blocks, and the tiles are in row-major order.

pub const TILE_ROWS: usize = 128;
pub const TILE_BLOCKS: usize = 4;
pub const TILE_BYTES: usize = TILE_ROWS * TILE_BLOCKS;

pub fn padded_rows(rows: usize) -> usize {
    rows.next_multiple_of(TILE_ROWS)
}

pub fn padded_blocks(blocks: usize) -> usize {
    blocks.next_multiple_of(TILE_BLOCKS)
}

/// Returns a number of rows of scales that is enough however `rows` rows are split into `groups` groups,
/// given that each group starts on a new row of tiles.
pub fn grouped_rows(rows: usize, groups: usize) -> usize {
    padded_rows(rows + (TILE_ROWS - 1) * groups)
}

/// Returns the byte offset of the scale of `block` in `row`, where each row has `blocks` blocks.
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

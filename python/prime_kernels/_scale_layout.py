"""The shapes of swizzled block scales, which lie in tiles of 128 rows by 4 blocks."""

TILE_ROWS = 128
TILE_BLOCKS = 4


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def grouped_rows(rows: int, groups: int) -> int:
    """Enough rows for any split of `rows` into `groups`, each of which starts on a fresh tile."""
    return round_up(rows + (TILE_ROWS - 1) * groups, TILE_ROWS)


def matrix_shape(rows: int, blocks: int) -> tuple[int, int]:
    return round_up(rows, TILE_ROWS), round_up(blocks, TILE_BLOCKS)


def weight_shape(experts: int, rows: int, blocks: int) -> tuple[int, int]:
    padded_rows, padded_blocks = matrix_shape(rows, blocks)
    return experts, padded_rows * padded_blocks

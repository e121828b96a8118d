"""The swizzled layout of block scales: its sizes, and conversions to and from row-major order.

Scales lie in tiles of 128 rows by 4 bytes. A row's 4 bytes hold the scales of four blocks in NVFP4 and MXFP8,
or of one block in block FP8. docs/numerics.md gives the address of each scale.
"""

import torch
from torch import Tensor

TILE_ROWS = 128
TILE_BLOCKS = 4
# Within a tile, rows r, r + 32, r + 64 and r + 96 lie next to one another.
_RUN_ROWS = 32


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def grouped_rows(rows: int, groups: int) -> int:
    """Returns enough rows of scales for any split of `rows` into `groups` that each start on a new tile."""
    return round_up(rows + (TILE_ROWS - 1) * groups, TILE_ROWS)


def matrix_shape(rows: int, blocks: int, itemsize: int = 1) -> tuple[int, int]:
    """Pads `[rows, blocks]` to whole tiles. `itemsize` is the number of bytes in a scale."""
    return round_up(rows, TILE_ROWS), round_up(blocks, TILE_BLOCKS // itemsize)


def weight_shape(experts: int, rows: int, blocks: int) -> tuple[int, int]:
    padded_rows, padded_blocks = matrix_shape(rows, blocks)
    return experts, padded_rows * padded_blocks


def swizzle(scales: Tensor, least_rows: int) -> Tensor:
    """Swizzles row-major scales `[..., rows, blocks]`, after padding them to at least `least_rows` rows.

    The result is uint8. It has the shape of the padded matrix, although its bytes lie tile by tile.
    """
    scales = scales.contiguous().view(torch.uint8)
    *outer, rows, blocks = scales.shape
    all_rows, all_blocks = matrix_shape(least_rows, blocks)
    padded = torch.nn.functional.pad(scales, (0, all_blocks - blocks, 0, all_rows - rows))
    tiles = all_rows // TILE_ROWS, TILE_ROWS // _RUN_ROWS, _RUN_ROWS, all_blocks // TILE_BLOCKS, TILE_BLOCKS
    return padded.reshape(*outer, *tiles).transpose(-4, -2).reshape(padded.shape)


def unswizzle(scales: Tensor, rows: int, blocks: int) -> Tensor:
    """Returns a weight's swizzled scales as row-major bytes `[E, rows, blocks * itemsize]`, unpadded."""
    blocks *= scales.itemsize
    all_rows, all_blocks = matrix_shape(rows, blocks)
    tiles = all_rows // TILE_ROWS, all_blocks // TILE_BLOCKS, _RUN_ROWS, TILE_ROWS // _RUN_ROWS, TILE_BLOCKS
    padded = scales.view(torch.uint8).reshape(-1, *tiles).transpose(-4, -2).reshape(-1, all_rows, all_blocks)
    return padded[:, :rows, :blocks]

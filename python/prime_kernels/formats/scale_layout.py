"""Swizzled block scales, which lie in tiles of 128 rows by 4 bytes: four blocks, or one of block FP8."""

import torch
from torch import Tensor

TILE_ROWS = 128
TILE_BLOCKS = 4
_RUN_ROWS = 32


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def grouped_rows(rows: int, groups: int) -> int:
    """Enough rows for any split of `rows` into `groups`, each of which starts on a fresh tile."""
    return round_up(rows + (TILE_ROWS - 1) * groups, TILE_ROWS)


def matrix_shape(rows: int, blocks: int, itemsize: int = 1) -> tuple[int, int]:
    return round_up(rows, TILE_ROWS), round_up(blocks, TILE_BLOCKS // itemsize)


def weight_shape(experts: int, rows: int, blocks: int) -> tuple[int, int]:
    padded_rows, padded_blocks = matrix_shape(rows, blocks)
    return experts, padded_rows * padded_blocks


def swizzle(scales: Tensor, least_rows: int) -> Tensor:
    """From row-major `[..., rows, blocks]` to bytes in the shape of the padded matrix."""
    scales = scales.contiguous().view(torch.uint8)
    *outer, rows, blocks = scales.shape
    all_rows, all_blocks = matrix_shape(least_rows, blocks)
    padded = torch.nn.functional.pad(scales, (0, all_blocks - blocks, 0, all_rows - rows))
    tiles = all_rows // TILE_ROWS, TILE_ROWS // _RUN_ROWS, _RUN_ROWS, all_blocks // TILE_BLOCKS, TILE_BLOCKS
    return padded.reshape(*outer, *tiles).transpose(-4, -2).reshape(padded.shape)


def unswizzle(scales: Tensor, rows: int, blocks: int) -> Tensor:
    """From a weight's scales to their bytes `[E, rows, blocks * itemsize]`."""
    blocks *= scales.itemsize
    all_rows, all_blocks = matrix_shape(rows, blocks)
    tiles = all_rows // TILE_ROWS, all_blocks // TILE_BLOCKS, _RUN_ROWS, TILE_ROWS // _RUN_ROWS, TILE_BLOCKS
    padded = scales.view(torch.uint8).reshape(-1, *tiles).transpose(-4, -2).reshape(-1, all_rows, all_blocks)
    return padded[:, :rows, :blocks]

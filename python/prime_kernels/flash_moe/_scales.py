"""From row-major scales to the swizzled layout."""

import torch
from torch import Tensor

from .. import _scale_layout
from .._checks import check_dtype, wrong_shape
from .._library import opaque_op
from .._scale_layout import TILE_BLOCKS, TILE_ROWS
from ..mxfp8_moe._ops import BLOCK, SCALES

MXFP8_SCALE_BLOCK = BLOCK
_RUN_ROWS = 32


def pack_scales_blocked(scales: Tensor) -> Tensor:
    """E8M0 scales `[..., N, K/32]`, swizzled and padded with zeros: `[..., up(N, 128) * up(K/32, 4)]`."""
    check_dtype("scales", scales, SCALES, torch.uint8)
    if scales.ndim < 2:
        raise wrong_shape("scales", scales.shape, "have shape [..., N, K/32]")
    return _swizzle_scales(scales, scales.shape[-2]).flatten(-2)


# Inductor cannot compile a kernel that reads E8M0.
@opaque_op()
def _swizzle_scales(scales: Tensor, least_rows: int) -> Tensor:
    """In the shape of the padded matrix."""
    *outer, rows, blocks = scales.shape
    all_rows, all_blocks = _scale_layout.matrix_shape(least_rows, blocks)
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, all_blocks - blocks, 0, all_rows - rows))
    tiles = all_rows // TILE_ROWS, TILE_ROWS // _RUN_ROWS, _RUN_ROWS, all_blocks // TILE_BLOCKS, TILE_BLOCKS
    return padded.reshape(*outer, *tiles).transpose(-4, -2).reshape(padded.shape).view(SCALES)

"""From row-major scales to the swizzled layout."""

import torch
from torch import Tensor

from .. import _scale_layout
from .._checks import check_dtype, wrong_shape
from .._formats import Mxfp8
from .._library import opaque_op

MXFP8_SCALE_BLOCK = Mxfp8.block


def pack_scales_blocked(scales: Tensor) -> Tensor:
    """E8M0 scales `[..., N, K/32]`, swizzled and padded with zeros: `[..., up(N, 128) * up(K/32, 4)]`."""
    check_dtype("scales", scales, Mxfp8.scales_dtype, torch.uint8)
    if scales.ndim < 2:
        raise wrong_shape("scales", scales.shape, "have shape [..., N, K/32]")
    return _swizzle_scales(scales, scales.shape[-2]).flatten(-2)


# Inductor cannot compile a kernel that reads E8M0.
@opaque_op()
def _swizzle_scales(scales: Tensor, least_rows: int) -> Tensor:
    """In the shape of the padded matrix."""
    return _scale_layout.swizzle(scales, least_rows).view(Mxfp8.scales_dtype)

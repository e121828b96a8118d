"""The fused expert layer, on the routing buffers and weights that Prime-RL hands it. See docs/layer.md."""

from .._runtime import checks
from .._runtime.library import FLASH_NAMESPACE, NAMESPACE, composite_op
from ._buffers import BLOCK_M, MXFP8_SCALE_BLOCK, moe_align, pack_scales_blocked
from ._fused import fused_moe_bf16, fused_moe_mxfp8

__all__ = [
    "BLOCK_M",
    "MXFP8_SCALE_BLOCK",
    "fused_moe_bf16",
    "fused_moe_mxfp8",
    "moe_align",
    "pack_scales_blocked",
    "unsupported_shape_reason",
]


def unsupported_shape_reason(
    dim: int, hidden_dim: int, *, mxfp8: bool = False, split: bool = True
) -> str | None:
    """Returns why a layer of these widths cannot run, or None. Neither option changes the answer.

    Example:
        >>> flash_moe.unsupported_shape_reason(2048, 768) is None
        True
    """
    return checks.unsupported_shape_reason(dim, hidden_dim)


composite_op(moe_align, FLASH_NAMESPACE)
for _namespace in (NAMESPACE, FLASH_NAMESPACE):
    composite_op(fused_moe_bf16, _namespace)
    composite_op(fused_moe_mxfp8, _namespace)

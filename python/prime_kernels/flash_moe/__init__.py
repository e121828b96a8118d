"""The fused expert layer behind Prime-RL's `flash_moe` interface, which takes padded routing buffers.

`moe_align`, `fused_moe_bf16` and `fused_moe_mxfp8` are also ops, in both `torch.ops.prime_rl` and
`torch.ops.prime_moe`. docs/layer.md has an example.
"""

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
    """Says whether the fused layer can run with these widths.

    Args:
        dim, hidden_dim: the model's width `K`, and the width `I` inside an expert.
        mxfp8, split: ignored, since every variant accepts the same widths.

    Returns:
        None if the widths are supported, or else a sentence that says why they are not.

    Example:
        >>> flash_moe.unsupported_shape_reason(2048, 768) is None
        True
    """
    return checks.unsupported_shape_reason(dim, hidden_dim)


composite_op(moe_align, FLASH_NAMESPACE)
for _namespace in (NAMESPACE, FLASH_NAMESPACE):
    composite_op(fused_moe_bf16, _namespace)
    composite_op(fused_moe_mxfp8, _namespace)

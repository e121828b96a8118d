"""Converts FP8 scales between the shapes that checkpoints store and the shape that our kernels take.

Our block FP8 format has one scale for each span, which is 128 consecutive values of a row. A checkpoint
usually shares a scale more widely, most often over a square of 128 x 128 values. The set of values that share
a scale in a file is called its grain.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import wrong_shape
from ..formats import FP8_BLOCK
from ._files import Checkpoint
from ._names import CONVENTIONS, Convention, projections_of

SIDE = FP8_BLOCK.block[1]
# For each grain, the index that picks a file's scales out of ours, which are `[E, N, spans]`.
GRAINS: dict[str, tuple[Any, ...]] = {
    "square": (..., slice(None, None, SIDE), slice(None)),
    "channel": (..., slice(1)),
    "tensor": (..., slice(1), slice(1)),
    "span": (...,),
}


def row_scales(name: str, scales: Tensor, shape: Sequence[int]) -> Tensor:
    """Expands the scales of FP8 weights to one for each 128 values of a row, as block FP8 stores them.

    The FP8 codes need no conversion, and the weights keep their values exactly.

    Args:
        name: the name of the scales, for error messages.
        scales: floats, or E8M0 bytes as uint8. Each matrix may have one scale in all, one for each row, one
            for each 128 x 128 block, or one for each 128 values of a row.
        shape: the shape of the codes, `[..., N, K]`.

    Returns:
        FP32 `[..., N, ceil(K/128)]`, the `block_scales` of a `Stack`.

    Raises:
        ValueError: the scales have another shape or dtype, or a scale is not finite.

    Example:
        >>> checkpoint.row_scales("scales", torch.tensor([[1.0], [2.0]]), (130, 32))[126:, 0]
        tensor([1., 1., 2., 2.])
    """
    *outer, rows, width = shape
    spans, given = -(-width // SIDE), scales
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    inner = tuple(scales.shape[len(outer) :])
    if len(inner) == 4 and inner[1::2] == (1, 1):
        # ModelOpt keeps the two axes that it reduced, so its scales are `[N/128, 1, K/128, 1]`.
        inner = inner[::2]
    inner += (1,) * (2 - len(inner))
    if (
        not scales.is_floating_point()
        or list(scales.shape[: len(outer)]) != outer
        or inner not in ((1, 1), (rows, 1), (rows, spans), (-(-rows // SIDE), spans))
    ):
        raise ValueError(
            f"{name} must hold a float for the whole weight, for each row or for each {SIDE} by {SIDE} of "
            f"{list(shape)}, but has {given.dtype} of shape {list(given.shape)}"
        )
    scales = scales.float().reshape(*outer, *inner)
    if not scales.isfinite().all():
        raise ValueError(f"{name} must give finite weights, but holds NaN or infinity")
    if inner[0] not in (1, rows):
        scales = scales.repeat_interleave(SIDE, -2)[..., :rows, :]
    return scales.expand(*outer, rows, spans)


def dequantized(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Dequantizes FP8 weights of any width to BF16. `name` is the scales' name, for error messages."""
    scales, values = row_scales(name, scales, codes.shape), torch.empty_like(codes, dtype=torch.bfloat16)
    # Work on 128 columns at a time, since a whole stack of experts would take too much memory in FP32.
    for span, (part, out) in enumerate(zip(codes.split(SIDE, -1), values.split(SIDE, -1), strict=True)):
        out.copy_(part.float() * scales[..., span, None])
    return values


def name_each_experts_scales(checkpoint: Checkpoint, prefix: str, names: list[str]) -> list[str]:
    """Registers each expert's slice of a layer's stacked scales as `<e>.<projection>.weight_scale_inv`.

    When transformers saves a model that it quantized to FP8, it writes each expert's codes separately but
    leaves the scales stacked. Returns `names`, the layer's names after `prefix`, with the new names added.
    """
    projections, added = projections_of(names), []
    for parts in (("gate", "up"), ("up",), ("down",)):
        name, first = f"{prefix}{'_'.join(parts)}_proj_scale_inv", f"{prefix}0.{projections[parts[0]]}.weight"
        if name not in checkpoint.files or first not in checkpoint.files:
            continue
        scales, (rows, *width) = checkpoint.read(name), checkpoint.read(first).shape
        if scales.ndim != 3:
            raise wrong_shape(name, scales.shape, "have a matrix for each expert")
        if scales.shape[1] % len(parts):
            # One square covers both the gate's last rows and the up projection's first rows. Expand to a
            # scale for each row, so that the scales can be split between the two.
            scales = row_scales(name, scales, (len(scales), len(parts) * rows, *width))
        for part, stack in zip(parts, scales.chunk(len(parts), 1), strict=True):
            for expert, matrix in enumerate(stack):
                added.append(f"{expert}.{projections[part]}.weight_scale_inv")
                checkpoint.add(prefix + added[-1], matrix, name)
    return names + added


def grains_of(convention: Convention) -> tuple[str, str]:
    """Returns the two grains that this convention's config can describe, the preferred one first."""
    return "square", "channel" if convention is CONVENTIONS["compressed-tensors"] else "span"


def scales_name(convention: Convention) -> str:
    """Returns the name under which block FP8 scales are written.

    The default convention, "modelopt", writes block FP8 with DeepSeek's names (`quant_method: fp8`).
    """
    return "weight_scale" if convention is CONVENTIONS["compressed-tensors"] else "weight_scale_inv"


def shared(scales: Tensor, grain: str) -> Tensor | None:
    """Undoes `row_scales`: keeps one scale for each `grain`, or returns None if that would change a value."""
    kept = scales[GRAINS[grain]]
    spread = kept.repeat_interleave(SIDE, 1)[:, : scales.shape[1]] if grain == "square" else kept
    return kept if (spread == scales).all() else None

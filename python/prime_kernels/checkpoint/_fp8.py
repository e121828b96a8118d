"""FP8's scales as files shape them, and as block FP8 does, with one for each span of 128 in a row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import wrong_shape
from ..formats import FP8_BLOCK
from ._files import Checkpoint
from ._names import CONVENTIONS, Convention, projections_of

SIDE = FP8_BLOCK.block[1]
# What may share a scale in a file, as an index into the scales `[E, N, spans]`.
GRAINS: dict[str, tuple[Any, ...]] = {
    "square": (..., slice(None, None, SIDE), slice(None)),
    "channel": (..., slice(1)),
    "tensor": (..., slice(1), slice(1)),
    "span": (...,),
}


def row_scales(name: str, scales: Tensor, shape: Sequence[int]) -> Tensor:
    """Gives FP8 weights the scales of block FP8. The codes stay as they are, and no value changes.

    Args:
        name: what an error calls the scales.
        scales: for each matrix, one number, one for each row, one for each 128 x 128, or one for each 128
            values of a row. They are floats, or the bytes of E8M0.
        shape: that of the codes, `[..., N, K]`.

    Returns:
        FP32 `[..., N, ceil(K/128)]`, as a `Stack` takes them.

    Raises:
        ValueError: the scales have another shape or dtype, or one is not finite.

    Example:
        >>> checkpoint.row_scales("scales", torch.tensor([[1.0], [2.0]]), (130, 32))[126:, 0]
        tensor([1., 1., 2., 2.])
    """
    *outer, rows, width = shape
    spans, given = -(-width // SIDE), scales
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    inner = tuple(scales.shape[len(outer) :])
    if len(inner) == 4 and inner[1::2] == (1, 1):
        # ModelOpt keeps the axes that it reduced.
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
    """Returns BF16, for weights of any width. `name` is that of the scales."""
    scales, values = row_scales(name, scales, codes.shape), torch.empty_like(codes, dtype=torch.bfloat16)
    # A span at a time, since a stack of experts would be large in FP32.
    for span, (part, out) in enumerate(zip(codes.split(SIDE, -1), values.split(SIDE, -1), strict=True)):
        out.copy_(part.float() * scales[..., span, None])
    return values


def name_each_experts_scales(checkpoint: Checkpoint, prefix: str, names: list[str]) -> list[str]:
    """After it has quantized a model, transformers saves each expert's codes, but stacks of the scales.

    Returns the layer's names, with one more for each slice of such a stack.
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
            # A square lies across the end of the gate.
            scales = row_scales(name, scales, (len(scales), len(parts) * rows, *width))
        for part, stack in zip(parts, scales.chunk(len(parts), 1), strict=True):
            for expert, matrix in enumerate(stack):
                added.append(f"{expert}.{projections[part]}.weight_scale_inv")
                checkpoint.add(prefix + added[-1], matrix, name)
    return names + added


def grains_of(convention: Convention) -> tuple[str, str]:
    """What may share a scale in a new file, the better first. A config can describe no others."""
    return "square", "channel" if convention is CONVENTIONS["compressed-tensors"] else "span"


def scales_name(convention: Convention) -> str:
    """ModelOpt's convention stands for the default, which for block FP8 is DeepSeek's names."""
    return "weight_scale" if convention is CONVENTIONS["compressed-tensors"] else "weight_scale_inv"


def shared(scales: Tensor, grain: str) -> Tensor | None:
    """Undoes `row_scales`, or returns None if scales that would become one are not equal."""
    kept = scales[GRAINS[grain]]
    spread = kept.repeat_interleave(SIDE, 1)[:, : scales.shape[1]] if grain == "square" else kept
    return kept if (spread == scales).all() else None

"""Writes a layer's NVFP4 experts into a file, and keeps all else there."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from .._runtime.checks import check_choice, wrong_shape
from ..formats.frozen import FROZEN, QuantizedExperts
from ..formats.nvfp4 import NVFP4, NVFP4Tensor
from ..formats.parameter import FrozenWeight
from . import _mxfp4
from ._files import file_to_write, rewrite
from ._matrices import Stack, copied, matrix_tensors, split_stacks
from ._names import (
    CONVENTIONS,
    FUSED_WEIGHT,
    STACKED_WEIGHT,
    WEIGHT,
    check_not_smoothed,
    checked_experts,
    checked_prefix,
    convention_of,
    expert_of,
    projections_of,
)

# By their names after the prefix.
Tensors = dict[str, Tensor]


def save_experts(
    path: str | os.PathLike[str],
    prefix: str,
    gate_up: QuantizedExperts | FrozenWeight,
    down: QuantizedExperts | FrozenWeight,
    *,
    convention: str | None = None,
    experts: Sequence[int] | None = None,
) -> None:
    """Writes NVFP4 experts to a safetensors file, whole or not at all. The file keeps its other tensors.

    Args:
        path: a `.safetensors` file, or a folder for the one that has this layer, else `model.safetensors`.
        convention: "modelopt" or "compressed-tensors". The default is the file's own, else ModelOpt's.
        experts: their numbers, if they are a share of the layer. The file then keeps its other experts.

    Raises:
        TypeError: a weight is not in NVFP4.
        ValueError: the file holds this layer in a layout that is not written, or a tensor that would stay
            does not suit the new weights. The file is then unchanged.

    Example:
        >>> weights = [quantize_experts(torch.randn(2, n, 32).bfloat16(), "nvfp4") for n in (64, 32)]
        >>> save_experts("folder", "model.layers.0.mlp.experts", *weights)
    """
    check_choice("convention", convention, (None, *CONVENTIONS))
    prefix, numbers = checked_prefix(prefix), checked_experts(experts)
    projections = _checked_projections(prefix, gate_up, down)
    count = len(projections["down"].codes)
    if numbers is not None and not len(numbers) == len(set(numbers)) == count:
        raise ValueError(
            f"experts must hold {count} different numbers, one for each expert, but got {experts}"
        )

    def change(old: Tensors) -> Tensors:
        weights = [name for name in old if WEIGHT.fullmatch(name) or FUSED_WEIGHT.fullmatch(name)]
        _check_layout(prefix, old, weights)
        is_fused = "down_proj_weight_scale" in old
        chosen = convention_of(weights) if convention is None else CONVENTIONS[convention]
        if numbers is not None:
            if any(map(FUSED_WEIGHT.fullmatch, weights)) or (weights and chosen != convention_of(weights)):
                raise ValueError(
                    f"experts must be None to write {prefix}{weights[0]}, "
                    "which is fused or of another convention"
                )
            weights = [name for name in weights if expert_of(name) in numbers]
        kept = {name: old[name] for name in old.keys() - weights}
        _check_kept(prefix, kept, projections, count if numbers is None else None)
        if is_fused and convention is None:
            return kept | dict(_fused(projections, old))
        named, held = projections_of(old), {prefix + name: tensor for name, tensor in old.items()}
        for part, stack in projections.items():
            stems = [f"{prefix}{number}.{named[part]}." for number in numbers or range(count)]
            for name, tensor in matrix_tensors(stems, stack, chosen, held):
                kept[name.removeprefix(prefix)] = tensor
        return kept

    rewrite(file_to_write(Path(path), prefix), prefix, change)


def _check_layout(prefix: str, old: Tensors, weights: list[str]) -> None:
    """Some layouts are read and not written. Their config, and gpt-oss's biases, would not suit another."""
    if stacked := next(filter(STACKED_WEIGHT.fullmatch, old), None):
        raise ValueError(
            f"{prefix}{stacked} is a stack, which save_experts does not write: write another file"
        )
    for name in weights:
        if name.endswith(("scale", "scales", "scale_inv")) and old[name].dtype in _mxfp4.SCALES:
            raise ValueError(
                f"{prefix}{name} is MXFP4 or MXFP8, which save_experts does not write: write another file"
            )
    codes, scales = (old.get(name) for name in ("down_proj", "down_proj_weight_scale"))
    if codes is not None and scales is not None and codes.shape[-1:] == scales.shape[-1:]:
        raise ValueError(
            f"{prefix}down_proj is transposed, which save_experts does not write: write another file"
        )


def _checked_projections(prefix: str, gate_up: object, down: object) -> dict[str, Stack]:
    first, second = _checked("gate_up", gate_up), _checked("down", down)
    (experts, hidden, row_bytes), (_, _, inner_bytes) = first.codes.shape, second.codes.shape
    if second.codes.shape[:2] != (experts, 2 * row_bytes) or hidden not in (2 * inner_bytes, 4 * inner_bytes):
        shape = *second.codes.shape[:2], 2 * inner_bytes
        raise wrong_shape(
            "down", shape, f"be [E, K, I] for a gate_up of shape {[experts, hidden, 2 * row_bytes]}"
        )
    parts = ("gate", "up") if hidden == 4 * inner_bytes else ("up",)
    return dict([*_split(prefix, first, parts), *_split(prefix, second, ("down",))])


def _checked(name: str, weight: object) -> NVFP4Tensor:
    packed = cast(Any, weight.to("cpu")).packed if isinstance(weight, FROZEN) else None
    if not isinstance(packed, NVFP4Tensor):
        got = type(weight).__name__ if packed is None else f"one that holds a {type(packed).__name__}"
        raise TypeError(f"{name} must be a result of quantize_experts for NVFP4, but got {got}")
    NVFP4.check_weight(name, packed)
    return packed


def _split(prefix: str, weight: NVFP4Tensor, parts: tuple[str, ...]) -> Iterator[tuple[str, Stack]]:
    for part, stack in zip(parts, split_stacks(weight, len(parts)), strict=True):
        factors = stack.factors
        if wrong := (~(factors.isfinite() & (factors == factors[:, :1])).all(1)).nonzero().flatten().tolist():
            raise ValueError(
                f"{prefix}{wrong[0]}.{part}_proj.weight_scale_2 must be one finite number for all of its rows"
            )
        yield part, stack


def _check_kept(prefix: str, kept: Tensors, projections: dict[str, Stack], count: int | None) -> None:
    """What stays must suit the new weights. `count` is None for a share of the experts."""
    check_not_smoothed(prefix, kept)
    rows = {part: projection.codes.shape[1] for part, projection in projections.items()}
    for name, tensor in sorted(kept.items()):
        fits = count is None or (expert_of(name) or 0) < count
        if found := re.fullmatch(r"(\d+\.)?(gate|up|down|gate_up)_proj[._]bias", name):
            width = sum(rows.get(part, 0) for part in found[2].split("_"))
            fits &= tensor.shape[-1:] == (width,) and (bool(found[1]) or count in (None, len(tensor)))
        if not fits:
            raise ValueError(
                f"{prefix}{name} would be left beside weights of another shape: write another file, "
                "or pass experts= for a share of the layer"
            )


def _fused(projections: dict[str, Stack], old: Tensors) -> Iterator[tuple[str, Tensor]]:
    for parts in ([part for part in projections if part != "down"], ["down"]):
        name = "_".join(parts) + "_proj"
        codes, block_scales, factors = zip(*(projections[part] for part in parts), strict=True)
        yield name, torch.cat(codes, 1)
        yield f"{name}_weight_scale", torch.cat(block_scales, 1).view(NVFP4.scale_dtype)
        # One scale for all, for each expert, or for each half: the file's own shape, if that holds them.
        stacked, stored = torch.stack(factors, 1)[..., 0], old.get(f"{name}_weight_scale_2")
        forms = [stacked[:, 0]] if (stacked == stacked[:, :1]).all() else []
        forms += [stacked, *[stacked[0, 0]] * bool((stacked == stacked[0, 0]).all())]
        same = [form for form in forms if stored is not None and form.shape == stored.shape]
        yield f"{name}_weight_scale_2", copied((same or forms)[0])

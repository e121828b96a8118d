"""Writes one layer's NVFP4, MXFP4 or block FP8 experts into a file, and preserves the rest of the file."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from .._runtime.checks import check_choice, wrong_shape
from ..formats import FP8_BLOCK, MXFP4, NVFP4, QuantizedTensor
from ..formats.frozen import FROZEN, QuantizedExperts
from ..formats.parameter import FrozenWeight
from . import _fp8, _mxfp4
from ._config import config_in
from ._files import file_to_write, rewrite
from ._matrices import SCALE_NAMES, Stack, copied, in_grain, matrix_tensors, split_stacks
from ._mxfp4_layouts import DEEPSEEK_V4, GPT_OSS, LAYOUTS, layout_for, layout_in, mxfp4_tensors
from ._names import (
    CONVENTIONS,
    FUSED_WEIGHT,
    NUMBERED,
    STACKED_WEIGHT,
    WEIGHT,
    Convention,
    check_not_smoothed,
    checked_experts,
    checked_prefix,
    convention_of,
    expert_of,
    projections_of,
)

# A layer's tensors, keyed by their names after the prefix.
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
    """Writes one layer's NVFP4, MXFP4 or block FP8 experts to a safetensors file.

    The file is replaced atomically, and keeps its other tensors, its metadata and its permissions. No
    `config.json` is written.

    Args:
        path: a `.safetensors` file, or a folder. In a folder, the layer goes to the file that already holds
            it, or else to `model.safetensors`.
        prefix: the part of the tensors' names before an expert's number, such as
            "model.layers.0.mlp.experts".
        gate_up: quantized weights `[E, 2I, K]` with the gate's rows first, or `[E, I, K]` if the experts have
            no gate. They may come from `quantize_experts`, from `load_experts` or from a frozen model, and
            may be on any device.
        down: quantized weights `[E, K, I]`, in the same format.
        convention: whose tensor names to write: "modelopt" or "compressed-tensors". By default, a layer that
            is already in the file keeps its convention, and a new layer gets "modelopt". Under "modelopt",
            block FP8 gets the names of `quant_method: fp8`, and MXFP4 gets the layout of the `model_type` in
            the `config.json` beside the file: gpt-oss's, DeepSeek-V4's, or else compressed-tensors'. For
            MXFP4, "gpt-oss" and "deepseek-v4" name those two layouts directly.
        experts: the numbers of these E experts, if they are only a share of the layer. The file then keeps
            the layer's other experts.

    Raises:
        TypeError: the weights are not in one of those three formats, their formats differ, or `experts` is
            not a sequence of ints.
        ValueError: an argument is wrong, the shapes do not match, a scale is not finite or cannot be stored
            exactly, the folder has an index, the file holds this layer in a layout that can only be read, or
            a tensor that would stay in the file does not fit the new weights. The file is then unchanged.
            docs/checkpoints.md#saving lists the layouts that can only be read. One of them is the transposed
            form in which `save_pretrained` exports gpt-oss.

    Example:
        >>> weights = [quantize_experts(torch.randn(2, n, 32).bfloat16(), "nvfp4") for n in (64, 32)]
        >>> save_experts("folder", "model.layers.0.mlp.experts", *weights)
    """
    prefix, numbers = checked_prefix(prefix), checked_experts(experts)
    projections = _checked_projections(prefix, gate_up, down)
    is_mxfp4 = projections["down"].format is MXFP4
    if not is_mxfp4 and convention in tuple(LAYOUTS.keys() - CONVENTIONS):
        raise ValueError(
            f"convention must be 'modelopt' or 'compressed-tensors' for weights in "
            f"{projections['down'].format.standard.name}, but got {convention!r}, which holds only MXFP4. To "
            "keep a checkpoint's MXFP4 in that format, pass recipe='mxfp4_a16' to load_experts"
        )
    check_choice("convention", convention, (None, *(CONVENTIONS | LAYOUTS if is_mxfp4 else CONVENTIONS)))
    count, is_fp8 = len(projections["down"].codes), projections["down"].format is FP8_BLOCK
    if numbers is not None and not len(numbers) == len(set(numbers)) == count:
        raise ValueError(
            f"experts must hold {count} different numbers, one for each expert, but got {experts}"
        )

    file = file_to_write(Path(path), prefix)

    def kept_of(old: Tensors, weights: list[str]) -> Tensors:
        """Returns the layer's tensors that this call does not replace, after checking that they still fit."""
        replaced = [name for name in weights if numbers is None or expert_of(name) in numbers]
        kept = {name: old[name] for name in old.keys() - replaced}
        _check_kept(prefix, kept, projections, count if numbers is None else None)
        return kept

    def change_mxfp4(old: Tensors) -> Tensors:
        weights, in_file = _weights_in(old), layout_in(old)
        if in_file is None:
            _check_layout(prefix, old, weights)
        if in_file is not None and convention is None:
            layout = in_file
        else:
            layout = layout_for(convention, config_in(file.parent).get("model_type"))
        if numbers is not None and (layout is GPT_OSS or (weights and layout != in_file)):
            raise ValueError(
                f"experts must be None to write {prefix[:-1]}, which is fused or of another convention "
                "or format"
            )
        kept = kept_of(old, weights)
        named = NUMBERED if layout is DEEPSEEK_V4 else projections_of(old)
        tensors = mxfp4_tensors(prefix, projections, layout, named, numbers or range(count))
        return kept | {name.removeprefix(prefix): tensor for name, tensor in tensors}

    def change(old: Tensors) -> Tensors:
        weights = _weights_in(old)
        _check_layout(prefix, old, weights)
        is_fused = "down_proj_weight_scale" in old and not is_fp8
        was_fp8 = any(old[name].dtype == FP8_BLOCK.codes_dtype for name in weights if name.endswith("weight"))
        in_file = _fp8_convention(weights) if was_fp8 else convention_of(weights)
        chosen = in_file if convention is None else CONVENTIONS[convention]
        if numbers is not None:
            is_other = (chosen, is_fp8) != (in_file, was_fp8)
            if any(map(FUSED_WEIGHT.fullmatch, weights)) or (weights and is_other):
                raise ValueError(
                    f"experts must be None to write {prefix}{weights[0]}, "
                    "which is fused or of another convention or format"
                )
        kept = kept_of(old, weights)
        if is_fused and convention is None:
            return kept | dict(_fused(projections, old))
        named, held = projections_of(old), {prefix + name: tensor for name, tensor in old.items()}
        stacks, like = list(projections.values()), {}
        if is_fp8:
            # The checkpoint's config describes the existing FP8 scales, so keep their names and shapes.
            if was_fp8 and (convention is None or numbers is not None):
                like = _scales_in(old, [named[part] for part in projections])
            grains = _grains_like(prefix, like, stacks) if like else _fp8.grains_of(chosen)
            stacks = in_grain(prefix[:-1], stacks, grains)[1]
        for part, stack in zip(projections, stacks, strict=True):
            stems = [f"{prefix}{number}.{named[part]}." for number in numbers or range(count)]
            for name, tensor in matrix_tensors(stems, stack, chosen, held):
                if like and not name.endswith(".weight"):
                    ending, scales = like[named[part]]
                    name, tensor = f"{name.rpartition('.')[0]}.{ending}", tensor.view(scales.shape)
                kept[name.removeprefix(prefix)] = tensor
        return kept

    rewrite(file, prefix, change_mxfp4 if is_mxfp4 else change)


def _weights_in(old: Tensors) -> list[str]:
    return [name for name in old if WEIGHT.fullmatch(name) or FUSED_WEIGHT.fullmatch(name)]


def _fp8_convention(names: list[str]) -> Convention:
    """Returns the convention under which FP8 scales would be written with the names that they have now."""
    is_plain = any(name.endswith(".weight_scale") for name in names)
    return CONVENTIONS["compressed-tensors" if is_plain else "modelopt"]


def _scales_in(old: Tensors, projections: list[str]) -> dict[str, tuple[str, Tensor]]:
    """Returns, for each projection, the last part of its scales' name and one expert's scales.

    The result is empty if any projection has no scales in `old`.
    """
    parts = {name: name.split(".")[1:] for name in old if WEIGHT.fullmatch(name)}
    found = {part: (ending, old[name]) for name, (part, ending) in parts.items() if ending in SCALE_NAMES}
    return {name: found[name] for name in projections} if found.keys() >= set(projections) else {}


def _grains_like(prefix: str, like: dict[str, tuple[str, Tensor]], stacks: list[Stack]) -> list[str]:
    """Returns the grain that gives `stacks` as many scales as `like` has, in a list for `in_grain`."""
    sizes = [scales.numel() for _, scales in like.values()]
    grains = [
        grain
        for grain, index in _fp8.GRAINS.items()
        if [stack.block_scales[0][index].numel() for stack in stacks] == sizes
    ]
    if not grains:
        raise ValueError(
            f"{prefix[:-1]} has FP8 scales of shapes that do not suit these weights: name a convention, or "
            "write another file"
        )
    return grains[:1]


def _check_layout(prefix: str, old: Tensors, weights: list[str]) -> None:
    """Refuses to overwrite a layer whose layout we can read but not write.

    Another layout in its place would contradict the checkpoint's config. In gpt-oss it would also disagree
    with the biases, in which gate and up values alternate.
    """
    if stacked := next(filter(STACKED_WEIGHT.fullmatch, old), None):
        raise ValueError(
            f"{prefix}{stacked} is a stack, which save_experts does not write: write another file"
        )
    for name in weights:
        if name.endswith(("scale", "scales", "scale_inv")) and old[name].dtype in _mxfp4.SCALES:
            raise ValueError(
                f"{prefix}{name} is MXFP4, which only MXFP4 weights may replace: write another file"
                if layout_in(old)
                else f"{prefix}{name} is MXFP8, which save_experts does not write: write another file"
            )
    if "down_proj_scale_inv" in old:
        raise ValueError(
            f"{prefix}down_proj_scale_inv is a stack, which save_experts does not write: write another file"
        )
    codes, scales = (old.get(name) for name in ("down_proj", "down_proj_weight_scale"))
    if codes is not None and scales is not None and codes.shape[-1:] == scales.shape[-1:]:
        raise ValueError(
            f"{prefix}down_proj is transposed, which save_experts does not write: write another file"
        )


def _checked_projections(prefix: str, gate_up: object, down: object) -> dict[str, Stack]:
    """Checks the weights, and splits them into a stack for each of "gate" (if any), "up" and "down"."""
    first, second = _checked("gate_up", gate_up), _checked("down", down)
    if first.format.standard is not second.format.standard:
        raise TypeError(
            f"down must be in {first.format.standard.name}, as gate_up is, "
            f"but is in {second.format.standard.name}"
        )
    (experts, hidden, width), inner = first.shape, second.shape[2]
    if second.shape[:2] != (experts, width) or hidden not in (inner, 2 * inner):
        raise wrong_shape("down", second.shape, f"be [E, K, I] for a gate_up of shape {list(first.shape)}")
    parts = ("gate", "up") if hidden == 2 * inner else ("up",)
    return dict([*_split(prefix, first, parts), *_split(prefix, second, ("down",))])


def _checked(name: str, weight: object) -> QuantizedTensor:
    packed = cast(Any, weight.to("cpu")).packed if isinstance(weight, FROZEN) else None
    if not isinstance(packed, QuantizedTensor) or packed.format.standard not in (NVFP4, MXFP4, FP8_BLOCK):
        got = type(weight).__name__ if packed is None else f"one that holds a {type(packed).__name__}"
        raise TypeError(
            f"{name} must be a result of quantize_experts for NVFP4, MXFP4 or block FP8, but got {got}"
        )
    packed.format.check_weight(name, packed)
    return packed


def _split(prefix: str, weight: QuantizedTensor, parts: tuple[str, ...]) -> Iterator[tuple[str, Stack]]:
    for part, stack in zip(parts, split_stacks(weight, len(parts)), strict=True):
        if (factors := stack.factors) is not None and (
            wrong := (~(factors.isfinite() & (factors == factors[:, :1])).all(1)).nonzero().flatten().tolist()
        ):
            raise ValueError(
                f"{prefix}{wrong[0]}.{part}_proj.weight_scale_2 must be one finite number for all of its rows"
            )
        yield part, stack


def _check_kept(prefix: str, kept: Tensors, projections: dict[str, Stack], count: int | None) -> None:
    """Checks that the layer's tensors that stay in the file, such as biases, fit the new weights.

    `count` is the number of experts, or None if only a share of the layer is being written.
    """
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
    """Yields the layer's tensors in ModelOpt's fused form, `gate_up_proj` and `down_proj`."""
    for parts in ([part for part in projections if part != "down"], ["down"]):
        name = "_".join(parts) + "_proj"
        codes, block_scales, factors = zip(*(projections[part] for part in parts), strict=True)
        yield name, torch.cat(codes, 1)
        yield f"{name}_weight_scale", torch.cat(block_scales, 1).view(NVFP4.scale_dtype)
        # The global scales may be stored as `[E]`, `[E, halves]` or `[]`. Of the shapes that lose nothing,
        # prefer the one that the file already has.
        stacked, stored = torch.stack(factors, 1)[..., 0], old.get(f"{name}_weight_scale_2")
        forms = [stacked[:, 0]] if (stacked == stacked[:, :1]).all() else []
        forms += [stacked, *[stacked[0, 0]] * bool((stacked == stacked[0, 0]).all())]
        same = [form for form in forms if stored is not None and form.shape == stored.shape]
        yield f"{name}_weight_scale_2", copied((same or forms)[0])

"""Reads one layer's quantized experts from a checkpoint, without changing any value."""

import os
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.checks import K_MULTIPLE, MAX_EXPERTS, check_flag, wrong_shape
from ..formats import FORMATS, FP8_BLOCK, MXFP4, MXFP8, NVFP4, Format
from ..formats.frozen import QuantizedExperts
from ..recipe import Recipe, as_recipe
from ._config import check_folder
from ._files import Checkpoint
from ._fp8 import name_each_experts_scales
from ._matrices import Stack, codes_name, is_mxfp4, is_mxfp8, read_matrix
from ._names import (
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
from ._stacked import read_stacked, read_stacked_fp8


def load_experts(
    path: str | os.PathLike[str],
    prefix: str,
    *,
    gated: bool = True,
    experts: Sequence[int] | None = None,
    interleaved: bool | None = None,
    recipe: Recipe | str | None = None,
) -> tuple[QuantizedExperts, QuantizedExperts]:
    """Loads one layer's NVFP4, MXFP4, MXFP8 or FP8 experts from safetensors, in the form that `moe` takes.

    The convention and the format are detected from the tensors' names and dtypes. The weights keep their
    stored values: FP8 is converted exactly to block FP8, and MXFP4 to NVFP4 unless `recipe` is for MXFP4.
    Biases and static activation scales are not read.

    Args:
        path: a `.safetensors` file, an index, or a folder that holds either.
        prefix: the part of the tensors' names before an expert's number, such as
            "model.layers.0.mlp.experts".
        gated: False for experts that have no `gate_proj`.
        experts: the numbers of the experts to read, in order, such as one rank's share. The default is all of
            them.
        interleaved: whether gate rows and up rows alternate in a stacked `gate_up_proj`, as in gpt-oss. By
            default this is inferred from the tensors' names, or from the `model_type` in the `config.json`
            beside them. If neither tells, a transposed stack needs this argument, and the rows of any other
            stack are taken not to alternate.
        recipe: the `Recipe` that the weights are to run under, or its name. Pass "mxfp4_a16" or "mxfp4_a8" to
            keep MXFP4 experts in MXFP4. The recipe's options have no effect, since nothing is quantized.

    Returns:
        `gate_up` and `down`, as `QuantizedExperts` on the CPU. `gate_up` is `[E, 2I, K]` with the gate's rows
        first, or `[E, I, K]` if not `gated`. `down` is `[E, K, I]`.

    Raises:
        FileNotFoundError: there is nothing at `path`.
        TypeError: `experts` is not a sequence of ints, or a flag is not a bool.
        ValueError: a tensor is missing, truncated, or of the wrong dtype or shape, in which case the message
            names it. Also if `prefix`, `gated`, `experts` or `recipe` does not match the checkpoint, if
            `interleaved` is needed and not given, if MXFP4 cannot be converted exactly (see
            `checkpoint.as_nvfp4`), or if the weights are rotated (`transform_config`) or smoothed
            (`pre_quant_scale`).

    Example:
        >>> weights = [quantize_experts(torch.randn(2, n, 32).bfloat16(), "nvfp4") for n in (64, 32)]
        >>> save_experts("folder", "model.layers.0.mlp.experts", *weights)
        >>> [weight.shape for weight in load_experts("folder", "model.layers.0.mlp.experts")]
        [(2, 64, 32), (2, 32, 32)]
    """
    check_flag("gated", gated)
    check_flag("interleaved", False if interleaved is None else interleaved)
    prefix, experts = checked_prefix(prefix), checked_experts(experts)
    format = None if recipe is None else FORMATS[as_recipe(recipe, {}).weight_format]
    with Checkpoint(path) as checkpoint:
        check_folder(checkpoint.folder)
        names = name_each_experts_scales(checkpoint, prefix, _checked_names(checkpoint, prefix, gated))
        if format is None and format_of_layer(checkpoint, prefix, names) is MXFP4:
            format = NVFP4
        layer, parts = (checkpoint, prefix, names, format), ("gate", "up")
        first, label = read_projections(*layer, parts if gated else parts[1:], experts, interleaved)
        packing = first.format.packing
        rows, k = first.codes.shape[1] // (1 + gated), packing * first.codes.shape[2]
        if rows % K_MULTIPLE != 0:
            raise wrong_shape(
                label, first.codes.shape[1:], f"have a multiple of {K_MULTIPLE} rows in each projection"
            )
        shape = len(first.codes), k, rows // packing
        second, _ = read_projections(*layer, ("down",), experts, interleaved, shape)
        return QuantizedExperts(first.packed()), QuantizedExperts(second.packed())


def format_of_layer(checkpoint: Checkpoint, prefix: str, names: list[str]) -> Format:
    """Returns the format that a layer is stored in. Plain FP8 counts as block FP8."""
    for name in (prefix + name for name in names if name.endswith((".weight", "_proj"))):
        if checkpoint.dtype(name) != MXFP8.codes_dtype:
            break
        is_mx = name.endswith(".weight") and is_mxfp8(checkpoint, name.removesuffix("weight"))
        return MXFP8 if is_mx else FP8_BLOCK
    convention = convention_of(names)
    if any(name.endswith(convention.global_scale) for name in names):
        return NVFP4
    if any(name.endswith("_proj_blocks") for name in names):
        return MXFP4
    stems = [prefix + name[: name.rfind(".") + 1] for name in names if name.endswith(("scale", "scale_inv"))]
    return MXFP4 if stems and is_mxfp4(checkpoint, stems[0], convention) else NVFP4


def read_projections(
    checkpoint: Checkpoint,
    prefix: str,
    names: list[str],
    format: Format | None,
    parts: tuple[str, ...],
    experts: list[int] | None,
    interleaved: bool | None,
    shape: tuple[int, ...] | None = None,
) -> tuple[Stack, str]:
    """Reads the projections `parts`, such as `("gate", "up")`, and concatenates their rows.

    `names` are the layer's tensor names after `prefix`. `format` is the format to return, or None for the
    stored one. `shape`, if given, is the shape that the resulting codes must have. Also returns the name of
    one of the tensors, for error messages.
    """
    stored = format_of_layer(checkpoint, prefix, names)
    format = format or stored
    if format is not stored and (stored, format) != (MXFP4, NVFP4):
        raise ValueError(
            f"recipe must be for weights in {stored.name}, as the checkpoint has {prefix[:-1]}, but is for "
            f"{format.name}"
        )
    if stacked := [name for name in names if STACKED_WEIGHT.fullmatch(name)]:
        checkpoint = _unstacked(checkpoint, prefix, stacked)
        names = [name.removeprefix(prefix) for name in checkpoint.files]
    if any(map(WEIGHT.fullmatch, names)):
        return _read_each(checkpoint, prefix, names, format, parts, experts, shape)
    name = f"{prefix}{'_'.join(parts)}_proj"
    arguments = checkpoint, name, len(parts), experts, interleaved
    stack = read_stacked_fp8(*arguments) if format is FP8_BLOCK else read_stacked(*arguments, format)
    if shape and stack.codes.shape != shape:
        raise wrong_shape(name, stack.codes.shape, f"have {list(shape)} for the experts that are read")
    return stack, name


def _unstacked(checkpoint: Checkpoint, prefix: str, names: list[str]) -> Checkpoint:
    """Returns a view of Step-3.7's layout, one stack for each projection, with a name for each expert."""
    stacks = {name: checkpoint.read(prefix + name) for name in names}
    count = len(max(stacks.values(), key=Tensor.numel))
    for name, stack in stacks.items():
        if stack.shape[:1] != (count,):
            raise wrong_shape(prefix + name, stack.shape, f"have {count} experts on its first axis")
    slices = Checkpoint(
        {
            f"{prefix}{expert}.{name}": stack[expert]
            for name, stack in stacks.items()
            for expert in range(count)
        }
    )
    slices.path = checkpoint.path
    return slices


def _checked_names(checkpoint: Checkpoint, prefix: str, gated: bool) -> list[str]:
    """Returns the tensor names under `prefix`, without the prefix, after checking that they are experts."""
    if not checkpoint.files:
        raise ValueError(f"path must hold tensors in safetensors files, but {checkpoint.path} has none")
    names = [name.removeprefix(prefix) for name in checkpoint.files if name.startswith(prefix)]
    forms = WEIGHT, STACKED_WEIGHT, FUSED_WEIGHT
    weights = [name for name in names if any(form.fullmatch(name) for form in forms)]
    if not weights:
        layers = {found[0] for name in checkpoint.files if (found := re.match(r".*experts(?=\.)", name))}
        if names and (not layers or prefix[:-1] in layers):
            raise ValueError(
                f"{prefix}{min(names)} has a name that is neither ModelOpt's nor compressed-tensors' "
                "for an up_proj, gate_proj or down_proj, or a w1, w2 or w3"
            )
        hint = f"; one valid prefix is {min(layers)!r}" if layers else ""
        raise ValueError(
            f"prefix must begin the names of a layer's experts in {checkpoint.path}, but got {prefix!r}{hint}"
        )
    check_not_smoothed(prefix, names)
    gates = [name for name in names if "gate_" in name or ".w1." in name]
    if gates and not gated:
        raise ValueError(f"gated must be True, since the checkpoint has {prefix}{gates[0]}")
    if gated and not gates and any("up_proj" in name for name in weights):
        raise ValueError(
            f"gated must be False, or every gate_proj under {prefix} is missing from {checkpoint.path}"
        )
    return names


def _count_experts(prefix: str, names: list[str]) -> int:
    numbered = sorted((number, name) for name in names if (number := expert_of(name)) is not None)
    last, name = numbered[-1]
    with_weights = max(number for number, name in numbered if WEIGHT.fullmatch(name))
    if last > with_weights:
        raise ValueError(
            f"{prefix}{name} belongs to an expert that has no weights, since the weights end at "
            f"expert {with_weights:.0f}: pass experts= to read only the experts that have weights"
        )
    if last >= MAX_EXPERTS:
        raise ValueError(
            f"{prefix}{name} is past the {MAX_EXPERTS} experts that a layer may have: "
            "pass experts= to read a subset of them"
        )
    return int(last) + 1


def _read_each(
    checkpoint: Checkpoint,
    prefix: str,
    names: list[str],
    format: Format,
    parts: tuple[str, ...],
    chosen: list[int] | None,
    shape: tuple[int, ...] | None,
) -> tuple[Stack, str]:
    """Does the work of `read_projections` for a layer in which each expert has separate tensors."""
    experts, convention = chosen or range(_count_experts(prefix, names)), convention_of(names)
    projections = projections_of(names)
    stems = [f"{prefix}{expert}.{projections[part]}." for expert in experts for part in parts]
    first = read_matrix(checkpoint, stems[0], convention, format, shape[1:] if shape else ())
    rest = [read_matrix(checkpoint, stem, convention, format, first.codes.shape[1:]) for stem in stems[1:]]

    def stacked(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(tensors)).unflatten(0, (len(experts), -1)).flatten(1, 2)

    columns = list(zip(first, *rest, strict=True))[: len(format.part_names)]
    return Stack(*map(stacked, columns)), stems[0] + codes_name(format, convention)

"""Reads a layer's 4-bit experts. No value changes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from .._runtime.checks import MAX_EXPERTS, check_flag, wrong_shape
from ..formats.frozen import QuantizedExperts
from ..formats.nvfp4 import NVFP4
from ._files import Checkpoint
from ._matrices import Stack, read_matrix
from ._names import (
    FUSED_WEIGHT,
    WEIGHT,
    check_not_smoothed,
    checked_experts,
    checked_prefix,
    convention_of,
    expert_of,
    projections_of,
)
from ._stacked import read_stacked


def load_experts(
    path: str | os.PathLike[str],
    prefix: str,
    *,
    gated: bool = True,
    experts: Sequence[int] | None = None,
    interleaved: bool | None = None,
) -> tuple[QuantizedExperts, QuantizedExperts]:
    """Returns `gate_up` and `down` for `moe`, on the CPU, from an NVFP4 or MXFP4 checkpoint in safetensors.

    Args:
        path: a folder, a file or an index.
        prefix: what comes before an expert's number, such as "model.layers.0.mlp.experts".
        gated: False for experts that have no `gate_proj`.
        experts: those to read, in this order, such as one rank's share. The default is all.
        interleaved: whether the gate's rows alternate with the others in a stacked `gate_up_proj`, as in
            gpt-oss. The default is what the file or its `config.json` shows.

    Raises:
        FileNotFoundError: there is nothing at `path`.
        ValueError: a tensor is missing, truncated, or of the wrong dtype or shape. The message names it.

    Example:
        >>> weights = [quantize_experts(torch.randn(2, n, 32).bfloat16(), "nvfp4") for n in (64, 32)]
        >>> save_experts("folder", "model.layers.0.mlp.experts", *weights)
        >>> [weight.shape for weight in load_experts("folder", "model.layers.0.mlp.experts")]
        [(2, 64, 32), (2, 32, 32)]
    """
    check_flag("gated", gated)
    check_flag("interleaved", False if interleaved is None else interleaved)
    prefix, experts = checked_prefix(prefix), checked_experts(experts)
    with Checkpoint(Path(path)) as checkpoint:
        return read_experts(checkpoint, prefix, gated, experts, interleaved)


def read_experts(
    checkpoint: Checkpoint, prefix: str, gated: bool, experts: list[int] | None, interleaved: bool | None
) -> tuple[QuantizedExperts, QuantizedExperts]:
    names = _checked_names(checkpoint, prefix, gated)
    is_stacked = not any(map(WEIGHT.fullmatch, names))

    def read(parts: tuple[str, ...], shape: tuple[int, ...] | None = None) -> tuple[Stack, str]:
        """The projections `parts`, one under another, with a name of theirs. `shape` is their codes'."""
        if not is_stacked:
            return _read_each(checkpoint, prefix, names, parts, experts, shape)
        name = f"{prefix}{'_'.join(parts)}_proj"
        stack = read_stacked(checkpoint, name, len(parts), experts, interleaved)
        if shape and stack.codes.shape != shape:
            raise wrong_shape(name, stack.codes.shape, f"have {list(shape)} for the experts that are read")
        return stack, name

    first, label = read(("gate", "up") if gated else ("up",))
    rows, k = first.codes.shape[1] // (1 + gated), 2 * first.codes.shape[2]
    if rows % (2 * NVFP4.block[1]) != 0:
        raise wrong_shape(
            label, first.codes.shape[1:], f"have a multiple of {2 * NVFP4.block[1]} rows in each projection"
        )
    second, _ = read(("down",), (len(first.codes), k, rows // 2))
    return QuantizedExperts(first.packed()), QuantizedExperts(second.packed())


def _checked_names(checkpoint: Checkpoint, prefix: str, gated: bool) -> list[str]:
    """Those under the prefix, without it."""
    if not checkpoint.files:
        raise ValueError(f"path must hold tensors in safetensors files, but {checkpoint.path} has none")
    names = [name.removeprefix(prefix) for name in checkpoint.files if name.startswith(prefix)]
    weights = [name for name in names if WEIGHT.fullmatch(name) or FUSED_WEIGHT.fullmatch(name)]
    if not weights:
        layers = {found[0] for name in checkpoint.files if (found := re.match(r".*experts(?=\.)", name))}
        if names and (not layers or prefix[:-1] in layers):
            raise ValueError(
                f"{prefix}{min(names)} has a name that is neither ModelOpt's nor compressed-tensors' "
                "for an up_proj, gate_proj or down_proj, or a w1, w2 or w3"
            )
        hint = f"; it has, for one, {min(layers)!r}" if layers else ""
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
            f"{prefix}{name} is of an expert with no weights, which end at "
            f"expert {with_weights:.0f}: pass experts= to read without it"
        )
    if last >= MAX_EXPERTS:
        raise ValueError(
            f"{prefix}{name} is past the {MAX_EXPERTS} experts that a layer may have: "
            "pass experts= to read some"
        )
    return int(last) + 1


def _read_each(
    checkpoint: Checkpoint,
    prefix: str,
    names: list[str],
    parts: tuple[str, ...],
    chosen: list[int] | None,
    shape: tuple[int, ...] | None,
) -> tuple[Stack, str]:
    experts, convention = chosen or range(_count_experts(prefix, names)), convention_of(names)
    projections = projections_of(names)
    stems = [f"{prefix}{expert}.{projections[part]}." for expert in experts for part in parts]
    first = read_matrix(checkpoint, stems[0], convention, shape and shape[1:])
    rest = [read_matrix(checkpoint, stem, convention, first.codes.shape[1:]) for stem in stems[1:]]

    def stacked(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(tensors)).unflatten(0, (len(experts), -1)).flatten(1, 2)

    return Stack(*map(stacked, zip(first, *rest, strict=True))), stems[0] + convention.codes

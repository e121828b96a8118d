"""Reads a layer's NVFP4 experts. No code or block scale changes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _scale_layout
from .._checks import MAX_EXPERTS, check_flag, check_weight_shape, wrong_shape
from .._formats.nvfp4 import Nvfp4, NVFP4Tensor
from .._frozen import QuantizedExperts
from ._files import Checkpoint
from ._names import (
    FUSED_WEIGHT,
    WEIGHT,
    check_not_smoothed,
    checked_experts,
    checked_prefix,
    convention_of,
    expert_of,
)

_SCALES = Nvfp4.scales_dtype
_BLOCK_BYTES = Nvfp4.block // 2


class _Stack(NamedTuple):
    """One projection of every expert, as a checkpoint lays it out."""

    codes: Tensor  # [E, N, K/2]
    block_scales: Tensor  # [E, N, K/16]
    global_scales: Tensor  # [E, 1], or [E, 2] for the two halves of N; they multiply


def load_experts(
    path: str | os.PathLike[str], prefix: str, *, gated: bool = True, experts: Sequence[int] | None = None
) -> tuple[QuantizedExperts, QuantizedExperts]:
    """`gate_up` and `down` for `moe`, on the CPU, from an NVFP4 checkpoint in safetensors.

    Args:
        path: a folder, a file or an index.
        prefix: what comes before an expert's number, such as "model.layers.0.mlp.experts".
        gated: False for experts that have no `gate_proj`.
        experts: those to read, in this order, such as one rank's share. The default is all.
    """
    check_flag("gated", gated)
    prefix, experts = checked_prefix(prefix), checked_experts(experts)
    with Checkpoint(Path(path)) as checkpoint:
        names = _checked_names(checkpoint, prefix, gated)
        reader = _Reader(checkpoint, prefix, names, experts)
        first, label = reader.read(("gate", "up") if gated else ("up",))
        rows, k = first.codes.shape[1] // (1 + gated), 2 * first.codes.shape[2]
        if rows % (2 * Nvfp4.block) != 0:
            raise wrong_shape(
                label, first.codes.shape[1:], f"have a multiple of {2 * Nvfp4.block} rows in each projection"
            )
        second, _ = reader.read(("down",), (len(first.codes), k, rows // 2))
    return _from_stack(first), _from_stack(second)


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
                "for an up_proj, gate_proj or down_proj"
            )
        hint = f"; it has, for one, {min(layers)!r}" if layers else ""
        raise ValueError(
            f"prefix must begin the names of a layer's experts in {checkpoint.path}, but got {prefix!r}{hint}"
        )
    check_not_smoothed(prefix, names)
    gates = [name for name in names if "gate_" in name]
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


class _Reader:
    def __init__(
        self, checkpoint: Checkpoint, prefix: str, names: list[str], experts: Sequence[int] | None
    ) -> None:
        self.checkpoint, self.prefix, self.names, self.chosen = checkpoint, prefix, names, experts
        self.convention = convention_of(names)

    def read(self, parts: tuple[str, ...], shape: tuple[int, ...] | None = None) -> tuple[_Stack, str]:
        """The projections `parts`, one under another, with a name of theirs. `shape` is their codes'."""
        if not any(map(WEIGHT.fullmatch, self.names)):
            return self._read_fused(parts, shape), f"{self.prefix}{'_'.join(parts)}_proj"
        experts = self.chosen or range(_count_experts(self.prefix, self.names))
        stems = [f"{self.prefix}{expert}.{part}_proj." for expert in experts for part in parts]
        label = stems[0] + self.convention.codes
        rows, row_bytes = shape[1:] if shape else self._codes(label, 2).shape
        codes = [self._tensor(stem + self.convention.codes, torch.uint8, (rows, row_bytes)) for stem in stems]
        scales = [
            self._tensor(stem + "weight_scale", _SCALES, (rows, row_bytes // _BLOCK_BYTES)) for stem in stems
        ]
        factors = [
            self._global_scales(stem + self.convention.global_scale, (), (1,)).view(1) for stem in stems
        ]
        stacked = (
            torch.cat(tensors).unflatten(0, (len(experts), -1)) for tensors in (codes, scales, factors)
        )
        return _Stack(*stacked), label

    def _read_fused(self, parts: tuple[str, ...], shape: tuple[int, ...] | None) -> _Stack:
        name = f"{self.prefix}{'_'.join(parts)}_proj"
        codes = self._codes(name, 3)
        count, rows, row_bytes = codes.shape
        scales = self._tensor(f"{name}_weight_scale", _SCALES, (count, rows, row_bytes // _BLOCK_BYTES))
        factors = self._global_scales(f"{name}_weight_scale_2", (count,), (count, len(parts)), ())
        stack = _Stack(
            codes, scales, factors.expand(count, 1) if factors.ndim == 0 else factors.view(count, -1)
        )
        if self.chosen is not None and max(self.chosen) >= count:
            raise wrong_shape(name, codes.shape, f"hold expert {max(self.chosen)}")
        # Indexing copies, so nothing stays mapped from the file.
        stack = _Stack(*(part[list(range(count) if self.chosen is None else self.chosen)] for part in stack))
        if shape and stack.codes.shape != shape:
            raise wrong_shape(name, codes.shape, f"have {list(shape)} for the experts that are read")
        return stack

    def _codes(self, name: str, rank: int) -> Tensor:
        codes = self._tensor(name, torch.uint8)
        if codes.ndim != rank:
            raise wrong_shape(name, codes.shape, f"have shape [{'E, ' * (rank - 2)}N, K/2]")
        check_weight_shape(
            name, (codes.shape[:-2].numel(), codes.shape[-2], 2 * codes.shape[-1]), ("E", "N", "K")
        )
        return codes

    def _tensor(self, name: str, dtype: torch.dtype, *shapes: tuple[int, ...]) -> Tensor:
        """As bytes, if it is FP8."""
        tensor = self.checkpoint.read(name)
        if tensor.dtype != dtype:
            raise ValueError(f"{name} must have dtype {dtype}, as in NVFP4, but has {tensor.dtype}")
        if shapes and tensor.shape not in shapes:
            raise wrong_shape(name, tensor.shape, f"have shape {list(shapes[0])}")
        return tensor.view(torch.uint8) if dtype == _SCALES else tensor

    def _global_scales(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        stored = self._tensor(name, torch.float32, *shapes)
        factors = 1 / stored if self.convention.divides else stored
        if not factors.isfinite().all():
            raise ValueError(f"{name} must give finite weights, but holds {stored.tolist()}")
        return factors


def _from_stack(stack: _Stack) -> QuantizedExperts:
    codes, scales, factors = stack
    rows = codes.shape[1]
    is_even = bool((factors == factors[:, :1]).all())
    factors = (
        factors[:, 0].contiguous() if is_even else factors.repeat_interleave(rows // factors.shape[1], 1)
    )
    return QuantizedExperts(
        NVFP4Tensor(codes, _scale_layout.swizzle(scales, rows).flatten(1).view(_SCALES), factors)
    )

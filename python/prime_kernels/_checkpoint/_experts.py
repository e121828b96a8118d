"""A layer's NVFP4 experts under the names that ModelOpt and compressed-tensors give them. No byte changes."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _scale_layout
from .._checks import check_choice, check_flag, check_weight_shape, wrong_shape
from .._formats.nvfp4 import Nvfp4, NVFP4Tensor
from .._frozen import QuantizedExperts
from ._files import Checkpoint, replace_tensors

_SCALES = Nvfp4.scales_dtype
_BLOCK_BYTES = Nvfp4.block // 2


class _Convention(NamedTuple):
    codes: str
    global_scale: str
    global_shape: tuple[int, ...]
    divides: bool


_CONVENTIONS = {
    "modelopt": _Convention("weight", "weight_scale_2", (), divides=False),
    "compressed-tensors": _Convention("weight_packed", "weight_global_scale", (1,), divides=True),
}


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
    prefix = _with_dot(prefix)
    if experts is not None and (len(experts) == 0 or min(experts) < 0):
        raise ValueError(f"experts must hold at least one number, and none below 0, but got {experts!r}")
    with Checkpoint(Path(path)) as checkpoint:
        names = [name for name in checkpoint.files if name.startswith(prefix)]
        if smoothed := [name for name in names if name.endswith("pre_quant_scale")]:
            raise ValueError(f"{smoothed[0]} scales the activations, which moe does not do")
        if not gated and (gates := [name for name in names if "gate_" in name.removeprefix(prefix)]):
            raise ValueError(f"gated must be True, since the checkpoint has {gates[0]}")
        reader = _Reader(checkpoint, prefix, names, experts)
        first, label = reader.read(("gate", "up") if gated else ("up",))
        rows, k = first.codes.shape[1] // (1 + gated), 2 * first.codes.shape[2]
        if rows % (2 * Nvfp4.block) != 0:
            raise wrong_shape(
                label, first.codes.shape[1:], f"have a multiple of {2 * Nvfp4.block} rows in each projection"
            )
        second, _ = reader.read(("down",), (len(first.codes), k, rows // 2))
    return _from_stack(first), _from_stack(second)


class _Reader:
    def __init__(
        self, checkpoint: Checkpoint, prefix: str, names: list[str], experts: Sequence[int] | None
    ) -> None:
        self.checkpoint, self.prefix, self.chosen = checkpoint, prefix, experts
        self.numbers = {
            int(found[1]) for name in names if (found := re.match(r"(\d+)\.", name.removeprefix(prefix)))
        }
        if not names:
            layers = {found[0] for name in checkpoint.files if (found := re.match(r".*experts(?=\.)", name))}
            hint = f"; it has, for one, {min(layers)!r}" if layers else ""
            raise ValueError(f"prefix must begin a name in {checkpoint.path}, but got {prefix!r}{hint}")
        divides = any(name.endswith(("weight_packed", "weight_global_scale")) for name in names)
        self.convention = _CONVENTIONS["compressed-tensors" if divides else "modelopt"]

    def read(self, parts: tuple[str, ...], shape: tuple[int, ...] | None = None) -> tuple[_Stack, str]:
        """The projections `parts`, one under another, with a name of theirs. `shape` is their codes'."""
        if not self.numbers:
            return self._read_fused(parts, shape), f"{self.prefix}{'_'.join(parts)}_proj"
        experts = range(max(self.numbers) + 1) if self.chosen is None else self.chosen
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


def save_experts(
    path: str | os.PathLike[str],
    prefix: str,
    gate_up: QuantizedExperts,
    down: QuantizedExperts,
    *,
    convention: str = "modelopt",
) -> None:
    """Writes NVFP4 experts to a safetensors file, whole or not at all.

    Args:
        path: a `.safetensors` file, or a folder for `model.safetensors`. The file keeps its other tensors.
        convention: "modelopt" or "compressed-tensors".
    """
    check_choice("convention", convention, tuple(_CONVENTIONS))
    prefix, first, second = _with_dot(prefix), _checked("gate_up", gate_up), _checked("down", down)
    (experts, hidden, row_bytes), (_, _, inner_bytes) = first.codes.shape, second.codes.shape
    if second.codes.shape[:2] != (experts, 2 * row_bytes) or hidden not in (2 * inner_bytes, 4 * inner_bytes):
        shape = *second.codes.shape[:2], 2 * inner_bytes
        raise wrong_shape(
            "down", shape, f"be [E, K, I] for a gate_up of shape {[experts, hidden, 2 * row_bytes]}"
        )
    tensors: dict[str, Tensor] = {}
    for weight, parts in (
        (first, ("gate", "up") if hidden == 4 * inner_bytes else ("up",)),
        (second, ("down",)),
    ):
        tensors |= dict(_named_tensors(prefix, weight, parts, _CONVENTIONS[convention]))
    replace_tensors(Path(path), prefix, tensors)


def _checked(name: str, weight: object) -> NVFP4Tensor:
    packed = weight.packed if isinstance(weight, QuantizedExperts) else None
    if not isinstance(packed, NVFP4Tensor):
        got = type(weight).__name__ if packed is None else f"one that holds a {type(packed).__name__}"
        raise TypeError(f"{name} must be a result of quantize_experts for NVFP4, but got {got}")
    Nvfp4().check_weight(name, *Nvfp4().unpack(packed))
    return packed.to("cpu")


def _named_tensors(
    prefix: str, weight: NVFP4Tensor, parts: tuple[str, ...], convention: _Convention
) -> Iterator[tuple[str, Tensor]]:
    experts, rows, row_bytes = weight.codes.shape
    scales = _scale_layout.unswizzle(weight.block_scales, rows, row_bytes // _BLOCK_BYTES)
    factors = weight.global_scales.view(experts, -1).expand(experts, rows)
    for expert in range(experts):
        pieces = (tensor[expert].chunk(len(parts)) for tensor in (weight.codes, scales, factors))
        for part, codes, block_scales, row_factors in zip(parts, *pieces, strict=True):
            stem, factor = f"{prefix}{expert}.{part}_proj.", row_factors[0]
            if not (factor.isfinite() and (row_factors == factor).all()):
                raise ValueError(
                    f"{stem}{convention.global_scale} must be one finite number for all of its rows"
                )
            # A file holds no two views of one tensor.
            yield stem + convention.codes, codes.clone(memory_format=torch.contiguous_format)
            yield (
                stem + "weight_scale",
                block_scales.clone(memory_format=torch.contiguous_format).view(_SCALES),
            )
            yield (
                stem + convention.global_scale,
                (1 / factor if convention.divides else factor.clone()).view(convention.global_shape),
            )


def _with_dot(prefix: str) -> str:
    if not isinstance(prefix, str) or not prefix.strip("."):
        raise ValueError(f"prefix must be a name such as 'model.layers.0.mlp.experts', but got {prefix!r}")
    return prefix.removesuffix(".") + "."

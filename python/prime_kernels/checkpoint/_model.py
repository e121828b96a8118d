"""What a whole model's checkpoint has quantized: which layers of experts, and which dense layers."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._files import Checkpoint
from ._matrices import read_matrix
from ._names import FUSED_WEIGHT, WEIGHT, check_not_smoothed, convention_of

# What lies beside a quantized weight. We scale each token by itself, and keep keys and values in BF16.
_SCALES = re.compile(
    r".*[._](?:weight_scale(?:_2|_inv)?|weight_global_scale|scales?|input(?:_global)?_scale)"
)
_UNUSED = re.compile(r".*\.[kv]_scale")
_FP8 = "F8_E4M3"
_FP8_BLOCK = 128


class Dequantized(NamedTuple):
    """A dense layer's weight, which is read as BF16."""

    checkpoint: Checkpoint
    stem: str

    def read(self) -> Tensor:
        checkpoint, stem = self
        if _dtype(checkpoint, stem + "weight") != _FP8:
            convention = convention_of(
                [stem + "weight_packed"] * (stem + "weight_packed" in checkpoint.files)
            )
            return read_matrix(checkpoint, stem, convention).packed().dequantize()[0].T
        names = [stem + ending for ending in ("weight_scale", "weight_scale_inv", "scale")]
        name = next((found for found in names if found in checkpoint.files), names[0])
        weight = checkpoint.read(stem + "weight")
        scales, (rows, width) = checkpoint.read(name), weight.shape
        blocks = -(-rows // _FP8_BLOCK), -(-width // _FP8_BLOCK)
        if scales.is_floating_point() and scales.shape == blocks:
            scales = (
                scales.float()
                .repeat_interleave(_FP8_BLOCK, 0)
                .repeat_interleave(_FP8_BLOCK, 1)[:rows, :width]
            )
        elif not scales.is_floating_point() or scales.shape not in ((), (1,), (rows, 1)):
            raise ValueError(
                f"{name} must hold a float for the whole weight, for each row or for each {_FP8_BLOCK} by "
                f"{_FP8_BLOCK}, but has {scales.dtype} of shape {list(scales.shape)}"
            )
        return (weight.float() * scales.float()).to(torch.bfloat16)


class Contents(NamedTuple):
    # By name: slices of safetensors, and the dense weights that are quantized.
    plain: dict[str, Any]
    dense: dict[str, Dequantized]
    # The prefixes of the layers whose experts are quantized.
    experts: list[str]


def contents_of(checkpoint: Checkpoint) -> Contents:
    check_not_smoothed("", checkpoint.files)
    layers = {name: re.fullmatch(r"(.*(?:^|\.)experts\.)(.*)", name) for name in checkpoint.files}
    weights = {
        name: found[1]
        for name, found in layers.items()
        if found and (WEIGHT.fullmatch(found[2]) or FUSED_WEIGHT.fullmatch(found[2]))
    }
    experts = {prefix for name, prefix in weights.items() if _SCALES.fullmatch(name)}
    contents = Contents({}, {}, sorted(experts))
    for name in checkpoint.files:
        stem, _, last = name.rpartition(".")
        if name in weights and not _SCALES.fullmatch(name) and _dtype(checkpoint, name) == _FP8:
            raise ValueError(f"{name} must be NVFP4, MXFP4 or not quantized, but is FP8")
        if weights.get(name) in experts:
            continue
        if last == "weight_packed" or (last == "weight" and _dtype(checkpoint, name) in ("U8", "I8", _FP8)):
            contents.dense[f"{stem}.weight"] = Dequantized(checkpoint, f"{stem}.")
        else:
            contents.plain[name] = checkpoint.slice(name)
    for name in list(contents.plain):
        found = layers[name]
        is_beside = f"{name.rpartition('.')[0]}.weight" in contents.dense or (found and found[1] in experts)
        if (is_beside and _SCALES.fullmatch(name)) or (experts and _UNUSED.fullmatch(name)):
            del contents.plain[name]
    return contents


def _dtype(checkpoint: Checkpoint, name: str) -> str | None:
    return checkpoint.slice(name).get_dtype() if name in checkpoint.files else None

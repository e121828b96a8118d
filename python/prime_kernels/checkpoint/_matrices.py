"""One quantized matrix that has a name of its own in a checkpoint: an expert's, or a dense layer's."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.checks import check_weight_shape, wrong_shape
from ..formats import scale_layout
from ..formats.nvfp4 import NVFP4, NVFP4Tensor
from . import _mxfp4
from ._files import Checkpoint
from ._names import Convention

SCALES = NVFP4.scale_dtype
BLOCK_BYTES = NVFP4.block[1] // 2


class Stack(NamedTuple):
    """A projection of some experts, in NVFP4 with scales that are not swizzled."""

    codes: Tensor  # [E, N, K/2]
    block_scales: Tensor  # [E, N, K/16], as bytes
    factors: Tensor  # [E, N]; they multiply

    def packed(self) -> NVFP4Tensor:
        codes, scales, factors = self
        is_even = bool((factors == factors[:, :1]).all())
        swizzled = scale_layout.swizzle(scales, codes.shape[1]).flatten(1).view(SCALES)
        return NVFP4Tensor(codes, swizzled, (factors[:, 0] if is_even else factors).contiguous())


def read_matrix(
    checkpoint: Checkpoint, stem: str, convention: Convention, shape: tuple[int, ...] | None = None
) -> Stack:
    """`stem` ends with a dot. `shape` is that of the codes, if it is known."""
    name = stem + convention.codes
    codes = checkpoint.read_bytes(name, (torch.uint8, torch.int8), *[shape] if shape else [])
    if codes.ndim != 2:
        raise wrong_shape(name, codes.shape, "have shape [N, K/2]")
    rows, row_bytes = codes.shape
    check_weight_shape(name, (1, rows, 2 * row_bytes), ("E", "N", "K"))
    name = stem + ("scale" if stem + "scale" in checkpoint.files else "weight_scale")
    if (
        stem + convention.global_scale not in checkpoint.files
        and checkpoint.read(name).dtype in _mxfp4.SCALES
    ):
        scales = checkpoint.read_bytes(name, _mxfp4.SCALES, (rows, row_bytes // _mxfp4.BLOCK_BYTES))
        scales, factors = _mxfp4.as_nvfp4(name, codes, scales)
    else:
        scales = checkpoint.read_bytes(name, (SCALES,), (rows, row_bytes // BLOCK_BYTES))
        factors = read_factors(checkpoint, stem + convention.global_scale, convention, (), (1,))
    return Stack(codes[None], scales[None], factors.expand(1, rows))


def read_factors(
    checkpoint: Checkpoint, name: str, convention: Convention, *shapes: tuple[int, ...]
) -> Tensor:
    stored = checkpoint.read_bytes(name, (torch.float32,), *shapes)
    factors = 1 / stored if convention.divides else stored
    if not factors.isfinite().all():
        raise ValueError(f"{name} must give finite weights, but holds {stored.tolist()}")
    return factors

"""The quantizers."""

import torch
from torch import Tensor

from .._library import autocast_input
from . import _ops
from ._arguments import check_activations, check_recipe, check_weight
from ._tensor import NVFP4Tensor


def quantize_activations(
    matrix: Tensor, offsets: Tensor, *, four_over_six: bool = False, arithmetic: str = "flashinfer"
) -> NVFP4Tensor:
    """Quantizes `matrix [M, K]` with a global scale for each row. `offsets [E]` holds each group's end."""
    matrix = autocast_input(matrix)
    check_activations(matrix, offsets, "offsets")
    check_recipe(four_over_six, arithmetic)
    codes, block_scales, global_scales = _ops.quantize_nvfp4_activations(
        matrix, offsets, four_over_six, arithmetic
    )
    return NVFP4Tensor(codes, block_scales, global_scales, offsets)


def quantize_weights(
    weight: Tensor, *, four_over_six: bool = False, arithmetic: str = "flashinfer"
) -> NVFP4Tensor:
    """Quantizes `weight [E, K, N]` along K, with a global scale for each expert."""
    weight = autocast_input(weight)
    check_weight(weight)
    check_recipe(four_over_six, arithmetic)
    codes, block_scales, global_scales = _ops.quantize_nvfp4_weights(weight.mT, four_over_six, arithmetic)
    return NVFP4Tensor(codes, block_scales, global_scales)

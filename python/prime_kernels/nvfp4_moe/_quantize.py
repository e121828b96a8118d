"""The quantizers."""

from torch import Tensor

from .._checks import check_choice, check_flag
from .._grouped import checked_activations, checked_weight
from . import _ops
from ._tensor import NVFP4Tensor

ARITHMETICS = ("flashinfer", "flashinfer-exact", "prime")


def check_recipe(four_over_six: bool, arithmetic: str) -> None:
    check_flag("four_over_six", four_over_six)
    check_choice("arithmetic", arithmetic, ARITHMETICS)


def quantize_activations(
    matrix: Tensor, offsets: Tensor, *, four_over_six: bool = False, arithmetic: str = "flashinfer"
) -> NVFP4Tensor:
    """Quantizes `matrix [M, K]` with a global scale for each row. `offsets [E]` holds each group's end."""
    matrix = checked_activations("matrix", matrix, "offsets", offsets)
    check_recipe(four_over_six, arithmetic)
    codes, block_scales, global_scales = _ops.quantize_nvfp4_activations(
        matrix, offsets, four_over_six, arithmetic
    )
    return NVFP4Tensor(codes, block_scales, global_scales, offsets)


def quantize_weights(
    weight: Tensor, *, four_over_six: bool = False, arithmetic: str = "flashinfer"
) -> NVFP4Tensor:
    """Quantizes `weight [E, K, N]` along K, with a global scale for each expert."""
    weight = checked_weight("weight", weight)
    check_recipe(four_over_six, arithmetic)
    codes, block_scales, global_scales = _ops.quantize_nvfp4_weights(weight.mT, four_over_six, arithmetic)
    return NVFP4Tensor(codes, block_scales, global_scales)

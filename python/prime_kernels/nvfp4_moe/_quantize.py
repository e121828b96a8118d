"""The quantizers."""

from torch import Tensor

from .._checks import checked_weight
from .._formats.nvfp4 import Nvfp4, NVFP4Tensor, check_options, quantize_nvfp4_activations
from .._grouped import checked_activations


def quantize_activations(
    matrix: Tensor, offsets: Tensor, *, four_over_six: bool = False, arithmetic: str = "flashinfer"
) -> NVFP4Tensor:
    """Quantizes `matrix [M, K]` with a global scale for each row. `offsets [E]` holds each group's end."""
    matrix = checked_activations("matrix", matrix, "offsets", offsets)
    check_options(four_over_six, arithmetic)
    codes, block_scales, global_scales = quantize_nvfp4_activations(
        matrix, offsets, four_over_six, arithmetic
    )
    return NVFP4Tensor(codes, block_scales, global_scales, offsets)


def quantize_weights(
    weight: Tensor, *, four_over_six: bool = False, arithmetic: str = "flashinfer"
) -> NVFP4Tensor:
    """Quantizes `weight [E, K, N]` along K, with a global scale for each expert."""
    weight = checked_weight("weight", weight)
    check_options(four_over_six, arithmetic)
    return Nvfp4(four_over_six, arithmetic).freeze(weight.mT, forward_only=True)

"""The quantizers."""

from torch import Tensor

from .._checks import checked_weight
from .._formats.nvfp4 import Nvfp4, NVFP4Tensor, quantize_nvfp4_activations
from .._formats.options import FourOverSix, checked_quantizer
from .._grouped import checked_activations


def quantize_activations(
    matrix: Tensor,
    offsets: Tensor,
    *,
    four_over_six: bool | FourOverSix = False,
    arithmetic: str = "flashinfer",
) -> NVFP4Tensor:
    """Quantizes `matrix [M, K]` with a global scale for each row. `offsets [E]` holds each group's end."""
    matrix = checked_activations("matrix", matrix, "offsets", offsets)
    four_over_six, arithmetic, bound, error = checked_quantizer(four_over_six, arithmetic).of_rows()
    codes, block_scales, global_scales = quantize_nvfp4_activations(
        matrix, offsets, four_over_six, arithmetic, False, bound, error
    )
    return NVFP4Tensor(codes, block_scales, global_scales, offsets)


def quantize_weights(
    weight: Tensor,
    *,
    four_over_six: bool | FourOverSix = False,
    arithmetic: str = "flashinfer",
    scale_search: bool = False,
) -> NVFP4Tensor:
    """Quantizes `weight [E, K, N]` along K, with a global scale for each expert."""
    weight = checked_weight("weight", weight)
    options = checked_quantizer(four_over_six, arithmetic, scale_search)
    return Nvfp4(options).freeze(weight.mT, forward_only=True)

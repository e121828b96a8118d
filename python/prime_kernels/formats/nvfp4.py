"""The NVFP4 format and its ops.

NVFP4 has E2M1 codes, an E4M3 scale for each block of 16 values, and an FP32 global scale for each row of
activations or each expert of a weight. docs/api.md describes the ops.
"""

import torch
from torch import Tensor

from .._runtime.checks import check_rank
from .._runtime.library import native_op
from ..recipe import FourOverSix, Recipe
from .base import ActivationFormat, QuantizedTensor, one_group
from .bf16 import BF16, bf16
from .scale_layout import TILE_ROWS, round_up


class Nvfp4(ActivationFormat):
    name = "nvfp4"
    element = torch.float4_e2m1fn_x2
    packing = 2
    # Codes are stored as bytes. With deterministic algorithms on, torch can neither load nor compile an FP4
    # tensor.
    codes_dtype = torch.uint8
    block = (1, 16)
    scale_dtype = torch.float8_e4m3fn
    scale_layout = "swizzled"
    part_names = ("codes", "block_scales", "global_scales")

    def quantize_weight(self, weight: QuantizedTensor, recipe: Recipe, both: bool = False) -> QuantizedTensor:
        four_over_six, arithmetic, *settings = op_options(recipe)
        search = recipe.scale_search, recipe.expands_weights
        parts = quantize_nvfp4_weights(weight.codes, four_over_six, arithmetic, weight.up, *settings, *search)
        return QuantizedTensor(self, *parts)

    def freeze(
        self, weight: Tensor, recipe: Recipe, forward_only: bool, amax: Tensor | None = None
    ) -> "NVFP4Tensor":
        if amax is None:
            return self.view(self.quantize_weight(bf16(weight), recipe))
        # The quantizer takes no amax, but finds each expert's from the values. So append a tile of extra
        # rows, one of which holds `amax`, and cut that tile off the result.
        experts, rows, width = weight.shape
        padded = weight.new_zeros(experts, round_up(rows, TILE_ROWS) + TILE_ROWS, width)
        padded[:, :rows], padded[:, -1] = weight, amax[:, None]
        codes, scales, global_scales = self.freeze(padded, recipe, forward_only).parts
        kept_scales = self.weight_shapes(experts, rows, width)[1][1]
        return NVFP4Tensor(codes[:, :rows].contiguous(), scales[:, :kept_scales].contiguous(), global_scales)

    def dequantize_weight(self, weight: QuantizedTensor) -> Tensor:
        return dequantize_nvfp4_weights(*weight.parts)

    def view(self, weight: QuantizedTensor) -> "NVFP4Tensor":
        return NVFP4Tensor(*weight.parts)

    def multiply(
        self, rows: QuantizedTensor, weight: QuantizedTensor, offsets: Tensor, exact: bool
    ) -> Tensor | None:
        codes, scales, global_scales = weight.codes.mT, weight.block_scales, weight.global_scales
        if rows.format.name == BF16.name:
            return grouped_nvfp4_weight_only_gemm(rows.codes, codes, scales, offsets, global_scales)
        if rows.format.name != self.name:
            return None
        return grouped_nvfp4_gemm(
            rows.codes, codes, rows.block_scales, scales, offsets, rows.global_scales, global_scales
        )

    def quantize_rows(self, matrix: Tensor, recipe: Recipe, offsets: Tensor | None = None) -> QuantizedTensor:
        offsets = one_group(matrix) if offsets is None else offsets
        four_over_six, arithmetic, *settings = op_options(recipe)
        return QuantizedTensor(
            self, *quantize_nvfp4_activations(matrix, offsets, four_over_six, arithmetic, True, *settings)
        )

    def dequantize_rows(self, rows: QuantizedTensor, offsets: Tensor | None) -> Tensor:
        return dequantize_nvfp4_activations(
            *rows.parts, one_group(rows.codes) if offsets is None else offsets
        )


NVFP4 = Nvfp4()
"""The `Format` of NVFP4: E2M1 codes, an E4M3 scale for each block of 16 values, and FP32 global scales."""


class NVFP4Tensor(QuantizedTensor):
    """Activations or weights in NVFP4, as the quantizers of `nvfp4_moe` return them.

    Args:
        data: the E2M1 codes, two to a byte, as `torch.float4_e2m1fn_x2` or uint8. The shape is `[M, K/2]` for
            activations and `[E, N, K/2]` for weights. The attribute `data` is always `float4_e2m1fn_x2`.
        block_scales: the E4M3 scales, one for each 16 codes, in the swizzled layout of
            docs/numerics.md#the-scale-layout.
        global_scales: FP32 factors that multiply the values. The shape is `[M]` for activations, and `[E]` or
            `[E, N]` for weights.
        offsets: for activations, `[E]` in int32, the end of each expert's group of rows. Weights have None.

    Example:
        >>> weight = nvfp4_moe.quantize_weights(torch.ones(2, 64, 8, dtype=torch.bfloat16))
        >>> nvfp4_moe.NVFP4Tensor(weight.data, weight.block_scales, weight.global_scales).dequantize().shape
        torch.Size([2, 64, 8])
    """

    # Saved files record the class's module. Naming the public one keeps them loadable if this file moves.
    __module__ = "prime_kernels.nvfp4_moe"
    format = NVFP4

    def __init__(
        self, data: Tensor, block_scales: Tensor, global_scales: Tensor, offsets: Tensor | None = None
    ) -> None:
        self.codes = data.view(NVFP4.codes_dtype) if data.dtype == NVFP4.element else data
        self.block_scales, self.global_scales, self.offsets = block_scales, global_scales, offsets


torch.serialization.add_safe_globals([NVFP4Tensor])


def op_options(recipe: Recipe) -> tuple[bool, str, int, str]:
    """Returns `four_over_six`, `arithmetic`, `bound` and `error`, as the public ops take them."""
    if isinstance(settings := recipe.four_over_six, FourOverSix):
        return True, recipe.arithmetic, settings.bound, settings.error
    return settings, recipe.arithmetic, 448, "mae"


def _dequantized(packed: Tensor) -> Tensor:
    return packed.new_empty(*packed.shape[:-1], packed.shape[-1] * 2, dtype=torch.bfloat16)


@native_op(takes_bf16=True)
def quantize_nvfp4_activations(
    matrix: Tensor,
    offsets: Tensor,
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    inf_is_nan: bool = False,
    bound: int = 448,
    error: str = "mae",
) -> tuple[Tensor, Tensor, Tensor]:
    check_rank("matrix", matrix, ("M", "K"))
    shapes = NVFP4.rows_shapes(matrix.shape[0], matrix.shape[1], offsets.numel())
    return tuple(NVFP4.empty(matrix, shapes))  # type: ignore[return-value]


@native_op(takes_bf16=True)
def quantize_nvfp4_weights(
    weight_rows: Tensor,
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    up_rows: Tensor | None = None,
    bound: int = 448,
    error: str = "mae",
    scale_search: bool = False,
    for_fp8: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    check_rank("weight_rows", weight_rows, ("E", "N", "K"))
    return tuple(NVFP4.empty(weight_rows, NVFP4.weight_shapes(*bf16(weight_rows, up_rows).shape)))  # type: ignore[return-value]


@native_op()
def dequantize_nvfp4_activations(
    packed: Tensor, block_scales: Tensor, global_scales: Tensor, offsets: Tensor
) -> Tensor:
    check_rank("packed", packed, ("M", "K/2"))
    return _dequantized(packed)


@native_op()
def dequantize_nvfp4_weights(packed: Tensor, block_scales: Tensor, global_scales: Tensor) -> Tensor:
    check_rank("packed", packed, ("E", "N", "K/2"))
    return _dequantized(packed)


@native_op()
def grouped_nvfp4_gemm(
    activations: Tensor,
    weight: Tensor,
    activation_block_scales: Tensor,
    weight_block_scales: Tensor,
    offsets: Tensor,
    activation_token_scales: Tensor,
    weight_expert_scales: Tensor,
) -> Tensor:
    check_rank("activations", activations, ("M", "K/2"))
    check_rank("weight", weight, ("E", "K/2", "N"))
    return activations.new_empty(activations.shape[0], weight.shape[2], dtype=torch.bfloat16)


@native_op(takes_bf16=True, quantized=False)
def grouped_nvfp4_weight_only_gemm(
    matrix: Tensor, weight: Tensor, weight_block_scales: Tensor, offsets: Tensor, weight_expert_scales: Tensor
) -> Tensor:
    check_rank("matrix", matrix, ("M", "K"))
    check_rank("weight", weight, ("E", "K/2", "N"))
    return matrix.new_empty(matrix.shape[0], weight.shape[2])


@native_op(takes_bf16=True, quantized=False)
def grouped_nvfp4_input_gradient(
    gradient: Tensor,
    weight: Tensor,
    weight_block_scales: Tensor,
    offsets: Tensor,
    weight_expert_scales: Tensor,
) -> Tensor:
    check_rank("gradient", gradient, ("M", "N"))
    check_rank("weight", weight, ("E", "N", "K/2"))
    return gradient.new_empty(gradient.shape[0], weight.shape[2] * 2)

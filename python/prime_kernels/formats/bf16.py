"""BF16 as a format whose quantizers change nothing, so that layers can treat every recipe alike."""

import torch
from torch import Tensor

from .._runtime.checks import check_rank, checked_weight
from .._runtime.library import native_op
from ..recipe import Recipe
from .base import GradientFormat, QuantizedTensor


class Bf16(GradientFormat):
    name = "bf16"
    element = codes_dtype = torch.bfloat16
    part_names = ("weight",)
    stores_transposed = False

    def quantize_weight(self, weight: QuantizedTensor, recipe: Recipe, both: bool = False) -> QuantizedTensor:
        return weight

    def freeze(
        self, weight: Tensor, recipe: Recipe, forward_only: bool, amax: Tensor | None = None
    ) -> Tensor:
        # Without a copy, the frozen weights would change whenever the original is trained.
        return weight.clone(memory_format=torch.contiguous_format).mT

    def dequantize_weight(self, weight: QuantizedTensor) -> Tensor:
        return weight.codes.clone() if weight.up is None else torch.cat([weight.codes, weight.up], 1)

    def view(self, weight: QuantizedTensor) -> Tensor:
        return weight.codes.mT

    def check_weight(self, name: str, weight: QuantizedTensor) -> tuple[int, ...]:
        return tuple(checked_weight(name, weight.codes, ("E", "N", "K")).shape)

    def quantize_rows(self, matrix: Tensor, recipe: Recipe, offsets: Tensor | None = None) -> QuantizedTensor:
        return bf16(matrix)

    def dequantize_rows(self, rows: QuantizedTensor, offsets: Tensor | None) -> Tensor:
        return rows.codes

    def quantize_columns(
        self, matrix: Tensor, recipe: Recipe, offsets: Tensor, tokens: Tensor | None = None
    ) -> QuantizedTensor:
        return bf16(matrix)

    def requantize_rows(
        self, rows: QuantizedTensor, recipe: Recipe, offsets: Tensor, tokens: Tensor | None
    ) -> QuantizedTensor:
        return rows if rows.format is self else super().requantize_rows(rows, recipe, offsets, tokens)

    def requantize_weight(self, weight: QuantizedTensor, recipe: Recipe) -> QuantizedTensor:
        # The GEMM dequantizes the weights itself, in registers where it can.
        return weight.format.to_standard(weight)

    def weight_gradient(
        self, gradient: QuantizedTensor, x: QuantizedTensor, offsets: Tensor, exact: bool
    ) -> Tensor:
        return grouped_bf16_weight_gradient(gradient.codes, x.codes, offsets)


BF16 = Bf16()
"""The `Format` of unquantized BF16 values. It has no scales."""


def bf16(values: Tensor, up: Tensor | None = None) -> QuantizedTensor:
    """Wraps BF16 values as a `QuantizedTensor`, without a copy."""
    # Passing `up` as a keyword would add 50% to this function's time, and a layer calls it a dozen times.
    tensor = QuantizedTensor(BF16, values)
    tensor.up = up
    return tensor


@native_op(takes_bf16=True, quantized=False)
def grouped_bf16_gemm(matrix: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    check_rank("matrix", matrix, ("M", "K"))
    check_rank("weight", weight, ("E", "K", "N"))
    return matrix.new_empty(matrix.shape[0], weight.shape[2])


@native_op(takes_bf16=True, quantized=False)
def grouped_bf16_weight_gradient(gradient: Tensor, matrix: Tensor, offsets: Tensor) -> Tensor:
    check_rank("gradient", gradient, ("M", "N"))
    check_rank("matrix", matrix, ("M", "K"))
    return gradient.new_empty(offsets.numel(), gradient.shape[1], matrix.shape[1])

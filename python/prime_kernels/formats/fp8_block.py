"""The block FP8 format and its ops: E4M3 codes, with an FP32 scale for each 128 values of a row."""

import torch
from torch import Tensor

from .._runtime.checks import check_rank
from .._runtime.library import native_op
from ..recipe import Recipe
from . import scale_layout
from .base import ActivationFormat, QuantizedTensor, one_group
from .bf16 import bf16


class Fp8Block(ActivationFormat):
    """The quantizer gives each 128 x 128 square of a weight one scale, and each row stores a copy of it.

    The copies take as much memory as MXFP8's scales do. In return, any rows can be cut out or joined with no
    value changed, and weights with a scale for each channel fit this format too.
    """

    name = "fp8_block"
    element = codes_dtype = torch.float8_e4m3fn
    block = (1, 128)
    scale_dtype = torch.float32
    scale_layout = "swizzled"

    def quantize_weight(self, weight: QuantizedTensor, recipe: Recipe, both: bool = False) -> QuantizedTensor:
        codes, scales, *along_n = _quantize_fp8_block_weights(weight.codes, both, weight.up)
        return QuantizedTensor(
            self, codes, scales, transposed=QuantizedTensor(self, *along_n) if both else None
        )

    def freeze(
        self, weight: Tensor, recipe: Recipe, forward_only: bool, amax: Tensor | None = None
    ) -> QuantizedTensor:
        # No form along N is kept. A backward pass makes it by transposing this form, which changes no value.
        return self.quantize_weight(bf16(weight), recipe)

    def dequantize_weight(self, weight: QuantizedTensor) -> Tensor:
        return _dequantize_fp8_block_weights(*weight.parts)

    def requantize_weight(self, weight: QuantizedTensor, recipe: Recipe) -> QuantizedTensor:
        if weight.format.name != self.name:
            weight = self.quantize_weight(weight, recipe)
        return QuantizedTensor(self, *_transpose_fp8_block_weights(*weight.parts))

    def quantize_rows(self, matrix: Tensor, recipe: Recipe, offsets: Tensor | None = None) -> QuantizedTensor:
        offsets = one_group(matrix) if offsets is None else offsets
        return QuantizedTensor(self, *_quantize_fp8_block_activations(matrix, offsets))

    def dequantize_rows(self, rows: QuantizedTensor, offsets: Tensor | None) -> Tensor:
        """Handles only rows that were quantized as one group. A grouped GEMM saves the original instead."""
        (count, width), (padded_rows, blocks) = rows.shape, rows.block_scales.shape
        scales = scale_layout.unswizzle(rows.block_scales, padded_rows, blocks)[0, :count].view(torch.float32)
        return (rows.codes.float() * scales.repeat_interleave(self.block[1], 1)[:, :width]).bfloat16()


FP8_BLOCK = Fp8Block()
"""The `Format` of block FP8: E4M3 codes, with an FP32 scale for each 128 values of a row."""


def _transposed(like: Tensor, experts: int, rows: int, width: int) -> list[Tensor]:
    """Allocates the form along N of weights `[experts, rows, width]`."""
    return FP8_BLOCK.empty(like, FP8_BLOCK.weight_shapes(experts, width, rows))


@native_op()
def _quantize_fp8_block_activations(matrix: Tensor, offsets: Tensor) -> list[Tensor]:
    check_rank("matrix", matrix, ("M", "K"))
    return FP8_BLOCK.empty(matrix, FP8_BLOCK.rows_shapes(matrix.shape[0], matrix.shape[1], offsets.numel()))


@native_op()
def _quantize_fp8_block_weights(
    weight_rows: Tensor, with_transposed: bool = False, up_rows: Tensor | None = None
) -> list[Tensor]:
    shape = bf16(weight_rows, up_rows).shape
    along_k = FP8_BLOCK.empty(weight_rows, FP8_BLOCK.weight_shapes(*shape))
    return along_k + _transposed(weight_rows, *shape) if with_transposed else along_k


@native_op()
def _transpose_fp8_block_weights(data: Tensor, block_scales: Tensor) -> list[Tensor]:
    return _transposed(data, *data.shape)


@native_op()
def _dequantize_fp8_block_weights(data: Tensor, block_scales: Tensor) -> Tensor:
    return data.new_empty(data.shape, dtype=torch.bfloat16)

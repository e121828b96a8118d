"""BF16 operands, which nothing has to quantize."""

import torch
from torch import Tensor

from .._checks import check_rank, checked_weight
from .._library import native_op
from .base import GradientFormat, Operand


class Bf16(GradientFormat):
    name = "bf16"
    packed_class = Tensor
    buffers = ("weight",)
    codes_dtype = torch.bfloat16

    def quantize_weight(self, weight: Tensor, up: Tensor | None = None) -> Operand:
        return Operand(self.name, weight, up=up)

    def pack(self, rows: Operand, columns: Operand | None = None) -> Tensor:
        return rows.data.mT

    def unpack(self, packed: Tensor) -> tuple[Operand, None]:
        return Operand(self.name, packed.mT), None

    def freeze(self, weight: Tensor, forward_only: bool) -> Tensor:
        # A copy, or it would follow the training.
        return weight.clone(memory_format=torch.contiguous_format).mT

    def check_weight(self, name: str, rows: Operand, columns: Operand | None) -> tuple[int, int, int]:
        experts, n, k = checked_weight(name, rows.data, ("E", "N", "K")).shape
        return experts, n, k

    def quantize_rows(self, matrix: Tensor, offsets: Tensor | None = None) -> Operand:
        return Operand(self.name, matrix)

    def dequantize_rows(self, rows: Operand, offsets: Tensor | None) -> Tensor:
        return rows.data

    def quantize_columns(self, matrix: Tensor, offsets: Tensor, tokens: Tensor | None = None) -> Operand:
        return Operand(self.name, matrix, tokens=tokens)

    def quantize_both(self, matrix: Tensor, offsets: Tensor | None) -> tuple[Operand, Operand]:
        return Operand(self.name, matrix), Operand(self.name, matrix)

    def requantize_weight(self, weight: Operand) -> Operand:
        # The GEMM dequantizes it: in registers, where it can.
        return weight

    def plain_weight_gradient(self, gradient: Operand, x: Operand, offsets: Tensor) -> Tensor:
        return grouped_bf16_weight_gradient(gradient.data, x.data, offsets)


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

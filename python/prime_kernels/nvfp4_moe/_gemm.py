"""The differentiable grouped GEMM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._bf16_ops import grouped_bf16_gemm, grouped_bf16_weight_gradient
from .._checks import check_choice, check_flag
from .._grouped import GemmSignature, needs_gradient
from ..mxfp8_moe._products import Products
from . import _ops
from ._quantize import check_recipe
from ._tensor import NVFP4Tensor, check_quantized_weight

BACKWARDS = ("dequant_bf16", "bf16", "dequant_mxfp8", "mxfp8")
_SIGNATURE: GemmSignature[NVFP4Tensor] = GemmSignature("matrix", "weight", "offs", check_quantized_weight)

Packed = tuple[Tensor, ...]


def grouped_gemm(
    matrix: Tensor,
    weight: Tensor | NVFP4Tensor,
    offs: Tensor,
    *,
    backward: str = "dequant_bf16",
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    weight_quantized: NVFP4Tensor | None = None,
    weight_only: bool = False,
) -> Tensor:
    """`matrix [M, K]` times `weight [E, K, N]` in NVFP4. Expert `e` owns rows `offs[e - 1] .. offs[e]`.

    Args:
        weight: BF16, or a result of `quantize_weights` for frozen weights.
        backward: what the gradients multiply by. "dequant_bf16" takes the forward's quantized operands and
            saves only those; "bf16" takes the originals. "dequant_mxfp8" and "mxfp8" take the same two
            through the MXFP8 GEMMs.
        four_over_six: let each block pick the better of two scales.
        arithmetic: whose quantized bytes to reproduce: "flashinfer", "flashinfer-exact" or "prime".
        weight_quantized: `quantize_weights(weight)`, if it is already at hand.
        weight_only: leave `matrix` in BF16.
    """
    matrix, original, quantized = _SIGNATURE.checked(matrix, weight, weight_quantized, offs)
    check_recipe(four_over_six, arithmetic)
    check_choice("backward", backward, BACKWARDS)
    check_flag("weight_only", weight_only)

    packed_matrix = (
        () if weight_only else _ops.quantize_nvfp4_activations(matrix, offs, four_over_six, arithmetic, True)
    )
    if quantized is not None:
        packed_weight = quantized.codes, quantized.block_scales, quantized.global_scales
    elif original is not None:
        packed_weight = _ops.quantize_nvfp4_weights(original.mT, four_over_six, arithmetic)
    if needs_gradient(matrix) or needs_gradient(original):
        return _GroupedGemm.apply(matrix, original, offs, packed_matrix, packed_weight, backward)
    return _multiply(packed_matrix if packed_matrix else (matrix,), packed_weight, offs)


def _multiply(matrix: Packed, weight: Packed, offs: Tensor) -> Tensor:
    if len(matrix) == 1:
        return _ops.grouped_nvfp4_weight_only_gemm(matrix[0], weight[0].mT, weight[1], offs, weight[2])
    return _ops.grouped_nvfp4_gemm(matrix[0], weight[0].mT, matrix[1], weight[1], offs, matrix[2], weight[2])


def input_gradient(gradient: Tensor, weight_rows: Sequence[Tensor], offs: Tensor) -> Tensor:
    """Through weights `[E, N, K]`, in BF16 or NVFP4."""
    if len(weight_rows) == 1:
        return grouped_bf16_gemm(gradient, weight_rows[0], offs)
    return _ops.grouped_nvfp4_input_gradient(gradient, *weight_rows[:2], offs, weight_rows[2])


class _GroupedGemm(torch.autograd.Function):
    """The product of the packed operands, with gradients that pass straight through the quantizers."""

    @staticmethod
    def forward(
        ctx: Any,
        matrix: Tensor,
        weight: Tensor | None,
        offs: Tensor,
        packed_matrix: Packed,
        packed_weight: Packed,
        backward: str,
    ) -> Tensor:
        save_originals, ctx.in_mxfp8 = not backward.startswith("dequant"), backward.endswith("mxfp8")
        # Each operand is needed only for the other's gradient.
        saved_matrix: tuple[Tensor, ...] = ()
        saved_weight: tuple[Tensor, ...] = ()
        if ctx.needs_input_grad[1]:
            saved_matrix = (matrix,) if save_originals or not packed_matrix else packed_matrix
        if ctx.needs_input_grad[0]:
            saved_weight = (weight.mT,) if save_originals and weight is not None else packed_weight
        ctx.matrix_parts = len(saved_matrix)
        ctx.save_for_backward(offs, *saved_matrix, *saved_weight)
        return _multiply(packed_matrix if packed_matrix else (matrix,), packed_weight, offs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        offs, *saved = ctx.saved_tensors
        matrix, weight = saved[: ctx.matrix_parts], saved[ctx.matrix_parts :]
        gradient = gradient.contiguous()

        # Each dequantized operand is freed before the next is made.
        def weight_rows() -> Tensor:
            return weight[0] if len(weight) == 1 else _ops.dequantize_nvfp4_weights(*weight)

        def matrix_rows() -> Tensor:
            return matrix[0] if len(matrix) == 1 else _ops.dequantize_nvfp4_activations(*matrix, offs)

        if ctx.in_mxfp8:
            products = Products(offs)
            of_matrix, of_weight = products.gradients(
                gradient,
                products.quantize_activations(matrix_rows(), rows=False, columns=True)[1] if matrix else (),
                products.quantize_weights(weight_rows(), "columns") if weight else (),
            )
        else:
            of_matrix = input_gradient(gradient, weight, offs) if weight else None
            of_weight = grouped_bf16_weight_gradient(gradient, matrix_rows(), offs).mT if matrix else None
        return of_matrix, of_weight, *[None] * 4

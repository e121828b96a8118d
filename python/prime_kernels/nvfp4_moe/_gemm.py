"""The differentiable grouped GEMM."""

from typing import Any

import torch
from torch import Tensor

from .._bf16_ops import grouped_bf16_gemm, grouped_bf16_weight_gradient
from .._checks import check_beside, check_choice, wrong_shape
from .._library import autocast_input
from . import _ops
from ._arguments import (
    check_activations,
    check_quantized_weight,
    check_recipe,
    check_weight,
    check_weight_fits,
)
from ._tensor import NVFP4Tensor

BACKWARDS = ("dequant_bf16", "bf16")

Packed = tuple[Tensor, Tensor, Tensor]


def grouped_gemm(
    matrix: Tensor,
    weight: Tensor | NVFP4Tensor,
    offs: Tensor,
    *,
    backward: str = "dequant_bf16",
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    weight_quantized: NVFP4Tensor | None = None,
) -> Tensor:
    """`matrix [M, K]` times `weight [E, K, N]` in NVFP4. Expert `e` owns rows `offs[e - 1] .. offs[e]`.

    Args:
        weight: BF16, or a result of `quantize_weights` for frozen weights.
        backward: what the gradients multiply by. "dequant_bf16" takes the forward's quantized operands and
            saves only those; "bf16" takes the originals.
        four_over_six: let each block pick the better of two scales.
        arithmetic: whose quantized bytes to reproduce: "flashinfer", "flashinfer-exact" or "prime".
        weight_quantized: `quantize_weights(weight)`, if it is already at hand.
    """
    matrix = autocast_input(matrix)
    check_activations(matrix, offs, "offs")
    check_recipe(four_over_six, arithmetic)
    check_choice("backward", backward, BACKWARDS)
    original, quantized = _checked_weight(weight, weight_quantized, matrix, offs)

    packed_matrix = _ops.quantize_nvfp4_activations(matrix, offs, four_over_six, arithmetic, True)
    if quantized is not None:
        packed_weight = quantized.codes, quantized.block_scales, quantized.global_scales
    elif original is not None:
        packed_weight = _ops.quantize_nvfp4_weights(original.mT, four_over_six, arithmetic)
    if torch.is_grad_enabled() and (
        matrix.requires_grad or (original is not None and original.requires_grad)
    ):
        return _GroupedGemm.apply(matrix, original, offs, packed_matrix, packed_weight, backward == "bf16")
    return _multiply(packed_matrix, packed_weight, offs)


def _checked_weight(
    weight: Tensor | NVFP4Tensor, quantized: NVFP4Tensor | None, matrix: Tensor, offs: Tensor
) -> tuple[Tensor | None, NVFP4Tensor | None]:
    """The weight's BF16 form and its quantized one, whichever were given."""
    if isinstance(weight, NVFP4Tensor):
        if quantized is not None:
            raise ValueError("weight_quantized must be None when weight is already quantized, but got both")
        check_weight_fits("weight", check_quantized_weight("weight", weight), matrix, offs)
        check_beside("weight", weight.codes, "matrix", matrix)
        return None, weight
    weight = autocast_input(weight)
    check_weight(weight)
    check_weight_fits("weight", weight.shape, matrix, offs)
    check_beside("weight", weight, "matrix", matrix)
    if quantized is not None:
        shape = check_quantized_weight("weight_quantized", quantized)
        if weight.shape != shape:
            raise wrong_shape("weight_quantized", shape, f"have the shape of weight, {list(weight.shape)}")
        check_beside("weight_quantized", quantized.codes, "matrix", matrix)
    return weight, quantized


def _multiply(matrix: Packed, weight: Packed, offs: Tensor) -> Tensor:
    return _ops.grouped_nvfp4_gemm(matrix[0], weight[0].mT, matrix[1], weight[1], offs, matrix[2], weight[2])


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
        save_originals: bool,
    ) -> Tensor:
        # Each operand is needed only for the other's gradient.
        saved_matrix: tuple[Tensor, ...] = ()
        saved_weight: tuple[Tensor, ...] = ()
        if ctx.needs_input_grad[1]:
            saved_matrix = (matrix,) if save_originals else packed_matrix
        if ctx.needs_input_grad[0]:
            saved_weight = (weight,) if save_originals and weight is not None else packed_weight
        ctx.matrix_parts = len(saved_matrix)
        ctx.save_for_backward(offs, *saved_matrix, *saved_weight)
        return _multiply(packed_matrix, packed_weight, offs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        offs, *saved = ctx.saved_tensors
        matrix, weight = saved[: ctx.matrix_parts], saved[ctx.matrix_parts :]
        gradient = gradient.contiguous()
        matrix_gradient = weight_gradient = None
        # Each dequantized operand is freed before the next is made.
        if weight:
            matrix_gradient = grouped_bf16_gemm(
                gradient, weight[0].mT if len(weight) == 1 else _ops.dequantize_nvfp4_weights(*weight), offs
            )
        if matrix:
            weight_gradient = grouped_bf16_weight_gradient(
                gradient,
                matrix[0] if len(matrix) == 1 else _ops.dequantize_nvfp4_activations(*matrix, offs),
                offs,
            ).mT
        return matrix_gradient, weight_gradient, None, None, None, None

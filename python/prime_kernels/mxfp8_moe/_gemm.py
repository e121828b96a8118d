"""The differentiable grouped GEMM."""

from typing import Any

import torch
from torch import Tensor

from .._bf16_ops import grouped_bf16_weight_gradient
from .._checks import check_flag
from .._grouped import GemmSignature, needs_gradient
from . import _ops
from ._products import Packed, Products
from ._tensor import MXFP8Tensor, check_quantized_weight

_SIGNATURE: GemmSignature[MXFP8Tensor] = GemmSignature(
    "input_act", "weight_t", "offsets", check_quantized_weight
)


def grouped_gemm(
    input_act: Tensor,
    weight_t: Tensor | MXFP8Tensor,
    offsets: Tensor,
    *,
    high_precision_wgrad: bool = False,
    exact: bool = False,
    weight_quantized: MXFP8Tensor | None = None,
) -> Tensor:
    """`input_act [M, K]` times `weight_t [E, K, N]` in MXFP8. `offsets [E]` holds each group's end.

    Args:
        weight_t: BF16, or a result of `quantize_weights` for frozen weights.
        high_precision_wgrad: compute the weight gradient in BF16.
        exact: on Hopper, take the BF16 tensor cores, which are slower and lose nothing.
        weight_quantized: `quantize_weights(weight_t)`, if it is already at hand.
    """
    matrix, original, quantized = _SIGNATURE.checked(input_act, weight_t, weight_quantized, offsets)
    check_flag("high_precision_wgrad", high_precision_wgrad)
    check_flag("exact", exact)
    products = Products(offsets, exact)

    trains_weight = needs_gradient(original)
    wants_columns = trains_weight and not high_precision_wgrad
    matrix_rows, matrix_columns = products.quantize_activations(matrix, rows=True, columns=wants_columns)
    weight_columns: Packed = ()
    if quantized is not None:
        weight_rows: Packed = quantized.codes, quantized.block_scales
        if quantized.transposed is not None:
            weight_columns = quantized.transposed.codes, quantized.transposed.block_scales
    elif original is not None:
        # The other form waits for the backward pass: the original costs no memory to keep.
        weight_rows = products.quantize_weights(original.mT, "rows")
    if trains_weight or needs_gradient(matrix):
        return _GroupedGemm.apply(
            matrix, original, offsets, exact, matrix_rows, matrix_columns, weight_rows, weight_columns
        )
    return products.multiply(matrix_rows, weight_rows)


class _GroupedGemm(torch.autograd.Function):
    """The product of the packed operands, with gradients that pass straight through the quantizers."""

    @staticmethod
    def forward(
        ctx: Any,
        matrix: Tensor,
        weight: Tensor | None,
        offsets: Tensor,
        exact: bool,
        matrix_rows: Packed,
        matrix_columns: Packed,
        weight_rows: Packed,
        weight_columns: Packed,
    ) -> Tensor:
        # Each operand is needed only for the other's gradient: along columns if that is at hand.
        saved_matrix: Packed = ()
        saved_weight: Packed = ()
        if ctx.needs_input_grad[1]:
            saved_matrix = matrix_columns if matrix_columns else (matrix,)
        if ctx.needs_input_grad[0]:
            saved_weight = weight_columns if weight_columns else weight_rows if weight is None else (weight,)
        ctx.exact = exact
        ctx.matrix_parts = len(saved_matrix)
        ctx.has_weight_columns = len(weight_columns) > 0
        ctx.save_for_backward(offsets, *saved_matrix, *saved_weight)
        return Products(offsets, exact).multiply(matrix_rows, weight_rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        offsets, *saved = ctx.saved_tensors
        matrix: Packed = saved[: ctx.matrix_parts]
        weight: Packed = saved[ctx.matrix_parts :]
        products, gradient = Products(offsets, ctx.exact), gradient.contiguous()
        if weight and not ctx.has_weight_columns:
            weight = products.quantize_weights(
                weight[0].mT if len(weight) == 1 else _ops.dequantize_mxfp8_weights(*weight), "columns"
            )
        high_precision = len(matrix) == 1
        of_matrix, of_weight = products.gradients(gradient, () if high_precision else matrix, weight)
        if high_precision:
            of_weight = grouped_bf16_weight_gradient(gradient, matrix[0], offsets).mT
        return of_matrix, of_weight, *[None] * 6

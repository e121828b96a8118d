"""The MXFP8 ops: their schemas, and the outputs that they have under tracing."""

import torch
from torch import Tensor

from .. import _scale_layout
from .._checks import check_choice, check_rank
from .._library import native_op
from .._scale_layout import round_up

BLOCK = 32
CODES = torch.float8_e4m3fn
SCALES = torch.float8_e8m0fnu

Shapes = tuple[tuple[int, ...], tuple[int, ...]]


def weight_shapes(experts: int, rows: int, width: int) -> Shapes:
    """Of the codes and of the scales."""
    width = round_up(width, BLOCK)
    return (experts, rows, width), _scale_layout.weight_shape(experts, rows, width // BLOCK)


def matrix_shapes(rows: int, scale_rows: int, width: int) -> Shapes:
    width = round_up(width, BLOCK)
    return (rows, width), _scale_layout.matrix_shape(scale_rows, width // BLOCK)


def empty_quantized(like: Tensor, shapes: Shapes) -> list[Tensor]:
    return [like.new_empty(shapes[0], dtype=CODES), like.new_empty(shapes[1], dtype=SCALES)]


def _quantized(values: Tensor, along: str, of_rows: Shapes, of_columns: Shapes) -> list[Tensor]:
    forms = {"rows": [of_rows], "columns": [of_columns], "both": [of_rows, of_columns]}
    check_choice("along", along, forms)
    return [part for form in forms[along] for part in empty_quantized(values, form)]


@native_op(takes_bf16=True)
def quantize_mxfp8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    check_rank("x", x, ("M", "K"))
    return x.new_empty(x.shape, dtype=CODES), x.new_empty(x.shape[0], x.shape[1] // BLOCK, dtype=SCALES)


@native_op()
def dequantize_mxfp8_rows(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)


@native_op(takes_bf16=True)
def quantize_mxfp8_activations(
    matrix: Tensor, offsets: Tensor, along: str = "rows", rebase: str = "never", inf_is_nan: bool = False
) -> list[Tensor]:
    check_rank("matrix", matrix, ("M", "K"))
    rows, width = matrix.shape
    padded = _scale_layout.grouped_rows(rows, offsets.numel())
    return _quantized(matrix, along, matrix_shapes(rows, padded, width), matrix_shapes(width, width, padded))


@native_op(takes_bf16=True)
def quantize_mxfp8_weights(
    weight_rows: Tensor, along: str = "rows", rebase: str = "never", inf_is_nan: bool = False
) -> list[Tensor]:
    check_rank("weight_rows", weight_rows, ("E", "N", "K"))
    experts, rows, width = weight_rows.shape
    return _quantized(
        weight_rows, along, weight_shapes(experts, rows, width), weight_shapes(experts, width, rows)
    )


@native_op()
def dequantize_mxfp8_weights(data: Tensor, block_scales: Tensor) -> Tensor:
    return data.new_empty(data.shape, dtype=torch.bfloat16)


@native_op()
def grouped_mxfp8_gemm(
    activations: Tensor,
    weight: Tensor,
    activation_block_scales: Tensor,
    weight_block_scales: Tensor,
    offsets: Tensor,
    exact: bool = False,
) -> Tensor:
    check_rank("activations", activations, ("M", "K"))
    check_rank("weight", weight, ("E", "K", "N"))
    return activations.new_empty(activations.shape[0], weight.shape[2], dtype=torch.bfloat16)


@native_op()
def grouped_mxfp8_weight_gradient(
    gradient: Tensor,
    matrix: Tensor,
    gradient_block_scales: Tensor,
    matrix_block_scales: Tensor,
    offsets: Tensor,
    exact: bool = False,
) -> Tensor:
    check_rank("gradient", gradient, ("N", "P"))
    check_rank("matrix", matrix, ("K", "P"))
    return gradient.new_empty(offsets.numel(), gradient.shape[0], matrix.shape[0], dtype=torch.bfloat16)

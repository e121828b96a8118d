"""The NVFP4 ops: their schemas, and the outputs that they have under tracing."""

import torch
from torch import Tensor

from .. import _scale_layout
from .._checks import check_rank
from .._library import native_op

BLOCK = 16


def empty_quantized(values: Tensor, block_scales_shape: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    return (
        values.new_empty(*values.shape[:-1], values.shape[-1] // 2, dtype=torch.uint8),
        values.new_empty(block_scales_shape, dtype=torch.float8_e4m3fn),
        values.new_empty(values.shape[0], dtype=torch.float32),
    )


def _dequantized(packed: Tensor) -> Tensor:
    return packed.new_empty(*packed.shape[:-1], packed.shape[-1] * 2, dtype=torch.bfloat16)


@native_op(takes_bf16=True)
def quantize_nvfp4_activations(
    matrix: Tensor,
    offsets: Tensor,
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    inf_is_nan: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    check_rank("matrix", matrix, ("M", "K"))
    rows, width = matrix.shape
    scale_rows = _scale_layout.grouped_rows(rows, offsets.numel())
    return empty_quantized(matrix, _scale_layout.matrix_shape(scale_rows, width // BLOCK))


@native_op(takes_bf16=True)
def quantize_nvfp4_weights(
    weight_rows: Tensor, four_over_six: bool = False, arithmetic: str = "flashinfer"
) -> tuple[Tensor, Tensor, Tensor]:
    check_rank("weight_rows", weight_rows, ("E", "N", "K"))
    experts, rows, width = weight_rows.shape
    return empty_quantized(weight_rows, _scale_layout.weight_shape(experts, rows, width // BLOCK))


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

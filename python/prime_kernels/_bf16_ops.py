"""The BF16 grouped GEMMs that backward passes run."""

from torch import Tensor

from ._checks import check_rank
from ._library import native_op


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

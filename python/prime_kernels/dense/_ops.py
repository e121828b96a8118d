"""The dense ops: their schemas, and the outputs that they have under tracing. Their rows are one group."""

import torch
from torch import Tensor

from .._checks import check_choice, check_rank
from .._formats import FORMATS
from .._library import native_op, opaque_op

NORM_FORMATS = ("nvfp4", "mxfp8")
# Each with torch's name for its approximation.
ACTIVATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def _empty_rows(like: Tensor, width: int, format: str) -> list[Tensor]:
    return FORMATS[format].empty(like, FORMATS[format].rows_shapes(like.shape[0], width, 1))


def _empty_result(like: Tensor, width: int, bounds: Tensor | None) -> list[Tensor]:
    if bounds is not None:
        return _empty_rows(like, width, "nvfp4")
    return [like.new_empty(like.shape[0], width, dtype=torch.bfloat16)]


@native_op(takes_bf16=True, quantized=False)
def rmsnorm_quantize(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    format: str = "nvfp4",
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    bound: int = 448,
    error: str = "mae",
) -> list[Tensor]:
    check_rank("x", x, ("M", "K"))
    check_choice("format", format, NORM_FORMATS)
    return _empty_rows(x, x.shape[1], format) + ([] if residual is None else [x.new_empty(x.shape)])


@native_op()
def _linear(
    x_format: str,
    x: list[Tensor],
    weight: list[Tensor],
    bias: Tensor | None,
    activation: str | None,
    bounds: Tensor | None,
    batch_invariant: bool,
    keep_hidden: bool,
    recipe: str,
) -> list[Tensor]:
    like, width = x[0], weight[0].shape[1]
    return _empty_result(like, width, bounds) + (_empty_result(like, width, None) if keep_hidden else [])


# Torch computes these gradients. They are ops so that the compiler does not fuse them into other bits.


@opaque_op()
def _through_activation(gradient: Tensor, hidden: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    biased = hidden if bias is None else hidden + bias
    return torch.ops.aten.gelu_backward(gradient, biased, approximate=ACTIVATIONS[activation])


@opaque_op()
def _sum_rows(gradient: Tensor) -> Tensor:
    return gradient.sum(0)


@opaque_op(fake=lambda _, x, weight, eps: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
def _through_rmsnorm(gradient: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    gradient, x = gradient.contiguous(), x.contiguous()
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
    factor = (norms.square() / x.shape[1] + eps).rsqrt()
    # Torch has this kernel for GPUs alone.
    if x.is_cuda and len(x) > 0:
        return torch.ops.aten._fused_rms_norm_backward(
            gradient, x, weight.shape, factor, weight, [True, True]
        )
    values, weighted = x * factor, gradient * weight.float()
    grad_x = (weighted - values * (weighted * values).mean(-1, keepdim=True)) * factor
    return grad_x.bfloat16(), (gradient * values).sum(0).bfloat16()

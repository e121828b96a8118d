"""The dense ops: their schemas, and the outputs that they have under tracing.

An operand is a list, as in the expert layer, and its rows are one group.
"""

import torch
from torch import Tensor

from .. import _native, _scale_layout
from .._checks import check_choice, check_rank
from .._layer._inference import Rollout
from .._layer._recipe import Recipe, transposed
from .._library import native_op, opaque_op
from ..mxfp8_moe import _ops as mxfp8_ops
from ..nvfp4_moe import _ops as nvfp4_ops

FORMATS = ("nvfp4", "mxfp8")
# Each with torch's name for its approximation.
ACTIVATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def _empty_rows(like: Tensor, width: int, format: str) -> list[Tensor]:
    rows = like.shape[0]
    scale_rows = _scale_layout.grouped_rows(rows, 1)
    if format == "nvfp4":
        shape = _scale_layout.matrix_shape(scale_rows, width // nvfp4_ops.BLOCK)
        return list(nvfp4_ops.empty_quantized(like.new_empty(rows, width), shape))
    return mxfp8_ops.empty_quantized(like, mxfp8_ops.matrix_shapes(rows, scale_rows, width))


def _empty_result(like: Tensor, width: int, bounds: Tensor | None) -> list[Tensor]:
    if bounds is not None:
        return _empty_rows(like, width, "nvfp4")
    return [like.new_empty(like.shape[0], width, dtype=torch.bfloat16)]


@native_op(takes_bf16=True)
def rmsnorm_quantize(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    format: str = "nvfp4",
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
) -> list[Tensor]:
    check_rank("x", x, ("M", "K"))
    check_choice("format", format, FORMATS)
    return _empty_rows(x, x.shape[1], format) + ([] if residual is None else [x.new_empty(x.shape)])


@native_op()
def _linear(
    matrix: list[Tensor],
    weight: list[Tensor],
    bias: Tensor | None,
    activation: str | None,
    bounds: Tensor | None,
    exact: bool,
    batch_invariant: bool,
    keep_hidden: bool,
) -> list[Tensor]:
    like, width = matrix[0], weight[0].shape[2]
    return _empty_result(like, width, bounds) + (_empty_result(like, width, None) if keep_hidden else [])


@opaque_op(fake=lambda x, weight, bias, activation, bounds, *_: _empty_result(x, weight[0].shape[1], bounds))
def _infer_linear(
    x: Tensor,
    weight: list[Tensor],
    bias: Tensor | None,
    activation: str | None,
    bounds: Tensor | None,
    batch_invariant: bool,
    name: str,
    four_over_six: bool,
    arithmetic: str,
    exact: bool,
) -> list[Tensor]:
    """Where no gradient is wanted. It is one op, so a compiled graph serves any number of rows."""
    recipe = (Rollout if _native.rounds_rows(x, len(x), 1) else Recipe)(
        name, four_over_six, arithmetic, exact=exact
    )
    rows = list(recipe.quantize_rows(x)) if recipe.quantizes_rows else [x]
    return _native._linear(rows, transposed(weight), bias, activation, bounds, exact, batch_invariant, False)


@opaque_op(fake=lambda codes, _: codes.new_empty(codes.shape, dtype=torch.bfloat16))
def _dequantize_mxfp8_group(codes: Tensor, scales: Tensor) -> Tensor:
    """An op, since the compiler has no code for E8M0."""
    rows, width = codes.shape
    row_major = _scale_layout.unswizzle(scales, *scales.shape)[0, :rows, : width // mxfp8_ops.BLOCK]
    return mxfp8_ops.dequantize_mxfp8_rows(codes, row_major, torch.bfloat16)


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
    of_x = (weighted - values * (weighted * values).mean(-1, keepdim=True)) * factor
    return of_x.bfloat16(), (gradient * values).sum(0).bfloat16()

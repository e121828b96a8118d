"""Residual add, RMSNorm and quantization in one pass."""

from typing import Any

import torch
from torch import Tensor

from .._checks import autocast_input, check_choice, check_dtype, check_like, check_number, wrong_shape
from .._first_order import first_order, save_with_tether
from .._formats.options import FourOverSix, Options, checked_quantizer
from .._gemm import needs_gradient
from .._tracing import distinct
from . import _ops
from ._rows import QuantizedRows, as_matrix, new_anchor, with_shape


def rmsnorm_quantize(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    recipe: str = "nvfp4",
    four_over_six: bool | FourOverSix = False,
    arithmetic: str = "flashinfer",
) -> tuple[QuantizedRows, Tensor]:
    """`rms_norm(x + residual) * weight`, quantized for `linear` under `recipe`, then `x + residual` itself.

    `x` and `residual` are `[..., K]` and `weight` is `[K]`, all BF16. `recipe` is "nvfp4" or "mxfp8".
    """
    x, weight, residual = autocast_input(x), autocast_input(weight), autocast_input(residual)
    check_dtype("x", x, torch.bfloat16)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise wrong_shape("x", x.shape, "have shape [..., K] with a positive K")
    check_like("weight", weight, torch.bfloat16, x.shape[-1:], x)
    if residual is not None:
        check_like("residual", residual, torch.bfloat16, x.shape, x)
    check_number("eps", eps)
    check_choice("recipe", recipe, _ops.NORM_FORMATS)
    options = checked_quantizer(four_over_six, arithmetic)

    matrix, added = (None if part is None else as_matrix(part) for part in distinct(x, residual))
    arguments, anchor = (matrix, weight, added, eps, recipe), None
    if needs_gradient(x, weight, residual):
        anchor, *parts, _ = _Norm.apply(*arguments, options)
        anchor = with_shape(anchor, x.shape)
    else:
        parts = _ops.rmsnorm_quantize(*arguments, *options.of_rows())
    parts, total = (parts, x) if residual is None else (parts[:-1], with_shape(parts[-1], x.shape))
    return QuantizedRows(parts, x.shape, anchor, recipe), total


class _Norm(torch.autograd.Function):
    """Gives an anchor, then the op's results. Gradients pass straight through the quantizer."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        residual: Tensor | None,
        eps: float,
        recipe: str,
        options: Options,
    ) -> tuple[Tensor | None, ...]:
        results = _ops.rmsnorm_quantize(x, weight, residual, eps, recipe, *options.of_rows())
        ctx.eps, ctx.has_residual = eps, residual is not None
        tether = save_with_tether(ctx, x, results[-1] if ctx.has_residual else x, weight)
        ctx.mark_non_differentiable(*(results[:-1] if ctx.has_residual else results))
        ctx.set_materialize_grads(False)
        return new_anchor(x, x.shape[1]), *results, tether

    @staticmethod
    @first_order
    def backward(
        ctx: Any, saved: list[Any], gradient: Tensor | None, *others: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (total, weight), grad_weight = saved, None
        grad_total = others[-1] if ctx.has_residual else None
        if gradient is not None:
            through, grad_weight = _ops._through_rmsnorm(gradient, total, weight, ctx.eps)
            grad_total = through if grad_total is None else through + grad_total
        return grad_total, grad_weight, grad_total if ctx.has_residual else None, *[None] * 3

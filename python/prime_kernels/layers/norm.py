"""`rmsnorm_quantize`, which fuses the residual add, RMSNorm and quantization into one pass."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import (
    autocast_input,
    check_choice,
    check_dtype,
    check_like,
    check_number,
    check_rank,
    wrong_shape,
)
from .._runtime.library import native_op, opaque_op
from .._runtime.torch_private import fused_rms_norm_backward
from ..formats import FORMATS
from ..formats.nvfp4 import op_options
from ..recipe import Recipe, as_recipe
from .autograd import Gradients, State, first_order, needs_gradient, save
from .rows import QuantizedRows, as_matrix, new_anchor, with_shape
from .tracing import traced_whole

_FORMATS = ("nvfp4", "mxfp8")


@native_op(takes_bf16=True, quantized=False, name="rmsnorm_quantize")
def _op(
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
    check_choice("format", format, _FORMATS)
    parts = FORMATS[format].empty(x, FORMATS[format].rows_shapes(x.shape[0], x.shape[1], 1))
    return parts + ([] if residual is None else [x.new_empty(x.shape)])


def rmsnorm_quantize(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    recipe: Recipe | str = "nvfp4",
    **options: Any,
) -> tuple[QuantizedRows, Tensor]:
    """Computes `rms_norm(x + residual) * weight` and quantizes it for `linear`, all in one pass.

    The sum is rounded to BF16, and so is the normalized value before it is quantized. Gradients pass straight
    through the quantizer.

    Args:
        x: `[..., K]` in BF16. `K` is a multiple of 32, up to 16,384.
        weight: the norm's weight, `[K]` in BF16.
        residual: a BF16 tensor of the shape of `x`, or None.
        eps: the constant that is added to the mean of the squares. It must be finite and not negative.
        recipe, options: "nvfp4" or "mxfp8", or a `Recipe` of either name, and keywords that override its
            options.

    Returns:
        The normalized rows as `QuantizedRows`, and the sum `x + residual` in BF16, which is `x` itself if
        there is no residual. Gradients flow back through both results.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> rows, total = rmsnorm_quantize(torch.randn(5, 64).bfloat16(), torch.ones(64).bfloat16())
        >>> linear(rows, torch.randn(96, 64).bfloat16()).shape
        torch.Size([5, 96])
    """
    x, weight, residual = autocast_input(x), autocast_input(weight), autocast_input(residual)
    check_dtype("x", x, torch.bfloat16)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise wrong_shape("x", x.shape, "have shape [..., K] with a positive K")
    check_like("weight", weight, torch.bfloat16, x.shape[-1:], x)
    if residual is not None:
        check_like("residual", residual, torch.bfloat16, x.shape, x)
    check_number("eps", eps)
    check_choice("recipe", recipe.name if isinstance(recipe, Recipe) else recipe, _FORMATS)
    recipe = as_recipe(recipe, options)

    if torch.compiler.is_compiling():
        eps = torch.fx.experimental.symbolic_shapes.guard_scalar(eps)
    results = _norm(as_matrix(x), weight, None if residual is None else as_matrix(residual), eps, recipe)
    count = len(FORMATS[recipe.name].part_names)
    parts, others = results[:count], [with_shape(result, x.shape) for result in results[count:]]
    total = x if residual is None else others.pop(0)
    return QuantizedRows(parts, x.shape, others[0] if others else None, recipe.name), total


@traced_whole
def _norm(x: Tensor, weight: Tensor, residual: Tensor | None, eps: float, recipe: Recipe) -> list[Tensor]:
    """Returns the quantized parts, and then the sum if there is a residual.

    If a gradient is needed, the anchor that takes the gradient of the parts follows: see `QuantizedRows`.
    """
    if not needs_gradient(x, weight, residual):
        return _op(x, weight, residual, eps, recipe.name, *op_options(recipe))
    anchor, *results, _ = _Norm.apply(x, weight, residual, eps, recipe)
    return [*results, anchor]


class _Norm(torch.autograd.Function):
    """The norm with gradients.

    It returns the quantized rows' anchor, the op's results, and the tether, the empty tensor that `save`
    returns.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, residual: Tensor | None, eps: float, recipe: Recipe
    ) -> tuple[Tensor | None, ...]:
        results = _op(x, weight, residual, eps, recipe.name, *op_options(recipe))
        ctx.eps, ctx.has_residual = eps, residual is not None
        tether = save(ctx, x, {"total": results[-1] if ctx.has_residual else x, "weight": weight})
        ctx.mark_non_differentiable(*(results[:-1] if ctx.has_residual else results))
        return new_anchor(x, x.shape[1]), *results, tether

    @staticmethod
    @first_order
    def backward(ctx: Any, state: State, gradient: Tensor | None, *others: Tensor | None) -> Gradients:
        grad_total, grad_weight = others[-1] if ctx.has_residual else None, None
        if gradient is not None:
            grad_input, grad_weight = _through_rmsnorm(gradient, state["total"], state["weight"], ctx.eps)
            grad_total = grad_input if grad_total is None else grad_input + grad_total
        return grad_total, grad_weight, grad_total if ctx.has_residual else None, None, None


@opaque_op(fake=lambda _, x, weight, eps: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
def _through_rmsnorm(gradient: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the gradients of RMSNorm's input and weight.

    This is an opaque op so that the compiler cannot fuse it, which would change the bits.
    """
    gradient, x = gradient.contiguous(), x.contiguous()
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
    factor = (norms.square() / x.shape[1] + eps).rsqrt()
    # Torch has a fused backward kernel only for GPUs.
    if x.is_cuda and len(x) > 0:
        return fused_rms_norm_backward(gradient, x, weight.shape, factor, weight, [True, True])
    values, weighted = x * factor, gradient * weight.float()
    grad_x = (weighted - values * (weighted * values).mean(-1, keepdim=True)) * factor
    return grad_x.bfloat16(), (gradient * values).sum(0).bfloat16()

"""The linear layer: the grouped GEMM, with one group."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.checks import (
    K_MULTIPLE,
    autocast_input,
    check_beside,
    check_choice,
    check_dtype,
    check_flag,
    check_like,
    checked_weight,
    wrong_shape,
)
from .._runtime.library import native_op, opaque_op
from ..formats import NVFP4, QuantizedTensor
from ..formats.base import one_group
from ..formats.bf16 import bf16
from ..formats.frozen import QuantizedExperts, quantize_experts
from ..recipe import Recipe, as_recipe, for_rust
from .autograd import Gradients, State, first_order, guard_compiled, needs_gradient, save
from .cache import WeightCache
from .gemm import Operand
from .nesting import nestable
from .projection import Parameters, Projection, quantize_input
from .rows import Anchor, QuantizedRows, as_matrix, new_anchor, tensor_of_rows, with_shape
from .tracing import traced_whole
from .weights import checked_projection

_BF16_BITS = 8
# Each activation, with torch's name for its approximation.
_ACTIVATIONS = {"gelu": "none", "gelu_tanh": "tanh"}
_ACTIVATION_CHOICES = None, *_ACTIVATIONS


def quantize_weight(
    weight: Tensor, recipe: Recipe | str, *, forward_only: bool = False, **options: Any
) -> QuantizedExperts:
    """Quantizes `weight [N, K]` for `linear`, as `quantize_experts` does for one expert.

    Example:
        >>> quantize_weight(torch.randn(96, 64, dtype=torch.bfloat16), "nvfp4").shape
        (1, 96, 64)
    """
    return quantize_experts(_as_expert(weight), recipe, forward_only=forward_only, **options)


def linear(
    x: Tensor | QuantizedRows,
    weight: Tensor | QuantizedExperts,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | str = "nvfp4",
    activation: str | None = None,
    quantize_output: bool = False,
    output_bound: Tensor | float | None = None,
    batch_invariant: bool = True,
    weight_quantized: QuantizedExperts | None = None,
    weight_cache: WeightCache | None = None,
    **options: Any,
) -> Any:
    """Computes `activation(x @ weight.T + bias)`.

    Args:
        x: `[..., K]` in BF16, or `QuantizedRows` under the same recipe.
        weight: `[N, K]` in BF16, or frozen by `quantize_weight`.
        bias: `[N]` in BF16.
        recipe, options: a `Recipe` or its name, and any of its options.
        activation: None, "gelu" or "gelu_tanh".
        quantize_output: returns NVFP4, for the next `linear`.
        output_bound: a bound on the output's magnitude: a number, or BF16 with one value or one for each row.
            The GEMM's epilogue then quantizes, and a value past the bound saturates. With no bound, a pass of
            its own finds each row's amax.
        batch_invariant: if False, a long K with few output tiles is split. A row's bits then depend
            on the shapes.
        weight_quantized: `quantize_weight` of a weight that is trained, if it is at hand.
        weight_cache: a dict that keeps this weight's quantized forms from call to call.

    Returns:
        `[..., N]`, as a BF16 tensor, or as `QuantizedRows` under `quantize_output`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value. Nothing has run by
            then.

    Example:
        >>> x, weight = torch.randn(2, 5, 64).bfloat16(), torch.randn(96, 64).bfloat16()
        >>> linear(x, weight, recipe="mxfp8", activation="gelu").shape
        torch.Size([2, 5, 96])
    """
    recipe = as_recipe(recipe, options)
    check_choice("activation", activation, _ACTIVATION_CHOICES)
    check_flag("quantize_output", quantize_output)
    check_flag("batch_invariant", batch_invariant)
    first, (*outer, k) = _checked_input(x, recipe.name), x.shape
    expert = weight if isinstance(weight, QuantizedExperts) else _as_expert(weight)
    projection, (experts, columns, width) = checked_projection(
        "weight", recipe, first, expert, weight_quantized
    )
    if experts != 1:
        raise wrong_shape("weight", projection.shape, "hold one expert")
    if width != k:
        raise wrong_shape("weight", (columns, width), f"be [N, K] with K = {k}, the width of x")
    if bias is not None:
        check_like("bias", bias := autocast_input(bias), torch.bfloat16, (columns,), first)
    if quantize_output and columns % K_MULTIPLE:
        raise wrong_shape("weight", (columns, k), f"have N a multiple of {K_MULTIPLE} to quantize the output")
    if output_bound is not None and not quantize_output:
        raise ValueError("output_bound must be None unless quantize_output is True, but got a bound")
    bounds = None if output_bound is None else _checked_bounds(output_bound, tuple(outer), first)

    if weight_cache is not None:
        projection = projection.with_cache(
            weight_cache, "weight", recipe, weight[None] if isinstance(weight, Tensor) else None
        )
    if isinstance(x, QuantizedRows):
        source, rows = None if x.anchor is None else as_matrix(x.anchor), tensor_of_rows(x)
    else:
        source, rows = as_matrix(first), None
    epilogue, shape = _Epilogue(activation, bounds, batch_invariant), (*outer, columns)
    results = _dense(source, rows, projection, bias, recipe, epilogue, quantize_output)
    if not quantize_output:
        return with_shape(results[0], shape)
    count = len(NVFP4.part_names)
    return QuantizedRows(
        results[:count], shape, with_shape(results[count], shape) if results[count:] else None
    )


@nestable
class _Epilogue(NamedTuple):
    activation: str | None
    bounds: Tensor | None
    batch_invariant: bool

    def run(
        self,
        a: QuantizedTensor,
        b: QuantizedTensor,
        bias: Tensor | None,
        recipe: Recipe,
        keeps_hidden: bool = False,
    ) -> list[Tensor]:
        """Returns the result's tensors, then the bare product if that is kept. The op quantizes a BF16 A."""
        operands = a.format.name, a.parts, b.format.name, b.parts
        return _linear(*operands, bias, *self, keeps_hidden, for_rust(recipe))


@traced_whole
def _dense(
    source: Any,
    rows: QuantizedTensor | None,
    projection: Projection,
    bias: Tensor | None,
    recipe: Recipe,
    epilogue: _Epilogue,
    quantizes: bool,
) -> list[Tensor]:
    """Returns the result's tensors. If it `quantizes` and needs a gradient, its anchor follows them."""
    if trains := needs_gradient(source, weight := projection.parameters.weight, bias):
        *results, _ = _Linear.apply(source, weight, bias, rows, projection, recipe, epilogue)
    else:
        results = epilogue.run(rows or bf16(source), projection.weight(recipe)[0], bias, recipe)
    if quantizes and epilogue.bounds is None:
        return NVFP4.quantize_rows(results[0], recipe).parts + ([Anchor.apply(results[0])] if trains else [])
    return results


class _Linear(torch.autograd.Function):
    """`x` is the matrix, or the anchor of any `rows`. A quantized result is followed by its own anchor."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        rows: QuantizedTensor | None,
        projection: Projection,
        recipe: Recipe,
        epilogue: _Epilogue,
    ) -> tuple[Tensor | None, ...]:
        needs_x, needs_weight, *_ = ctx.needs_input_grad
        ctx.recipe, ctx.activation = recipe, epilogue.activation
        operand = quantize_input(recipe, x, None, needs_weight) if rows is None else Operand(rows=rows)
        gemm, state = projection.forward(recipe, operand, None, needs_x)
        if needs_weight:
            state |= operand.for_gradient(recipe)
        results = epilogue.run(gemm.a, gemm.b, bias, recipe, keeps_hidden=bool(epilogue.activation))
        tensors = {"hidden": results.pop(), "bias": bias} if epilogue.activation else {}
        tether = save(ctx, results[0], tensors, state)
        if epilogue.bounds is None:
            return results[0], tether
        ctx.mark_non_differentiable(*results)
        return *results, new_anchor(results[0], projection.shape[1]), tether

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: State, state: State, *gradients: Tensor | None) -> Gradients:
        if (gradient := gradients[-1]) is None:
            return (None,) * 7
        gradient, (needs_x, needs_weight, needs_bias, *_) = gradient.contiguous(), ctx.needs_input_grad
        if ctx.activation:
            gradient = _through_activation(gradient, saved.pop("hidden"), saved["bias"], ctx.activation)
        offsets, state["gradient"] = guard_compiled(one_group(gradient), gradient), Operand(gradient)
        grad_x, grad_parameters = Projection.backward(
            ctx.recipe, state, needs_x, Parameters(needs_weight), offsets, is_dense=True
        )
        return grad_x, grad_parameters.weight, _sum_rows(gradient) if needs_bias else None, *[None] * 4


def _checked_input(x: Tensor | QuantizedRows, recipe: str) -> Tensor:
    """Returns the tensor after autocast, or the codes of quantized rows."""
    if isinstance(x, QuantizedRows):
        if x.recipe != recipe:
            raise ValueError(f"recipe must be {x.recipe!r}, which x is quantized for, but got {recipe!r}")
        return x.parts[0]
    x = autocast_input(x)
    check_dtype("x", x, torch.bfloat16)
    if x.ndim == 0:
        raise wrong_shape("x", x.shape, "have shape [..., K]")
    return x


def _as_expert(weight: Tensor) -> Tensor:
    return checked_weight("weight", weight, ("N", "K"))[None]


def _checked_bounds(bound: Tensor | float, outer: tuple[int, ...], x: Tensor) -> Tensor:
    if isinstance(bound, int | float):
        if not 0 < bound <= torch.finfo(torch.bfloat16).max:
            raise ValueError(f"output_bound must be positive and finite in BF16, but got {bound}")
        unit = 2.0 ** (math.floor(math.log2(bound)) + 1 - _BF16_BITS)
        return x.new_full((1,), math.ceil(bound / unit) * unit, dtype=torch.bfloat16)
    check_dtype("output_bound", bound, torch.bfloat16)
    check_beside("output_bound", bound, "x", x)
    if bound.numel() != 1 and bound.shape != outer and bound.shape != (*outer, 1):
        raise wrong_shape("output_bound", bound.shape, f"have one value, or shape {list(outer)}")
    return bound.detach().reshape(-1)


@native_op()
def _linear(
    x_format: str,
    x: list[Tensor],
    weight_format: str,
    weight: list[Tensor],
    bias: Tensor | None,
    activation: str | None,
    bounds: Tensor | None,
    batch_invariant: bool,
    keep_hidden: bool,
    recipe: str,
) -> list[Tensor]:
    rows, width = x[0].shape[0], weight[0].shape[1]
    result, hidden = ([x[0].new_empty(rows, width, dtype=torch.bfloat16)] for _ in range(2))
    return (
        result if bounds is None else NVFP4.empty(x[0], NVFP4.rows_shapes(rows, width, 1))
    ) + hidden * keep_hidden


# Torch computes these two gradients. They are ops so that the compiler does not fuse them into other bits.


@opaque_op()
def _through_activation(gradient: Tensor, hidden: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    biased = hidden if bias is None else hidden + bias
    return torch.ops.aten.gelu_backward(gradient, biased, approximate=_ACTIVATIONS[activation])


@opaque_op()
def _sum_rows(gradient: Tensor) -> Tensor:
    return gradient.sum(0)

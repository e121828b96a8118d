"""The dense linear layer, which runs as a grouped GEMM that has a single group."""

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

# The significant bits of BF16, with the implicit leading one.
_BF16_BITS = 8
# Maps each activation to the `approximate` argument of torch's GELU.
_ACTIVATIONS = {"gelu": "none", "gelu_tanh": "tanh"}
_ACTIVATION_CHOICES = None, *_ACTIVATIONS


def quantize_weight(
    weight: Tensor, recipe: Recipe | str, *, forward_only: bool = False, **options: Any
) -> QuantizedExperts:
    """Quantizes a weight for `linear`, as `quantize_experts` does for a stack of experts.

    Pass the result to `linear`, under the same recipe: as `weight` if the weight is frozen (not trained), or
    as `weight_quantized` beside the BF16 weight if it is trained.

    Args:
        weight: `[N, K]` in BF16. `K` is a multiple of 32, and `N` a multiple of 8.
        recipe, options: a `Recipe` or its name, and keywords that override its options.
        forward_only: if True, the weight is stored for inference, as in `quantize_experts`.

    Returns:
        A `QuantizedExperts` that holds one expert, so its shape is `(1, N, K)`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype or value.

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
    """Computes `activation(x @ weight.T + bias)`, with the operands quantized as the recipe says.

    The product is rounded to BF16. The bias and the activation are then applied in FP32, and the result is
    rounded again. Gradients pass straight through the quantizers. Under autocast, FP32 and FP16 tensors are
    cast as the inputs of `torch.mm` would be.

    Args:
        x: `[..., K]` in BF16, or `QuantizedRows` whose `.recipe` is the name of this call's recipe. `K` is a
            multiple of 32.
        weight: `[N, K]` in BF16, or a result of `quantize_weight` for a frozen weight. `N` is a multiple of
            8.
        bias: `[N]` in BF16, or None.
        recipe, options: a `Recipe` or its name, and keywords that override its options.
        activation: None, "gelu", or "gelu_tanh" for the tanh approximation.
        quantize_output: if True, the result is quantized to NVFP4 for the next `linear`, whatever this call's
            recipe is. `N` must then be a multiple of 32.
        output_bound: an upper bound on the magnitude of the output, for use with `quantize_output`. It is a
            positive number, which is rounded up to BF16, or a BF16 tensor with one value or with one for each
            row. The bound takes the place of each row's amax, which lets the GEMM's epilogue quantize. The
            epilogue ignores `four_over_six` and `arithmetic`. An output beyond the bound saturates, and no
            error reports it. With None, a separate pass finds each row's amax and quantizes.
        batch_invariant: if False, a GEMM with a long `K` and few output tiles may be split along `K` to fill
            the GPU. The bits of a row then depend on the number of rows and on the GPU.
        weight_quantized: `quantize_weight(weight, recipe)`, for a weight that is trained. The forward then
            does not quantize `weight`, which still gets its gradient. You must renew it when `weight`
            changes.
        weight_cache: a dict, empty at first, in which this weight stays quantized from call to call. A call
            quantizes the weight again only if it has changed. Use one dict for each weight.

    Returns:
        `[..., N]` as a BF16 tensor, or as `QuantizedRows` under `quantize_output`. Either is differentiable
        in `x`, in `bias`, and in `weight` if that is not frozen.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value. This is raised before
            any kernel is launched.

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
    """The options of the op `_linear`, in the order of its arguments."""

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
        """Runs the GEMM and its epilogue. If `a` is BF16, the op first quantizes it as the recipe says.

        Returns the BF16 result, or its NVFP4 parts if there are `bounds`. Under `keeps_hidden`, the product
        before the bias and the activation follows.
        """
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
    """Runs the layer on checked arguments, and returns the BF16 result or its NVFP4 parts.

    `source` is the BF16 input. If the input is the quantized `rows`, `source` is None or their anchor, the
    tensor that takes their gradient (see `QuantizedRows`). NVFP4 parts that need a gradient are followed by
    an anchor of their own.
    """
    if trains := needs_gradient(source, weight := projection.parameters.weight, bias):
        *results, _ = _Linear.apply(source, weight, bias, rows, projection, recipe, epilogue)
    else:
        results = epilogue.run(rows or bf16(source), projection.weight(recipe)[0], bias, recipe)
    if quantizes and epilogue.bounds is None:
        return NVFP4.quantize_rows(results[0], recipe).parts + ([Anchor.apply(results[0])] if trains else [])
    return results


class _Linear(torch.autograd.Function):
    """`linear` with gradients.

    `x` is the BF16 input or, if the input is the quantized `rows`, the anchor that takes their gradient (see
    `QuantizedRows`). The outputs are the BF16 result, or the NVFP4 parts and their anchor, and then the
    tether, the empty tensor that `save` returns.
    """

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
    """Checks `x`. Returns it after autocast or, for `QuantizedRows`, their codes, which give the device."""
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
    """Returns `output_bound` as a BF16 vector, with one value or with one for each row."""
    if isinstance(bound, int | float):
        if not 0 < bound <= torch.finfo(torch.bfloat16).max:
            raise ValueError(f"output_bound must be positive and finite in BF16, but got {bound}")
        # The number is rounded up to BF16, so that it is still a bound.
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


# Torch's own kernels compute the next two gradients. They are opaque ops so that the compiler cannot fuse
# them, which would make compiled bits differ from eager ones.


@opaque_op()
def _through_activation(gradient: Tensor, hidden: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    biased = hidden if bias is None else hidden + bias
    return torch.ops.aten.gelu_backward(gradient, biased, approximate=_ACTIVATIONS[activation])


@opaque_op()
def _sum_rows(gradient: Tensor) -> Tensor:
    return gradient.sum(0)

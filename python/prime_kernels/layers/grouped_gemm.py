"""The implementation that `nvfp4_moe.grouped_gemm` and `mxfp8_moe.grouped_gemm` share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.checks import autocast_input, check_beside, check_tensor, checked_weight, wrong_shape
from ..formats import ACTIVATION_FORMATS, QuantizedTensor
from ..recipe import Recipe
from .autograd import Gradients, State, first_order, guard_compiled, needs_gradient, save
from .cache import WeightCache
from .gemm import Gemm, Operand
from .projection import FROZEN_PARAMETERS, Parameters, Projection, quantize_input
from .tracing import traced_whole
from .weights import checked_forms

TOKEN_GROUP_ALIGNMENT = 32
"""The multiple to which callers pad each group's rows. Our kernels accept any number of rows."""


class Names(NamedTuple):
    """The names that a public `grouped_gemm` gives its arguments, for error messages."""

    matrix: str
    weight: str
    offsets: str


def checked_activations(name: str, matrix: Tensor, offsets_name: str, offsets: Tensor) -> Tensor:
    """Checks dtypes, ranks and devices, and returns the matrix after autocast.

    The sizes are left to the quantizer, which is the first op to run and checks them before it launches.
    """
    matrix = autocast_input(matrix)
    check_tensor(name, matrix, torch.bfloat16, ("M", "K"))
    check_tensor(offsets_name, offsets, torch.int32, ("E",))
    check_beside(offsets_name, offsets, name, matrix)
    return matrix


def grouped_gemm(
    names: Names,
    recipe: Recipe,
    matrix: Tensor,
    weight: object,
    quantized: object,
    offsets: Tensor,
    cache: WeightCache | None,
    for_gradient: Operand | None = None,
) -> Tensor:
    """Checks the arguments, and multiplies each group of rows of `matrix` by its expert's weights.

    `weight` is `[E, K, N]` in BF16, or a frozen weight in the recipe's format. Beside a BF16 weight,
    `quantized` may hold its quantized form for the forward, and `for_gradient` the form that the input
    gradient reads.
    """
    matrix = checked_activations(names.matrix, matrix, names.offsets, offsets)
    projection, (experts, k, n) = _checked_projection(names, recipe, weight, quantized, matrix)
    if experts != offsets.shape[0]:
        raise wrong_shape(
            names.weight, (experts, k, n), f"have E = {offsets.shape[0]}, the length of {names.offsets}"
        )
    if k != matrix.shape[1]:
        wanted = f"be [E, K, N] with K = {matrix.shape[1]}, the width of {names.matrix}"
        raise wrong_shape(names.weight, (experts, k, n), wanted)
    if for_gradient is not None:
        projection = projection._replace(forms=for_gradient._replace(rows=projection.forms.rows))
    if cache is not None:
        projection = projection.with_cache(
            cache, "weight", recipe, weight.mT if isinstance(weight, Tensor) else None
        )
    return _grouped_gemm(matrix, offsets, recipe, projection)[0]


@traced_whole
def _grouped_gemm(matrix: Tensor, offsets: Tensor, recipe: Recipe, projection: Projection) -> list[Tensor]:
    if needs_gradient(matrix, projection.parameters.weight):
        return [_GroupedGemm.apply(matrix, projection.parameters.weight, offsets, recipe, projection)[0]]
    rows = ACTIVATION_FORMATS[recipe.activation_format].quantize_rows(matrix, recipe, offsets)
    return [Gemm(rows, projection.weight(recipe)[0], offsets, None, recipe.exact).run()]


def _checked_projection(
    names: Names, recipe: Recipe, weight: object, quantized: object, matrix: Tensor
) -> tuple[Projection, tuple[int, ...]]:
    """Checks the weight and any quantized form of it. Returns their `Projection` and `(E, K, N)`."""
    if not isinstance(weight, Tensor):
        if quantized is not None:
            raise ValueError(
                f"weight_quantized must be None when {names.weight} is already quantized, but got both"
            )
        (experts, n, k), forms = _checked_quantized(names.weight, recipe, weight, names.matrix, matrix)
        return Projection(FROZEN_PARAMETERS, forms), (experts, k, n)
    weight = checked_weight(names.weight, weight)
    check_beside(names.weight, weight, names.matrix, matrix)
    parameters = Parameters(weight.mT)
    if quantized is None:
        return Projection(parameters), weight.shape
    (experts, n, k), forms = _checked_quantized("weight_quantized", recipe, quantized, names.matrix, matrix)
    if weight.shape != (experts, k, n):
        wanted = f"have the shape of {names.weight}, {list(weight.shape)}"
        raise wrong_shape("weight_quantized", (experts, k, n), wanted)
    return Projection(parameters, forms), weight.shape


def _checked_quantized(
    name: str, recipe: Recipe, weight: object, matrix_name: str, matrix: Tensor
) -> tuple[tuple[int, ...], Operand]:
    got = type(weight).__name__
    if isinstance(weight, QuantizedTensor) and weight.format.standard.name == recipe.weight_format:
        if weight.offsets is None:
            return checked_forms(name, weight, matrix_name, matrix)
        got = "quantized activations"
    raise TypeError(f"{name} must be a result of {recipe.weight_format}_moe.quantize_weights, but got {got}")


class _GroupedGemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        matrix: Tensor,
        weight: Tensor | None,
        offsets: Tensor,
        recipe: Recipe,
        projection: Projection,
    ) -> tuple[Tensor, Tensor | None]:
        needs_x, needs_weight, _, _, _ = ctx.needs_input_grad
        ctx.recipe, rows = recipe, quantize_input(recipe, matrix, offsets, needs_weight)
        gemm, state = projection.forward(recipe, rows, offsets, needs_x)
        if needs_weight:
            state |= rows.for_gradient(recipe)
        return gemm.run(), save(ctx, matrix, {"offsets": offsets}, state)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: State, state: State, gradient: Tensor | None) -> Gradients:
        if gradient is None:
            return (None,) * 5
        needs_x, needs_weight, _, _, _ = ctx.needs_input_grad
        offsets, state["gradient"] = (
            guard_compiled(saved["offsets"], gradient),
            Operand(gradient.contiguous()),
        )
        grad_x, gradients = Projection.backward(ctx.recipe, state, needs_x, Parameters(needs_weight), offsets)
        return grad_x, gradients.weight, None, None, None

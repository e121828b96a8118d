"""The linear layer under autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _gemm
from .._first_order import first_order, guard_compiled
from .._formats import Operand, one_group
from .._gemm import Weight
from .._recipe import Recipe
from . import _ops
from ._rows import new_anchor


class Epilogue(NamedTuple):
    activation: str | None
    bounds: Tensor | None
    batch_invariant: bool


def multiply(
    recipe: Recipe,
    x: Operand,
    weight: Operand,
    bias: Tensor | None,
    epilogue: Epilogue,
    keep_hidden: bool = False,
) -> list[Tensor]:
    """The result's tensors, then the bare product if that is kept. The op quantizes a BF16 `x`."""
    return _ops._linear(*x.tagged(), weight.tensors(), bias, *epilogue, keep_hidden, recipe.tag)


class Linear(torch.autograd.Function):
    """`x` is the matrix, or the anchor of any `rows`. A quantized result follows its own anchor."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        original: Tensor | None,
        bias: Tensor | None,
        rows: Operand | None,
        weight: Weight,
        recipe: Recipe,
        epilogue: Epilogue,
    ) -> tuple[Tensor | None, ...]:
        (needs_x, needs_weight), activation = ctx.needs_input_grad[:2], epilogue.activation
        quantized, saved_weight = weight.for_training(recipe, needs_x)
        if rows is None:
            rows, saved_x = _gemm.quantize_input(recipe, x, None, needs_weight)
        else:
            saved_x = rows if needs_weight else None
        results = multiply(recipe, rows, quantized, bias, epilogue, keep_hidden=bool(activation))
        ctx.recipe, ctx.activation = recipe, activation
        results, activated = (results[:-1], [results[-1], bias]) if activation else (results, [])
        tether = _gemm.save(ctx, [saved_x, saved_weight], activated, results[0])
        if epilogue.bounds is None:
            return results[0], tether
        ctx.mark_non_differentiable(*results)
        ctx.set_materialize_grads(False)
        return new_anchor(results[0], weight.shape[1]), *results, tether

    @staticmethod
    @first_order
    def backward(
        ctx: Any, saved: list[Any], gradient: Tensor | None, *_: object
    ) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 7
        (x, weight), activated = _gemm.restore(ctx, saved)
        gradient = gradient.contiguous()
        if activated:
            gradient = _ops._through_activation(gradient, *activated, ctx.activation)
        offsets = guard_compiled(one_group(gradient), gradient)
        grad_x, grad_weight = _gemm.backward(ctx.recipe, [gradient, x, weight], offsets, is_dense=True)
        grad_bias = _ops._sum_rows(gradient) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, *[None] * 4

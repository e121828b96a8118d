"""The linear layer under autograd. Gradients pass straight through the quantizers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._bf16_ops import grouped_bf16_weight_gradient
from .._layer._autograd import save_lists, saved_lists, to_save
from .._layer._recipe import Parts, Recipe, dequantize_weights, one_group, transposed
from ..mxfp8_moe._products import Products
from ..nvfp4_moe._gemm import input_gradient
from . import _ops
from ._rows import dequantize, new_anchor


class Epilogue(NamedTuple):
    activation: str | None
    bounds: Tensor | None
    batch_invariant: bool


class Linear(torch.autograd.Function):
    """`x` is the matrix, or the anchor of `rows`. A quantized result comes after its own anchor."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        is_anchor: bool,
        recipe: Recipe,
        epilogue: Epilogue,
        rows: Parts,
        weight_rows: Parts,
        weight_columns: Parts,
    ) -> tuple[Tensor, ...]:
        activation, bounds, batch_invariant = epilogue
        results = _ops._linear(
            list(rows),
            transposed(weight_rows),
            bias,
            activation,
            bounds,
            recipe.exact,
            batch_invariant,
            bool(activation),
        )
        ctx.recipe, ctx.activation = recipe, activation
        results, hidden = (results[:-1], results[-1]) if activation else (results, None)
        save_lists(
            ctx,
            [
                (hidden, bias) if activation else (),
                # Each operand is needed only for the other's gradient.
                to_save(recipe, None if is_anchor else x, rows)[0] if ctx.needs_input_grad[1] else (),
                *(
                    to_save(recipe, weight, weight_rows, weight_columns)
                    if ctx.needs_input_grad[0]
                    else [(), ()]
                ),
            ],
        )
        if bounds is None:
            return (results[0],)
        ctx.mark_non_differentiable(*results)
        ctx.set_materialize_grads(False)
        return new_anchor(rows[0], (rows[0].shape[0], weight_rows[0].shape[1])), *results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 9
        activated, x, weight, weight_columns = saved_lists(ctx)
        gradient = gradient.contiguous()
        if activated:
            gradient = _ops._through_activation(gradient, *activated, ctx.activation)
        offsets = one_group(gradient)
        # Each dequantized operand is freed before the next is made.
        if ctx.recipe.has_mxfp8_gradients:
            products = Products(offsets, ctx.recipe.exact)
            of_x, of_weight = products.gradients(
                gradient,
                products.quantize_activations(dequantize(x), rows=False, columns=True)[1] if x else (),
                products.quantize_weights(dequantize_weights(weight), "columns")
                if weight
                else weight_columns,
            )
            of_weight = None if of_weight is None else of_weight.mT
        else:
            of_x = input_gradient(gradient, weight, offsets) if weight else None
            of_weight = grouped_bf16_weight_gradient(gradient, dequantize(x), offsets) if x else None
        return of_x, of_weight, _ops._sum_rows(gradient) if ctx.needs_input_grad[2] else None, *[None] * 6

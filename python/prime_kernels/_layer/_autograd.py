"""The layer under autograd. Gradients pass straight through the quantizers."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .._grouped import needs_gradient
from . import _ops
from ._experts import Projection
from ._forward import Routing, forward, route
from ._gradients import Bf16Gradients, Mxfp8Gradients, of_down_bias, of_gate_up_bias
from ._inference import _infer
from ._recipe import Parts, Recipe, dequantize_rows


def run(
    recipe: Recipe,
    activation: str,
    x: Tensor,
    gate_up: Projection,
    down: Projection,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """The layer, on checked arguments."""
    weights = gate_up.operand(recipe), down.operand(recipe)
    leaves = x, gate_up.original, down.original, topk_weights, gate_up_bias, down_bias
    if not any([needs_gradient(leaf) for leaf in leaves]):
        options = activation, recipe.name, recipe.four_over_six, recipe.arithmetic, recipe.exact
        return _infer(x, list(weights[0]), list(weights[1]), topk_ids, *leaves[3:], *options)
    # Each token is quantized once, before the gather.
    routing, operands = route(topk_ids, gate_up.shape[0]), (recipe.quantize_rows(x), *weights)
    return _Layer.apply(*leaves, recipe, activation, routing, operands, (gate_up.columns, down.columns))


def to_save(recipe: Recipe, original: Tensor | None, operand: Parts, columns: Parts = ()) -> list[Parts]:
    """The rows and the columns of an operand, of which the backward needs one."""
    if columns:
        return [(), columns]
    return [operand if original is None or recipe.saves_packed else (original,), ()]


def save_lists(ctx: Any, lists: Sequence[Sequence[Tensor | None]]) -> None:
    ctx.ends = list(accumulate([len(parts) for parts in lists]))
    ctx.save_for_backward(*[part for parts in lists for part in parts])


def saved_lists(ctx: Any) -> list[Parts]:
    saved = ctx.saved_tensors
    return [saved[begin:end] for begin, end in zip([0, *ctx.ends[:-1]], ctx.ends, strict=True)]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor | None,
        down: Tensor | None,
        topk_weights: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        recipe: Recipe,
        activation: str,
        routing: Routing,
        operands: tuple[Parts, Parts, Parts],
        columns: tuple[Parts, Parts],
    ) -> Tensor:
        out, hidden, used = forward(
            recipe, activation, routing, *operands, topk_weights, gate_up_bias, down_bias, training=True
        )
        saved = [
            (*routing, topk_weights, gate_up_bias, down_bias, *hidden),
            used,
            # Each operand of the first GEMM is needed only for the other's gradient.
            to_save(recipe, x, operands[0])[0] if ctx.needs_input_grad[1] else (),
            *(to_save(recipe, gate_up, operands[1], columns[0]) if ctx.needs_input_grad[0] else [(), ()]),
            *to_save(recipe, down, operands[2], columns[1]),
        ]
        ctx.recipe, ctx.activation = recipe, activation
        save_lists(ctx, saved)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        recipe = ctx.recipe
        always, used, x, gate_up, gate_up_columns, down, down_columns = saved_lists(ctx)
        if not torch.compiler.is_compiling():
            # Unless the graph is retained, this lets `hidden` go before the largest tensor is made.
            ctx.maybe_clear_saved_tensors()
        offsets, slots, tokens, positions, topk_weights, gate_up_bias, down_bias, hidden = always
        needs_x, _, needs_down, needs_weights, needs_gate_up_bias, needs_down_bias = ctx.needs_input_grad[:6]
        routing = Routing(offsets, slots, tokens, positions)
        products = (
            Mxfp8Gradients(routing, recipe.exact) if recipe.has_mxfp8_gradients else Bf16Gradients(routing)
        )
        gradient, row_weights = gradient.contiguous(), topk_weights.flatten()[slots]

        of_hidden, weighted, dots = _ops._gather_differentiate(
            products.output_operand(gradient),
            products.weight_operand(down, down_columns),
            offsets,
            tokens,
            gate_up_bias,
            ctx.activation,
            recipe.exact,
            hidden,
            dequantize_rows(used, offsets) if used else None,
            row_weights,
        )
        del always, hidden, used
        of_weights = _ops._sum_dots(dots, positions, offsets, down_bias, gradient) if needs_weights else None
        of_down = products.of_down(gradient, weighted) if needs_down else None
        del weighted, dots
        of_biases = (
            of_gate_up_bias(routing, of_hidden) if needs_gate_up_bias else None,
            of_down_bias(routing, gradient, row_weights) if needs_down_bias else None,
        )
        of_x, of_gate_up = products.through_gate_up(
            of_hidden,
            dequantize_rows(x) if x else None,
            products.weight_operand(gate_up, gate_up_columns) if needs_x else [],
        )
        return of_x, of_gate_up, of_down, of_weights, *of_biases, *[None] * 5

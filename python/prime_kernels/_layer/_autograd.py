"""The three stages put together: under autograd, or as one op where no gradient is wanted."""

from typing import Any

import torch
from torch import Tensor

from .. import _gemm
from .._first_order import first_order, guard_compiled
from .._formats import Bf16, Operand
from .._gemm import Weight, needs_gradient
from .._library import native_op
from .._recipe import Recipe
from .._tracing import distinct
from ._combine import combine, grad_bias, grad_weights
from ._experts import Experts
from ._route import Routing, route

Biases = tuple[Tensor | None, Tensor | None]


def run(
    recipe: Recipe,
    activation: str,
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    biases: Biases = (None, None),
) -> Tensor:
    """The layer, on checked arguments."""
    leaves = x, gate_up.original, gate_up.up, down.original, topk_weights, *biases
    if needs_gradient(*leaves):
        return _Layer.apply(*distinct(*leaves), topk_ids, recipe, activation, gate_up, down)[0]
    operands = Operand(Bf16.name, x), gate_up.along_k(recipe), down.along_k(recipe)
    return infer(recipe, activation, *operands, topk_ids, topk_weights, biases)


def run_sorted(
    recipe: Recipe,
    activation: str,
    rows: Tensor,
    gate_up: Weight,
    down: Weight,
    offsets: Tensor,
    biases: Biases,
) -> Tensor:
    """The same on rows that are sorted by expert."""
    leaves = rows, gate_up.original, gate_up.up, down.original, None, *biases
    if needs_gradient(*leaves):
        return _Layer.apply(*distinct(*leaves), offsets, recipe, activation, gate_up, down)[0]
    operands = recipe.forward.a.quantize_rows(rows, offsets), gate_up.along_k(recipe), down.along_k(recipe)
    routed = Experts(recipe, activation, offsets, None, biases[0]).forward(*operands, trains=False)[0]
    return combine(Routing(offsets), routed, biases[1])


def infer(
    recipe: Recipe,
    activation: str,
    x: Operand,
    gate_up: Operand,
    down: Operand,
    topk_ids: Tensor,
    topk_weights: Tensor,
    biases: Biases = (None, None),
) -> Tensor:
    """Rust plans all of it from the sizes, so one compiled graph serves any number of tokens."""
    operands = *x.tagged(), *gate_up.tagged(True), *down.tagged(True)
    return _infer(*operands, topk_ids, topk_weights, *biases, activation, *recipe.rows_options())


@native_op()
def _infer(
    x_format: str,
    x: list[Tensor],
    gate_up_format: str,
    gate_up: list[Tensor],
    down_format: str,
    down: list[Tensor],
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    rows_format: str,
    four_over_six: bool,
    arithmetic: str,
    exact: bool,
) -> Tensor:
    return x[0].new_empty(x[0].shape[0], down[0].shape[2], dtype=torch.bfloat16)


class _Layer(torch.autograd.Function):
    """`choices` are the ids of the experts. With no `topk_weights`, they are the offsets of sorted rows."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        original_gate: Tensor | None,
        original_up: Tensor | None,
        original_down: Tensor | None,
        topk_weights: Tensor | None,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        choices: Tensor,
        recipe: Recipe,
        activation: str,
        gate_up: Weight,
        down: Weight,
    ) -> tuple[Tensor, Tensor | None]:
        needs_x, needs_gate, needs_up = ctx.needs_input_grad[:3]
        first, saved_gate_up = gate_up.for_training(recipe, needs_x)
        second, saved_down = down.for_training(recipe, True)
        if topk_weights is None:
            routing = Routing(choices)
            rows, saved_x = _gemm.quantize_input(recipe, x, choices, needs_gate or needs_up)
        else:
            routing = route(choices, gate_up.shape[0])
            # Each token is quantized once, before the gather.
            rows = recipe.forward.a.quantize_rows(x)
            saved_x = _gemm.to_save(recipe, x, rows) if needs_gate or needs_up else None
        experts = Experts(recipe, activation, routing.offsets, routing.tokens, gate_up_bias)
        routed, hidden, used = experts.forward(rows, first, second)
        ctx.recipe, ctx.activation, ctx.has_halves = recipe, activation, original_up is not None
        # Joined halves are not kept, as FSDP could not free them.
        up = original_up if saved_gate_up is not None and saved_gate_up.data is gate_up.original else None
        tensors = [hidden, up, topk_weights, gate_up_bias, down_bias, *routing]
        tether = _gemm.save(ctx, [saved_x, saved_gate_up, saved_down, used], tensors, x)
        return combine(routing, routed, down_bias, topk_weights), tether

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: list[Any], gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate_up, down, used), (hidden, up, topk_weights, gate_up_bias, down_bias, *sort) = _gemm.restore(
            ctx, saved
        )
        if not torch.compiler.is_compiling():
            # Unless the graph is retained, this lets `hidden` go before the largest tensor is made.
            ctx.maybe_clear_saved_tensors()
        needs_down, needs_weights, needs_gate_up_bias, needs_down_bias = ctx.needs_input_grad[3:7]
        routing = Routing(guard_compiled(sort[0], gradient), *sort[1:])
        experts = Experts(ctx.recipe, ctx.activation, routing.offsets, routing.tokens, gate_up_bias)
        gradient = gradient.contiguous()
        if topk_weights is None:
            row_weights = torch.ones_like(gradient[:, 0], dtype=torch.float32)
        else:
            row_weights = topk_weights.flatten()[routing.slots]

        grad_hidden, weighted, dots = experts.differentiate(gradient, row_weights, down, hidden, used)
        del hidden, used
        grad_topk_weights = grad_weights(routing, gradient, dots, down_bias) if needs_weights else None
        grad_down = experts.grad_down(gradient, weighted) if needs_down else None
        del weighted, dots
        grad_biases = (
            experts.grad_gate_up_bias(grad_hidden) if needs_gate_up_bias else None,
            grad_bias(routing, gradient, row_weights) if needs_down_bias else None,
        )
        grad_x, grad_gate_up = _gemm.backward(
            ctx.recipe,
            grad_hidden,
            x,
            gate_up if up is None else gate_up._replace(data=_gemm.join(gate_up.data, up)),
            routing.offsets,
            routing.tokens,
            lambda rows: combine(routing, rows),
        )
        halves = (
            grad_gate_up.chunk(2, 1) if ctx.has_halves and grad_gate_up is not None else (grad_gate_up, None)
        )
        return grad_x, *halves, grad_down, grad_topk_weights, *grad_biases, *[None] * 5

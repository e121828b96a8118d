"""The three stages put together: under autograd, or as one op where no gradient is wanted."""

from typing import Any

import torch
from torch import Tensor

from .. import _gemm
from .._first_order import first_order, guard_compiled
from .._formats import Bf16, LowRank, Operand
from .._gemm import Weight, needs_gradient
from .._recipe import Recipe
from .._tracing import distinct
from ._combine import combine, grad_bias, grad_weights
from ._experts import Experts
from ._inference import Biases, infer
from ._lora import Lora, pair_gradients
from ._route import Routing, route

Loras = tuple[Lora | None, Lora | None]


def run(
    recipe: Recipe,
    activation: str,
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    choices: Tensor,
    topk_weights: Tensor | None,
    biases: Biases = (None, None),
    loras: Loras = (None, None),
) -> Tensor:
    """The layer, on checked arguments.

    `choices` are the ids of the experts. With no `topk_weights`, they are the offsets of sorted rows.
    """
    pairs = *(loras[0] or (None, None)), *(loras[1] or (None, None))
    leaves = x, gate_up.original, gate_up.up, down.original, topk_weights, *biases, *pairs
    if needs_gradient(*leaves):
        return _Layer.apply(*distinct(*leaves), choices, recipe, activation, gate_up, down)[0]
    if topk_weights is not None and loras[0] is None and loras[1] is None:
        first, second = gate_up.along_k(recipe), down.along_k(recipe)
        return infer(recipe, activation, Operand(Bf16.name, x), first, second, choices, topk_weights, biases)
    routing = Routing(choices) if topk_weights is None else route(choices, gate_up.shape[0])
    experts = Experts(recipe, activation, routing.offsets, routing.tokens, biases[0], *loras)
    return combine(
        routing, experts.forward(x, experts.quantize_input(x)[0], gate_up, down)[0], biases[1], topk_weights
    )


def _loras(pairs: list[Any]) -> Loras:
    return None if pairs[0] is None else Lora(*pairs[:2]), None if pairs[2] is None else Lora(*pairs[2:])


class _Layer(torch.autograd.Function):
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
        gate_up_a: Tensor | None,
        gate_up_b: Tensor | None,
        down_a: Tensor | None,
        down_b: Tensor | None,
        choices: Tensor,
        recipe: Recipe,
        activation: str,
        gate_up: Weight,
        down: Weight,
    ) -> tuple[Tensor, Tensor | None]:
        needs_x, needs_gate, needs_up = ctx.needs_input_grad[:3]
        routing = Routing(choices) if topk_weights is None else route(choices, gate_up.shape[0])
        pairs = [gate_up_a, gate_up_b, down_a, down_b]
        experts = Experts(recipe, activation, routing.offsets, routing.tokens, gate_up_bias, *_loras(pairs))
        rows, saved_x = experts.quantize_input(x, needs_gate or needs_up)
        routed, hidden, inners, saved = experts.forward(x, rows, gate_up, down, True, needs_x)
        ctx.recipe, ctx.activation, ctx.has_halves = recipe, activation, original_up is not None
        lora_x = None if gate_up_a is None else x
        tensors = [hidden, lora_x, *inners, topk_weights, gate_up_bias, down_bias, *pairs, *routing]
        tether = _gemm.save(ctx, [saved_x, *saved], tensors, x)
        return combine(routing, routed, down_bias, topk_weights), tether

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: list[Any], gradient: Tensor) -> tuple[Tensor | None, ...]:
        (
            (x, gate_up, down, used),
            (hidden, lora_x, inner, down_inner, topk_weights, gate_up_bias, down_bias, *rest),
        ) = _gemm.restore(ctx, saved)
        if not torch.compiler.is_compiling():
            # Unless the graph is retained, this lets `hidden` go before the largest tensor is made.
            ctx.maybe_clear_saved_tensors()
        needs_down, needs_weights, needs_gate_up_bias, needs_down_bias = ctx.needs_input_grad[3:7]
        gate_up_lora, down_lora = _loras(rest[:4])
        routing = Routing(guard_compiled(rest[4], gradient), *rest[5:])
        offsets, tokens = routing.offsets, routing.tokens
        experts = Experts(ctx.recipe, ctx.activation, offsets, tokens, gate_up_bias, gate_up_lora, down_lora)
        gradient = gradient.contiguous()
        if topk_weights is None:
            row_weights = torch.ones_like(gradient[:, 0], dtype=torch.float32)
        else:
            row_weights = topk_weights.flatten()[routing.slots]

        trains_all = needs_down and x is not None and gate_up is not None
        rows = experts.quantize_gradient(gradient)
        upstream = Operand(Bf16.name, gradient, tokens=tokens)
        added: LowRank = () if down_lora is None else down_lora.backward(upstream, offsets)
        weighted, grad_hidden, dots = experts.differentiate(
            rows, added, row_weights, down, hidden, used, trains_all
        )
        del down, hidden, used
        grad_topk_weights = grad_weights(routing, gradient, dots, down_bias) if needs_weights else None
        grad_down = experts.grad_down(gradient, rows, weighted) if needs_down else None
        grad_pairs: list[Tensor | None] = [None] * 4
        if added and any(ctx.needs_input_grad[9:11]):
            down_inner = (down_inner * row_weights[:, None]).bfloat16()
            grad_pairs[2:] = pair_gradients(
                upstream, added[0], Operand(Bf16.name, weighted), down_inner, offsets
            )
        del rows, weighted, dots
        added = (
            () if gate_up_lora is None else gate_up_lora.backward(Operand(Bf16.name, grad_hidden), offsets)
        )
        if added and any(ctx.needs_input_grad[7:9]):
            upstream, source = Operand(Bf16.name, grad_hidden), Operand(Bf16.name, lora_x, tokens=tokens)
            grad_pairs[:2] = pair_gradients(upstream, added[0], source, inner, offsets)
            del upstream
        grad_biases = (
            experts.grad_gate_up_bias(grad_hidden) if needs_gate_up_bias else None,
            grad_bias(routing, gradient, row_weights) if needs_down_bias else None,
        )

        inputs = [grad_hidden, x, gate_up]
        del grad_hidden, x, gate_up
        grad_x, grad_gate_up = _gemm.backward(
            ctx.recipe,
            inputs,
            offsets,
            tokens,
            lambda rows: combine(routing, rows),
            ctx.has_halves,
            added=added,
        )
        halves = (
            grad_gate_up.unbind() if ctx.has_halves and grad_gate_up is not None else (grad_gate_up, None)
        )
        return grad_x, *halves, grad_down, grad_topk_weights, *grad_biases, *grad_pairs, *[None] * 5

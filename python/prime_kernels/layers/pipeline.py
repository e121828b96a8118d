"""The expert layer's forward and backward: route, first projection, activation, second projection, combine.

The GEMMs gather each routed row from its token, so no gathered copy of `x` is kept. With gradients, the layer
is two autograd Functions, `_Start` and `_Finish`. The docstring of `_Start` says why.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.torch_private import is_traced
from ..formats import ACTIVATION_FORMATS, BF16, FP8_BLOCK, GRADIENT_FORMATS, MXFP8
from ..formats.base import dequantize_rows
from ..formats.bf16 import bf16
from ..recipe import Recipe
from .autograd import Gradients, State, first_order, guard_compiled, needs_gradient, save
from .epilogues import activate, differentiate
from .gemm import Gemm, Operand
from .nesting import nestable
from .projection import Parameters, Projection, quantize_input
from .rollout import Lora, infer
from .routing import Routing, route
from .tracing import traced_whole

# The formats to which the first GEMM's epilogue can quantize the activations.
_FP8_ROWS = MXFP8.name, FP8_BLOCK.name

# A function that runs the second GEMM and the combine. It can be called only once.
Finish = Callable[[], Tensor]
_PARAMETER_COUNT = len(Parameters._fields)


@nestable
class Layer(NamedTuple):
    """A layer whose arguments have been checked."""

    recipe: Recipe
    activation: str
    gate_up: Projection
    down: Projection
    # Each token's LoRA adapter. If it is set, each LoRA matrix has an axis of adapters before its rank axis.
    adapter_ids: Tensor | None = None

    def run(self, x: Tensor, choices: Tensor, topk_weights: Tensor | None) -> Tensor:
        """Runs the layer. `choices` is `topk_ids`, or the sorted rows' offsets if `topk_weights` is None."""
        return _run(self, x, choices, topk_weights)[0]

    def start(
        self, x: Tensor, choices: Tensor, topk_weights: Tensor | None, needs: "_Needs | None"
    ) -> tuple[Finish, tuple[State, State, State]]:
        """Runs the layer up to, but not including, its second GEMM. `needs` is None if no gradient is needed.

        Returns a function that runs the rest, and three states for the backward pass: the layer's own
        tensors, and what each of the two projections saved.
        """
        recipe, activation, first_projection, second_projection, _ = self
        first, second, trains = first_projection.parameters, second_projection.parameters, needs is not None
        needs_gate_up = needs is not None and (needs.gate_up.weight or needs.gate_up.up)
        if topk_weights is None:
            routing = Routing(choices)
            rows = quantize_input(recipe, x, choices, needs_gate_up and recipe.exact)
        else:
            routing = route(choices, first_projection.shape[0])
            # Each token is quantized once, before any gather.
            format = ACTIVATION_FORMATS[recipe.activation_format]
            rows = Operand(x, format.quantize_rows(x, recipe), None, routing.tokens)
        offsets, slots, tokens, positions = routing
        gemm, gate_up = first_projection.forward(recipe, rows, offsets, needs is not None and needs.x)
        if needs_gate_up:
            transposes = GRADIENT_FORMATS[recipe.weight_gradient_format].transposes(gemm.a, recipe)
            gate_up |= rows.for_gradient(recipe, keeps_rows=transposes)
        if needs is not None and needs.gate_up.lora_a:
            gate_up["lora_x"] = x

        quantizes = recipe.activation_format in _FP8_ROWS and first.lora_a is None and second.lora_a is None
        activated, hidden = activate(gemm, first.bias, activation, trains, quantizes)
        activated = Operand(None, activated) if quantizes else quantize_input(recipe, activated, offsets)
        # Free the first GEMM's operands before the second weight is quantized, to lower the peak memory.
        del gemm, rows
        gemm, down = second_projection.forward(recipe, activated, offsets, trains)
        # The quantized activations are saved only if the recipe's gradients start from them. Otherwise the
        # backward pass recomputes the activations from `hidden`.
        if recipe.saves_quantized and recipe.activation_format != BF16.name:
            down["activated"] = activated.rows
        tensors = {
            "hidden": hidden,
            "offsets": offsets,
            "slots": slots,
            "tokens": tokens,
            "positions": positions,
            "topk_weights": topk_weights,
            "gate_up_bias": first.bias,
            "down_bias": second.bias,
        }
        # The closure pops the GEMM from this list, so that its operands are freed as soon as it has run.
        gemms = [gemm._replace(is_activated=quantizes)]
        return lambda: routing.combine(gemms.pop().run(), second.bias, topk_weights), (tensors, gate_up, down)


@traced_whole
def _run(layer: Layer, x: Tensor, choices: Tensor, topk_weights: Tensor | None) -> list[Tensor]:
    recipe, first, second = layer.recipe, layer.gate_up.parameters, layer.down.parameters
    if needs_gradient(x, topk_weights, *first, *second):
        anchor, finish, _ = _Start.apply(layer, choices, x, topk_weights, *first, *second)
        return [_Finish.apply(anchor, finish)]
    if topk_weights is None:
        return [layer.start(x, choices, topk_weights, None)[0]()]
    weights = layer.gate_up.weight(recipe)[0], layer.down.weight(recipe)[0]
    lora = Lora(first.lora_a, first.lora_b, second.lora_a, second.lora_b, layer.adapter_ids)
    biases = first.bias, second.bias
    return [infer(recipe, layer.activation, bf16(x), *weights, choices, topk_weights, *biases, lora)]


class _Needs(NamedTuple):
    """Says which inputs of `_Start` need a gradient."""

    x: bool
    topk_weights: bool
    gate_up: Parameters
    down: Parameters


class _Finish(torch.autograd.Function):
    """Runs the second GEMM and the combine. It saves nothing, and passes the gradient on to `_Start`.

    `anchor` is the output of `_Start` that has the shape of the layer's output, and so can take its gradient.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, finish: Finish) -> Tensor:
        return finish()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return gradient, None


class _Start(torch.autograd.Function):
    """Runs the layer up to its second GEMM, and computes the whole layer's backward pass.

    Activation checkpointing stops recomputing as soon as the last tensor has been saved. This Function saves
    everything before `_Finish` runs, so a recomputation can skip the second GEMM and the combine.
    """

    @staticmethod
    def forward(
        ctx: Any, layer: Layer, choices: Tensor, x: Tensor, topk_weights: Tensor | None, *parameters: Any
    ) -> tuple[Tensor, Finish, Tensor | None]:
        _, _, needs_x, needs_topk_weights, *flags = ctx.needs_input_grad
        first, second = Parameters(*flags[:_PARAMETER_COUNT]), Parameters(*flags[_PARAMETER_COUNT:])
        ctx.needs = _Needs(needs_x, needs_topk_weights, first, second)
        ctx.recipe, ctx.activation = layer.recipe, layer.activation
        ctx.in_halves = layer.gate_up.parameters.up is not None
        finish, states = layer.start(x, choices, topk_weights, ctx.needs)
        return x.detach(), finish, save(ctx, x, *states)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: State, gate_up: State, down: State, gradient: Tensor, _: None) -> Gradients:
        if not is_traced(gradient):
            # Unless the graph is retained, this drops autograd's references to the saved tensors. `hidden`
            # can then be freed before the largest gradient is allocated.
            ctx.maybe_clear_saved_tensors()
        recipe, needs, bias, tokens = ctx.recipe, ctx.needs, saved["gate_up_bias"], saved["tokens"]
        offsets, gradient = guard_compiled(saved["offsets"], gradient), gradient.contiguous()
        routing = Routing(offsets, saved["slots"], tokens, saved["positions"])
        if tokens is None:
            row_weights = torch.ones_like(gradient[:, 0], dtype=torch.float32)
        else:
            row_weights = saved["topk_weights"].take(saved["slots"].long())
        # `differentiate` can return its results in MXFP8 instead of BF16, but then it always makes three
        # operands: one for the gradient of `x`, and one for the gradient of each weight. So we ask for MXFP8
        # only if all three gradients are needed and run in MXFP8, and nothing else needs the BF16 values.
        to_mxfp8 = (
            recipe.input_gradient_format == MXFP8.name
            and (needs.x and (needs.gate_up.weight or needs.gate_up.up) and needs.down.weight)
            and not ("activated" in down or bias is not None or "lora" in gate_up or "lora" in down)
        )

        # Runs the second projection's input gradient, with the activation's derivative as its epilogue. That
        # fills in both projections' states, and returns the gradient of `topk_weights`.
        def through_activation(gemm: Gemm) -> Tensor | None:
            activated = dequantize_rows(down.pop("activated"), offsets) if "activated" in down else None
            weighted, gate_up["gradient"], dots = differentiate(
                gemm, bias, ctx.activation, saved.pop("hidden"), activated, row_weights, to_mxfp8
            )
            down.update(weighted)
            return routing.grad_weights(gradient, dots, saved["down_bias"]) if needs.topk_weights else None

        format = GRADIENT_FORMATS[recipe.input_gradient_format]
        rows = format.quantize_rows(gradient, recipe, offsets if tokens is None else None)
        down["gradient"], down["row_weights"] = Operand(gradient, rows, None, tokens), row_weights
        del rows
        grad_topk_weights, grad_down = Projection.backward(
            recipe, down, True, needs.down, offsets, through_activation
        )
        grad_x, grad_gate_up = Projection.backward(
            recipe,
            gate_up,
            needs.x,
            needs.gate_up,
            offsets,
            lambda gemm: routing.combine(gemm.run()),
            tokens,
            ctx.in_halves,
        )
        return None, None, grad_x, grad_topk_weights, *grad_gate_up, *grad_down

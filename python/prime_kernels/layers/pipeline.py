"""The expert layer's stages put together: route, first projection, activation, second projection, combine.

The GEMMs gather each routed row from its token, so no gathered copy of `x` is kept.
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
from .rows import new_anchor
from .tracing import traced_whole

# Runs the second GEMM and the combine, once.
# The formats that the first GEMM's epilogue can write.
_FP8_ROWS = MXFP8.name, FP8_BLOCK.name

Finish = Callable[[], Tensor]


@nestable
class Layer(NamedTuple):
    """A layer whose arguments have been checked."""

    recipe: Recipe
    activation: str
    gate_up: Projection
    down: Projection
    # With these, each LoRA pair has an axis of adapters before its rank.
    adapter_ids: Tensor | None = None

    def run(self, x: Tensor, choices: Tensor, topk_weights: Tensor | None) -> Tensor:
        """`choices` are the experts' ids, or with no `topk_weights`, the offsets of sorted rows."""
        return _run(self, x, choices, topk_weights)[0]

    def start(
        self, x: Tensor, choices: Tensor, topk_weights: Tensor | None, needs: "_Needs | None"
    ) -> tuple[Finish, State]:
        """Runs the layer up to its second GEMM. Returns the rest, and the backward pass's state."""
        recipe, trains = self.recipe, needs is not None
        first, second = self.gate_up.parameters, self.down.parameters
        needs_gate_up = needs is not None and (needs.gate_up.weight or needs.gate_up.up)
        routing = Routing(choices) if topk_weights is None else route(choices, self.gate_up.shape[0])
        rows = _quantize_tokens(recipe, x, routing, needs_gate_up)
        gemm, gate_up = self.gate_up.forward(recipe, rows, routing.offsets, needs is not None and needs.x)
        if needs_gate_up:
            transposes = rows.rows is not None and GRADIENT_FORMATS[recipe.weight_gradient_format].transposes(
                rows.rows, recipe
            )
            gate_up["x"] = (rows._replace(original=None) if transposes else rows).for_gradient(recipe)
            gate_up["in_halves"] = first.up is not None
        if needs is not None and needs.gate_up.lora_a:
            gate_up["lora_x"] = Operand(bf16(x), tokens=routing.tokens)

        quantizes = recipe.activation_format in _FP8_ROWS and first.lora_a is None and second.lora_a is None
        activated, hidden = activate(gemm, first.bias, self.activation, trains, quantizes)
        if activated.original is not None:
            activated = quantize_input(recipe, activated.original.codes, routing.offsets)
        # Each large tensor is freed before the next is made.
        del gemm, rows
        gemm, down = self.down.forward(recipe, activated, routing.offsets, trains)
        state: State = {"gate_up": gate_up, "down": down, "hidden": hidden, "routing": routing}
        state |= {"topk_weights": topk_weights, "gate_up_bias": first.bias, "down_bias": second.bias}
        # Otherwise the backward pass computes the second GEMM's rows from `hidden`.
        if recipe.saves_quantized and recipe.activation_format != BF16.name:
            state["activated"] = activated.rows
        gemms = [gemm]
        return lambda: routing.combine(gemms.pop().run(), second.bias, topk_weights), state


@traced_whole
def _run(layer: Layer, x: Tensor, choices: Tensor, topk_weights: Tensor | None) -> list[Tensor]:
    recipe, first, second = layer.recipe, layer.gate_up.parameters, layer.down.parameters
    if needs_gradient(x, topk_weights, *first, *second):
        anchor, finish, _ = _Start.apply(layer, choices, x, topk_weights, *first, *second)
        return [_Finish.apply(anchor, finish)]
    if topk_weights is None:
        return [layer.start(x, choices, topk_weights, None)[0]()]
    gate_up, down = layer.gate_up.weight(recipe)[0].rows, layer.down.weight(recipe)[0].rows
    assert gate_up is not None and down is not None
    weights, biases = (gate_up, down), (first.bias, second.bias)
    lora = Lora(first.lora_a, first.lora_b, second.lora_a, second.lora_b, layer.adapter_ids)
    return [infer(recipe, layer.activation, bf16(x), *weights, choices, topk_weights, *biases, lora)]


class _Needs(NamedTuple):
    """Says which inputs of `_Start` need a gradient."""

    x: bool
    topk_weights: bool
    gate_up: Parameters
    down: Parameters

    @staticmethod
    def of(ctx: Any) -> "_Needs":
        _layer, _choices, x, topk_weights, *parameters = ctx.needs_input_grad
        count = len(Parameters._fields)
        return _Needs(x, topk_weights, Parameters(*parameters[:count]), Parameters(*parameters[count:]))


def _quantize_tokens(recipe: Recipe, x: Tensor, routing: Routing, trains: bool) -> Operand:
    """Quantizes each token once, before any gather."""
    if routing.tokens is None:
        return quantize_input(recipe, x, routing.offsets, trains and recipe.exact)
    rows = ACTIVATION_FORMATS[recipe.activation_format].quantize_rows(x, recipe)
    return Operand(bf16(x), rows, tokens=routing.tokens)


class _Finish(torch.autograd.Function):
    """Hands the output's gradient to `_Start`, through an anchor that takes no memory."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, finish: Finish) -> Tensor:
        return finish()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return gradient, None


class _Start(torch.autograd.Function):
    """Saves before the second GEMM. A checkpoint's recomputation ends at the last save, and so skips it."""

    @staticmethod
    def forward(
        ctx: Any, layer: Layer, choices: Tensor, x: Tensor, topk_weights: Tensor | None, *parameters: Any
    ) -> tuple[Tensor, Finish, Tensor | None]:
        ctx.recipe, ctx.activation = layer.recipe, layer.activation
        finish, state = layer.start(x, choices, topk_weights, _Needs.of(ctx))
        return new_anchor(x, x.shape[1]), finish, save(ctx, x, state)

    @staticmethod
    @first_order
    def backward(ctx: Any, state: State, gradient: Tensor, _: None) -> Gradients:
        if not is_traced(gradient):
            # Unless the graph is retained, this lets `hidden` go before the largest tensor is made.
            ctx.maybe_clear_saved_tensors()
        recipe, needs, gate_up, down = ctx.recipe, _Needs.of(ctx), state["gate_up"], state["down"]
        routing = state["routing"]._replace(offsets=guard_compiled(state["routing"].offsets, gradient))
        offsets, tokens, gradient = routing.offsets, routing.tokens, gradient.contiguous()
        if tokens is None:
            row_weights = torch.ones_like(gradient[:, 0], dtype=torch.float32)
        else:
            row_weights = state["topk_weights"].flatten()[routing.slots]
        # The epilogue writes MXFP8 itself if only MXFP8 GEMMs read its results, and they read every form.
        is_plain = "activated" not in state and state["gate_up_bias"] is None
        trains_all = needs.down.weight and "x" in gate_up and "weight" in gate_up
        has_lora = "lora" in gate_up or "lora" in down
        to_mxfp8 = recipe.input_gradient_format == MXFP8.name and is_plain and trains_all and not has_lora

        def through_activation(gemm: Gemm) -> Tensor | None:
            activated = dequantize_rows(state.pop("activated"), offsets) if "activated" in state else None
            down["x"], gate_up["gradient"], dots = differentiate(
                gemm,
                state["gate_up_bias"],
                ctx.activation,
                state.pop("hidden"),
                activated,
                row_weights,
                to_mxfp8,
            )
            down["lora_x"] = down["x"]
            return routing.grad_weights(gradient, dots, state["down_bias"]) if needs.topk_weights else None

        format = GRADIENT_FORMATS[recipe.input_gradient_format]
        rows = format.quantize_rows(gradient, recipe, offsets if tokens is None else None)
        down["gradient"], down["row_weights"] = Operand(bf16(gradient), rows, tokens=tokens), row_weights
        del rows
        grad_topk_weights, grad_down = Projection.backward(
            recipe, down, needs.down, offsets, through_activation
        )
        grad_x, grad_gate_up = Projection.backward(
            recipe, gate_up, needs.gate_up, offsets, lambda gemm: routing.combine(gemm.run())
        )
        return None, None, grad_x, grad_topk_weights, *grad_gate_up, *grad_down

"""`moe` and `grouped_experts`, and the checks of their arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._activations import Activation, checked_tag, inputs_of
from .._cache import WeightCache, cached
from .._checks import (
    autocast_input,
    check_beside,
    check_dtype,
    check_like,
    check_placed,
    check_rank,
    check_tensor,
    check_weight_shape,
    checked_weight,
    wrong_shape,
)
from .._formats.options import FourOverSix
from .._frozen import QuantizedExperts, checked_forms, with_quantized
from .._gemm import Weight
from .._recipe import Recipe, checked_recipe
from ._autograd import Loras, run
from ._inference import ROUTING_DTYPES, Biases, infer_unchecked
from ._lora import Pair, checked_lora

GateUp = Tensor | QuantizedExperts | tuple[Tensor, Tensor]


def moe(
    x: Tensor,
    gate_up: GateUp,
    down: Tensor | QuantizedExperts,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    recipe: str = "bf16",
    four_over_six: bool | FourOverSix = False,
    activation: Activation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    arithmetic: str = "flashinfer",
    scale_search: bool = False,
    backward: str = "dequant_bf16",
    exact: bool = False,
    gate_up_quantized: QuantizedExperts | None = None,
    down_quantized: QuantizedExperts | None = None,
    weight_cache: WeightCache | None = None,
    gate_up_lora: Pair | None = None,
    down_lora: Pair | None = None,
) -> Tensor:
    """Sends each token of `x [T, K]` through its experts, and sums their outputs under `topk_weights`.

    Args:
        gate_up: `[E, 2I, K]`, the gate's rows first; `[E, I, K]` for "relu2". BF16, or frozen by
            `quantize_experts`. Or `(gate, up)`, each `[E, I, K]` in BF16.
        down: `[E, K, I]`, likewise.
        topk_ids: `[T, top_k]`, int32 or int64. -1 and `E` mean no expert.
        recipe: "bf16", "mxfp8", "nvfp4", or "nvfp4_a16" for the weights alone.
        activation: "swiglu", "swiglu_clamped" (gpt-oss's), "geglu", "geglu_tanh", "relu2", a `ClampedSwiGLU`
            or a `SoftCappedSwiGLU`.
        four_over_six, arithmetic, scale_search, backward: for NVFP4, as in `nvfp4_moe.grouped_gemm`.
        exact: for MXFP8 GEMMs, as in `mxfp8_moe.grouped_gemm`.
        gate_up_quantized, down_quantized: `quantize_experts` of a weight that is trained, if already at hand.
        weight_cache: a dict that keeps this layer's quantized weights, until the caller clears it.
        gate_up_lora, down_lora: `(a [E, r, K], b [E, N, r])` for a weight `[E, N, K]`, to add `b @ a`.
    """
    options = checked_recipe(recipe, four_over_six, arithmetic, backward, exact, scale_search)
    activation = checked_tag(activation)
    x = autocast_input(x)
    is_plain = gate_up_quantized is None and down_quantized is None and weight_cache is None
    if is_plain and gate_up_lora is None and down_lora is None and not torch.compiler.is_compiling():
        biases = gate_up_bias, down_bias
        result = infer_unchecked(options, activation, x, gate_up, down, topk_ids, topk_weights, biases)
        if result is not None:
            return result
    check_tensor("x", x, torch.bfloat16, ("T", "K"))
    weights, biases = _checked_experts(
        x, options, activation, (gate_up, gate_up_quantized, gate_up_bias), (down, down_quantized, down_bias)
    )
    check_dtype("topk_ids", topk_ids, torch.int32, torch.int64)
    check_rank("topk_ids", topk_ids, ("T", "top_k"))
    shape = x.shape[0], topk_ids.shape[1]
    check_placed("topk_ids", topk_ids, shape, x)
    check_dtype("topk_weights", topk_weights, *ROUTING_DTYPES)
    check_placed("topk_weights", topk_weights, shape, x)
    loras = _checked_loras(gate_up_lora, down_lora, weights, x)
    first, second = cached(weight_cache, options, x.device, *weights)
    return run(options, activation, x, first, second, topk_ids, topk_weights.float(), biases, loras)


def grouped_experts(
    rows: Tensor,
    gate_up: GateUp,
    down: Tensor | QuantizedExperts,
    offs: Tensor,
    *,
    recipe: str = "bf16",
    four_over_six: bool | FourOverSix = False,
    activation: Activation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    arithmetic: str = "flashinfer",
    scale_search: bool = False,
    backward: str = "dequant_bf16",
    exact: bool = False,
    gate_up_quantized: QuantizedExperts | None = None,
    down_quantized: QuantizedExperts | None = None,
    weight_cache: WeightCache | None = None,
    gate_up_lora: Pair | None = None,
    down_lora: Pair | None = None,
) -> Tensor:
    """`moe` on `rows [M, K]` that are sorted by expert: expert `e` owns rows `offs[e - 1] .. offs[e]`.

    A row has the bits of `moe` with that one expert and a weight of 1. The other arguments are `moe`'s.
    """
    options = checked_recipe(recipe, four_over_six, arithmetic, backward, exact, scale_search)
    activation = checked_tag(activation)
    rows = autocast_input(rows)
    check_tensor("rows", rows, torch.bfloat16, ("M", "K"))
    weights, biases = _checked_experts(
        rows,
        options,
        activation,
        (gate_up, gate_up_quantized, gate_up_bias),
        (down, down_quantized, down_bias),
    )
    check_like("offs", offs, torch.int32, weights[0].shape[:1], rows)
    loras = _checked_loras(gate_up_lora, down_lora, weights, rows)
    first, second = cached(weight_cache, options, rows.device, *weights)
    return run(options, activation, rows, first, second, offs, None, biases, loras)


# A weight, what stands in for its quantized forms, and its bias.
_Projection = tuple[Any, QuantizedExperts | None, Tensor | None]


def _checked_experts(
    x: Tensor, recipe: Recipe, activation: str, gate_up: _Projection, down: _Projection
) -> tuple[tuple[Weight, Weight], Biases]:
    if isinstance(gate_up[0], (tuple, list)):
        first = with_quantized("gate_up", _checked_halves(gate_up[0], activation, x), gate_up[1], recipe, x)
    else:
        first = checked_forms("gate_up", *gate_up[:2], recipe, x)
    second = checked_forms("down", *down[:2], recipe, x)
    check_projections(x, ("gate_up", first.shape), ("down", second.shape), activation)
    biases = autocast_input(gate_up[2]), autocast_input(down[2])
    if biases[0] is not None:
        check_like("gate_up_bias", biases[0], torch.bfloat16, first.shape[:2], x)
    if biases[1] is not None:
        check_like("down_bias", biases[1], torch.bfloat16, second.shape[:2], x)
    return (first, second), biases


def _checked_loras(first: Pair | None, second: Pair | None, weights: Sequence[Weight], x: Tensor) -> Loras:
    return (
        checked_lora("gate_up_lora", first, weights[0].shape, x),
        checked_lora("down_lora", second, weights[1].shape, x),
    )


def _checked_halves(halves: Sequence[Tensor], activation: str, x: Tensor) -> Weight:
    if len(halves) != inputs_of(activation) or len(halves) != 2:
        raise ValueError(
            "gate_up must be one weight, or (gate, up) for a gated activation, "
            f"but got {len(halves)} for {activation}"
        )
    gate, up = checked_weight("gate_up[0]", halves[0], ("E", "N", "K")), autocast_input(halves[1])
    check_beside("gate_up[0]", gate, "x", x)
    check_like("gate_up[1]", up, torch.bfloat16, gate.shape, x)
    shape = gate.shape[0], 2 * gate.shape[1], gate.shape[2]
    check_weight_shape("gate_up", shape, ("E", "N", "K"))
    return Weight(shape, gate, up=up)


Named = tuple[str, tuple[int, ...]]


def check_projections(x: Tensor, first: Named, second: Named, activation: str) -> None:
    """Checks that two weights, each of which suits a GEMM, make a layer for `x`."""
    experts, hidden, k = first[1]
    if k != x.shape[1]:
        raise wrong_shape(*first, f"be [E, N, K] with K = {x.shape[1]}, the width of x")
    wanted = experts, k, hidden // inputs_of(activation)
    if tuple(second[1]) != wanted:
        name = activation.partition(" ")[0]
        raise wrong_shape(*second, f"have shape {list(wanted)}, to match {first[0]} under {name}")

"""`moe`, and the checks of its arguments."""

import torch
from torch import Tensor

from .._checks import (
    autocast_input,
    check_choice,
    check_dtype,
    check_like,
    check_rank,
    check_tensor,
    wrong_shape,
)
from .._frozen import QuantizedExperts, checked_forms
from .._recipe import checked_recipe
from ._autograd import run
from ._experts import ACTIVATIONS


def moe(
    x: Tensor,
    gate_up: Tensor | QuantizedExperts,
    down: Tensor | QuantizedExperts,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    recipe: str = "bf16",
    four_over_six: bool = False,
    activation: str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    arithmetic: str = "flashinfer",
    backward: str = "dequant_bf16",
    exact: bool = False,
    gate_up_quantized: QuantizedExperts | None = None,
    down_quantized: QuantizedExperts | None = None,
) -> Tensor:
    """Sends each token of `x [T, K]` through its experts, and sums their outputs under `topk_weights`.

    Args:
        gate_up: `[E, 2I, K]`, the gate's rows first; `[E, I, K]` for "relu2". BF16, or frozen by
            `quantize_experts`.
        down: `[E, K, I]`, likewise.
        topk_ids: `[T, top_k]`, int32 or int64. -1 and `E` mean no expert.
        recipe: "bf16", "mxfp8", "nvfp4", or "nvfp4_a16" for the weights alone.
        activation: "swiglu", "swiglu_clamped" (gpt-oss's), "geglu", "geglu_tanh" or "relu2".
        four_over_six, arithmetic, backward: for the NVFP4 recipes, as in `nvfp4_moe.grouped_gemm`.
        exact: for MXFP8 GEMMs, as in `mxfp8_moe.grouped_gemm`.
        gate_up_quantized, down_quantized: `quantize_experts` of a weight that is trained, if already at hand.
    """
    options = checked_recipe(recipe, four_over_six, arithmetic, backward, exact)
    check_choice("activation", activation, tuple(ACTIVATIONS))

    x, gate_up_bias, down_bias = autocast_input(x), autocast_input(gate_up_bias), autocast_input(down_bias)
    check_tensor("x", x, torch.bfloat16, ("T", "K"))
    first = checked_forms("gate_up", gate_up, gate_up_quantized, options, x)
    second = checked_forms("down", down, down_quantized, options, x)
    check_projections(x, ("gate_up", first.shape), ("down", second.shape), activation)
    for name, bias, weight in (("gate_up_bias", gate_up_bias, first), ("down_bias", down_bias, second)):
        if bias is not None:
            check_like(name, bias, torch.bfloat16, weight.shape[:2], x)

    check_dtype("topk_ids", topk_ids, torch.int32, torch.int64)
    check_rank("topk_ids", topk_ids, ("T", "top_k"))
    check_like("topk_ids", topk_ids, topk_ids.dtype, (x.shape[0], topk_ids.shape[1]), x)
    check_dtype("topk_weights", topk_weights, torch.float32, torch.bfloat16, torch.float16)
    check_like("topk_weights", topk_weights, topk_weights.dtype, topk_ids.shape, x)
    return run(
        options, activation, x, first, second, topk_ids, topk_weights.float(), (gate_up_bias, down_bias)
    )


Named = tuple[str, tuple[int, ...]]


def check_projections(x: Tensor, first: Named, second: Named, activation: str) -> None:
    """Checks that two weights, each of which suits a GEMM, make a layer for `x`."""
    experts, hidden, k = first[1]
    if k != x.shape[1]:
        raise wrong_shape(*first, f"be [E, N, K] with K = {x.shape[1]}, the width of x")
    wanted = experts, k, hidden // ACTIVATIONS[activation]
    if tuple(second[1]) != wanted:
        raise wrong_shape(*second, f"have shape {list(wanted)}, to match {first[0]} under {activation}")

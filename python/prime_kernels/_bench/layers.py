"""The benchmark's rows for the whole expert layer, including its routing and its quantizers."""

import os
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..layers.experts import grouped_experts, moe
from . import peers
from .row import Row, Timing
from .shapes import Layer
from .timing import by_turns_us, device_us, kernels_us, peak_bytes

LayerFunction = Callable[..., Tensor]


def step(layer: LayerFunction, case: Layer, backward: bool) -> object:
    x, gate_up, down, topk_weights = case.leaves
    with torch.set_grad_enabled(backward):
        out = layer(x, gate_up, down, case.topk_ids, topk_weights)
    return torch.autograd.grad(out, case.leaves, case.gradient) if backward else out


def measure(options: dict[str, Any], backward: bool, case: Layer) -> Timing:
    """Times `moe` against compiled torch. If `options` has a `weight_cache`, the warm-up calls fill it."""
    ours = partial(step, partial(moe, **deepcopy(options)), case, backward)
    ours_us = device_us(ours, case.device)
    if backward not in case.measured:
        case.measured[backward] = device_us(partial(step, peers.compiled_layer, case, backward), case.device)
    rate = case.flop * (3 if backward else 1) / ours_us / 1e6
    return Timing(ours_us, case.measured[backward], rate, "TFLOP/s", kernels_us(ours), peak_bytes(ours))


def beside_sonic(backward: bool, case: Layer) -> Timing:
    """Times `moe` and SonicMoE in alternation, since they are close and SonicMoE's tuning heats the card."""
    ours_us, against_us = by_turns_us(
        [partial(step, layer, case, backward) for layer in (moe, peers.sonic_layer)], 31
    )
    return Timing(ours_us, against_us, case.flop * (3 if backward else 1) / ours_us / 1e6, "TFLOP/s")


def beside_loop(case: Layer) -> Timing:
    """Times a training step of `moe` on the portable back end, against a torch loop over the experts."""
    with mock.patch.dict(os.environ, PRIME_KERNELS_BACKEND="sm80"):
        ours_us, against_us = (
            device_us(partial(step, layer, case, True), case.device) for layer in (moe, peers.loop_layer)
        )
    return Timing(ours_us, against_us, 3 * case.flop / ours_us / 1e6, "TFLOP/s")


def sorted_rows(case: Layer) -> Timing:
    """Times `grouped_experts` against `moe`, forward and backward, on the same routed rows."""
    ids, order = case.topk_ids.flatten().sort(stable=True)
    x, gate_up, down, _ = case.leaves
    rows, gradient = (tensor.detach()[order // case.model.top_k] for tensor in (x, case.gradient))
    leaves, offs = (rows.requires_grad_(), gate_up, down), ids.bincount(minlength=len(down)).cumsum(0).int()
    layers = (
        partial(grouped_experts, *leaves, offs),
        partial(moe, *leaves, ids[:, None], ids[:, None] * 0 + 1.0),
    )

    def both_passes(layer: LayerFunction) -> object:
        return torch.autograd.grad(layer(), leaves, gradient)

    ours_us, against_us = by_turns_us([partial(both_passes, layer) for layer in layers])
    return Timing(ours_us, against_us, 3 * case.flop / ours_us / 1e6, "TFLOP/s")


def _row(name: str, trains: bool = True, **options: Any) -> Row:
    return Row(
        name,
        "flash_moe",
        "compiled torch in BF16",
        partial(measure, options, trains),
        parts=("layer",),
    )


def _sonic_row(name: str, backward: bool) -> Row:
    return Row(
        name,
        "flash_moe",
        "SonicMoE",
        partial(beside_sonic, backward),
        ("sm90",),
        "sonicmoe",
        ("layer",),
    )


LAYER_ROWS = (
    _row("layer_bf16_forward", trains=False),
    _row("layer_bf16"),
    _row("layer_nvfp4", recipe="nvfp4"),
    _row("layer_mxfp8", recipe="mxfp8"),
    _row("layer_mxfp8_cached", recipe="mxfp8", weight_cache={}),
    _row("layer_fp8_block", recipe="fp8_block"),
    _row("layer_fp8_block_cached", recipe="fp8_block", weight_cache={}),
    _row("layer_nvfp4_a8", recipe="nvfp4_a8"),
    _row("layer_nvfp4_a8_cached", recipe="nvfp4_a8", weight_cache={}),
    _row("layer_mxfp4_a8", recipe="mxfp4_a8"),
    _row("layer_mxfp4_a16", recipe="mxfp4_a16"),
    _row("layer_nvfp4_a16", recipe="nvfp4_a16"),
    _row("layer_nvfp4_a16_cached", recipe="nvfp4_a16", backward="dequant_mxfp8", weight_cache={}),
    Row("layer_bf16_portable", "flash_moe", "a torch loop over experts", beside_loop, parts=("layer",)),
    Row("grouped_experts", "flash_moe", "our moe on the same rows", sorted_rows, parts=("layer",)),
    _sonic_row("layer_bf16_forward_sonic", backward=False),
    _sonic_row("layer_bf16_sonic", backward=True),
)

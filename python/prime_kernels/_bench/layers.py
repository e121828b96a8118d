"""The benchmark's rows for the whole layer, routing and quantizers included."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import moe
from . import peers
from .row import Row, Timing
from .shapes import Layer
from .timing import device_us, kernels_us, peak_bytes

LayerFunction = Callable[..., Tensor]


def step(layer: LayerFunction, case: Layer, backward: bool) -> object:
    x, gate_up, down, topk_weights = case.leaves
    with torch.set_grad_enabled(backward):
        out = layer(x, gate_up, down, case.topk_ids, topk_weights)
    return torch.autograd.grad(out, case.leaves, case.gradient) if backward else out


def measure(recipe: str, peer: LayerFunction, backward: bool, case: Layer) -> Timing:
    ours = partial(step, partial(moe, recipe=recipe), case, backward)
    ours_us = device_us(ours, case.device)
    if (peer, backward) not in case.measured:
        case.measured[peer, backward] = device_us(partial(step, peer, case, backward), case.device)
    rate = case.flop * (3 if backward else 1) / ours_us / 1e6
    return Timing(ours_us, case.measured[peer, backward], rate, "TFLOP/s", kernels_us(ours), peak_bytes(ours))


def _row(name: str, recipe: str, backward: bool = True) -> Row:
    return Row(
        name,
        "flash_moe",
        "compiled torch in BF16",
        partial(measure, recipe, peers.compiled_layer, backward),
        parts=("layer",),
    )


def _sonic_row(name: str, backward: bool) -> Row:
    return Row(
        name,
        "flash_moe",
        "SonicMoE",
        partial(measure, "bf16", peers.sonic_layer, backward),
        ("sm90",),
        "sonicmoe",
        ("layer",),
    )


LAYER_ROWS = (
    _row("layer_bf16_forward", "bf16", backward=False),
    _row("layer_bf16", "bf16"),
    _row("layer_nvfp4", "nvfp4"),
    _row("layer_mxfp8", "mxfp8"),
    _sonic_row("layer_bf16_forward_sonic", backward=False),
    _sonic_row("layer_bf16_sonic", backward=True),
)

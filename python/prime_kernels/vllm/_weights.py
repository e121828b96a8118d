"""A projection's quantized parts, as vLLM's parameters hold them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import QuantizedExperts, mxfp8_moe, nvfp4_moe, quantize_experts
from .._options import QUANTIZER_DEFAULTS

_NVFP4 = "weight", "weight_scale", "weight_scale_2"
# The ends of the parameters' names.
PARTS = {"bf16": _NVFP4[:1], "mxfp8": _NVFP4[:2], "nvfp4": _NVFP4, "nvfp4_a16": _NVFP4}
_SCALE_TILE_ROWS = 128


def quantized_parts(
    weight: Tensor, recipe: str, options: dict[str, Any], shards: "dist.ProcessGroup | None"
) -> list[Tensor]:
    """With any `shards`, this one gets the values that it has in the quantized whole."""
    if recipe == "bf16":
        return [weight.data]
    options = {name: options[name] for name in options.keys() & QUANTIZER_DEFAULTS.keys()}
    if shards is None or recipe == "mxfp8":
        return list(quantize_experts(weight, recipe, forward_only=True, **options).state_dict().values())
    # NVFP4 scales an expert by its largest value. So the whole's goes in rows of its own, which are cut off.
    experts, rows, width = weight.shape
    largest = torch.linalg.vector_norm(weight, torch.inf, (1, 2), keepdim=True).float()
    dist.all_reduce(largest, dist.ReduceOp.MAX, shards)
    tiles = -(-rows // _SCALE_TILE_ROWS)
    padded = weight.new_zeros(experts, (tiles + 1) * _SCALE_TILE_ROWS, width)
    padded[:, :rows], padded[:, -1:] = weight, largest
    codes, scales, global_scales = quantized_parts(padded, recipe, options, None)
    return [
        codes[:, :rows].contiguous(),
        scales.unflatten(1, (tiles + 1, -1))[:, :-1].flatten(1).clone(),
        global_scales,
    ]


def as_experts(parts: list[Tensor]) -> Tensor | QuantizedExperts:
    if len(parts) == 1:
        return parts[0]
    if len(parts) == 2:
        return QuantizedExperts(mxfp8_moe.MXFP8Tensor(parts[0], parts[1]))
    return QuantizedExperts(nvfp4_moe.NVFP4Tensor(*parts))

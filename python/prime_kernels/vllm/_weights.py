"""A projection's quantized parts, as vLLM's parameters hold them."""

import torch
import torch.distributed as dist
from torch import Tensor

from .. import QuantizedExperts, Recipe, quantize_experts
from ..formats import BF16, FORMATS, QuantizedTensor

# The ends of vLLM's names for a format's parts, in their order.
_NAMES = "weight", "weight_scale", "weight_scale_2"


def part_names(recipe: Recipe) -> tuple[str, ...]:
    return _NAMES[: len(FORMATS[recipe.weight_format].part_names)]


def quantized_parts(weight: Tensor, recipe: Recipe, shards: "dist.ProcessGroup | None") -> list[Tensor]:
    """With any `shards`, this shard gets the values that it has in the quantized whole."""
    if recipe.weight_format == BF16.name:
        return [weight.data]
    amax = None
    if shards is not None:
        dist.all_reduce(
            amax := torch.linalg.vector_norm(weight, torch.inf, (1, 2)).float(), dist.ReduceOp.MAX, shards
        )
        amax = amax.bfloat16()
    return quantize_experts(weight, recipe, forward_only=True, amax=amax).packed.parts


def as_experts(parts: list[Tensor], recipe: Recipe) -> QuantizedExperts:
    return QuantizedExperts(QuantizedTensor(FORMATS[recipe.weight_format], *parts))

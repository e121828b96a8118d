"""Holds the weights that a layer's experts run on.

An update refills these tensors in place, so that captured CUDA graphs stay valid.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_ep_group

from .. import QuantizedExperts, Recipe, quantize_experts
from ..checkpoint import Stack
from ..formats import BF16, FORMATS, NVFP4, QuantizedTensor, forward_only_format


class ServedProjection:
    """One projection of a layer's experts, in the recipe's format.

    `parts` holds the codes, the scales and any bias as parameters, so that vLLM's sleep mode can discard
    them. `weight` and `bias` share the memory of those parts, and are what `moe` takes.
    """

    def __init__(
        self, like: Tensor, recipe: Recipe, has_bias: bool, from_4_bits: bool, is_tensor_parallel: bool
    ) -> None:
        """Allocates the parts, uninitialized.

        `like` is a BF16 weight `[E, N, K]` on the meta device. `from_4_bits` says that the engine starts from
        a quantized checkpoint, and matters only under an NVFP4 recipe.
        """
        self.recipe, self.format = recipe, FORMATS[recipe.weight_format]
        self.is_tensor_parallel = is_tensor_parallel
        self.served_format = forward_only_format(self.format, torch.get_default_device(), recipe)
        templates = dict(zip(self.format.part_names, self._quantized(like), strict=True))
        if from_4_bits and self.format is NVFP4:
            # Allocate a global scale for each row. In an NVFP4 checkpoint the gate and up projections each
            # have their own, and MXFP4 can need a different one for every row.
            templates["global_scales"] = like[:, :, 0].float()
        if has_bias:
            templates["bias"] = like[:, :, 0]
        self.parts = {
            name: torch.nn.Parameter(torch.empty(part.shape, dtype=part.dtype), requires_grad=False)
            for name, part in templates.items()
        }
        weight = QuantizedTensor(
            self.served_format, *(self.parts[name].data for name in self.format.part_names)
        )
        self.weight, self.bias = QuantizedExperts(weight), self.parts.get("bias")

    def convert(self, weight: Tensor | Stack) -> list[Tensor]:
        """Returns new values for the parts, from a BF16 weight or from a checkpoint's codes and scales.

        A weight that is already in the recipe's format keeps its values. Any other is quantized from BF16.
        """
        if isinstance(weight, Stack):
            packed = weight.packed()
            if self.format is weight.format:
                codes = self.served_format.convert(packed).codes
                return [codes, packed.block_scales, weight.factors][: len(self.format.part_names)]
            weight = QuantizedExperts(packed).dequantize()
        amax: Any = None
        if self.is_tensor_parallel and self.format is NVFP4:
            # Take each expert's amax over all ranks. A rank's shard then quantizes to the same values as that
            # part of the trainer's whole weight.
            amax = torch.linalg.vector_norm(weight, torch.inf, (1, 2)).float()
            dist.all_reduce(amax, dist.ReduceOp.MAX, get_ep_group().device_group)
            amax = amax.bfloat16()
        return self._quantized(weight, amax)

    def fill(self, values: list[Tensor]) -> None:
        for part, value in zip(self.parts.values(), values, strict=True):
            part.data.copy_(value[:, None] if value.ndim < part.ndim else value)

    def _quantized(self, weight: Tensor, amax: Tensor | None = None) -> list[Tensor]:
        if self.format is BF16:
            return [weight]
        frozen = quantize_experts(weight, self.recipe, forward_only=True, amax=amax)
        return self.served_format.convert(frozen.packed).parts

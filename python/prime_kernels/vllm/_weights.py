"""The tensors that a layer's experts run on. An update refills them in place, so that graphs stay valid."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_ep_group

from .. import QuantizedExperts, Recipe, quantize_experts
from ..checkpoint import Stack
from ..formats import BF16, FORMATS, NVFP4, QuantizedTensor, forward_only_format


class ServedProjection:
    """One projection in a recipe's format. Its `parts` are parameters, which vLLM's sleep can discard."""

    def __init__(self, like: Tensor, recipe: Recipe, has_bias: bool, from_4_bits: bool, is_cut: bool) -> None:
        """`like` is the BF16 weight on the meta device. `is_cut` says that the ranks share each expert."""
        self.recipe, self.format, self.is_cut = recipe, FORMATS[recipe.weight_format], is_cut
        self.served_format = forward_only_format(self.format, torch.get_default_device())
        templates = dict(zip(self.format.part_names, self._quantized(like), strict=True))
        if from_4_bits and self.format is NVFP4:
            # A file's gate and up have a global scale each, and MXFP4 can need one for each row.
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
        """Returns the values for the weight's parts, from a weight in BF16 or in a checkpoint's format."""
        if isinstance(weight, Stack):
            packed = weight.packed()
            if self.format is weight.format:
                codes = self.served_format.convert(packed).codes
                return [codes, packed.block_scales, weight.factors][: len(self.format.part_names)]
            weight = QuantizedExperts(packed).dequantize()
        amax: Any = None
        if self.is_cut and self.format is NVFP4:
            # With each whole expert's amax, a shard gets the values that it has in the quantized whole.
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

"""Sees that all of a layer's BF16 weights reach it. Until then, its parameters are on the meta device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info


class CopiedInto(torch.nn.Parameter):
    """gpt-oss's loader copies into its parameters, past their `weight_loader`. On meta, that does nothing."""

    weight_loader: Callable[..., Any]

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        if not self.is_meta:
            return super().copy_(other, non_blocking)
        self.weight_loader(self, other)
        return self


def taking_whole_tensors(loader: Callable[..., Any]) -> Callable[..., Any]:
    """The layer's own loader wants to be told which expert and projection it is given."""

    def weight_loader(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return loader(param, loaded_weight, *args, **kwargs)
        return param.data.copy_(loaded_weight)

    return weight_loader


def check_loaded(prefix: str, layer: Any, wanted: int, may_be_uncounted: bool) -> None:
    """vLLM would have us use whatever the memory held."""
    loaded = get_layerwise_info(layer).load_numel
    if loaded < wanted and not (may_be_uncounted and loaded == 0):
        raise ValueError(
            f"{prefix} must get all {wanted} values of its experts in one load, since they are converted "
            f"together, but its weight loaders got {loaded}"
        )

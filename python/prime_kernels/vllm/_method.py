"""The method that loads, quantizes and runs a layer's routed experts."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.utils import replace_parameter

from .. import Recipe, moe
from ._host import is_processed, mark_processed
from ._layer import check_settings, checked_layout
from ._loading import CopiedInto, check_loaded, taking_whole_tensors
from ._weights import as_experts, part_names, quantized_parts

PROJECTIONS = "w13", "w2"


def method_for(layer: Any, prefix: str, recipe: Recipe) -> Any:
    if isinstance(layer, RoutedExperts):
        return PrimeMoEMethod(layer, prefix, recipe)
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class PrimeMoEMethod(OnlineMoEMethodBase):  # type: ignore[misc]
    """Its base holds a layer's BF16 weights until the last has come, at the first load and at each reload.

    The quantized parts are parameters of the layer. So a reload copies into them, and none moves.
    """

    def __init__(self, layer: Any, prefix: str, recipe: Recipe) -> None:
        check_settings(prefix, layer)
        self.layout = checked_layout(prefix, layer)
        super().__init__(layer.moe_config)
        self.prefix, self.recipe = prefix, recipe
        self._addresses: list[int] = []
        self._experts: list[Any] = []
        self._values, self._may_be_dummy = 0, get_current_vllm_config().load_config.load_format == "dummy"

    def create_weights(self, layer: Any, *args: Any, weight_loader: Any, **kwargs: Any) -> None:
        is_gpt_oss = self.layout.interleaved
        weight_loader = taking_whole_tensors(weight_loader) if is_gpt_oss else weight_loader
        super().create_weights(layer, *args, weight_loader=weight_loader, **kwargs)
        for name, parameter in layer.named_parameters(recurse=False):
            if name.startswith(PROJECTIONS):
                self._values += parameter.numel()
                if is_gpt_oss:
                    parameter.__class__ = CopiedInto

    def process_weights_after_loading(self, layer: Any) -> None:
        if is_processed(layer):
            return
        check_loaded(self.prefix, layer, self._values, self._may_be_dummy)
        if self.layout.interleaved:
            for name in ("w13_weight", "w13_bias")[: 1 + self.moe.has_bias]:
                replace_parameter(layer, name, self.layout.gate_first(getattr(layer, name)))
        # Tensor parallelism cuts each expert among all of these ranks.
        shards = get_ep_group().device_group if self.moe.tp_size > 1 else None
        for projection in PROJECTIONS:
            parts = quantized_parts(getattr(layer, f"{projection}_weight"), self.recipe, shards)
            for suffix, part in zip(part_names(self.recipe), parts, strict=True):
                replace_parameter(layer, f"{projection}_{suffix}", part)
        mark_processed(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read it."""

    def maybe_make_prepare_finalize(self, *args: object, **kwargs: object) -> None:
        """vLLM 0.26 asks. With none, it gathers and scatters the ranks' tokens itself."""

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        """The layer runs the shared experts and applies the routed scale itself."""
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids].where(topk_ids >= 0, -1)
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        gate_up, down = self._weights(layer)
        return moe(
            x,
            gate_up,
            down,
            topk_ids,
            topk_weights,
            recipe=self.recipe,
            activation=self.layout.activation,
            gate_up_bias=layer.w13_bias if self.moe.has_bias else None,
            down_bias=layer.w2_bias if self.moe.has_bias else None,
        )

    def _weights(self, layer: Any) -> list[Any]:
        """Views of the layer's parameters. Making them takes longer than the call, so they are kept."""
        parts = [
            [getattr(layer, f"{name}_{suffix}") for suffix in part_names(self.recipe)] for name in PROJECTIONS
        ]
        addresses = [part.data_ptr() for weight in parts for part in weight]
        if addresses != self._addresses:
            self._addresses, self._experts = addresses, [as_experts(weight, self.recipe) for weight in parts]
        return self._experts

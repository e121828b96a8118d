"""The vLLM quantization method that runs a layer's routed experts with `moe`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase

from .. import Recipe, moe
from ._layer import check_settings, checked_layout, cuts_squares
from ._loading import Loader
from ._stored import Form


class PrimeMoEMethod(OnlineMoEMethodBase):  # type: ignore[misc]
    """Runs one layer's routed experts under a recipe. `stored` is the checkpoint's form of those experts.

    The base class tells vLLM that the weights are converted as they load, so vLLM never tries to reload them
    by writing into the parameters in place.
    """

    # With this flag set, vLLM's layer routes only this rank's tokens, and leaves the all-gather to `apply`.
    # Routing must come first, since the padding mask and the `input_ids` that a router may read cover only
    # this rank's tokens.
    supports_internal_mk = True

    def __init__(self, layer: Any, prefix: str, recipe: Recipe, stored: Form) -> None:
        check_settings(prefix, layer)
        if "fp8_block" in (recipe.weight_format, stored.format.name) and (reason := cuts_squares(layer)):
            raise ValueError(f"{prefix} {reason}: use enable_expert_parallel, or fewer ranks")
        super().__init__(layer.moe_config)
        self.prefix, self.recipe, self.stored = prefix, recipe, stored
        self.layout, parallel = checked_layout(prefix, layer), self.moe.moe_parallel_config
        self.gathers_tokens = parallel.dp_size > 1 or parallel.use_all2all_kernels
        # Under `enable_lora`, `PrimeMoEWithLoRA` sets this to a function from the number of tokens to the
        # LoRA arguments of `moe`.
        self.lora: Callable[[int], dict[str, Any]] | None = None

    def create_weights(self, layer: Any, *args: object, **kwargs: object) -> None:
        self.loader = Loader(layer, self.prefix, self.recipe, self.layout, self.stored)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Does nothing: the `Loader` has already converted the weights, and `Loader.finish` checks them."""

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Returns None, since only vLLM's own kernels read this config."""

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        """Returns the routed experts' output. vLLM's layer adds the shared experts and the routed scale."""
        # An update stopped in the middle of this layer, and nothing marked its end.
        if self.loader.staged:
            raise RuntimeError(self.loader.refusal())
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        if self.gathers_tokens:
            x, topk_weights, topk_ids = get_ep_group().dispatch(
                x, topk_weights, topk_ids, self.moe.is_sequence_parallel
            )
        if layer.expert_map is not None:
            # The map gives an expert of another rank the id -1, which `moe` skips.
            topk_ids = layer.expert_map[topk_ids].where(topk_ids >= 0, -1)
        gate_up, down = self.loader.served
        out = moe(
            x,
            gate_up.weight,
            down.weight,
            topk_ids,
            topk_weights,
            recipe=self.recipe,
            activation=self.layout.activation,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            **(self.lora(len(x)) if self.lora else {}),
        )
        return get_ep_group().combine(out, self.moe.is_sequence_parallel) if self.gathers_tokens else out


def our_method(layer: Any) -> PrimeMoEMethod | None:
    """Returns the method of one of vLLM's MoE layers if it is ours, and None for any other module."""
    method = getattr(getattr(layer, "routed_experts", None), "quant_method", None)
    return method if isinstance(method, PrimeMoEMethod) else None

"""Serves LoRA adapters on our experts.

vLLM keeps up to `max_loras` adapters on the device, each in a numbered slot, and works out each token's slot
before a step. `moe` takes the pairs (LoRA's A and B) of all slots, and the tokens' slots as `adapter_ids`.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.lora_weights import LoRALayerWeights

from ._adapters import Pair, pairs_of
from ._host import adapter_ids, patch_lora
from ._method import our_method

_RANK_MULTIPLE = 16
_ARGUMENTS = "gate_up_lora", "down_lora"


class PrimeMoEWithLoRA(BaseLayerWithLoRA):  # type: ignore[misc]
    """Wraps a MoE layer that runs our method. vLLM's own wrapper would require vLLM's kernels."""

    # vLLM reads these attributes to shape the empty adapters that it warms up with.
    n_slices, lora_a_stacked, lora_b_stacked = 1, [torch.empty(0, 0)], [torch.empty(0, 0)]

    def __init__(self, base_layer: Any) -> None:
        super().__init__()
        self.base_layer, self.method = base_layer, base_layer.routed_experts.quant_method

    def __getattr__(self, name: str) -> Any:
        """Reads attributes from the wrapped layer, since models expect to find them on the wrapper.

        vLLM's base class does the same in 0.33 and 0.36, but not in 0.26.
        """
        base_layer = torch.nn.Module.__getattr__(self, "base_layer")
        return base_layer if name == "base_layer" else getattr(base_layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigns a submodule to the wrapped layer, if the layer has one of that name.

        vLLM replaces the layer's router with a LoRA wrapper, and the wrapped layer must call the replacement.
        """
        base_layer = getattr(self, "base_layer", None)
        if isinstance(value, torch.nn.Module) and hasattr(base_layer, name):
            setattr(base_layer, name, value)
        else:
            super().__setattr__(name, value)

    @classmethod
    def can_replace_layer(cls, source_layer: Any, **_: object) -> bool:
        return our_method(source_layer) is not None

    def create_lora_weights(self, max_loras: int, lora_config: Any, model_config: object = None) -> None:
        """Allocates A `[E, slots, r, K]` and B `[E, N, slots, r]` for each of the two projections."""
        rank = getattr(lora_config, "max_expert_lora_rank", None) or lora_config.max_lora_rank
        self.rank = rank + -rank % _RANK_MULTIPLE
        like = torch.empty(0, dtype=torch.bfloat16, device=self.method.loader.device)
        self.slots = [
            (
                like.new_zeros(experts, max_loras, self.rank, k),
                like.new_zeros(experts, n, max_loras, self.rank),
            )
            for experts, n, k in (served.weight.shape for served in self.method.loader.served)
        ]

    def set_mapping(self, punica_wrapper: Any) -> None:
        super().set_mapping(punica_wrapper)
        self.ids = adapter_ids(punica_wrapper)
        # Where the ranks gather each other's tokens, `checked_pairs` refuses all pairs, so the slots stay
        # empty and `moe` need not get them.
        self.method.lora = None if self.method.gathers_tokens else self.arguments

    def arguments(self, tokens: int) -> dict[str, Any]:
        """Returns the LoRA arguments of `moe` for the current batch, which has `tokens` tokens."""
        # This flag says that no token of the batch has an adapter. vLLM's own layers skip LoRA when it is
        # set, and vLLM captures its CUDA graphs on that assumption.
        batch = getattr(self.punica_wrapper, "token_mapping_meta", None)
        if batch is not None and batch.no_lora_flag_cpu.item():
            return {}
        return dict(zip(_ARGUMENTS, self.slots, strict=True), adapter_ids=self.ids[:tokens])

    def checked_pairs(self, tensors: Mapping[str, Tensor], peft: Any) -> list[Pair | None]:
        """Returns an adapter's pairs for this layer, or raises `ValueError` if the slots cannot take them."""
        if self.method.gathers_tokens:
            raise ValueError(
                f"{self.method.prefix} cannot take an adapter under data parallelism, since each engine "
                "numbers the adapters' slots differently, and its experts also serve the other engines' "
                "tokens: use tensor or expert parallelism in one engine"
            )
        pairs = pairs_of(self.base_layer.routed_experts, tensors, peft)
        if (rank := max(pair[0].shape[1] for pair in pairs if pair)) > self.rank:
            raise ValueError(
                f"{self.method.prefix} needs a max_lora_rank of {rank} for this adapter, but has "
                f"{self.rank}: raise max_lora_rank. Separate pairs on the gate and up projections need the "
                "sum of their ranks"
            )
        return pairs

    def reset_lora(self, index: int) -> None:
        for a, b in self.slots:
            a[:, index], b[:, :, index] = 0, 0

    def set_lora(self, index: int, lora_a: list[Any], lora_b: list[Any]) -> None:
        self.reset_lora(index)
        for (all_a, all_b), a, b in zip(self.slots, lora_a, lora_b, strict=True):
            if a is not None:
                all_a[:, index, : a.shape[1]], all_b[:, :, index, : b.shape[2]] = a.to(all_a), b.to(all_b)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.base_layer.forward(*args, **kwargs)


def _layer_of(name: str) -> str | None:
    """Returns the layer number in the name of an experts module or tensor, or None for any other name.

    Only the number is compared, because vLLM and the library that saved an adapter may name the rest of the
    path differently.
    """
    found = re.search(r"\.(\d+)\.(?:\w+\.)*?experts(?:\.|$)", name)
    return found and found[1]


def _take_experts(
    modules: Mapping[str, Any], loras: dict[str, Any], tensors: Mapping[str, Tensor], peft: Any
) -> dict[str, Any]:
    """Deletes vLLM's entries for our layers from `loras`, and returns new entries built from `tensors`."""
    ours = {_layer_of(name): name for name, module in modules.items() if isinstance(module, PrimeMoEWithLoRA)}
    by_layer: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if name := ours.get(_layer_of(key)):
            by_layer.setdefault(name, {})[key] = tensor
    entries = {}
    for name, found in by_layer.items():
        a, b = zip(*(pair or (None, None) for pair in modules[name].checked_pairs(found, peft)), strict=True)
        entries[name] = LoRALayerWeights(name, modules[name].rank, 1, list(a), list(b), scaling=1)
    for name in [name for name in loras if _layer_of(name) in ours]:
        del loras[name]
    return entries


def enable() -> None:
    """Patches vLLM to use `PrimeMoEWithLoRA`. Later calls do nothing."""
    patch_lora(PrimeMoEWithLoRA, _take_experts)

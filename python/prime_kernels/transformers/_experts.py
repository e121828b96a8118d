"""Runs an experts module of transformers through `moe`."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import ExpertLayout, moe, unsupported_shape_reason
from ._activation import layout_of
from ._cache import cache_of
from ._host import is_expert_parallel
from ._options import recipe_of


def experts_forward(
    name: str,
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    prime_lora: dict[str, tuple[Tensor, Tensor]] | None = None,
) -> Tensor:
    """The forward function that transformers calls for the experts implementation `prime_<name>`.

    `name` is a recipe's name. `prime_lora` maps the names of some of the weights to their LoRA A and B.
    """
    recipe = recipe_of(module, name)
    x, layout, names = hidden_states, checked_layout(module), weight_names(module)
    weights = [getattr(module, name) for name in names]
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
    if is_expert_parallel(module):
        # An id of `num_experts` or more belongs to another rank. `moe` skips the id `num_experts`.
        top_k_index = top_k_index.clamp(max=module.num_experts)
    arguments = layout.arguments(*weights, *biases, *[(prime_lora or {}).get(name) for name in names])
    cache = cache_of(module)
    # Every recipe starts from BF16, whatever dtype the rest of the model has.
    is_bf16 = x.dtype == weights[1].dtype == torch.bfloat16
    with nullcontext() if is_bf16 else torch.autocast(x.device.type, torch.bfloat16):
        result = moe(
            x,
            topk_ids=top_k_index,
            topk_weights=top_k_weights,
            recipe=recipe,
            weight_cache=cache,
            **arguments,
        )
    return result.to(x.dtype)


def checked_layout(module: Any) -> ExpertLayout:
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{type(module).__name__} has_post_expert_norm, which moe does not support")
    return layout_of(module)


def check_can_run(module: Any) -> None:
    """Raises `ValueError` if `moe` cannot run the module. The weights need not be loaded yet."""
    layout = checked_layout(module)
    if isinstance(down := getattr(module, "down_proj", None), Tensor) and (
        reason := unsupported_shape_reason(*down.shape[1:][:: -1 if layout.transposed else 1])
    ):
        raise ValueError(f"{type(module).__name__} cannot run on prime_kernels, since its {reason}")


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"

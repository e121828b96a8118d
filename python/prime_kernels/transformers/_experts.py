"""A transformers experts module, as `moe` takes it."""

from typing import Any

import torch
from torch import Tensor

from .. import QuantizedExperts, moe
from ._activation import Activation, find_activation
from ._options import options_of

PREFIX = "prime_"


def experts_forward(
    recipe: str, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    activation, (first, second) = checked_activation(module), weight_names(module)
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in (first, second)]
    if getattr(module, "_is_expert_parallel", False):
        # Any id from the number of this rank's experts on is another rank's.
        top_k_index = top_k_index.clamp(max=module.num_experts)
    return moe(
        hidden_states,
        in_our_layout(module, getattr(module, first), activation.interleaved),
        in_our_layout(module, getattr(module, second), False),
        top_k_index,
        top_k_weights,
        recipe=recipe,
        activation=activation.name,
        gate_up_bias=_gate_first(biases[0])
        if biases[0] is not None and activation.interleaved
        else biases[0],
        down_bias=biases[1],
        **options_of(module),
    ).to(hidden_states.dtype)


def checked_activation(module: Any) -> Activation:
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{type(module).__name__} has_post_expert_norm, which moe does not support")
    return find_activation(module)


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def in_our_layout(module: Any, weight: Any, interleaved: bool) -> Any:
    """`[E, N, K]`, the gate's rows first."""
    if isinstance(weight, QuantizedExperts):
        return weight
    weight = weight.mT if module.is_transposed else weight
    return _gate_first(weight) if interleaved else weight


def _gate_first(tensor: Tensor) -> Tensor:
    return torch.cat([tensor[:, ::2], tensor[:, 1::2]], 1)

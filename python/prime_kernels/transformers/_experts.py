"""A transformers experts module, as `moe` takes it."""

from typing import Any

import torch
from torch import Tensor

from .. import QuantizedExperts, moe
from .._checks import check_weight_shape
from .._foreign import Gating, gate_first, halves
from ._activation import find_activation
from ._cache import cache_of
from ._options import options_of

PREFIX = "prime_"


def experts_forward(
    recipe: str,
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    prime_lora: dict[str, tuple[Tensor, Tensor]] | None = None,
) -> Tensor:
    """`prime_lora` has a low-rank pair for some of the weights, by name."""
    # Of a 4-bit checkpoint, a layer that its maker left in BF16 stays so.
    recipe = getattr(module, "_prime_recipe", recipe)
    gating, names, options = checked_activation(module), weight_names(module), options_of(module)
    x, biases = (
        hidden_states,
        [getattr(module, f"{name}_bias") if module.has_bias else None for name in names],
    )
    if getattr(module, "_is_expert_parallel", False):
        # Any id from the number of this rank's experts on is another rank's.
        top_k_index = top_k_index.clamp(max=module.num_experts)
    weights, loras = (
        [getattr(module, name) for name in names],
        [(prime_lora or {}).get(name) for name in names],
    )
    gate_up, down = (in_our_axes(module, weight) for weight in weights)
    if isinstance(down, QuantizedExperts) and x.dtype == torch.float32:
        # Frozen weights keep their dtype when the model is cast, as for k-bit training.
        x, biases = x.bfloat16(), [None if bias is None else bias.bfloat16() for bias in biases]
    if gating.interleaved:
        gate_up = halves(gate_up) if isinstance(gate_up, Tensor) else gate_up
        biases[0] = None if biases[0] is None else gate_first(biases[0])
        loras[0] = None if loras[0] is None else (loras[0][0], gate_first(loras[0][1]))
    return moe(
        x,
        gate_up,
        down,
        top_k_index,
        top_k_weights,
        recipe=recipe,
        activation=gating.activation,
        gate_up_bias=biases[0],
        down_bias=biases[1],
        weight_cache=cache_of(module, weights, (recipe, options, gating)),
        gate_up_lora=loras[0],
        down_lora=loras[1],
        **options,
    ).to(hidden_states.dtype)


def checked_activation(module: Any) -> Gating:
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{type(module).__name__} has_post_expert_norm, which moe does not support")
    return find_activation(module)


def check_can_run(module: Any) -> None:
    """All that is known before the weights are loaded."""
    checked_activation(module)
    for name in weight_names(module):
        if isinstance(weight := getattr(module, name, None), Tensor):
            axes = ("E", "K", "N") if module.is_transposed else ("E", "N", "K")
            check_weight_shape(f"{type(module).__name__}.{name}", weight.shape, axes)


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def in_our_axes(module: Any, weight: Any) -> Any:
    """`[E, N, K]`."""
    return weight.mT if module.is_transposed and not isinstance(weight, QuantizedExperts) else weight


def in_our_layout(module: Any, name: str, weight: Any) -> Tensor:
    """The same of the module's weight `name`, with the gate's rows first."""
    weight = in_our_axes(module, weight)
    is_interleaved = name == weight_names(module)[0] and find_activation(module).interleaved
    return gate_first(weight) if is_interleaved else weight

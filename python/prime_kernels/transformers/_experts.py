"""A transformers experts module, as `moe` takes it."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .. import QuantizedExperts, moe, quantize_experts
from .._checks import checked_weight
from ._activation import Activation, find_activation

PREFIX = "prime_"


def experts_forward(
    recipe: str, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    activation, (first, second) = _checked_activation(module), _names(module)
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in (first, second)]
    if getattr(module, "_is_expert_parallel", False):
        # Any id from the number of this rank's experts on is another rank's.
        top_k_index = top_k_index.clamp(max=module.num_experts)
    return moe(
        hidden_states,
        _weight(module, first, activation.interleaved),
        _weight(module, second, False),
        top_k_index,
        top_k_weights,
        recipe=recipe,
        activation=activation.name,
        gate_up_bias=_gate_first(biases[0])
        if biases[0] is not None and activation.interleaved
        else biases[0],
        down_bias=biases[1],
        **getattr(module.config, "prime_options", {}),
    ).to(hidden_states.dtype)


def freeze_experts(
    model: PreTrainedModel, recipe: str, *, four_over_six: bool = False, arithmetic: str = "flashinfer"
) -> None:
    """Puts packed weights in place of each of the model's expert weights, and runs it under `recipe`.

    The originals are freed one by one. All else stays as it is, and can still be trained.
    """
    options: dict[str, Any] = {"four_over_six": four_over_six, "arithmetic": arithmetic}
    # This checks the options, and computes nothing.
    quantize_experts(torch.empty(1, 8, 32, dtype=torch.bfloat16, device="meta"), recipe, **options)
    modules: list[Any] = [
        part for part in model.modules() if hasattr(part, "has_gate") and hasattr(part, "is_transposed")
    ]
    if not modules:
        raise ValueError(
            f"model must use the experts interface of transformers, but {type(model).__name__} does not"
        )
    # Nothing changes until all is known to work.
    for module in modules:
        _checked_activation(module)
        for name in _names(module):
            if isinstance(getattr(module, name), QuantizedExperts):
                raise ValueError(f"model must have its original weights, but {name} is already frozen")
            weight = checked_weight(name, _weight(module, name, False), ("E", "N", "K"))
            if weight.is_meta:
                raise ValueError(f"{name} must be loaded, but is on the meta device")
    model.set_experts_implementation(PREFIX + recipe)
    for module in modules:
        for name, interleaved in zip(
            _names(module), (find_activation(module).interleaved, False), strict=True
        ):
            frozen = quantize_experts(
                _weight(module, name, interleaved).contiguous(), recipe, forward_only=True, **options
            )
            delattr(module, name)
            setattr(module, name, frozen)
        module.config.prime_options = getattr(module.config, "prime_options", {}) | options
    model.save_pretrained = _refuse_to_save  # type: ignore[method-assign]


def _refuse_to_save(*_: object, **__: object) -> None:
    raise ValueError(
        "from_pretrained could not read frozen experts: save the model's state_dict, or use save_experts"
    )


def _checked_activation(module: Any) -> Activation:
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{type(module).__name__} has_post_expert_norm, which moe does not support")
    return find_activation(module)


def _names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _weight(module: Any, name: str, interleaved: bool) -> Any:
    """`[E, N, K]`, the gate's rows first."""
    weight = getattr(module, name)
    if isinstance(weight, QuantizedExperts):
        return weight
    weight = weight.mT if module.is_transposed else weight
    return _gate_first(weight) if interleaved else weight


def _gate_first(tensor: Tensor) -> Tensor:
    return torch.cat([tensor[:, ::2], tensor[:, 1::2]], 1)

"""What one of vLLM's MoE layers asks for, which we either honour or refuse by name."""

from typing import Any

from .._checks import unsupported_shape_reason
from .._foreign import Activation

_GPT_OSS = 7.0, 1.702, 1.0
# By vLLM's name, with the limits, slopes and offsets that it may come with.
_ACTIVATIONS: dict[str, tuple[Activation, list[tuple[float | None, ...]]]] = {
    "silu": (Activation("swiglu"), [(None, 1.0, 0.0)]),
    "gelu": (Activation("geglu"), [(None, 1.0, 0.0)]),
    "gelu_tanh": (Activation("geglu_tanh"), [(None, 1.0, 0.0)]),
    "relu2_no_mul": (Activation("relu2"), [(None, 1.0, 0.0)]),
    "swigluoai": (Activation("swiglu_clamped", True), [(None, 1.0, 0.0), (7.0, 1.0, 0.0), _GPT_OSS]),
    "swigluoai_uninterleave": (Activation("swiglu_clamped"), [_GPT_OSS]),
}
# Those that gather every rank's tokens before the experts, and need nothing of them.
_ALL_TO_ALLS = "allgather_reducescatter", "naive"


def checked_activation(prefix: str, layer: Any) -> Activation:
    name = layer.activation.value
    if name not in _ACTIVATIONS:
        raise ValueError(f"{prefix} must have an activation among {', '.join(_ACTIVATIONS)}, but has {name}")
    limit, alpha, beta = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    activation, allowed = _ACTIVATIONS[name]
    if (limit, 1.0 if alpha is None else alpha, beta or 0.0) not in allowed:
        raise ValueError(
            f"{prefix} must have swiglu_limit, swiglu_alpha and swiglu_beta of {allowed[-1]} for {name}, "
            f"but has {(limit, alpha, beta)}"
        )
    return activation


def check_settings(prefix: str, layer: Any) -> None:
    config = layer.moe_config
    parallel = config.moe_parallel_config
    refused = {
        "enable_lora, since its adapters need vLLM's own kernels": config.is_lora_enabled,
        "enable_eplb, its load balancing": parallel.enable_eplb,
        f"moe_backend={config.moe_backend!r}, which names other kernels": config.moe_backend != "auto",
        f"all2all_backend={parallel.all2all_backend!r}: use {_ALL_TO_ALLS[0]!r}": (
            parallel.use_all2all_kernels and parallel.all2all_backend not in _ALL_TO_ALLS
        ),
        "apply_router_weight_on_input with more than one expert for a token": (
            layer.apply_router_weight_on_input and config.experts_per_token > 1
        ),
    }
    for what, is_asked in refused.items():
        if is_asked:
            raise ValueError(f"{prefix} cannot run on prime_kernels with {what}")
    # Padding would move a shard's blocks, and so change its values.
    if reason := unsupported_shape_reason(config.hidden_dim, config.intermediate_size_per_partition):
        hint = f" on each of {config.tp_size} ranks: use enable_expert_parallel" if config.tp_size > 1 else ""
        raise ValueError(f"{prefix} cannot run on prime_kernels, since its {reason}{hint}")

"""Checks the settings of vLLM's engine and MoE layers, and raises an error that names any unsupported one."""

import math
from typing import Any

from .. import ClampedSwiGLU, ExpertLayout, SoftCappedSwiGLU, unsupported_shape_reason
from ..formats import FP8_BLOCK

# vLLM's names for activations. Those of `_PLAIN` take no parameters, and map to our names.
_PLAIN = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "relu2_no_mul": "relu2",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
}
_WITH_PARAMETERS = "swigluoai", "swigluoai_uninterleave", "swiglustep", "situ"
# The all-to-all back ends that simply gather every rank's tokens before the experts, and so need no support
# from the experts' kernels.
_ALL_TO_ALLS = "allgather_reducescatter", "naive"
# The load formats and weight transfers that write straight into a worker's parameters. They would bypass the
# `weight_loader`, in which we convert the experts.
_DIRECT_LOAD_FORMATS = "sharded_state", "runai_streamer_sharded", "tensorizer"
_DIRECT_TRANSFERS = "sparse_nccl", "sparse_disk", "sharded_rdt", "nccl_m2n"


def check_engine(name: str, engine: Any) -> None:
    """Raises `ValueError` if the engine has a setting that the quantization method `name` cannot honour."""
    offload, load_format = engine.offload_config, engine.load_config.load_format
    transfer = getattr(engine.weight_transfer_config, "backend", None)
    backend = engine.kernel_config.moe_backend
    refused = {
        f"moe_backend={backend!r}, which selects other kernels: leave it at 'auto'": backend != "auto",
        "cpu_offload_gb: leave it at 0": offload.uva.cpu_offload_gb > 0,
        "offload_group_size: leave it at 0": offload.prefetch.offload_group_size > 0,
        f"load_format={load_format!r}: load a standard checkpoint": load_format in _DIRECT_LOAD_FORMATS,
        f"the weight transfer backend {transfer!r}: use 'nccl' or 'ipc'": transfer in _DIRECT_TRANSFERS,
    }
    for what, is_asked in refused.items():
        if is_asked:
            raise ValueError(f"{name} cannot run with {what}")


def checked_layout(prefix: str, layer: Any) -> ExpertLayout:
    """Returns the layer's activation and row order, or raises if we have no equivalent of the activation."""
    name = layer.activation.value
    if name not in (names := (*_PLAIN, *_WITH_PARAMETERS)):
        raise ValueError(f"{prefix} must have an activation among {', '.join(names)}, but has {name}")
    given = limit, alpha, beta = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    slope, offset = 1.0 if alpha is None else alpha, beta or 0.0
    is_silu = (slope, offset) == (1.0, 0.0)
    # Only the combinations below have a definite meaning. vLLM's own kernels ignore any other combination, or
    # disagree about it.
    if name in _PLAIN and is_silu and limit is None:
        return ExpertLayout(_PLAIN[name])
    if name == "situ" and is_silu and limit is None:
        config = layer.moe_config
        return ExpertLayout(
            SoftCappedSwiGLU(config.activation_situ_beta, config.activation_situ_linear_beta or math.inf)
        )
    if name == "swiglustep" and is_silu:
        return ExpertLayout(ClampedSwiGLU(7.0 if limit is None else limit, after_silu=True))
    if name == "swigluoai" and limit in (None, 7.0) and (is_silu or (slope, offset) == (1.702, 1.0)):
        return ExpertLayout("swiglu_clamped", interleaved=True)
    if (name == "swigluoai_uninterleave" or (name == "silu" and is_silu)) and limit is not None:
        return ExpertLayout(ClampedSwiGLU(limit, slope, offset))
    raise ValueError(
        f"{prefix} must have a swiglu_limit, swiglu_alpha and swiglu_beta that vLLM defines for {name}, "
        f"but has {given}"
    )


def cuts_squares(layer: Any) -> str | None:
    """Returns a message if tensor parallelism would cut through the blocks of block FP8, and otherwise None.

    A rank's blocks would then differ from the trainer's, both the weights' 128 x 128 squares and the
    activations' runs of 128 values.
    """
    config, side = layer.moe_config, FP8_BLOCK.block[1]
    if config.tp_size == 1 or config.intermediate_size_per_partition % side == 0:
        return None
    return (
        f"has an intermediate size of {config.intermediate_size_per_partition} on each of {config.tp_size} "
        f"ranks, which cuts through block FP8's blocks of {side}"
    )


def check_settings(prefix: str, layer: Any) -> None:
    """Raises `ValueError` if a MoE layer has a setting or a shape that our kernels cannot run."""
    config = layer.moe_config
    parallel = config.moe_parallel_config
    refused = {
        "enable_eplb: turn the expert load balancer off": parallel.enable_eplb,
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
    # We refuse such a shape and do not pad it: padding would move a shard's quantization blocks, and so
    # change its values.
    if reason := unsupported_shape_reason(config.hidden_dim, config.intermediate_size_per_partition):
        hint = f" on each of {config.tp_size} ranks: use enable_expert_parallel" if config.tp_size > 1 else ""
        raise ValueError(f"{prefix} cannot run on prime_kernels, since its {reason}{hint}")

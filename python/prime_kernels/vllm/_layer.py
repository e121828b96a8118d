"""What vLLM's engine and its MoE layers ask for, which we either honour or refuse by name."""

import math
from typing import Any

from .. import ClampedSwiGLU, ExpertLayout, SoftCappedSwiGLU, unsupported_shape_reason
from ..formats import FP8_BLOCK

# By vLLM's name.
_PLAIN = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2_no_mul": "relu2"}
_WITH_PARAMETERS = "swigluoai", "swigluoai_uninterleave", "swiglustep", "situ"
# Those that gather every rank's tokens before the experts, and need nothing of them.
_ALL_TO_ALLS = "allgather_reducescatter", "naive"
# Those that write a worker's parameters directly, where ours have to be converted as they load.
_DIRECT_LOAD_FORMATS = "sharded_state", "runai_streamer_sharded", "tensorizer"
_DIRECT_TRANSFERS = "sparse_nccl", "sparse_disk", "sharded_rdt", "nccl_m2n"


def check_engine(name: str, engine: Any) -> None:
    offload, load_format = engine.offload_config, engine.load_config.load_format
    transfer = getattr(engine.weight_transfer_config, "backend", None)
    backend = engine.kernel_config.moe_backend
    refused = {
        f"moe_backend={backend!r}, which names other kernels": backend != "auto",
        "cpu_offload_gb": offload.uva.cpu_offload_gb > 0,
        "offload_group_size, the prefetching offloader": offload.prefetch.offload_group_size > 0,
        f"load_format={load_format!r}: load the model's checkpoint": load_format in _DIRECT_LOAD_FORMATS,
        f"the weight transfer backend {transfer!r}: use 'nccl' or 'ipc'": transfer in _DIRECT_TRANSFERS,
    }
    for what, is_asked in refused.items():
        if is_asked:
            raise ValueError(f"{name} cannot run with {what}")


def checked_layout(prefix: str, layer: Any) -> ExpertLayout:
    name = layer.activation.value
    if name not in (names := (*_PLAIN, *_WITH_PARAMETERS)):
        raise ValueError(f"{prefix} must have an activation among {', '.join(names)}, but has {name}")
    given = limit, alpha, beta = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    slope, offset = 1.0 if alpha is None else alpha, beta or 0.0
    is_silu = (slope, offset) == (1.0, 0.0)
    # vLLM's own kernels disagree on what any other setting means, or ignore it.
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
    """Says how tensor parallelism would move the blocks of block FP8, of weights and activations alike."""
    config, side = layer.moe_config, FP8_BLOCK.block[1]
    if config.tp_size == 1 or config.intermediate_size_per_partition % side == 0:
        return None
    return (
        f"has a width of {config.intermediate_size_per_partition} on each of {config.tp_size} ranks, which "
        f"cuts through block FP8's blocks of {side}"
    )


def check_settings(prefix: str, layer: Any) -> None:
    config = layer.moe_config
    parallel = config.moe_parallel_config
    refused = {
        "enable_eplb, its load balancing": parallel.enable_eplb,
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

"""Holds every use of Prime-RL's private names.

Prime-RL is on no package index, so tests/package/test_imports.py checks these names only against the tests'
stand-ins for it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def run_routed_experts(layer: Any, x: Tensor, tokens: Tensor, counts: Tensor, scores: Tensor) -> Tensor:
    return layer._run_routed_experts(x, tokens, counts, scores)


def set_fused_kernel(layer: Any, method: Callable[..., Tensor]) -> None:
    """Makes the layer call `method(x, ids, scores)` for its routed experts, as it would a fused kernel."""
    layer.fused_kernel, layer._run_fused_routed_experts = "prime_kernels", method


def checkpoints_routed_experts(layer: Any) -> bool:
    """Returns whether Prime-RL's selective checkpointing has wrapped `_run_routed_experts`."""
    return "_run_routed_experts" in getattr(layer, "_prime_rl_selective_ac_patched_methods", ())


def active_adapter(wrapper: Any) -> tuple[int, Any]:
    """Returns the index and the scale of the LoRA adapter that owns the current micro-batch.

    If the wrapper has several adapters, reading the index waits for the GPU.
    """
    index = int(wrapper._lora_num_tokens.argmax()) if wrapper.n_adapters > 1 else 0
    return index, wrapper._scaling_factors[index]

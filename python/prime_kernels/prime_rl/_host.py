"""Every private name of Prime-RL that we use. A test checks that each exists."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def run_routed_experts(layer: Any, x: Tensor, tokens: Tensor, counts: Tensor, scores: Tensor) -> Tensor:
    return layer._run_routed_experts(x, tokens, counts, scores)


def set_fused_kernel(layer: Any, method: Callable[..., Tensor]) -> None:
    layer.fused_kernel, layer._run_fused_routed_experts = "prime_kernels", method


def checkpoints_routed_experts(layer: Any) -> bool:
    """Whether selective checkpointing has wrapped the method that runs the routed experts."""
    return "_run_routed_experts" in getattr(layer, "_prime_rl_selective_ac_patched_methods", ())


def active_adapter(wrapper: Any) -> tuple[int, Any]:
    """Returns the number and the scale of the micro-batch's adapter. With several, this waits for the GPU."""
    index = int(wrapper._lora_num_tokens.argmax()) if wrapper.n_adapters > 1 else 0
    return index, wrapper._scaling_factors[index]

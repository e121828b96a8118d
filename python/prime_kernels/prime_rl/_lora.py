"""Reads Prime-RL's LoRA on experts as the pairs (LoRA's A and B) that `moe` takes.

Prime-RL wraps the experts in a module that holds a pair for each projection and each adapter. Only the
wrappers from before `set_compute` are supported.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._host import active_adapter
from ._sharded import class_name, local

# For each wrapper class, the names of the pairs on `gate_up` and the name of the pair on `down`.
_PAIRS = {
    "MultiLoRAGroupedExperts": (("w1", "w3"), "w2"),
    "MultiLoRANonGatedGroupedExperts": (("w1",), "w2"),
    "MultiLoRAGptOssGroupedExperts": (("gate_up",), "down"),
}


def checked_pair_names(path: str, wrapper: Any) -> tuple[tuple[str, ...], str]:
    kind = class_name(wrapper, _PAIRS)
    if kind is None or hasattr(wrapper.base_layer, "set_compute"):
        raise ValueError(
            f"{path} must have no LoRA, or one of Prime-RL's MultiLoRA wrappers around experts that have no "
            f"set_compute, but is a {type(wrapper).__name__}: take the experts out of target_modules"
        )
    if getattr(wrapper.lora_dropout, "p", 0):
        raise ValueError(f"{path} must have a LoRA dropout of 0, but has {wrapper.lora_dropout.p}")
    return _PAIRS[kind]


def pairs_of(wrapper: Any, first: tuple[str, ...], last: str) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns the LoRA arguments of `moe` for the micro-batch's adapter, with its scale multiplied into B."""
    index, scale = active_adapter(wrapper)

    def pair(name: str) -> tuple[Tensor, Tensor]:
        a, b = (local(f"{name}_lora_{side}", getattr(wrapper, f"{name}_lora_{side}")[index]) for side in "AB")
        return a, (b.float() * scale).bfloat16()

    a, b = pair(first[0])
    if len(first) == 2:
        # Join the gate's and the up projection's pairs into one of twice the rank. B is block diagonal, so
        # each projection reads only its own half of A.
        (up_a, up_b), rank = pair(first[1]), a.shape[1]
        a, b = torch.cat([a, up_a], 1), torch.cat([pad(b, (0, rank)), pad(up_b, (rank, 0))], 1)
    return {"gate_up_lora": (a, b), "down_lora": pair(last)}

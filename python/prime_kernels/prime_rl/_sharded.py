"""Sees through what FSDP and expert parallelism make of a parameter, and of a module."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor


def local(name: str, tensor: Tensor | None) -> Any:
    """This rank's experts, in BF16."""
    if isinstance(tensor, DTensor):
        if not all(place.is_replicate() or getattr(place, "dim", None) == 0 for place in tensor.placements):
            raise ValueError(f"{name} must be sharded by experts alone, but has {tensor.placements}")
        tensor = tensor.to_local()
    return None if tensor is None else tensor.bfloat16()


def class_name(module: object, names: Any) -> str | None:
    """Which of `names` it is an instance of. FSDP gives a module a subclass."""
    return next((base.__name__ for base in type(module).__mro__ if base.__name__ in names), None)

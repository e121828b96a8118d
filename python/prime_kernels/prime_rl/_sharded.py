"""Sees through what FSDP and expert parallelism make of a parameter, and of a module."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor


def local(name: str, tensor: Tensor | None) -> Any:
    """This rank's experts, in BF16."""
    if isinstance(tensor, DTensor):
        if not all(own.is_replicate() or getattr(own, "dim", None) == 0 for own in tensor.placements):
            raise ValueError(f"{name} must be sharded by experts alone, but has {tensor.placements}")
        tensor = tensor.to_local()
    return None if tensor is None else tensor.bfloat16()


def class_name(module: object, names: Any) -> str | None:
    """Which of `names` it is an instance of. FSDP gives a module a subclass."""
    return next((own.__name__ for own in type(module).__mro__ if own.__name__ in names), None)

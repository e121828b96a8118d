"""Helpers for parameters and modules that FSDP2 or expert parallelism has wrapped."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor


def local(name: str, tensor: Tensor | None) -> Any:
    """Returns this rank's experts of a weight in BF16, or None for None. `name` is for the error message."""
    if isinstance(tensor, DTensor):
        if not all(place.is_replicate() or getattr(place, "dim", None) == 0 for place in tensor.placements):
            raise ValueError(f"{name} must be sharded by experts alone, but has {tensor.placements}")
        tensor = tensor.to_local()
    return None if tensor is None else tensor.bfloat16()


def class_name(module: object, names: Any) -> str | None:
    """Returns the one of `names` that is the name of the module's class or of a base class, or None.

    Base classes count because FSDP2 changes a module's class to a subclass.
    """
    return next((base.__name__ for base in type(module).__mro__ if base.__name__ in names), None)

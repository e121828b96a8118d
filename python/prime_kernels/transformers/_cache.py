"""A `weight_cache` for each experts module."""

from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized

from ._options import checked_experts_modules


class _Cache:
    def __init__(self) -> None:
        self.forms: dict[str, Any] = {}

    def __reduce__(self) -> tuple[type["_Cache"], tuple[()]]:
        """A copy of the model, or a saved one, starts with an empty cache."""
        return _Cache, ()


def cache_weights(model: torch.nn.Module, enabled: bool = True) -> None:
    """Quantizes the experts' weights only when they have changed, and not in each pass. No result changes.

    Args:
        model: a model whose experts use transformers' experts interface. Any other raises `ValueError`.
        enabled: False frees the cache, and turns it off.

    Example:
        >>> cache_weights(model)  # doctest: +SKIP
    """
    for module in checked_experts_modules(model).values():
        module._prime_cache = _Cache() if enabled else None


def cache_of(module: Any) -> dict[str, Any] | None:
    cache = getattr(module, "_prime_cache", None)
    # An adapter computes its weight for each pass, and no version counter sees what changes that weight.
    return None if cache is None or is_parametrized(module) else cache.forms

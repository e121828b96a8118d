"""Keeps a `weight_cache` for `moe` on each experts module."""

from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized

from ._options import checked_experts_modules


class _Cache:
    def __init__(self) -> None:
        self.forms: dict[str, Any] = {}

    def __reduce__(self) -> tuple[type["_Cache"], tuple[()]]:
        """Makes a copied or pickled model start with an empty cache."""
        return _Cache, ()


def cache_weights(model: torch.nn.Module, enabled: bool = True) -> None:
    """Makes trainable experts keep their quantized weights, and quantize again only after a change.

    Without the cache, every micro-batch and every recomputation quantizes the weights. Call this once: the
    cache checks itself against the weights in each pass. It can miss only a small write that bypasses torch's
    version counter, such as one value written through `.data` (see docs/layer.md#how-a-cache-sees-a-change).
    It costs the memory of the quantized copies. Experts with a parametrized weight, such as one under a PEFT
    adapter, are not cached.

    Args:
        model: a model whose experts use transformers' experts interface.
        enabled: False frees the cache and turns it off.

    Raises:
        ValueError: the model does not use the experts interface.

    Example:
        >>> cache_weights(model)  # doctest: +SKIP
    """
    for module in checked_experts_modules(model).values():
        module._prime_cache = _Cache() if enabled else None


def cache_of(module: Any) -> dict[str, Any] | None:
    cache = getattr(module, "_prime_cache", None)
    # A parametrized weight, such as one under a PEFT adapter, is computed anew in each pass. No version
    # counter shows when its inputs change, so it is not cached.
    return None if cache is None or is_parametrized(module) else cache.forms

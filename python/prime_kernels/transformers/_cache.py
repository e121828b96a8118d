"""A `weight_cache` for each experts module, which is cleared when the weights change."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._host import version_of
from ._options import checked_experts_modules


class _Cache:
    def __init__(self) -> None:
        self.forms: dict[str, Any] = {}
        self.stamp: object = None
        _all_caches().add(self)

    def __reduce__(self) -> tuple[type["_Cache"], tuple[()]]:
        """A copy of the model starts with an empty one."""
        return _Cache, ()


@functools.cache
def _all_caches() -> "weakref.WeakSet[_Cache]":
    """Any optimizer's step clears them all: with master weights, its parameters need not be the model's."""
    caches: weakref.WeakSet[_Cache] = weakref.WeakSet()

    def clear(*_: object) -> None:
        for cache in caches:
            cache.forms.clear()

    register_optimizer_step_post_hook(clear)
    return caches


def cache_weights(model: torch.nn.Module, enabled: bool = True) -> None:
    """Quantizes the experts' weights once after each optimizer step or `load_state_dict`, not in each pass.

    Calling it again clears what is cached.

    Example:
        >>> cache_weights(model)  # doctest: +SKIP
    """
    for module in checked_experts_modules(model).values():
        if not hasattr(module, "_prime_cache"):
            module.register_load_state_dict_post_hook(_clear)
        module._prime_cache = _Cache() if enabled else None


def _clear(module: Any, keys: object) -> None:
    if module._prime_cache is not None:
        module._prime_cache.forms.clear()


def cache_of(module: Any, weights: list[Any], settings: object) -> dict[str, Any] | None:
    cache = getattr(module, "_prime_cache", None)
    # A plain tensor is computed for each pass, as under an adapter, and may differ in the next.
    if cache is None or not all(
        isinstance(weight, torch.nn.Parameter | torch.nn.Module) for weight in weights
    ):
        return None
    # Outside the compiler, a change in place or a move can be seen too.
    if not torch.compiler.is_compiling():
        tensors = [
            weight if isinstance(weight, torch.Tensor) else next(weight.buffers()) for weight in weights
        ]
        stamp = (
            settings,
            [(id(tensor), tensor.device, version_of(tensor)) for tensor in tensors],
        )
        if stamp != cache.stamp:
            cache.forms.clear()
            cache.stamp = stamp
    return cache.forms

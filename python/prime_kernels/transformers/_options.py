"""Finds a model's experts modules, and the `prime_options` that apply to each."""

from typing import Any

import torch

from .._options import merged_options


def experts_modules(model: torch.nn.Module) -> dict[str, Any]:
    """Those that use the experts interface, by name."""
    return {
        name: part
        for name, part in model.named_modules()
        if hasattr(part, "has_gate") and hasattr(part, "is_transposed")
    }


def checked_experts_modules(model: torch.nn.Module) -> dict[str, Any]:
    if not (modules := experts_modules(model)):
        raise ValueError(
            f"model must use the experts interface of transformers, but {type(model).__name__} does not"
        )
    return modules


def link_config(model: Any) -> None:
    """A module knows only its own config, which may be the model's `text_config`."""
    for module in experts_modules(model).values():
        if not any(config is model.config for config in _configs(module)):
            module._prime_outer_configs = (*_configs(module)[1:], model.config)


def options_of(module: Any) -> dict[str, Any]:
    return merged_options(_configs(module))


def set_options(module: Any, options: dict[str, Any]) -> None:
    for config in _configs(module):
        if (own := getattr(config, "prime_options", None)) or config is module.config:
            config.prime_options = (own or {}) | options


def _configs(module: Any) -> tuple[Any, ...]:
    return module.config, *getattr(module, "_prime_outer_configs", ())

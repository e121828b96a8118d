"""Finds a model's experts modules, and the `prime_options` that apply to each."""

from typing import Any

import torch

from .. import Recipe, model_recipe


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
    """Tells each module its place. It knows only its own config, which may be the model's `text_config`."""
    modules = experts_modules(model)
    for path, module in modules.items():
        if not any(config is model.config for config in _configs(module)):
            module._prime_outer_configs = (*_configs(module)[1:], model.config)
        module._prime_path, module._prime_paths = path, tuple(modules)


def recipe_of(module: Any, recipe: Recipe | str, **options: Any) -> Recipe:
    recipes = model_recipe(*_configs(module), recipe=recipe, **options)
    # Compiled layers share their code only while it does not read their paths.
    if not recipes.layers:
        return recipes.default
    recipes.check_layers(module._prime_paths)
    return recipes.of_layer(module._prime_path)


def set_options(module: Any, options: dict[str, Any]) -> None:
    for config in _configs(module):
        if (stored := getattr(config, "prime_options", None)) or config is module.config:
            config.prime_options = (stored or {}) | options


def _configs(module: Any) -> tuple[Any, ...]:
    return module.config, *getattr(module, "_prime_outer_configs", ())

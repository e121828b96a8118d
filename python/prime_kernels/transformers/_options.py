"""Finds a model's experts modules, and reads and stores the `prime_options` that apply to them."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from .. import RECIPES, ModelRecipe, Recipe, model_recipe
from ._host import implementation_of

PREFIX = "prime_"
# Maps the name of each of our experts implementations to the name of its recipe.
NAMES = {PREFIX + recipe: recipe for recipe in RECIPES}


def experts_modules(model: torch.nn.Module) -> dict[str, Any]:
    """Returns the modules that use transformers' experts interface, by path.

    The test looks in `vars`, so that a wrapper which only forwards a module's attributes does not count.
    """
    return {
        name: part
        for name, part in model.named_modules()
        if {"has_gate", "is_transposed"} <= vars(part).keys()
    }


def checked_experts_modules(model: torch.nn.Module) -> dict[str, Any]:
    if not (modules := experts_modules(model)):
        raise ValueError(
            f"model must use the experts interface of transformers, but {type(model).__name__} does not"
        )
    return modules


def link_config(model: Any) -> None:
    """Tells each experts module its path in the model, and which configs enclose its config.

    The path selects the module's entry in `layers`. The outer configs matter because a module knows only one
    config, which may be a `text_config`, while `prime_options` may be set on the model's.
    """
    modules = experts_modules(model)
    paths = tuple(modules)
    for path, module in modules.items():
        if not any(config is model.config for config in configs_of(module)):
            module._prime_outer_configs = (*configs_of(module)[1:], model.config)
        module._prime_path, module._prime_paths = path, paths


def configs_of(module: Any) -> tuple[Any, ...]:
    return module.config, *getattr(module, "_prime_outer_configs", ())


def with_sub_configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from with_sub_configs(part)


def recipes_of(module: Any) -> ModelRecipe:
    """Returns the recipes of the model that `module` runs in."""
    return model_recipe(*configs_of(module), recipe=NAMES.get(implementation_of(module.config)))


def recipe_of(module: Any, name: str | None) -> Recipe:
    """Returns the module's recipe in a model that runs under the recipe `name`."""
    if torch.compiler.is_compiling():
        return _read_recipe(module, name)
    # The recipe is cached until the options change. In a rollout, parsing them in each call would take as
    # long as all of the layer's other host code.
    held = vars(module)
    options = [
        vars(config).get("prime_options") for config in (module.config, *held.get("_prime_outer_configs", ()))
    ]
    causes = name, held.get("_prime_stored_recipe"), options
    if held.get("_prime_recipe_causes") != causes:
        module._prime_recipe, module._prime_recipe_causes = _read_recipe(module, name), copy.deepcopy(causes)
    return held["_prime_recipe"]


def _read_recipe(module: Any, name: str | None) -> Recipe:
    recipes = model_recipe(*configs_of(module), recipe=name)
    recipe = recipes.default
    # Read the path only if `layers` needs it. Once compiled code depends on a layer's path, the layers can no
    # longer share that code.
    if recipes.layers:
        recipes.check_layers(module._prime_paths)
        recipe = recipes.of_layer(module._prime_path)
    # A layer that a checkpoint holds in another format than the rest, such as BF16, stays in that format.
    stored = getattr(module, "_prime_stored_recipe", None)
    return recipe if stored is None else Recipe.from_dict(recipe.to_dict() | {"recipe": stored})


def stored_name(config: Any) -> str | None:
    """Returns the name of the recipe that a config records, or None."""
    for part in (config, getattr(config, "text_config", None)):
        if isinstance(options := getattr(part, "prime_options", None), dict) and "recipe" in options:
            return options["recipe"]
    return None


def store_options(config: Any, options: dict[str, Any]) -> None:
    """Makes `options` the model's only `prime_options`.

    They go in the `text_config` if there is one, since the text model may be loaded alone.
    """
    for part in with_sub_configs(config):
        vars(part).pop("prime_options", None)
    (getattr(config, "text_config", None) or config).prime_options = options


def replace_options(config: Any, options: object) -> None:
    """Stores a caller's `prime_options`. The config keeps its recipe's name unless `options` gives one."""
    if not isinstance(options, dict):
        raise TypeError(f"prime_options must be a dict, but got {options!r}")
    name = stored_name(config)
    options = ({} if name is None else {"recipe": name}) | options
    model_recipe(options)
    store_options(config, copy.deepcopy(options))


def follow_implementation(config: Any, implementation: str | None) -> None:
    """Makes the recipe's name in `prime_options`, if there is one, that of `implementation`.

    Another library's implementation removes the name. The other options stay. Without this, a config that is
    saved by itself, or is used to build another model, would bring back the old recipe.
    """
    name = {"recipe": NAMES[implementation]} if implementation in NAMES else {}
    for part in with_sub_configs(config):
        if "recipe" in (options := getattr(part, "prime_options", None) or {}):
            part.prime_options = name | {key: value for key, value in options.items() if key != "recipe"}

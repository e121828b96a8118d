"""The options of `moe` that an integration takes from its user, or from a model's `prime_options`."""

from collections.abc import Iterable
from typing import Any

from ._recipe import checked_recipe

_NAMES = "four_over_six", "arithmetic", "backward", "exact"


def checked_options(owner: str, recipe: str, options: dict[str, Any]) -> dict[str, Any]:
    if unknown := options.keys() - _NAMES:
        raise TypeError(f"{owner} takes the options {', '.join(_NAMES)}, but got {min(unknown)}")
    checked_recipe(recipe, **options)
    return options


def merged_options(configs: Iterable[Any]) -> dict[str, Any]:
    """Of a model's configs, from the innermost out."""
    options: dict[str, Any] = {}
    for config in configs:
        for name, value in (getattr(config, "prime_options", None) or {}).items():
            if name in options and options[name] != value:
                raise ValueError(
                    f"prime_options must agree between a model's configs, but {name} is {value!r} in "
                    f"{type(config).__name__} and {options[name]!r} in one inside it"
                )
            options[name] = value
    return options

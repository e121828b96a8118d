"""The options of `moe` that an integration takes from its user, or from a model's `prime_options`."""

from collections.abc import Iterable
from typing import Any

from ._formats.options import FourOverSix
from ._recipe import checked_recipe

# Those of `quantize_experts`, with their defaults.
QUANTIZER_DEFAULTS = {"four_over_six": False, "arithmetic": "flashinfer", "scale_search": False}
_NAMES = *QUANTIZER_DEFAULTS, "backward", "exact"


def checked_options(owner: str, recipe: str, options: dict[str, Any]) -> dict[str, Any]:
    if unknown := options.keys() - _NAMES:
        raise TypeError(f"{owner} takes the options {', '.join(_NAMES)}, but got {min(unknown)}")
    checked_recipe(recipe, **options)
    return options


def configs_of(config: Any) -> list[Any]:
    """Those of a model's config that may hold `prime_options`."""
    return [own for own in (getattr(config, "text_config", None), config) if own is not None]


def merged_options(configs: Iterable[Any]) -> dict[str, Any]:
    """Of a model's configs, from the innermost out."""
    options: dict[str, Any] = {}
    for config in configs:
        for name, stored in (getattr(config, "prime_options", None) or {}).items():
            value = _from_json(stored) if name == "four_over_six" else stored
            if name in options and options[name] != value:
                raise ValueError(
                    f"prime_options must agree between a model's configs, but {name} is {value!r} in "
                    f"{type(config).__name__} and {options[name]!r} in one inside it"
                )
            options[name] = value
    return options


def _from_json(four_over_six: Any) -> Any:
    """A config saves a `FourOverSix` as a list, and people write one as an object."""
    if isinstance(four_over_six, dict) and all(name in FourOverSix._fields for name in four_over_six):
        return FourOverSix(**four_over_six)
    if isinstance(four_over_six, list) and len(four_over_six) == len(FourOverSix._fields):
        return FourOverSix(*four_over_six)
    return four_over_six

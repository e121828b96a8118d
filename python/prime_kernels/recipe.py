"""Recipes say how a layer is quantized. Each option is declared and checked here, and nowhere else."""

import functools
import json
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch

from ._runtime.checks import check_choice, check_flag
from ._runtime.torch_private import constant_when_compiled

__all__ = ["RECIPES", "FourOverSix", "ModelRecipe", "Recipe", "model_recipe"]

# For each recipe: the formats of the activations and of the weights, and its backward mode if that is fixed.
_RECIPES = {
    "bf16": ("bf16", "bf16", "bf16"),
    "mxfp8": ("mxfp8", "mxfp8", "mxfp8"),
    "fp8_block": ("fp8_block", "fp8_block", "mxfp8"),
    "nvfp4": ("nvfp4", "nvfp4", None),
    "nvfp4_a16": ("bf16", "nvfp4", None),
}
RECIPES = tuple(_RECIPES)
ARITHMETICS = ("flashinfer", "flashinfer-exact", "prime")
_BACKWARDS = ("dequant_bf16", "bf16", "dequant_mxfp8", "mxfp8")


class FourOverSix(NamedTuple):
    """4over6 with FlashInfer's two settings, to pass as `four_over_six`. The defaults are those of `True`.

    Args:
        bound: 448 or 256, the plain scale of the block that holds the largest value.
        error: "mae" or "mse", by which a block compares its two scales.

    Example:
        >>> Recipe("nvfp4", four_over_six=FourOverSix(256, "mse")).to_dict()["four_over_six"]
        {'bound': 256, 'error': 'mse'}
    """

    bound: int = 448
    error: str = "mae"


@dataclass(frozen=True)
class Recipe:
    """The formats of a layer's GEMMs, and the options of their quantizers.

    A recipe goes wherever a recipe's name goes. A function that takes a recipe also takes each option as a
    keyword, which replaces the recipe's value. An option that does not concern the formats has no effect.

    Args:
        name: "bf16", "mxfp8", "fp8_block", "nvfp4", or "nvfp4_a16", which quantizes the weights alone.
        four_over_six: lets each NVFP4 block pick the better of two scales. A `FourOverSix` gives the
            settings.
        arithmetic: whose NVFP4 bytes to reproduce: "flashinfer", "flashinfer-exact" or "prime".
        scale_search: gives each block of an NVFP4 weight the best of seven scales.
        backward: what the gradient GEMMs of an NVFP4 recipe multiply. "dequant_bf16" takes the forward's
            quantized operands, and "bf16" the originals. "dequant_mxfp8" and "mxfp8" take the same two in
            MXFP8.
        exact: runs MXFP8 and block FP8 on Hopper's BF16 tensor cores, which are slower and lose nothing.

    Raises:
        ValueError, TypeError: the name or an option has a value that is not listed above.

    Example:
        >>> recipe = Recipe("nvfp4", four_over_six=True)
        >>> Recipe.from_dict(recipe.to_dict()) == recipe
        True
    """

    name: str = "bf16"
    _: KW_ONLY
    four_over_six: bool | FourOverSix = False
    arithmetic: str = "flashinfer"
    scale_search: bool = False
    backward: str = "dequant_bf16"
    exact: bool = False

    # These follow from the fields. A layer reads them many times a call, so they are not properties.
    activation_format: ClassVar[str]
    weight_format: ClassVar[str]
    input_gradient_format: ClassVar[str]
    weight_gradient_format: ClassVar[str]
    # The format of the weights in the input gradient.
    transposed_weight_format: ClassVar[str]
    # Whether the gradient GEMMs start from the forward's quantized operands, not the originals.
    saves_quantized: ClassVar[bool]
    # The same, of the weights alone.
    saves_quantized_weights: ClassVar[bool]

    def __post_init__(self) -> None:
        check_choice("recipe", self.name, RECIPES)
        check_choice("backward", self.backward, _BACKWARDS)
        check_choice("arithmetic", self.arithmetic, ARITHMETICS)
        check_flag("scale_search", self.scale_search)
        check_flag("exact", self.exact)
        object.__setattr__(self, "four_over_six", _checked_four_over_six(self.four_over_six, self.arithmetic))
        activations, weights, backward = _RECIPES[self.name]
        gradients = (backward := backward or self.backward).removeprefix("dequant_")
        formats = {"activation_format": activations, "weight_format": weights}
        derived = {"input_gradient_format": gradients, "weight_gradient_format": gradients}
        # A square block serves in both orientations.
        derived["transposed_weight_format"] = weights if weights == "fp8_block" else gradients
        for name, value in (formats | derived).items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "saves_quantized", backward != gradients)
        object.__setattr__(self, "saves_quantized_weights", backward != gradients or weights == "fp8_block")
        object.__setattr__(self, "_json", _to_json(**formats, **self.to_dict()))

    def to_dict(self) -> dict[str, Any]:
        """Returns the name, under the key "recipe", and each option, as `prime_options` holds them."""
        values = {"recipe": self.name} | {name: getattr(self, name) for name in _OPTIONS}
        if isinstance(settings := self.four_over_six, FourOverSix):
            values["four_over_six"] = {"bound": settings.bound, "error": settings.error}
        return values

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Recipe":
        """Returns the recipe that `to_dict` described. A key that is missing takes its default."""
        options = {name: _from_json(name, value) for name, value in values.items() if name != "recipe"}
        return as_recipe(values.get("recipe", "bf16"), options)


class Bf16WeightGradient(Recipe):
    """The recipe of `mxfp8_moe.grouped_gemm` under `high_precision_wgrad`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "weight_gradient_format", "bf16")


_OPTIONS = tuple(field.name for field in fields(Recipe)[1:])


def as_recipe(recipe: "Recipe | str", options: Mapping[str, Any]) -> Recipe:
    """Returns the recipe of a call, from its argument `recipe` and the options that it gave as keywords."""
    if isinstance(recipe, Recipe):
        if not options:
            return recipe
        recipe, options = recipe.name, {name: getattr(recipe, name) for name in _OPTIONS} | dict(options)
    # Building a recipe takes a quarter of a rollout's host time.
    if not torch.compiler.is_compiling():
        try:
            return _remembered(recipe, **options)
        except TypeError:
            # The cache may have refused a value that has no hash. The call below words the error.
            pass
    return _built(recipe, **options)


def _built(name: str, /, **options: Any) -> Recipe:
    if unknown := [option for option in options if option not in _OPTIONS]:
        raise TypeError(f"a recipe takes the options {', '.join(_OPTIONS)}, but got {unknown[0]}")
    return Recipe(name, **options)


_remembered = functools.lru_cache(maxsize=None, typed=True)(_built)


def for_rust(recipe: Recipe) -> str:
    """Returns the whole recipe as the one argument that an op takes it in."""
    return recipe._json  # type: ignore[attr-defined]


@constant_when_compiled
def _to_json(**values: Any) -> str:
    return json.dumps(values)


def _from_json(name: str, value: Any) -> Any:
    """A config saves a `FourOverSix` as a list, and people write one as an object."""
    if (
        name == "four_over_six"
        and isinstance(value, dict)
        and all(key in FourOverSix._fields for key in value)
    ):
        return FourOverSix(**value)
    is_pair = isinstance(value, list) and len(value) == len(FourOverSix._fields)
    return FourOverSix(*value) if name == "four_over_six" and is_pair else value


def _checked_four_over_six(value: object, arithmetic: str) -> bool | FourOverSix:
    """Returns True for the default settings, so that equal recipes compare equal."""
    if isinstance(value, bool):
        return value
    if not isinstance(value, FourOverSix):
        raise TypeError(f"four_over_six must be a bool or a FourOverSix, but got {value!r}")
    check_choice("four_over_six.bound", value.bound, (448, 256))
    check_choice("four_over_six.error", value.error, ("mae", "mse"))
    if value.bound == 448 and value.error == "mae":
        return True
    if arithmetic == "prime":
        raise ValueError(
            f"four_over_six must have its default settings under arithmetic='prime', but got {value}"
        )
    return FourOverSix(448 if value.bound == 448 else 256, value.error)


class ModelRecipe(NamedTuple):
    """The recipes of a whole model, as `model_recipe` reads them.

    `default` is the recipe of most layers. Each entry of `layers` holds the first and the last number of some
    decoder layers, and the recipe that those layers take instead.

    Example:
        >>> ModelRecipe(Recipe("nvfp4"), ((0, 1, Recipe("bf16")),)).to_dict()["layers"]
        {'0-1': {'recipe': 'bf16'}}
    """

    default: Recipe
    layers: tuple[tuple[int, int, Recipe], ...] = ()

    def of_layer(self, path: str) -> Recipe:
        """Returns the recipe of a module. The first number in its `path` is taken for its layer."""
        for first, last, recipe in self.layers:
            if first <= _layer_number(path) <= last:
                return recipe
        return self.default

    def check_layers(self, paths: Collection[str]) -> None:
        """Raises `ValueError` if an entry of `layers` matches none of `paths`, a model's MoE modules."""
        for first, last, _ in self.layers:
            if not any(first <= _layer_number(path) <= last for path in paths):
                raise ValueError(
                    f"prime_options must name MoE layers, but layers has {_range_key(first, last)!r}, and "
                    f"the model's MoE layers are {sorted({_layer_number(path) for path in paths})}"
                )

    def to_dict(self) -> dict[str, Any]:
        """Returns the `prime_options` that stand for these recipes."""
        values, layers = self.default.to_dict(), {}
        for first, last, recipe in self.layers:
            changed = {name: value for name, value in recipe.to_dict().items() if value != values[name]}
            layers[_range_key(first, last)] = {"recipe": recipe.name} | changed
        return values | ({"layers": layers} if layers else {})


def model_recipe(
    *configs: Any, recipe: Recipe | str | None = None, default: str = "bf16", **options: Any
) -> ModelRecipe:
    """Reads a model's `prime_options`. Every integration gets its recipes from this function.

    Args:
        configs: a model's configs, or dicts of `prime_options`. A config's `text_config` is read too.
        recipe: a name takes the place of the stored name. A `Recipe` also replaces the stored options.
        default: the name to take if neither `recipe` nor a config gives one.
        options: options of `Recipe`, or `layers`, which replace the stored values.

    Returns:
        The recipes. An entry of `layers` inherits each value that it does not give.

    Raises:
        ValueError: two configs disagree, or a key of `layers` is no number or range, or two ranges overlap.
        TypeError: an option is unknown.

    Example:
        >>> recipes = model_recipe({"recipe": "nvfp4_a16", "layers": {"0": "bf16", "40-47": "mxfp8"}})
        >>> [recipes.of_layer(f"model.layers.{number}.mlp").name for number in (0, 1, 47)]
        ['bf16', 'nvfp4_a16', 'mxfp8']
    """
    named = recipe.to_dict() if isinstance(recipe, Recipe) else {} if recipe is None else {"recipe": recipe}
    values = {"recipe": default} | _stored_options(configs) | named | options
    overrides = values.pop("layers", None) or {}
    layers: list[tuple[int, int, Recipe]] = []
    if not isinstance(overrides, dict):
        raise TypeError(f"layers must be a dict such as {{'0-3': 'bf16'}}, but got {overrides!r}")
    for key, override in overrides.items():
        first, last = _parsed_range(key)
        if any(first <= other_last and other_first <= last for other_first, other_last, _ in layers):
            raise ValueError(f"layers must have ranges that do not overlap, but {key!r} overlaps another")
        override = override.to_dict() if isinstance(override, Recipe) else override
        changes = override if isinstance(override, dict) else {"recipe": override}
        layers.append((first, last, Recipe.from_dict(values | changes)))
    return ModelRecipe(Recipe.from_dict(values), tuple(layers))


def _stored_options(configs: Collection[Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for config in [part for outer in configs for part in (getattr(outer, "text_config", None), outer)]:
        stored = config if isinstance(config, dict) else getattr(config, "prime_options", None) or {}
        if not isinstance(stored, dict):
            raise TypeError(f"prime_options must be a dict, but got {stored!r}")
        for name, value in stored.items():
            if name in merged and merged[name] != _from_json(name, value):
                raise ValueError(
                    f"prime_options must agree between a model's configs, but {name} is {value!r} in "
                    f"{type(config).__name__} and {merged[name]!r} in another"
                )
            merged[name] = _from_json(name, value)
    return merged


def _parsed_range(key: object) -> tuple[int, int]:
    ends = [end.strip() for end in str(key).split("-")]
    if len(ends) > 2 or not all(end.isdecimal() for end in ends) or int(ends[0]) > int(ends[-1]):
        raise ValueError(f"layers must have keys such as '3' or '40-47', but has {key!r}")
    return int(ends[0]), int(ends[-1])


def _range_key(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def _layer_number(path: str) -> int:
    numbers = [int(part) for part in path.split(".") if part.isdecimal()]
    return numbers[0] if numbers else -1

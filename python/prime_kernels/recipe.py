"""Recipes, which say how a layer or a whole model is quantized. Every option is declared and checked here."""

import functools
import json
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch

from ._runtime.checks import check_choice, check_flag
from ._runtime.torch_private import constant_when_compiled

__all__ = ["RECIPES", "FourOverSix", "ModelRecipe", "Recipe", "model_recipe"]

# For each recipe: the format of the activations, the format of the weights, and the mode of the backward
# pass. Where the mode is None, the option `backward` chooses it.
_RECIPES = {
    "bf16": ("bf16", "bf16", "bf16"),
    "mxfp8": ("mxfp8", "mxfp8", "mxfp8"),
    "fp8_block": ("fp8_block", "fp8_block", "mxfp8"),
    "nvfp4": ("nvfp4", "nvfp4", None),
    "nvfp4_a16": ("bf16", "nvfp4", None),
    "nvfp4_a8": ("mxfp8", "nvfp4", "mxfp8"),
    "mxfp4_a16": ("bf16", "mxfp4", None),
    "mxfp4_a8": ("mxfp8", "mxfp4", "mxfp8"),
}
RECIPES = tuple(_RECIPES)
"""The names that the argument `recipe` accepts."""
ARITHMETICS = ("flashinfer", "flashinfer-exact", "prime")
_BACKWARDS = ("dequant_bf16", "bf16", "dequant_mxfp8", "mxfp8")


class FourOverSix(NamedTuple):
    """The settings of 4over6, to pass as a recipe's `four_over_six`.

    Plain NVFP4 scales each block so that its largest magnitude becomes 6. With 4over6, each block also tries
    the scale that makes it 4, and keeps the scale with the smaller error. These two settings are the ones
    that FlashInfer has, and their defaults equal `four_over_six=True`. `Recipe` checks the values, and
    accepts only the defaults under `arithmetic="prime"`.

    Args:
        bound: 448 or 256. This is the E4M3 scale that plain NVFP4 gives the block that holds the amax of its
            row or expert. With 256, the second scale, which is 1.5 times as large, never saturates.
        error: how a block measures the error of each scale: "mae" sums the absolute differences, and "mse"
            sums their squares.

    Example:
        >>> Recipe("nvfp4", four_over_six=FourOverSix(256, "mse")).to_dict()["four_over_six"]
        {'bound': 256, 'error': 'mse'}
    """

    bound: int = 448
    error: str = "mae"


@dataclass(frozen=True)
class Recipe:
    """The formats of a layer's GEMMs, and the options of their quantizers.

    Every function that takes `recipe` accepts a `Recipe` or just its name. Such a function also accepts each
    option below as a keyword, which overrides the recipe's value. An option that does not apply to the
    recipe's formats has no effect. A `Recipe` is immutable and hashable.

    Args:
        name: "bf16", "mxfp8", "fp8_block" or "nvfp4", which give both weights and activations that format.
            "nvfp4_a16" and "mxfp4_a16" have four-bit weights and BF16 activations. "nvfp4_a8" and "mxfp4_a8"
            have four-bit weights and MXFP8 activations.
        four_over_six: if True, each NVFP4 block tries two scales and keeps the better one. Pass a
            `FourOverSix` to change how it does so.
        arithmetic: the library whose NVFP4 bytes the quantizers reproduce, so that a trainer can match its
            sampler: "flashinfer", "flashinfer-exact" (FlashInfer without fast math) or "prime" (Prime
            Intellect's kernels).
        scale_search: if True, each block of an NVFP4 weight gets the best of seven scales. `four_over_six`
            and `arithmetic` then apply to the activations alone. Under "nvfp4_a8", the search measures the
            error of the values after their rounding to E4M3.
        backward: which weights and activations the gradient GEMMs of "nvfp4", "nvfp4_a16" and "mxfp4_a16"
            multiply. "dequant_bf16" dequantizes the forward's operands to BF16, and "bf16" takes the original
            BF16 operands. "dequant_mxfp8" and "mxfp8" start from the same two sources, and run the gradient
            GEMMs in MXFP8.
        exact: if True, Hopper multiplies FP8 activations on its BF16 tensor cores. Those are slower than
            its FP8 tensor cores, but the FP8 ones lose low bits of each sum. On every back end, it also makes
            the expert layer quantize the operands of an MXFP8 weight gradient from BF16, not from FP8. See
            docs/numerics.md#on-hoppers-fp8-tensor-cores.

    Raises:
        ValueError, TypeError: the name or an option has a value that is not listed above, or `four_over_six`
            has other settings than its defaults under `arithmetic="prime"`.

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

    # `__post_init__` derives these attributes from the fields. A layer reads them many times in each call, so
    # they are stored, not computed by properties. `ClassVar` keeps them out of the dataclass's fields.
    activation_format: ClassVar[str]
    weight_format: ClassVar[str]
    input_gradient_format: ClassVar[str]
    weight_gradient_format: ClassVar[str]
    # The format of the weights in the input gradient.
    transposed_weight_format: ClassVar[str]
    # Whether the gradient GEMMs start from the forward's quantized operands, not the originals.
    saves_quantized: ClassVar[bool]
    # Whether the input gradient starts from the forward's quantized weights. This equals `saves_quantized`,
    # except under block FP8 and for four-bit weights by FP8 activations, where only this flag is True.
    saves_quantized_weights: ClassVar[bool]
    # Whether four-bit weights multiply FP8 activations. NVFP4's values are then rounded to E4M3.
    expands_weights: ClassVar[bool]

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
        # Block FP8 weights share a scale over 128 x 128 values, so the input gradient can use the same codes
        # and scales, transposed.
        derived["transposed_weight_format"] = weights if weights == "fp8_block" else gradients
        for name, value in (formats | derived).items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "saves_quantized", backward != gradients)
        object.__setattr__(self, "expands_weights", activations == "mxfp8" != weights)
        from_forward = self.saves_quantized or self.expands_weights or weights == "fp8_block"
        object.__setattr__(self, "saves_quantized_weights", from_forward)
        object.__setattr__(self, "_json", _to_json(**formats, **self.to_dict()))

    def to_dict(self) -> dict[str, Any]:
        """Returns the recipe as a dict of JSON values, in the form that a config's `prime_options` has.

        The key "recipe" holds the name, and each option has a key of its own.
        """
        values = {"recipe": self.name} | {name: getattr(self, name) for name in _OPTIONS}
        if isinstance(settings := self.four_over_six, FourOverSix):
            values["four_over_six"] = {"bound": settings.bound, "error": settings.error}
        return values

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Recipe":
        """Builds a recipe from a dict such as `to_dict` returns. A missing key takes its default.

        Raises:
            ValueError, TypeError: a key is unknown, or a value is not allowed.
        """
        options = {name: _from_json(name, value) for name, value in values.items() if name != "recipe"}
        return as_recipe(values.get("recipe", "bf16"), options)


class Bf16WeightGradient(Recipe):
    """The recipe of `mxfp8_moe.grouped_gemm` under `high_precision_wgrad`: the weight gradient is in BF16."""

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
    # Recipes are memoized, since building one would take a quarter of the host time of an inference call.
    if not torch.compiler.is_compiling():
        try:
            return _remembered(recipe, **options)
        except TypeError:
            # An option's value may be unhashable. The uncached call below raises an error that names it.
            pass
    return _built(recipe, **options)


def _check_options(options: Collection[str], hint: str = "") -> None:
    if unknown := [option for option in options if option not in _OPTIONS]:
        raise TypeError(f"a recipe takes the options {', '.join(_OPTIONS)}{hint}, but got {unknown[0]}")


def _built(name: str, /, **options: Any) -> Recipe:
    _check_options(options)
    return Recipe(name, **options)


_remembered = functools.lru_cache(maxsize=None, typed=True)(_built)


def for_rust(recipe: Recipe) -> str:
    """Returns the recipe as JSON, which is how an op takes a whole recipe in one argument."""
    return recipe._json  # type: ignore[attr-defined]


@constant_when_compiled
def _to_json(**values: Any) -> str:
    return json.dumps(values)


def _from_json(name: str, value: Any) -> Any:
    """Converts an option's JSON value to what `Recipe` takes. Only `four_over_six` needs converting.

    A saved config holds a `FourOverSix` as a list, since it is a tuple. `to_dict` and users write an object.
    """
    if (
        name == "four_over_six"
        and isinstance(value, dict)
        and all(key in FourOverSix._fields for key in value)
    ):
        return FourOverSix(**value)
    is_pair = isinstance(value, list) and len(value) == len(FourOverSix._fields)
    return FourOverSix(*value) if name == "four_over_six" and is_pair else value


def _checked_four_over_six(value: object, arithmetic: str) -> bool | FourOverSix:
    """Checks the option. The default settings become True, so that equivalent recipes compare equal."""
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
    """The recipes of all layers of a model. `model_recipe` builds one from a model's config.

    Args:
        default: the recipe of every layer that `layers` does not cover.
        layers: tuples `(first, last, recipe)`. The decoder layers numbered `first` to `last`, both included,
            take that recipe instead of the default.

    Example:
        >>> ModelRecipe(Recipe("nvfp4"), ((0, 1, Recipe("bf16")),)).to_dict()["layers"]
        {'0-1': {'recipe': 'bf16'}}
    """

    default: Recipe
    layers: tuple[tuple[int, int, Recipe], ...] = ()

    def of_layer(self, path: str) -> Recipe:
        """Returns the recipe of the module at `path`, such as "model.layers.3.mlp.experts".

        The first component of the path that is a number is taken as the number of the decoder layer. A path
        without one gets the default recipe.
        """
        for first, last, recipe in self.layers:
            if first <= _layer_number(path) <= last:
                return recipe
        return self.default

    def check_layers(self, paths: Collection[str]) -> None:
        """Checks that each entry of `layers` covers at least one of the model's MoE layers.

        Args:
            paths: the paths of the model's MoE modules, as `of_layer` takes them.

        Raises:
            ValueError: an entry covers none of the paths.
        """
        for first, last, _ in self.layers:
            if not any(first <= _layer_number(path) <= last for path in paths):
                raise ValueError(
                    f"prime_options must name MoE layers, but layers has {_range_key(first, last)!r}, and "
                    f"the model's MoE layers are {sorted({_layer_number(path) for path in paths})}"
                )

    def to_dict(self) -> dict[str, Any]:
        """Returns these recipes as a `prime_options` dict, which `model_recipe` reads back."""
        values, layers = self.default.to_dict(), {}
        for first, last, recipe in self.layers:
            changed = {name: value for name, value in recipe.to_dict().items() if value != values[name]}
            layers[_range_key(first, last)] = {"recipe": recipe.name} | changed
        return values | ({"layers": layers} if layers else {})


def model_recipe(
    *configs: Any, recipe: Recipe | str | None = None, default: str = "bf16", **options: Any
) -> ModelRecipe:
    """Reads a model's recipes from the `prime_options` of its configs, as every integration does.

    `prime_options` is a dict with a recipe's name under "recipe", any options of `Recipe`, and optionally
    "layers". That last key maps a decoder layer's number, such as "0", or an inclusive range, such as
    "40-47", to a name, a dict of the same kind, or a `Recipe`.

    Args:
        configs: any number of config objects, or of `prime_options` dicts. If a config has a `text_config`,
            that is read too. A config without `prime_options` adds nothing.
        recipe: overrides what the configs hold. A name replaces only the stored name, and a `Recipe` replaces
            the stored options too. Neither replaces "layers".
        default: the recipe's name if neither `recipe` nor a config gives one.
        options: options of `Recipe`, or `layers`. Each overrides both the configs and `recipe`.

    Returns:
        A `ModelRecipe`. An entry of "layers" inherits from the default recipe each value that it does not
        give.

    Raises:
        ValueError: two configs disagree, a key of "layers" is neither a number nor a range, two ranges
            overlap, or a value is not allowed.
        TypeError: an option is unknown or has the wrong type, or `prime_options` or "layers" is not a dict.

    Example:
        >>> recipes = model_recipe({"recipe": "nvfp4_a16", "layers": {"0": "bf16", "40-47": "mxfp8"}})
        >>> [recipes.of_layer(f"model.layers.{number}.mlp").name for number in (0, 1, 47)]
        ['bf16', 'nvfp4_a16', 'mxfp8']
    """
    named = recipe.to_dict() if isinstance(recipe, Recipe) else {} if recipe is None else {"recipe": recipe}
    values = {"recipe": default} | _stored_options(configs) | named | options
    overrides = values.pop("layers", None) or {}
    _check_options([key for key in values if key != "recipe"], ", and a model's also takes layers")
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
    """Merges the `prime_options` of the configs and of their `text_config`s, which must not disagree."""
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

"""The `HfQuantizer` through which `from_pretrained` loads a model with frozen experts, and its config."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import Recipe, model_recipe
from ..formats import FORMATS, FrozenWeight
from ._frozen import local, mark_frozen, quantized, running_recipe
from ._options import NAMES, PREFIX, experts_modules, store_options, stored_name
from ._reader import Reader

METHOD = "prime_kernels"
DEFAULT_RECIPE = "nvfp4_a16"
# The advice for a caller who needs BF16 weights, and has only a quantized checkpoint.
DEQUANTIZING = (
    "If the model has no BF16 checkpoint, give from_pretrained the quantization_config "
    "PrimeConfig(dequantize=True), and save the result"
)
# The recipe for weights in each format, unless the caller or the checkpoint names one.
_RECIPES = {
    "bf16": "bf16",
    "mxfp8": "mxfp8",
    "fp8_block": "fp8_block",
    "nvfp4": DEFAULT_RECIPE,
    "mxfp4": "mxfp4_a16",
}


@register_quantization_config(METHOD)
class PrimeConfig(QuantizationConfigMixin):
    """A `quantization_config` that makes `from_pretrained` freeze the experts as it loads them.

    A BF16 checkpoint's experts are quantized one weight at a time. A quantized checkpoint's experts keep
    their stored formats and values, even in a layer that it holds in BF16, unless `layers` gives that BF16
    layer a recipe.

    Args:
        recipe: a `Recipe` or its name. The default is the recipe that `experts_implementation` names, or else
            the one in the model's `prime_options`. If there is none, it is "mxfp4_a16" for MXFP4 experts,
            "mxfp8" for MXFP8 experts, "fp8_block" for FP8 experts, and otherwise "nvfp4_a16". Under an NVFP4
            recipe, MXFP4 experts are converted exactly to NVFP4.
        dequantize: if True, nothing is frozen. A quantized checkpoint's weights are dequantized instead, and
            the model is like one from an unquantized checkpoint: its experts are trainable, and
            `experts_implementation` and `prime_options` choose their recipe.
        options: options of `Recipe`, or `layers`. Each replaces its value in the model's `prime_options`.

    Raises:
        ValueError, TypeError: the recipe or an option is unknown, an option has a wrong value, or
            `dequantize` comes with a recipe or an option.

    Example:
        >>> from prime_kernels.transformers import PrimeConfig
        >>> PrimeConfig("nvfp4_a16", layers={"0": "bf16"}).to_dict()
        {'quant_method': 'prime_kernels', 'recipe': 'nvfp4_a16', 'layers': {'0': 'bf16'}}
    """

    # An instance has this attribute only if it is True, so that it stays out of a frozen model's options.
    dequantize = False

    def __init__(
        self, recipe: Recipe | str | None = None, *, dequantize: bool = False, **options: Any
    ) -> None:
        options.pop("quant_method", None)
        if not isinstance(dequantize, bool):
            raise TypeError(f"dequantize must be a bool, but got {dequantize!r}")
        if dequantize:
            if recipe is not None or options:
                raise ValueError(
                    "dequantize must come without a recipe or options, since those are for frozen experts: "
                    "give from_pretrained an experts_implementation and prime_options instead"
                )
            self.dequantize = True
        model_recipe(recipe=recipe, **options)
        if layers := options.get("layers"):
            options["layers"] = {str(key): _as_json(value) for key, value in layers.items()}
        named = _as_json(recipe) if isinstance(recipe, Recipe) else {"recipe": recipe}
        vars(self).update({"quant_method": METHOD} | named | options)


def _as_json(recipe: Any) -> Any:
    return recipe.to_dict() if isinstance(recipe, Recipe) else recipe


@register_quantizer(METHOD)
class Quantizer(Reader):
    """Freezes the experts during one load, and then detaches itself from the model.

    The model ends in the same state as after `freeze_experts`.
    """

    quantization_config: Any
    # `get_hf_quantizer` sets these three: whether the caller passed a `PrimeConfig`, whether the caller's
    # `prime_options` name a recipe, and the caller's `experts_implementation`.
    is_asked_for = True
    options_name_recipe = False
    implementation: str | None = None

    def _process_model_before_weight_loading(self, model: Any, **details: Any) -> None:
        super()._process_model_before_weight_loading(model, **details)
        formats = {path: self.stored.format_of_experts(prefix).name for path, prefix in self.prefixes.items()}
        for pair in model.all_tied_weights_keys.items():
            path, source = (key.rpartition(".")[0] for key in pair)
            formats |= {path: formats[source]} if source in formats else {}
        self._choose_recipes(model, experts_modules(model), formats)
        for key in self.weights:
            model.get_parameter(key).requires_grad_(False)

    def _choose_recipes(self, model: Any, modules: dict[str, Any], formats: dict[str, str]) -> None:
        """Decides each layer's recipe, and checks it against the format in which the layer is stored.

        `formats` maps the path of each layer that the checkpoint holds quantized to the name of its format.
        """
        options = {name: value for name, value in self.quantization_config if value is not None}
        del options["quant_method"]
        named = options.pop("recipe", NAMES.get(self.implementation or ""))
        if self.implementation not in (None, f"{PREFIX}{named}"):
            raise ValueError(
                f"experts_implementation must be {PREFIX}{named or '<recipe>'} or left out, since the "
                f"experts are frozen, but is {self.implementation!r}. To run other experts on a quantized "
                "checkpoint, also pass quantization_config=PrimeConfig(dequantize=True)"
            )
        first = next(iter(formats.values()), "nvfp4" if self.is_asked_for else "bf16")
        # One NVFP4 recipe can run a checkpoint that has layers in both 4-bit formats.
        found = _RECIPES["nvfp4" if first == "mxfp4" and "nvfp4" in formats.values() else first]
        recipes = model_recipe(model.config, recipe=named or stored_name(model.config) or found, **options)
        recipes.check_layers(modules)
        store_options(model.config, recipes.to_dict())
        model.set_experts_implementation(PREFIX + recipes.default.name)
        # An adapter that is loaded later may replace a recipe that the caller did not name.
        model._prime_recipe_is_default = named is None and not self.options_name_recipe
        # A layer that is stored in MXFP4 is read as NVFP4 if its recipe is for NVFP4.
        formats = formats | {
            path: "nvfp4"
            for path, format in formats.items()
            if (format, recipes.of_layer(path).weight_format) == ("mxfp4", "nvfp4")
        }
        is_default_stored = recipes.default.weight_format in formats.values()
        for path, module in modules.items():
            wanted, format = recipes.of_layer(path), formats.get(path, "bf16")
            is_default = wanted is recipes.default
            if wanted.weight_format == format:
                continue
            if format != "bf16" and not (is_default and is_default_stored):
                raise ValueError(
                    f"recipe must be for weights in {format}, since the checkpoint stores {path} in that "
                    f"format, but is {wanted.name!r}: name {_RECIPES[format]!r}, or load the model's BF16 "
                    f"checkpoint. {DEQUANTIZING}"
                    + ". `prime-kernels quantize --recipe` also converts FP8"
                    * (format == "fp8_block")
                )
            # A layer that the checkpoint stores in another format than the default recipe's keeps that
            # format. That includes BF16, unless the caller asked to quantize an all-BF16 checkpoint.
            if is_default and (formats or not self.is_asked_for):
                module._prime_stored_recipe = _RECIPES[format]

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.weights

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """Returns an element's packed size in bytes, including its share of the scales, for `device_map`."""
        if param_name not in self.weights:
            return param.element_size()
        format = FORMATS[running_recipe(self.weights[param_name]).weight_format]
        scales = format.scale_dtype.itemsize / math.prod(format.block) if format.block else 0
        return format.codes_dtype.itemsize / format.packing + scales

    def get_quantize_ops(self) -> ConversionOps:
        return _Freeze(self.weights)

    def read_weights(self, load: Any, model: Any, state: Any, files: Any, settings: Any) -> Any:
        """Reads the weights, and then checks that every expert weight arrived frozen."""
        modules, held = experts_modules(model), self.expected(model)
        _check_placements(held, settings)
        _keep_off_the_disk(model, modules, settings.device_map or {})
        info, offloaded = super().read_weights(load, model, state, files, settings)
        for key, empty in held.items():
            if key in info.conversion_errors:
                raise ValueError(f"{key} cannot be loaded: {info.conversion_errors[key]}")
            if not isinstance(weight := local(model.get_parameter(key)), FrozenWeight):
                raise ValueError(f"{key} is missing from {model.name_or_path or 'the state_dict'}")
            if weight.shape != (shape := local(empty).shape):
                raise ValueError(
                    f"{key} must have shape {list(shape)}, by the model's config, "
                    f"but has {list(weight.shape)}"
                )
        for module in modules.values():
            mark_frozen(module)
        return info, offloaded

    def read_experts(self, key: str, empty: Tensor, index: Any) -> Tensor:
        return self.read_packed(key, empty, index, FORMATS[running_recipe(self.weights[key]).weight_format])


class _Freeze(ConversionOps):
    """The last step of loading an expert weight, which quantizes it unless it is frozen already."""

    def __init__(self, weights: dict[str, Any]) -> None:
        self.weights = weights

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        frozen = {}
        for key, value in input_dict.items():
            module, weight = self.weights[key], value[0] if isinstance(value, list) else value
            if not isinstance(weight, FrozenWeight):
                weight = quantized(module, key.rpartition(".")[2], weight, running_recipe(module))
            frozen[key] = torch.nn.Parameter(weight, requires_grad=False)
        return frozen


def _check_placements(weights: dict[str, Any], settings: Any) -> None:
    for key, weight in weights.items():
        if any(getattr(placement, "dim", 0) != 0 for placement in getattr(weight, "placements", ())):
            raise ValueError(
                f"{key} is frozen, and can be sharded only by whole experts: leave it out of the tp_plan, "
                "and set ep_size in the DistributedConfig"
            )
    # Transformers 5.6, which lacks this method, shards a checkpoint's tensors by different rules.
    if settings.device_mesh is not None and not hasattr(PreTrainedModel, "maybe_distribute_model"):
        raise ValueError(
            "Sharding frozen experts as they load needs a later transformers: 5.27 is known to work"
        )


def _keep_off_the_disk(model: Any, paths: Any, device_map: dict[str, Any]) -> None:
    """Edits `device_map` so that experts which would be offloaded to disk stay in CPU memory.

    Accelerate can read only plain tensors back from disk. A "disk" entry for an enclosing module is split
    into entries for its members, so everything else is still offloaded.
    """
    for path in paths:
        parts = path.split(".")
        for end in range(len(parts) + 1):
            if device_map.get(name := ".".join(parts[:end])) != "disk":
                continue
            del device_map[name]
            module = model.get_submodule(name)
            members = (
                *module.named_children(),
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            )
            device_map |= (
                {path: "cpu"}
                if name == path
                else {f"{name}.{member}".lstrip("."): "disk" for member, _ in members}
            )

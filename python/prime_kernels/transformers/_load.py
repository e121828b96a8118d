"""Routes checkpoints with quantized experts to our quantizer, whichever call of transformers loads them."""

import copy
import json
import os
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.utils.quantization_config import FineGrainedFP8Config

from .. import Recipe, model_recipe
from ..checkpoint import can_read, format_of
from ._adapter_recipe import DEQUANTIZES, with_recorded_recipe
from ._folder import CONFIG
from ._host import (
    HUB_ARGUMENTS,
    READ_WEIGHTS,
    can_set_implementation,
    find_file,
    has_own_adapter,
    implementation_of,
    set_implementation,
    wraps,
)
from ._names import skeleton
from ._options import (
    NAMES,
    experts_modules,
    follow_implementation,
    replace_options,
    stored_name,
    with_sub_configs,
)
from ._quantizer import METHOD, PrimeConfig, Quantizer
from ._reader import Reader
from ._save import GUARD


class _Call(NamedTuple):
    """The arguments of the running `from_pretrained`, which transformers does not give `get_hf_quantizer`.

    `kind` is the model's class, and `name` is its name or path.
    """

    kind: Any
    name: Any
    arguments: dict[str, Any]


_CALL: ContextVar[_Call | None] = ContextVar("from_pretrained", default=None)


def load_model(
    name_or_path: str | os.PathLike[str], recipe: Recipe | str | None = None, **arguments: Any
) -> Any:
    """Loads a model with frozen experts, from a BF16 or a quantized checkpoint.

    This calls `from_pretrained` of the model's class with `quantization_config=PrimeConfig(recipe)`. A BF16
    checkpoint's experts are quantized one weight at a time, so they are never all in memory in BF16. A
    quantized checkpoint's experts keep their stored formats and values, even in a layer that it holds in
    BF16, unless `layers` in `prime_options` gives that BF16 layer a recipe.

    Args:
        name_or_path: a model's name on the Hugging Face hub, or a folder.
        recipe: a `Recipe` or its name. The default is the recipe that `experts_implementation` names, or else
            the one in the model's `prime_options`. If there is none, it is "mxfp4_a16" for MXFP4 experts,
            "mxfp8" for MXFP8 experts, "fp8_block" for FP8 experts, and otherwise "nvfp4_a16". Under an NVFP4
            recipe, MXFP4 experts are converted exactly to NVFP4.
        arguments: passed on to `from_pretrained`. For an unquantized checkpoint, `dtype` defaults to BF16.

    Returns:
        The model, in the state that `freeze_experts` would leave it in.

    Raises:
        ValueError: the model cannot run on our kernels, the checkpoint is in a format that we do not read or
            that `recipe` does not use, or the folder holds only an adapter.

    Example:
        >>> model = load_model("Qwen/Qwen3-30B-A3B", device_map="cuda")  # doctest: +SKIP
    """
    name = os.fspath(name_or_path)
    refuse_adapter(name, "load it with AutoPeftModelForCausalLM.from_pretrained")
    if isinstance(config := arguments.get("config"), PreTrainedConfig):
        # A config that was taken from a live model names that model's experts implementation, which would
        # conflict with the recipe.
        config = arguments["config"] = copy.deepcopy(config)
        for part in with_sub_configs(config):
            set_implementation(part, None)
    else:
        hub = {key: arguments[key] for key in (*HUB_ARGUMENTS, "trust_remote_code") if key in arguments}
        config = transformers.AutoConfig.from_pretrained(config or name, **hub)
    if quantization_of(config) is None and "torch_dtype" not in arguments:
        arguments.setdefault("dtype", torch.bfloat16)
    is_remote = arguments.get("trust_remote_code") and "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    )
    kind = transformers.AutoModelForCausalLM if is_remote else class_of(config)
    return kind.from_pretrained(name, quantization_config=PrimeConfig(recipe), **arguments)


def refuse_adapter(name: str, advice: str) -> None:
    if Path(name, "adapter_config.json").exists() and not Path(name, CONFIG).exists():
        raise ValueError(f"the model must be a whole checkpoint, but {name} holds only an adapter: {advice}")


def class_of(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError(f"transformers must have a model for {type(config).__name__}, but has none")


def quantization_of(config: Any) -> Any:
    found = (getattr(part, "quantization_config", None) for part in with_sub_configs(config))
    return next(
        (stored if isinstance(stored, dict) else stored.to_dict() for stored in found if stored), None
    )


@wraps(PreTrainedConfig)
def from_dict(original: Any, kind: Any, config_dict: dict[str, Any], **arguments: Any) -> Any:
    """Stores a `prime_options` argument in the config.

    Transformers would pass the argument on to the model's constructor, unless the config had that key
    already.
    """
    options, result = arguments.pop("prime_options", None), original(kind, config_dict, **arguments)
    if options is not None:
        replace_options(result[0] if isinstance(result, tuple) else result, options)
        # An Auto class passes the unused arguments to `from_pretrained`, which must see a named recipe.
        if isinstance(result, tuple) and "recipe" in options:
            result[1]["prime_options"] = options
    return result


@wraps(PreTrainedModel)
def from_pretrained(
    original: Any, kind: Any, pretrained_model_name_or_path: Any, *args: Any, **arguments: Any
) -> Any:
    """Applies an adapter's recorded recipe, and makes the arguments visible to `get_hf_quantizer`."""
    arguments = with_recorded_recipe(pretrained_model_name_or_path, arguments)
    call = _CALL.set(_Call(kind, pretrained_model_name_or_path, dict(arguments)))
    arguments.pop("prime_options", None)
    arguments.pop(DEQUANTIZES, None)
    try:
        return original(kind, pretrained_model_name_or_path, *args, **arguments)
    finally:
        _CALL.reset(call)


@wraps(modeling_utils)
def get_hf_quantizer(original: Any, config: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
    """Selects our quantizer for the checkpoints that `_quantizer_for` claims.

    Transformers' quantizers would skip or misread these experts, and we cannot register ours under their
    `quant_method` names. `given` is the caller's `quantization_config`.
    """
    if (call := _CALL.get()) is None:
        return original(config, given, *args, **kwargs)
    if (options := call.arguments.get("prime_options")) is not None:
        replace_options(config, options)
    implementation = implementation_of(getattr(config, "text_config", None) or config)
    if implementation is not None:
        follow_implementation(config, implementation)
    if isinstance(given, dict) and given.get("quant_method") == METHOD:
        given = PrimeConfig(**given)
    is_guarded = getattr(config, "transformers_weights", None) == GUARD
    if (kind := _quantizer_for(call, config, given, is_guarded)) is None:
        if is_guarded:
            raise ValueError(
                f"transformers would misread the quantized experts of {call.name}, so only our loader can "
                "read them. Pass quantization_config=PrimeConfig(dequantize=True) for unquantized experts. "
                "For frozen ones, pass PrimeConfig() and none of transformers' experts implementations"
            )
        return original(config, None if isinstance(given, PrimeConfig) else given, *args, **kwargs)
    for part in with_sub_configs(config):
        vars(part).pop("quantization_config", None)
    if is_guarded:
        del config.transformers_weights
    ours = given if isinstance(given, PrimeConfig) else PrimeConfig()
    quantizer, *rest = original(config, ours, *args, **kwargs)
    if kind is Reader:
        quantizer = Reader(ours, pre_quantized=False)
    else:
        quantizer.is_asked_for, quantizer.implementation = given is not None, implementation
        quantizer.options_name_recipe = "recipe" in (options or ())
    quantizer.tensors = call.arguments.get("state_dict")
    return quantizer, *rest


def _quantizer_for(call: _Call, config: Any, given: Any, is_guarded: bool) -> type[Reader] | None:
    """Returns `Quantizer` to freeze the experts, `Reader` to dequantize them, or None to leave them alone.

    A caller who passes another library's `quantization_config` has chosen that library. The exception is
    transformers' FP8 dequantizer, which TRL asks for by itself. It misplaces the scales of a weight whose
    size is not a multiple of 128, so we do its work for any model that is going to run on our kernels.
    """
    implementation = implementation_of(getattr(config, "text_config", None) or config)
    runs_ours = implementation in NAMES if implementation else bool(stored_name(config))
    replaces = isinstance(given, FineGrainedFP8Config) and given.dequantize and (runs_ours or is_guarded)
    if not (given is None or isinstance(given, PrimeConfig) or replaces):
        return None
    if (stored := _stored_quantization(call, config)) is None:
        return Quantizer if isinstance(given, PrimeConfig) and not given.dequantize else None
    if isinstance(given, PrimeConfig):
        if not can_read(stored):
            raise ValueError(
                f"quantization_config must be of NVFP4, MXFP4, MXFP8 or FP8, but is of {format_of(stored)} "
                f"({stored.get('quant_method')}): load the model's BF16 checkpoint instead"
            )
        return Reader if given.dequantize else Quantizer
    # A dense model stays with transformers even if its weights are rotated. So the `transform_config`, which
    # makes `can_read` raise, is looked at only once the model is known to have experts.
    unrotated = stored | {"transform_config": None}
    # Transformers can run FP8 by itself, so we take over an FP8 checkpoint only on request.
    freezes = can_read(unrotated, fp8_alone=_names_fp8_block(config, implementation))
    is_wanted = freezes or ((runs_ours or replaces) and can_read(unrotated))
    if not (is_wanted and experts_modules(skeleton(call.kind, config)) and can_read(stored)):
        return None
    return Quantizer if freezes and not (replaces or call.arguments.get(DEQUANTIZES)) else Reader


def _stored_quantization(call: _Call, config: Any) -> Any:
    """Returns the checkpoint's `quantization_config` as `can_read` takes it, or None if it has none."""
    stored = quantization_of(config)
    if stored is None and call.name is not None and (can_set_implementation(call.kind) or config.sub_configs):
        # An Auto class that is given `quantization_config=None` erases the checkpoint's entry from the
        # config, and the experts would then get random weights. If the class goes on with the `text_config`,
        # no None is left to show that, so the file is also read for any config that records a recipe.
        if vars(config).get("quantization_config", {}) is None or stored_name(config):
            stored = _read_json(call, CONFIG).get("quantization_config")
        # NVIDIA's earlier checkpoints name their format only in this file.
        stored = stored or _read_json(call, "hf_quant_config.json")
    return {"expert_dtype": getattr(config, "expert_dtype", None)} | stored if stored else None


def _read_json(call: _Call, name: str) -> dict[str, Any]:
    """Returns the contents of one of the checkpoint's files, or `{}` if it has no such file."""
    hub = {key: call.arguments[key] for key in HUB_ARGUMENTS if key in call.arguments}
    file = find_file(os.fspath(call.name), name, **hub)
    return json.loads(Path(file).read_bytes()) if file else {}


def _names_fp8_block(config: Any, implementation: Any) -> bool:
    """Returns whether the caller or the checkpoint names the recipe "fp8_block" for any layer."""
    if implementation is not None and implementation not in NAMES:
        return False
    recipes = model_recipe(config, recipe=NAMES.get(implementation))
    return "fp8_block" in {recipes.default.name, *(recipe.name for *_, recipe in recipes.layers)}


@wraps(PreTrainedModel, READ_WEIGHTS)
def read_weights(
    original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **others: Any
) -> Any:
    """Lets our quantizer take over the reading of the weights.

    Transformers' quantizer interface cannot say, for every layout, which tensors make up one weight.
    """
    if isinstance(load_config.hf_quantizer, Reader) and not has_own_adapter(model):
        return load_config.hf_quantizer.read_weights(
            original, model, state_dict, checkpoint_files, load_config
        )
    return original(model, state_dict, checkpoint_files, load_config, **others)

"""Loads a model with its experts frozen, from a checkpoint in NVFP4, MXFP4 or BF16."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import get_checkpoint_shard_files

from .. import QuantizedExperts, model_recipe
from ..checkpoint import Checkpoint, Dequantized, contents_of, format_of, read_experts
from ._activation import layout_of
from ._experts import PREFIX
from ._freeze import rename_saved_keys
from ._host import find_file, forget_quantizer
from ._quantizer import LoadingConfig, Observer, placeholder

_HUB = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
_OURS = {"experts_implementation", "gguf_file", "quantization_config", "state_dict", "variant"}
_FORMATS = "NVFP4", "W4A16_NVFP4", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp4"


def load_model(name_or_path: str | os.PathLike[str], recipe: str = "nvfp4_a16", **arguments: Any) -> Any:
    """A model as `freeze_experts` would leave it, whose experts are never whole in BF16.

    NVFP4 and MXFP4 experts keep their values, and BF16 ones are quantized as they load. The arguments are
    those of `from_pretrained`, and `prime_options`.

    Example:
        >>> model = load_model("Qwen/Qwen3-30B-A3B", device_map="cuda")  # doctest: +SKIP
    """
    return load_observed(os.fspath(name_or_path), recipe, None, arguments)


def load_observed(name: str, recipe: str, observe: Observer | None, arguments: dict[str, Any]) -> Any:
    if given := arguments.keys() & _OURS:
        raise TypeError(f"load_model takes no {min(given)}")
    if (dtype := arguments.pop("dtype", "auto")) not in ("auto", "bfloat16", torch.bfloat16):
        raise ValueError(f"dtype must be torch.bfloat16, but got {dtype}")
    hub = {key: arguments.pop(key) for key in _HUB if key in arguments}
    config = copy.deepcopy(arguments.pop("config", None)) or transformers.AutoConfig.from_pretrained(
        name, **hub
    )
    configs = [part for part in (getattr(config, "text_config", None), config) if part is not None]
    if (options := arguments.pop("prime_options", None)) is not None:
        for part in configs:
            part.prime_options = dict(options)
    model_recipe(config, recipe=recipe)
    for part in configs:
        _check_format(vars(part).pop("quantization_config", None), getattr(config, "expert_dtype", None))
    if "generation_config" not in arguments and find_file(name, "generation_config.json", **hub):
        arguments["generation_config"] = transformers.GenerationConfig.from_pretrained(name, **hub)

    with Checkpoint(_weights_of(name, hub)) as checkpoint:
        contents = contents_of(checkpoint)
        if contents.experts and not recipe.startswith("nvfp4"):
            raise ValueError(f"recipe must be 'nvfp4_a16' or 'nvfp4' for 4-bit experts, but got {recipe!r}")

        def read(layer: int, module: Any) -> tuple[QuantizedExperts, QuantizedExperts]:
            prefix = contents.experts[layer]
            return read_experts(checkpoint, prefix, module.has_gate, None, layout_of(module).interleaved)

        state = contents.plain | {key: _Lazy(weight) for key, weight in contents.dense.items()}
        state |= {f"{prefix}down_proj": placeholder(layer) for layer, prefix in enumerate(contents.experts)}
        loading = LoadingConfig(recipe, read if contents.experts else None, observe)
        try:
            model, info = _class_of(config).from_pretrained(
                None,
                config=config,
                state_dict=state,
                dtype=torch.bfloat16,
                experts_implementation=PREFIX + recipe,
                quantization_config=loading,
                **arguments | {"output_loading_info": True},
            )
        finally:
            if loading.error:
                raise loading.error from None
    if missing := [key for key in info["missing_keys"] if ".experts." in key]:
        raise ValueError(f"{min(missing)} is missing from {name}")
    _forget_the_quantizer(model, name)
    model.register_load_state_dict_pre_hook(rename_saved_keys)
    return (model, info) if arguments.get("output_loading_info") else model


class _Lazy:
    """Transformers reads a weight by indexing it."""

    def __init__(self, weight: Dequantized) -> None:
        self.weight = weight

    def __getitem__(self, index: Any) -> Tensor:
        return self.weight.read()[index].contiguous()


def _check_format(stored: dict[str, Any] | None, expert_dtype: str | None) -> None:
    if stored is None:
        return
    method, format = stored.get("quant_method"), format_of(stored)
    # DeepSeek-V4 says FP8, for its dense layers. A mixture is checked tensor by tensor.
    if format not in (*_FORMATS, "MIXED_PRECISION") and not (
        method == "fp8" and stored.get("expert_dtype", expert_dtype) == "fp4"
    ):
        raise ValueError(
            f"quantization_config must be of {', '.join(_FORMATS)}, but is of {format} ({method})"
        )
    if stored.get("transform_config"):
        raise ValueError(
            "quantization_config must have no transform_config, since moe rotates no activations"
        )


def _weights_of(name: str, hub: dict[str, Any]) -> Path:
    """The file or the index, on this machine."""
    if file := find_file(name, SAFE_WEIGHTS_NAME, **hub):
        return Path(file)
    if not (index := find_file(name, SAFE_WEIGHTS_INDEX_NAME, **hub)):
        raise FileNotFoundError(f"{name} has no {SAFE_WEIGHTS_NAME} or {SAFE_WEIGHTS_INDEX_NAME}")
    if not Path(name).is_dir():
        get_checkpoint_shard_files(name, index, **hub)
    return Path(index)


def _class_of(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _forget_the_quantizer(model: Any, name: str) -> None:
    """`Trainer` refuses to train a model that transformers knows as quantized."""
    for part in model.modules():
        forget_quantizer(part)
    del model.config.quantization_config
    model.config.name_or_path = model.name_or_path = name

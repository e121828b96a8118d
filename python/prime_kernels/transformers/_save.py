"""`save_pretrained` for a model with frozen experts, as a checkpoint of compressed-tensors."""

import inspect
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from .. import QuantizedExperts, nvfp4_moe
from ..checkpoint import compressed_tensors
from ._experts import weight_names
from ._freeze import is_frozen
from ._options import experts_modules

_CONFIG = "config.json"
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save_frozen(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if getattr(model.config, "quantization_config", None) is not None:
        raise ValueError(
            "the model must have no quantization_config of its own to be saved with frozen experts"
        )
    call = inspect.signature(original).bind(model, *args, **kwargs)
    target, state = Path(call.arguments["save_directory"]), call.arguments.get("state_dict")
    state, modules = dict(model.state_dict() if state is None else state), experts_modules(model)
    for path, module in modules.items():
        if is_frozen(module):
            weights = [_pop_weight(state, f"{path}.{name}") for name in weight_names(module)]
            state |= compressed_tensors(f"{path}.", *weights, _is_numbered(model, path, module))  # type: ignore[call-arg, arg-type]
    plain = [path for path, module in modules.items() if not is_frozen(module)]
    # Other readers know only the original names, even of a checkpoint that a trainer will resume from.
    call.arguments["state_dict"], call.arguments["save_original_format"] = state, True
    target.mkdir(parents=True, exist_ok=True)
    model.config.quantization_config = _quantization_config(plain)
    try:
        with tempfile.TemporaryDirectory(dir=target, prefix=".") as folder:
            # The hub takes a repository's name from the folder's.
            draft = call.arguments["save_directory"] = Path(folder, target.resolve().name)
            original(*call.args, **call.kwargs)
            _publish(draft, target, is_variant=call.arguments.get("variant") is not None)
    finally:
        del model.config.quantization_config


def _pop_weight(state: dict[str, Tensor], key: str) -> QuantizedExperts:
    if f"{key}.global_scales" not in state:
        raise ValueError(
            f"{key} must be frozen in NVFP4 for save_pretrained: "
            "for another recipe, save the model's state_dict"
        )
    parts = (state.pop(f"{key}.{name}") for name in ("codes", "block_scales", "global_scales"))
    return QuantizedExperts(nvfp4_moe.NVFP4Tensor(*parts))


def _is_numbered(model: Any, path: str, module: Any) -> bool:
    """Whether the model's own checkpoints call a projection `w2`, where most say `down_proj`."""
    probe = {f"{path}.down_proj": torch.empty(module.num_experts, 2, 2)}
    return any(name.endswith(".w2.weight") for name in revert_weight_conversion(model, probe))


def _quantization_config(plain_experts: list[str]) -> dict[str, Any]:
    """Of weights alone: we scale each token as it comes, and so have no scales to store for activations."""
    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    # Engines name a layer's parts in their own ways, but keep its number.
    layers = [re.escape(found[0]) for path in plain_experts if (found := re.search(r"\w+\.\d+\.", path))]
    return {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": weights | {"symmetric": True, "dynamic": False}}
        },
        "ignore": [r"re:(?!.*\.experts(\.|$)).*", *(rf"re:(.*\.)?{layer}.*" for layer in layers)],
    }


def _publish(draft: Path, target: Path, is_variant: bool) -> None:
    """The config goes first and comes last, so that a folder which is only half changed does not load."""
    if not (draft / _CONFIG).exists():
        # This is not the process that saves.
        return
    (target / _CONFIG).unlink(missing_ok=True)
    for file in target.iterdir():
        if _WEIGHT_FILES.fullmatch(file.name) and not is_variant:
            file.unlink()
    for file in sorted(draft.iterdir(), key=lambda file: file.name == _CONFIG):
        file.replace(target / file.name)

"""Packs a model's expert weights, and later a trainer's weights in their place."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from .. import QuantizedExperts, Recipe
from ._experts import PREFIX, check_can_run, frozen_form, in_our_layout, weight_names
from ._options import checked_experts_modules, experts_modules, link_config, recipe_of, set_options


def freeze_experts(model: PreTrainedModel, recipe: Recipe | str, **options: Any) -> None:
    """Puts packed weights in place of each of the model's expert weights, and runs the model under `recipe`.

    The originals are freed one by one. All else stays as it is, and can still be trained.

    Args:
        recipe, options: as in `model_recipe`. An option that is missing or None is the model's own.

    Raises:
        ValueError, TypeError: a layer cannot be frozen. No layer has been changed by then.

    Example:
        >>> freeze_experts(model, "nvfp4_a16", four_over_six=True)  # doctest: +SKIP
    """
    given = recipe.to_dict() if isinstance(recipe, Recipe) else {"recipe": recipe}
    given |= {name: value for name, value in options.items() if value is not None}
    recipe, modules = str(given.pop("recipe")), checked_experts_modules(model)
    if not (models := [part for part in model.modules() if isinstance(part, PreTrainedModel)]):
        raise ValueError(f"model must be or hold a PreTrainedModel, but got {type(model).__name__}")
    for part in models:
        link_config(part)
    # Nothing changes until all is known to work.
    for name, module in modules.items():
        recipe_of(module, recipe, **given)
        _check_module(name, module)
    for part in models:
        if experts_modules(part):
            part.set_experts_implementation(PREFIX + recipe)
    for module in modules.values():
        set_options(module, given)
        for name in weight_names(module):
            put_frozen(recipe, module, name, quantized(recipe, module, name, getattr(module, name)))
    models[0].register_load_state_dict_pre_hook(rename_saved_keys)


def add_lora(model: PreTrainedModel, peft_config: Any, **arguments: Any) -> Any:
    """`peft.get_peft_model`, with `target_parameters` that reach frozen experts.

    Example:
        >>> tuned = add_lora(model, LoraConfig(target_parameters=["experts.down_proj"]))  # doctest: +SKIP
    """
    import peft

    from . import _peft  # noqa: F401

    return peft.get_peft_model(model, peft_config, **arguments)


def rename_saved_keys(model: PreTrainedModel, state: dict[str, Any], prefix: str, *_: object) -> None:
    """`Trainer` resumes from what `save_pretrained` wrote, and would skip a key with a checkpoint's name."""
    known = model.state_dict(prefix=prefix).keys()
    renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    for key in [key for key in state if key.startswith(prefix) and key not in known]:
        renamed = prefix + rename_source_key(key.removeprefix(prefix), renamings, [])[0]
        if renamed in known and renamed not in state:
            state[renamed] = state.pop(key)


def put_frozen(recipe: str, module: Any, name: str, frozen: QuantizedExperts) -> None:
    # With no PEFT, or one that has no `target_parameters`, there is no adapter to lose.
    with suppress(ImportError):
        from . import _peft  # noqa: F401
    if not is_frozen(module):
        module.register_load_state_dict_pre_hook(partial(_quantize_state, recipe))
    vars(module).pop("_prime_recipe", None)
    delattr(module, name)
    setattr(module, name, frozen)


def is_frozen(module: Any) -> bool:
    return any(isinstance(part, QuantizedExperts) for part in module.children())


def _check_module(path: str, module: Any) -> None:
    # PEFT moves the module that it adapts to `base_layer`.
    if path.endswith(".base_layer") or is_parametrized(module):
        raise ValueError(
            f"{path} must have no adapter or parametrization, since those need its BF16 weights: "
            "merge them first, as merge_and_unload does"
        )
    check_can_run(module)
    for name in weight_names(module):
        if isinstance(weight := getattr(module, name), QuantizedExperts):
            raise ValueError(f"model must have its original weights, but {name} is already frozen")
        if weight.dtype != torch.bfloat16 and not torch.is_autocast_enabled(weight.device.type):
            raise TypeError(f"{name} must have dtype torch.bfloat16, but has {weight.dtype}")
        if weight.is_meta:
            raise ValueError(f"{name} must be loaded, but is on the meta device")


def quantized(recipe: str, module: Any, name: str, weight: Tensor) -> QuantizedExperts:
    return frozen_form(recipe, module, in_our_layout(module, name, weight.detach()).contiguous())


def _quantize_state(recipe: str, module: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Turns a trainer's weights into the frozen ones' state, which is then loaded in place."""
    for name in weight_names(module):
        key, frozen = prefix + name, getattr(module, name)
        if key in state and isinstance(frozen, QuantizedExperts):
            weight, device = state.pop(key), next(frozen.buffers()).device
            if weight.dtype not in (torch.bfloat16, torch.float32, torch.float16) or weight.ndim != 3:
                raise ValueError(
                    f"{key} must be floats of three axes, but is {weight.dtype} {list(weight.shape)}"
                )
            weight = weight.to(weight.device if device.type == "meta" else device, torch.bfloat16)
            state.update(quantized(recipe, module, name, weight).state_dict(prefix=f"{key}."))

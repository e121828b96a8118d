"""Freezes the experts of a model that is already in memory."""

import copy
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.utils.parametrize import is_parametrized
from transformers import PreTrainedConfig, PreTrainedModel

from .. import Recipe, model_recipe
from ..formats import FrozenWeight
from ._experts import check_can_run, weight_names
from ._frozen import mark_frozen, quantized, running_recipe
from ._options import PREFIX, checked_experts_modules, configs_of, link_config, store_options


def freeze_experts(model: PreTrainedModel, recipe: Recipe | str, **options: Any) -> None:
    """Quantizes a model's experts in place, and makes the model run under `recipe`.

    Each expert weight becomes a `FrozenWeight`, which holds only the packed bytes and takes no gradient. The
    originals are freed one by one. The rest of the model is unchanged, and can still be trained. The model
    gets a copy of its config, so another model that was built from the same config is not affected.

    Args:
        model: a model that uses transformers' experts interface, or a wrapper that holds one. Its experts
            must be loaded in BF16, FP16 or FP32, and must be neither sharded nor under an adapter.
        recipe: a `Recipe` or its name.
        options: options of `Recipe`, or `layers`, as `model_recipe` takes them. An option that is left out or
            is None takes its value from `recipe` if that is a `Recipe`, and otherwise from the model's
            `prime_options`.

    Raises:
        ValueError, TypeError: an option is wrong, or a layer cannot be frozen or is frozen already. Every
            layer is checked first, so the model is then unchanged.

    Example:
        >>> freeze_experts(model, "nvfp4_a16", four_over_six=True, layers={"0": "bf16"})  # doctest: +SKIP
    """
    modules = checked_experts_modules(model)
    if not (outermost := next((part for part in model.modules() if isinstance(part, PreTrainedModel)), None)):
        raise ValueError(f"model must be or hold a PreTrainedModel, but got {type(model).__name__}")
    configs = {id(config): config for module in modules.values() for config in configs_of(module)}
    given = {name: value for name, value in options.items() if value is not None}
    recipes = model_recipe(outermost.config, *configs.values(), recipe=recipe, **given)
    link_config(outermost)
    recipes.check_layers([module._prime_path for module in modules.values()])
    # Looking for DTensors would miss some sharded modules. After a forward pass, FSDP2 may leave the gathered
    # weights in place, and swap its shards back in later.
    sharded = {part for unit in model.modules() if isinstance(unit, FSDPModule) for part in unit.modules()}
    for path, module in modules.items():
        _check_module(path, module, module in sharded)

    _copy_configs(model)
    for module in modules.values():
        vars(module.config).pop("prime_options", None)
        vars(module).pop("_prime_outer_configs", None)
    store_options(outermost.config, recipes.to_dict())
    outermost.set_experts_implementation(PREFIX + recipes.default.name)
    # An encoder and a decoder may share their experts. Group the holders by the weight's id, so that a shared
    # weight is quantized once and stays shared.
    places: dict[int, list[tuple[Any, str]]] = {}
    for module in modules.values():
        for name in weight_names(module):
            places.setdefault(id(getattr(module, name)), []).append((module, name))
    for holders in places.values():
        module, name = holders[0]
        weight = torch.nn.Parameter(
            quantized(module, name, getattr(module, name), running_recipe(module)), False
        )
        for module, name in holders:
            setattr(module, name, weight)
    for module in modules.values():
        mark_frozen(module)


def add_lora(model: PreTrainedModel, peft_config: Any, **arguments: Any) -> Any:
    """Adds a PEFT adapter to a model. This is another name for `peft.get_peft_model`.

    A LoRA's `target_parameters` work on frozen experts as they do on BF16 ones, which gives QLoRA-style
    fine-tuning.

    Args:
        model: a transformers model, whose experts may be frozen.
        peft_config: a PEFT config, such as a `LoraConfig`.
        arguments: passed on to `peft.get_peft_model`.

    Returns:
        The `PeftModel`.

    Example:
        >>> tuned = add_lora(model, LoraConfig(target_parameters=["experts.down_proj"]))  # doctest: +SKIP
    """
    import peft

    return peft.get_peft_model(model, peft_config, **arguments)


def _check_module(path: str, module: Any, is_under_fsdp: bool) -> None:
    # PEFT moves the module that it adapts to `base_layer`.
    if path.endswith(".base_layer") or is_parametrized(module):
        raise ValueError(
            f"{path} must have no adapter or parametrization, since those need its BF16 weights: "
            "merge them first, as merge_and_unload does"
        )
    check_can_run(module)
    for name in weight_names(module):
        if isinstance(weight := getattr(module, name), DTensor) or is_under_fsdp:
            raise ValueError(
                f"{path}.{name} must be whole, but is sharded: freeze the model before you shard it, "
                "or give load_model the distributed_config"
            )
        if isinstance(weight, FrozenWeight):
            raise ValueError(f"model must have its original weights, but {name} is already frozen")
        if weight.dtype not in (torch.bfloat16, torch.float32, torch.float16):
            raise TypeError(f"{name} must be in BF16, FP32 or FP16, but has dtype {weight.dtype}")
        if weight.is_meta:
            raise ValueError(f"{name} must be loaded, but is on the meta device: use load_model")


def _copy_configs(model: torch.nn.Module) -> None:
    """Gives the model and its submodules private copies of their configs.

    `from_config` keeps the object that it is given, so a sampler may share its config with its trainer.
    """
    copies: dict[int, Any] = {}
    for part in model.modules():
        for name, value in vars(part).items():
            if isinstance(value, PreTrainedConfig):
                vars(part)[name] = copy.deepcopy(value, copies)

"""Gives an experts module `FrozenWeight` parameters, and lets `load_state_dict` update them."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import QuantizedExperts, Recipe, quantize_experts
from ..checkpoint import as_format
from ..formats import FORMATS, MXFP4, NVFP4, FrozenWeight, QuantizedTensor
from ._activation import layout_of
from ._experts import weight_names
from ._host import implementation_of
from ._options import NAMES, experts_modules, recipe_of


def local(tensor: Any) -> Any:
    """Returns this rank's share of a tensor that may be sharded."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def is_frozen(module: Any) -> bool:
    return "_prime_is_frozen" in vars(module)


def our_modules(model: torch.nn.Module) -> list[Any]:
    """Returns the experts modules that are frozen or that run on one of our implementations."""
    modules = experts_modules(model).values()
    return [module for module in modules if is_frozen(module) or implementation_of(module.config) in NAMES]


def running_recipe(module: Any) -> Recipe:
    return recipe_of(module, NAMES.get(implementation_of(module.config)))


def check_formats(model: torch.nn.Module, name: str | None = None) -> None:
    """Raises `ValueError` unless every frozen weight is in the format of its layer's recipe.

    `name` is the recipe that the model is about to run under. The default is the one that it runs under now.
    """
    for path, module in experts_modules(model).items():
        for weight in (local(getattr(module, key)) for key in weight_names(module) if is_frozen(module)):
            recipe = running_recipe(module) if name is None else recipe_of(module, name)
            if isinstance(weight, FrozenWeight) and weight.format.standard.name != recipe.weight_format:
                raise ValueError(
                    f"recipe must be for weights in {weight.format.standard.name}, since {path} is frozen in "
                    f"that format, but is {recipe.name!r}: to change the format, name the recipe as you load "
                    "the model's BF16 checkpoint. An MXFP4 checkpoint also loads under an NVFP4 recipe"
                )


def as_frozen(module: Any, name: str, packed: Any, dtype: torch.dtype) -> FrozenWeight:
    """Wraps packed `[E, N, K]` weights so that they have the layout of the module's parameter `name`."""
    _, transposed, interleaved = layout_of(module)
    interleaved = interleaved and name != "down_proj"
    return FrozenWeight(packed, transposed=transposed, interleaved=interleaved, dtype=dtype)


def quantized(module: Any, name: str, weight: Tensor, recipe: Recipe) -> Any:
    """Quantizes `weight`, a value for the module's parameter `name`, into a `FrozenWeight`.

    FP32 and FP16 are rounded to BF16 first, as autocast does for trainable experts.
    """
    if len(weight) == 0:
        # With more ranks than experts, FSDP2 leaves some ranks none. The quantizers need at least one.
        return quantized(module, name, weight.new_zeros(1, *weight.shape[1:]), recipe)[:0]
    values = layout_of(module).to_ours(weight.detach().bfloat16(), name != "down_proj").contiguous()
    return as_frozen(module, name, quantize_experts(values, recipe, forward_only=True).packed, weight.dtype)


def mark_frozen(module: Any) -> None:
    for name in weight_names(module):
        getattr(module, name).requires_grad_(False)
    if not is_frozen(module):
        module._prime_is_frozen = True
        module.register_load_state_dict_pre_hook(_quantize_state)
    _accept_quantized_experts(type(module))


def _accept_quantized_experts(kind: Any) -> None:
    """Patches the class's `__setattr__` so that a result of `load_experts` can be assigned to a weight.

    A `QuantizedExperts` is a module, and torch refuses to put a module in a parameter's place.
    """
    if getattr(original := kind.__setattr__, "__module__", None) == __name__:
        return

    def set_attribute(module: Any, name: str, value: Any) -> None:
        if isinstance(value, QuantizedExperts) and name in weight_names(module):
            vars(module).pop("_prime_stored_recipe", None)
            packed = value.packed
            if is_frozen(module) and isinstance(packed, QuantizedTensor):
                # By default, `load_experts` reads MXFP4 as NVFP4. Weights that do not convert to the recipe's
                # format stay as they are, since the caller may change the recipe next.
                with suppress(ValueError):
                    packed = as_format(name, packed, FORMATS[running_recipe(module).weight_format])
            value = torch.nn.Parameter(as_frozen(module, name, packed, getattr(module, name).dtype), False)
        original(module, name, value)

    kind.__setattr__ = set_attribute


def _quantize_state(module: Any, state: dict[str, Any], prefix: str, *details: Any) -> None:
    """Converts each incoming expert weight to the module's format, before torch copies it in place.

    This is a pre-hook of `load_state_dict`. The last of `details` is torch's list of error messages.
    """
    for name in weight_names(module):
        key, held = prefix + name, local(getattr(module, name))
        if not isinstance(held, FrozenWeight):
            continue
        try:
            # Version 0.1.0 of this package saved the codes and each kind of scale under separate keys.
            # It held the experts of an MXFP4 checkpoint in NVFP4.
            format = NVFP4 if f"{key}.global_scales" in state else held.format
            if all(f"{key}.{part}" in state for part in format.part_names):
                parts = [state.pop(f"{key}.{part}") for part in format.part_names]
                state[key] = as_frozen(module, name, QuantizedTensor(format, *parts), held.dtype)
            if isinstance(value := state.get(key), Tensor):
                state[key] = _like(module, name, held, value)
        except (TypeError, ValueError) as error:
            state.pop(key, None)
            details[-1].append(f"{key} cannot be loaded: {error}")


def _like(module: Any, name: str, held: FrozenWeight, value: Tensor) -> Tensor:
    """Returns `value` as a `FrozenWeight` that can be copied into `held`. A DTensor stays a DTensor."""
    weight = local(value)
    if not weight.is_floating_point() or weight.itemsize == 1 or weight.shape != held.shape:
        raise ValueError(
            f"it must be floats of shape {list(held.shape)}, but is {weight.dtype} {list(weight.shape)}"
        )
    if not isinstance(weight, FrozenWeight):
        weight = quantized(
            module, name, weight if held.is_meta else weight.to(held.device), running_recipe(module)
        )
    if {weight.format, held.format} == {MXFP4, NVFP4}:
        weight = as_frozen(module, name, as_format("it", weight.packed, held.format), weight.dtype)
    if weight.format is not held.format:
        raise ValueError(f"it must be in {held.format.name} or not quantized, but is in {weight.format.name}")
    held.make_room_for(weight)
    if not isinstance(value, DTensor):
        return weight
    return DTensor.from_local(
        weight, value.device_mesh, value.placements, shape=value.shape, stride=value.stride()
    )

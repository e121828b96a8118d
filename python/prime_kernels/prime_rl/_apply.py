"""Implements `apply`, which checks all of a model's MoE layers before it changes any of them."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import ModelRecipe, Recipe, model_recipe, unsupported_shape_reason
from .. import quantize_shards as gather_packed
from ._experts import Compute, Kind, Routing, is_experts, kind_of
from ._layers import Method, bypass_dispatch, check_dispatcher
from ._lora import checked_pair_names


def apply(
    model: torch.nn.Module,
    recipe: Recipe | str | None = None,
    *,
    quantize_shards: bool = True,
    **options: Any,
) -> None:
    """Makes each MoE layer of a Prime-RL model run its routed experts on our kernels.

    The model is changed in place. Its parameters and their names, its routers, its shared experts and its
    load-balancing counts stay as they are, and it may still be on the meta device. Call `apply` after
    Prime-RL has added any LoRA and configured its MoE layers, either before or after `fully_shard`. A second
    call replaces the recipes of the first.

    Args:
        model: a model in Prime-RL's own implementation (`model.impl = "custom"`), or one of its MoE layers.
        recipe: a recipe's name or a `Recipe`. A name replaces only the name in `model.config.prime_options`,
            and a `Recipe` replaces the options stored there too. The default is the stored recipe, or
            `"bf16"` if the config has none.
        quantize_shards: whether to call `prime_kernels.quantize_shards` on the experts, so that FSDP2
            all-gathers them quantized. It changes no result, and has no effect without FSDP2.
        options: options of `Recipe`, or `layers`, which gives some layers another recipe. Each replaces the
            stored value, as in `model_recipe`.

    Raises:
        ValueError: the recipe is invalid, the model has none of Prime-RL's MoE layers, or a layer cannot run
            on our kernels. The causes for a layer are an unknown class of experts, an unsupported token
            dispatcher, activation, shape or LoRA, and Prime-RL's own quantization. The message names the
            layer, and no layer has been changed. If later setup undoes `apply`, the layer's forward raises
            `ValueError`.
        TypeError: an option is unknown or has the wrong type.

    Example:
        >>> prime_rl.apply(model, "nvfp4_a16", layers={"0": "bf16"})  # doctest: +SKIP
    """
    recipes = model_recipe(getattr(model, "config", None), recipe=recipe, **options)
    experts = {path: module for path, module in model.named_modules() if is_experts(module)}
    if not experts:
        raise ValueError(
            f"model must have MoE layers of Prime-RL's own, but {type(model).__name__} has none. A dense "
            "model cannot take a recipe. For an MoE model, set model.impl = 'custom' in Prime-RL's config"
        )
    _check_none_is_left(model)
    recipes.check_layers(experts)
    found = {path: _checked_layer(model, path, module) for path, module in experts.items()}
    for path, (layer, kind) in found.items():
        _install(layer, layer.experts, Compute(kind, recipes.of_layer(path)))
    # The recipe "bf16" makes `quantize_shards` undo what an earlier call of `apply` set up.
    gathered = recipes if quantize_shards else ModelRecipe(Recipe("bf16"))
    for kind in dict.fromkeys(kind for _, kind in found.values()):
        modules = [experts[path] for path in found if found[path][1] == kind]
        gather_packed(
            model, gathered, modules=modules, gate_up=kind.gate_up, down=kind.down, layout=kind.layout
        )


def _check_none_is_left(model: torch.nn.Module) -> None:
    """Raises for experts of an unknown class, which would otherwise silently stay on Prime-RL's kernels."""
    for path, module in model.named_modules():
        if path.rpartition(".")[2] == "experts" and not any(map(is_experts, module.modules())):
            raise ValueError(
                f"{path} must be one of Prime-RL's grouped experts classes, but is a {type(module).__name__}"
            )


def _checked_layer(model: torch.nn.Module, path: str, experts: Any) -> tuple[Any, Kind]:
    """Returns the MoE layer that owns the experts at `path`, and the experts' `Kind`."""
    # Prime-RL's LoRA puts a wrapper in the experts' place, and keeps the experts as its `base_layer`.
    wrapper_path = path.removesuffix(".base_layer")
    layer, wrapper = model.get_submodule(wrapper_path.rpartition(".")[0]), model.get_submodule(wrapper_path)
    if getattr(layer, "experts", None) is not wrapper:
        raise ValueError(f"{wrapper_path or 'model'} must be the `experts` of a MoE layer, but is not")
    pairs = None if wrapper is experts else checked_pair_names(wrapper_path, wrapper)
    return layer, _checked_kind(path, experts, layer)._replace(pairs=pairs)


def _checked_kind(path: str, experts: Any, layer: Any) -> Kind:
    check_dispatcher(path, layer)
    if getattr(experts, "fp8", False):
        raise ValueError(
            f"{path} must not be quantized by Prime-RL too, but has fp8=True: unset model.quantization"
        )
    kind = kind_of(path, experts)
    down = getattr(experts, kind.down)
    shard = down.to_local() if isinstance(down, DTensor) else down
    if type(shard) not in (torch.Tensor, torch.nn.Parameter):
        raise ValueError(
            f"{path}.{kind.down} must be a plain tensor, but is a {type(shard).__name__}: "
            "unset Prime-RL's own quantization of the experts"
        )
    if reason := unsupported_shape_reason(*down.shape[1:]):
        raise ValueError(f"{path} cannot run, since its {reason}")
    return kind


def _install(layer: Any, experts: Any, compute: Compute) -> None:
    if hasattr(experts, "set_compute"):
        experts.set_compute(compute)
    else:
        experts.compute, experts.forward = compute, Method(_forward, experts).call
    if not hasattr(layer, "_is_on_prime_kernels"):
        layer._is_on_prime_kernels = True
        layer.register_forward_pre_hook(_check_unchanged)
    bypass_dispatch(layer)


def _forward(experts: Any, x: torch.Tensor, num_tokens_per_expert: Routing) -> torch.Tensor:
    """Replaces the forward of experts that have no `set_compute`."""
    return experts.compute(experts, x, num_tokens_per_expert)


def _check_unchanged(layer: Any, inputs: object) -> None:
    """A forward pre-hook that raises if a later step of Prime-RL's setup has undone `apply`."""
    check_dispatcher(f"{type(layer).__name__}.experts", layer)
    if "compute" not in vars(layer.experts):
        raise ValueError(
            f"{type(layer).__name__}.experts must be the module that apply saw, but is a "
            f"{type(layer.experts).__name__}: call apply after LoRA is added"
        )
    if not isinstance(layer.experts.compute, Compute):
        raise ValueError(
            f"{type(layer).__name__}.experts must keep the compute that apply gave it, but has a "
            f"{type(layer.experts.compute).__name__}: call apply after configure_moe_runtime"
        )

"""Finds a model's MoE layers, checks them all, and then changes them."""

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
    """Runs the routed experts of each MoE layer on our kernels, and leaves all else in the model as it is.

    Args:
        model: a model of Prime-RL's own, or one of its MoE layers.
        recipe, options: as in `model_recipe`. They replace values of the `prime_options` in `model.config`.
        quantize_shards: whether FSDP2 gathers the experts packed, as after the function of that name.

    Raises:
        ValueError: a layer cannot be run. The message names the layer, and no layer has been changed.

    Example:
        >>> prime_rl.apply(model, "nvfp4_a16", layers={"0": "bf16"})  # doctest: +SKIP
    """
    recipes = model_recipe(getattr(model, "config", None), recipe=recipe, **options)
    experts = {path: module for path, module in model.named_modules() if is_experts(module)}
    if not experts:
        raise ValueError(
            f"model must have MoE layers of Prime-RL's own (model.impl = 'custom'), "
            f"but {type(model).__name__} has none. For a model of transformers, use experts_implementation"
        )
    _check_none_is_left(model)
    recipes.check_layers(experts)
    found = {path: _checked_layer(model, path, module) for path, module in experts.items()}
    for path, (layer, kind) in found.items():
        _install(layer, layer.experts, Compute(kind, recipes.of_layer(path)))
    gathered = recipes if quantize_shards else ModelRecipe(Recipe("bf16"))
    for kind in dict.fromkeys(kind for _, kind in found.values()):
        modules = [experts[path] for path in found if found[path][1] == kind]
        gather_packed(
            model, gathered, modules=modules, gate_up=kind.gate_up, down=kind.down, layout=kind.layout
        )


def _check_none_is_left(model: torch.nn.Module) -> None:
    for path, module in model.named_modules():
        if path.rpartition(".")[2] == "experts" and not any(map(is_experts, module.modules())):
            raise ValueError(f"{path} must be experts that apply knows, but is a {type(module).__name__}")


def _checked_layer(model: torch.nn.Module, path: str, experts: Any) -> tuple[Any, Kind]:
    # LoRA puts a module of its own in the experts' place.
    outer_path = path.removesuffix(".base_layer")
    layer, outer = model.get_submodule(outer_path.rpartition(".")[0]), model.get_submodule(outer_path)
    if getattr(layer, "experts", None) is not outer:
        raise ValueError(f"{outer_path or 'model'} must be the `experts` of a MoE layer, but is not")
    pairs = None if outer is experts else checked_pair_names(outer_path, outer)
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
    return experts.compute(experts, x, num_tokens_per_expert)


def _check_unchanged(layer: Any, inputs: object) -> None:
    """Later steps of Prime-RL's setup can undo ours."""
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

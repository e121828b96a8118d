"""Finds a model's expert weights, and keeps a `QuantizedShard` on each that FSDP2 can gather packed."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.torch_private import (
    fsdp_records,
    is_fsdp_unit,
    is_gathered,
    is_under_fsdp,
    local_shard,
    never_compiled,
    reshards_to_fewer_ranks,
    restart_gathering,
)
from ..formats import BF16, FrozenWeight
from ..layout import ExpertLayout
from ..module import Experts
from ..recipe import ModelRecipe, Recipe, model_recipe
from ._shard import Plan, QuantizedShard

_LOGGER = logging.getLogger("prime_kernels")
_OURS = ExpertLayout()
# A module, and the names of the one or two parameters that hold a weight.
Weight = tuple[nn.Module, tuple[str, ...]]


def quantize_shards(
    model: nn.Module,
    recipe: ModelRecipe | Recipe | str | None = None,
    *,
    modules: Collection[nn.Module] | None = None,
    gate_up: str | tuple[str, str] = "gate_up_proj",
    down: str = "down_proj",
    layout: ExpertLayout = _OURS,
    **options: Any,
) -> None:
    """Under FSDP2, has each rank quantize its own experts once a step, and gather them packed.

    No result changes, and nor do the master weights. Inside a forward, only `moe` and `grouped_experts` can
    then read these weights. One that cannot be gathered packed is gathered as before, with a logged warning.

    Args:
        model: the outermost module. Call this after `fully_shard`, or before it if each of the weights will
            be in an inner FSDP2 module.
        recipe, options: the recipes that the layers run under, as in `model_recipe`. With no recipe, each
            `Experts` module gives its own. "bf16" undoes an earlier call.
        modules: those that hold the weights. The default is each module that has parameters of these names.
        gate_up, down: the names of the weights. `gate_up` may name a gate and an up parameter.
        layout: how the weights lie in those parameters.

    Raises:
        ValueError: no module has such weights, or no recipe is known for one.

    Example:
        >>> quantize_shards(fully_shard(model), "nvfp4_a16")  # doctest: +SKIP
    """
    first = (gate_up,) if isinstance(gate_up, str) else tuple(gate_up)
    found = {
        path: module
        for path, module in model.named_modules()
        if (modules is None or module in modules) and _has_weights(module, (*first, down))
    }
    if not found or (modules is not None and len(found) < len(set(modules))):
        raise ValueError(
            f"The experts must be modules of the model with the parameters {', '.join(first)} and {down}, "
            f"each of three axes, but {type(model).__name__} has {len(found)} such: pass the right names as "
            "gate_up and down"
        )
    recipes = _recipes(model, found, recipe, options)
    if "_prime_shards" not in vars(model):
        model._prime_shards = _Shards()  # type: ignore[assignment]
    shards = vars(model)["_prime_shards"]
    for path, module in found.items():
        shards.plans[module, first] = path, Plan(recipes[path], layout)
        shards.plans[module, (down,)] = path, Plan(recipes[path], layout._replace(interleaved=False))
    shards.start(model)


def _has_weights(module: nn.Module, names: tuple[str, ...]) -> bool:
    parameters = dict(module.named_parameters(recurse=False))
    return all(name in parameters and parameters[name].ndim == 3 for name in names)


def _recipes(model: nn.Module, modules: dict[str, Any], recipe: Any, options: Any) -> dict[str, Recipe]:
    if options and (recipe is None or isinstance(recipe, ModelRecipe)):
        raise TypeError(f"{next(iter(options))} must come with a recipe's name or a Recipe, but got {recipe}")
    if recipe is None:
        if other := next((module for module in modules.values() if not isinstance(module, Experts)), None):
            raise ValueError(f"recipe must be given for the weights of a {type(other).__name__}, but is None")
        return {path: module.recipe for path, module in modules.items()}
    if not isinstance(recipe, ModelRecipe):
        recipe = model_recipe(getattr(model, "config", None), recipe=recipe, **options)
        recipe.check_layers(modules)
    return {path: recipe.of_layer(path) for path in modules}


class _Shards:
    """What one model's weights should have, and what they have."""

    def __init__(self) -> None:
        self.plans: dict[Weight, tuple[str, Plan]] = {}
        self.shards: dict[Weight, QuantizedShard] = {}
        self.records: dict[tuple[nn.Module, str], Any] = {}
        self.logged: set[str] = set()
        self.hook: Any = None

    def start(self, model: nn.Module) -> None:
        if self.hook is not None:
            self.hook.remove()
        # Ahead of any hook that FSDP2 has already.
        self.hook = model.register_forward_pre_hook(_before_forward, prepend=True)
        for module in filter(is_fsdp_unit, model.modules()):
            module.reshard()  # type: ignore[operator]
        self.records = fsdp_records(model)
        self.update()

    @never_compiled
    def find_and_update(self, model: nn.Module) -> None:
        if any(
            is_under_fsdp(module) and (module, names[0]) not in self.records for module, names in self.plans
        ):
            self.records = fsdp_records(model)
        self.update()

    def update(self) -> None:
        for weight, (path, plan) in self.plans.items():
            # One line stands for all the layers.
            if (reason := self.follow(weight, plan)) is not None and reason not in self.logged:
                self.logged.add(reason)
                name = f"{path}.{weight[1][0]}".lstrip(".")
                _LOGGER.warning(
                    "prime_kernels: weights such as %s are gathered unquantized: %s", name, reason
                )

    def follow(self, weight: Weight, plan: Plan) -> str | None:
        """Gives the weight the shard that its plan asks for, or says why it cannot."""
        (module, names), shard = weight, self.shards.get(weight)
        if shard is not None and shard.plan == plan and shard.is_attached():
            return None
        is_wanted = plan.recipe.weight_format != BF16.name and not _is_frozen(getattr(module, names[0]))
        if any((module, name) not in self.records for name in names):
            return "their FSDP2 module is not in the model" if is_wanted and is_under_fsdp(module) else None
        group, records = self.records[module, names[0]][0], [self.records[module, name][1] for name in names]
        reason = _obstacle(group, records, plan.recipe) if is_wanted else None
        is_wanted = is_wanted and reason is None
        if shard is None and not is_wanted:
            return reason
        if any(is_gathered(group, record) for record in records):
            return "FSDP2 gathered them first, so call quantize_shards or apply after fully_shard"
        if shard is not None:
            self.shards.pop(weight).detach()
        if is_wanted:
            self.shards[weight] = QuantizedShard(records, plan)
            self.shards[weight].attach()
        for record in records:
            restart_gathering(record)
        return reason


def _before_forward(model: Any, inputs: object) -> None:
    # FSDP2's own hooks break a compiled graph. Where there are none, this one must not break it either.
    if is_fsdp_unit(model) or not torch.compiler.is_compiling():
        model._prime_shards.find_and_update(model)


def _is_frozen(parameter: Tensor) -> bool:
    return isinstance(local_shard(parameter), FrozenWeight)


def _obstacle(group: Any, records: list[Any], recipe: Recipe) -> str | None:
    """Says why a weight cannot be gathered packed. Every rank gets the same answer."""
    for record in records:
        if any(getattr(place, "dim", 0) != 0 for place in record.sharded_param.placements):
            return f"a rank's shard is not whole experts, under {record.sharded_param.placements}"
    if recipe.input_gradient_format == BF16.name and not recipe.saves_quantized:
        return "backward='bf16' reads the weights in BF16"
    if records[0].offload_to_cpu:
        return "FSDP2 offloads the shards to the CPU"
    if reshards_to_fewer_ranks(group):
        return "reshard_after_forward is a number of ranks"
    if records[0].mp_policy.param_dtype == torch.float16:
        return "FSDP2 would round the weights to FP16 first"
    return None

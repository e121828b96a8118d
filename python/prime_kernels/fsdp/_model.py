"""Implements `quantize_shards`: finds a model's expert weights, and attaches a `QuantizedShard` to each.

A record is FSDP2's `FSDPParam`, its bookkeeping for one parameter. A group is the `FSDPParamGroup` of the
parameters that FSDP2 gathers together.
"""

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
    """Makes each FSDP2 rank quantize its own shard of the experts, and all-gather the quantized bytes.

    Without this call, FSDP2 gathers an expert weight in BF16, and every rank quantizes all of it in every
    pass. After it, a rank quantizes only its shard, and only when the shard has changed. Outputs and
    gradients keep their bits, and the master weights and their checkpoints do not change. The model is
    changed in place. Call the function again after a change of recipe.

    While a weight is gathered, only `moe` and `grouped_experts` can read it, and only under the recipe that
    was given here. Any other op on the weight raises `RuntimeError`, and another recipe raises `ValueError`.

    A weight that cannot be gathered quantized is gathered as before, and the logger `prime_kernels` warns
    once for each reason. That happens if a rank's shard is not whole experts, if the gradients follow
    `backward="bf16"`, or if FSDP2 has a `CPUOffloadPolicy`, a `param_dtype` of FP16 or a number for
    `reshard_after_forward`. Frozen weights are already quantized, and are left as they are.

    Args:
        model: the outermost module. It may be passed before `fully_shard`, unless the experts will belong to
            the outermost FSDP2 module.
        recipe: the recipe that the layers pass to `moe`, as a name, a `Recipe` or a `ModelRecipe`. A name or
            a `Recipe` is combined with the `prime_options` in `model.config`, as in `model_recipe`. By
            default, each `Experts` module gives its own recipe. `"bf16"` undoes an earlier call, except in
            layers to which `layers` gives another recipe.
        modules: the modules of `model` that hold the weights. The default is every module that has the
            three-dimensional parameters which `gate_up` and `down` name.
        gate_up: the name of the fused gate and up parameter, or a pair of names if they are separate
            parameters.
        down: the name of the down projection's parameter.
        layout: an `ExpertLayout` that says whether the parameters are transposed or interleaved. By default,
            each is `[E, N, K]`, with the gate's rows first.
        options: options of `Recipe`, or `layers`, as in `model_recipe`.

    Raises:
        ValueError: no module has parameters with those names, one of `modules` lacks them, the recipe is
            invalid, or `recipe` is None for a module that is not an `Experts`.
        TypeError: an option is unknown, or options are given without a recipe's name or a `Recipe`.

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
            f"The experts must be modules of the model with the three-dimensional parameters "
            f"{', '.join(first)} and {down}, but {type(model).__name__} has {len(found)} such modules: pass "
            "the parameters' names as gate_up and down"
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
    """Returns the recipe of each module, by the module's path."""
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
    """Keeps the `QuantizedShard`s of one model in step with their plans.

    `plans` says how each weight should be quantized, and `shards` holds what is attached now. The two are
    compared before every forward, since the model may be sharded, moved or cast after `quantize_shards`.
    """

    def __init__(self) -> None:
        self.plans: dict[Weight, tuple[str, Plan]] = {}
        self.shards: dict[Weight, QuantizedShard] = {}
        self.records: dict[tuple[nn.Module, str], Any] = {}
        self.logged: set[str] = set()
        self.hook: Any = None

    def start(self, model: nn.Module) -> None:
        if self.hook is not None:
            self.hook.remove()
        # Our hook must run before FSDP2's own pre-forward hook, which starts the all-gather.
        self.hook = model.register_forward_pre_hook(_before_forward, prepend=True)
        # A shard cannot be attached to a weight while the weight is gathered.
        for module in filter(is_fsdp_unit, model.modules()):
            module.reshard()  # type: ignore[operator]
        self.records = fsdp_records(model)
        self.update()

    @never_compiled
    def find_and_update(self, model: nn.Module) -> None:
        """Picks up any weights that FSDP2 has sharded since the last call, and then updates the shards."""
        if any(
            is_under_fsdp(module) and (module, names[0]) not in self.records for module, names in self.plans
        ):
            self.records = fsdp_records(model)
        self.update()

    def update(self) -> None:
        for weight, (path, plan) in self.plans.items():
            # Log each reason once, and not once for each layer.
            if (reason := self.follow(weight, plan)) is not None and reason not in self.logged:
                self.logged.add(reason)
                name = f"{path}.{weight[1][0]}".lstrip(".")
                _LOGGER.warning(
                    "prime_kernels: weights such as %s are gathered unquantized: %s", name, reason
                )

    def follow(self, weight: Weight, plan: Plan) -> str | None:
        """Attaches, replaces or removes the weight's `QuantizedShard`, as its plan requires.

        Returns the reason if the plan cannot be followed, and otherwise None.
        """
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
    # `find_and_update` breaks a compiled graph. That is harmless on an FSDP2 module, whose own hooks break
    # the graph anyway. On any other module, skip the call while compiling.
    if is_fsdp_unit(model) or not torch.compiler.is_compiling():
        model._prime_shards.find_and_update(model)


def _is_frozen(parameter: Tensor) -> bool:
    return isinstance(local_shard(parameter), FrozenWeight)


def _obstacle(group: Any, records: list[Any], recipe: Recipe) -> str | None:
    """Returns the reason why a weight cannot be gathered quantized, or None if it can.

    Every rank must get the same answer, since the ranks have to agree on what the all-gather sends.
    """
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

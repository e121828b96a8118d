"""Reads the weights of each kind of Prime-RL's experts, and runs them with `moe` or `grouped_experts`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ExpertLayout, Recipe, grouped_experts, identify_activation, moe
from ._lora import pairs_of
from ._sharded import class_name, local

# A module's weights and biases, under the keywords that `ExpertLayout.arguments` takes.
Weights = dict[str, Any]
# For rows that are already sorted, the number of rows in each group. For unsorted tokens, each token's top-k
# scores and expert ids.
Routing = Tensor | tuple[Tensor, Tensor]


def _local(module: Any, name: str) -> Any:
    return local(name, getattr(module, name))


def _numbered(module: Any) -> Weights:
    return {"gate_up": (_local(module, "w1"), _local(module, "w3")), "down": _local(module, "w2")}


def _ungated(module: Any) -> Weights:
    return {"gate_up": _local(module, "w1"), "down": _local(module, "w2")}


def _gpt_oss(module: Any) -> Weights:
    names = {
        "gate_up": "gate_up_proj",
        "down": "down_proj",
        "gate_up_bias": "gate_up_proj_bias",
        "down_bias": "down_proj_bias",
    }
    return {argument: _local(module, name) for argument, name in names.items()}


def _named(module: Any) -> Weights:
    """Reads experts that have `set_compute`. They hold None for each weight or bias that they lack."""
    gate_up, bias = _local(module, "gate_up_proj"), _local(module, "up_proj_bias")
    if gate_up is None:
        gate, up = _local(module, "gate_proj"), _local(module, "up_proj")
        gate_up = up if gate is None else (gate, up)
    if module.gate_proj_bias is not None:
        bias = torch.cat([_local(module, "gate_proj_bias"), bias], 1)
    return {
        "gate_up": gate_up,
        "down": _local(module, "down_proj"),
        "gate_up_bias": bias,
        "down_bias": _local(module, "down_proj_bias"),
    }


class Kind(NamedTuple):
    """Describes how one kind of experts stores its weights. `weights` reads them from a module."""

    weights: Callable[[Any], Weights]
    layout: ExpertLayout
    # The parameter names of the two projections. `gate_up` is a pair if the gate and up weights are separate.
    gate_up: str | tuple[str, str]
    down: str
    # If the experts have LoRA, what Prime-RL calls each pair of A and B: one or two on `gate_up`, and one on
    # `down`.
    pairs: tuple[tuple[str, ...], str] | None = None


# Prime-RL's classes of experts before `set_compute`. With `set_compute` there is only `GroupedExperts`, and
# `kind_of` builds its `Kind` from the module.
_KINDS = {
    "GroupedExperts": Kind(_numbered, ExpertLayout("swiglu"), ("w1", "w3"), "w2"),
    "NonGatedGroupedExperts": Kind(_ungated, ExpertLayout("relu2"), "w1", "w2"),
    "GptOssGroupedExperts": Kind(
        _gpt_oss,
        ExpertLayout("swiglu_clamped", transposed=True, interleaved=True),
        "gate_up_proj",
        "down_proj",
    ),
}


def is_experts(module: object) -> bool:
    return class_name(module, _KINDS) is not None


def kind_of(path: str, module: Any) -> Kind:
    """Returns the `Kind` of a module that `is_experts` accepts, or raises if our kernels cannot run it."""
    # Refuse a subclass that overrides `forward`. The override might never call our `Compute`, or might
    # compute a different function.
    owner = next(base.__name__ for base in type(module).__mro__ if "forward" in vars(base))
    if owner not in _KINDS:
        raise ValueError(f"{path} must have the forward of Prime-RL's own experts, but has that of {owner}")
    if not hasattr(module, "set_compute"):
        if not hasattr(module, _KINDS[owner].down):
            raise ValueError(
                f"{path} must have set_compute, or a weight named {_KINDS[owner].down}, but has neither: "
                "use Prime-RL at commit 559b44772, or a version that has set_compute"
            )
        return _KINDS[owner]
    gated, function = module.gate_proj is not None or module.gate_up_proj is not None, module.activation
    name = f"{path}.activation, {getattr(function, '__name__', type(function).__name__)},"
    activation = identify_activation(
        lambda gate, up: function.apply(gate if gated else None, up), gated, name
    )
    separate = ("gate_proj", "up_proj") if gated else "up_proj"
    first = separate if module.gate_up_proj is None else "gate_up_proj"
    return Kind(_named, ExpertLayout(activation), first, "down_proj")


class Compute:
    """Runs an experts module under a recipe. It has the interface that Prime-RL's `set_compute` expects."""

    # Prime-RL's dispatchers pad each group to a multiple of this many rows. Our kernels take any group size.
    token_group_alignment = 8

    def __init__(self, kind: Kind, recipe: Recipe) -> None:
        self.kind, self.recipe = kind, recipe

    def validate(self, experts: Any) -> None:
        """Does nothing. `set_compute` calls this method, but `apply` has already checked every layer."""

    def __call__(self, experts: Any, x: Tensor, routing: Routing) -> Tensor:
        pairs: Weights = {} if self.kind.pairs is None else pairs_of(experts, *self.kind.pairs)
        arguments = self.kind.layout.arguments(**self.kind.weights(experts), **pairs)
        arguments["recipe"], rows = self.recipe, x.bfloat16()
        if isinstance(routing, tuple):
            return moe(rows, topk_weights=routing[0], topk_ids=routing[1], **arguments).to(x.dtype)
        ends, count = routing.cumsum(0, dtype=torch.int32), arguments["down"].shape[0]
        if ends.shape[0] == count:
            return grouped_experts(rows, offs=ends, **arguments).to(x.dtype)
        # There are more groups than experts: the all-to-all delivered the rows sorted by source rank, and by
        # expert within each rank. Treat each row as a token with one expert, or with -1 if it is padding.
        # `moe` then gathers and scatters the rows itself, which saves two permutations in torch.
        numbers = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)[:, None]
        groups = torch.searchsorted(ends, numbers, right=True)
        ids = (groups % count).where(groups < ends.shape[0], -1)
        ones = torch.ones_like(ids, dtype=torch.float32)
        return moe(rows, topk_weights=ones, topk_ids=ids, **arguments).to(x.dtype)

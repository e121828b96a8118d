"""Prime-RL's kinds of experts, as `moe` and `grouped_experts` take them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ExpertLayout, Recipe, grouped_experts, identify_activation, moe
from ._lora import pairs_of
from ._sharded import class_name, local

# `ExpertLayout.arguments` takes these for the weights and the biases, by name.
Weights = dict[str, Any]
# The rows of each expert, or each token's scores and ids.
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
    weights: Callable[[Any], Weights]
    layout: ExpertLayout
    # The parameters of the first projection, and that of the last.
    gate_up: str | tuple[str, str]
    down: str
    # The names of its LoRA's pairs, if it has one.
    pairs: tuple[tuple[str, ...], str] | None = None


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
    # A forward of its own may never call the compute, or may compute something else than we would.
    owner = next(base.__name__ for base in type(module).__mro__ if "forward" in vars(base))
    if owner not in _KINDS:
        raise ValueError(f"{path} must have the forward of Prime-RL's own experts, but has that of {owner}")
    if not hasattr(module, "set_compute"):
        if not hasattr(module, _KINDS[owner].down):
            raise ValueError(
                f"{path} must have set_compute, or the weights of August 2026, but has neither: "
                "take a later version of Prime-RL"
            )
        return _KINDS[owner]
    gated, function = module.gate_proj is not None or module.gate_up_proj is not None, module.activation
    name = f"{path}.activation, {getattr(function, '__name__', type(function).__name__)},"
    activation = identify_activation(
        lambda gate, up: function.apply(gate if gated else None, up), gated, name
    )
    apart = ("gate_proj", "up_proj") if gated else "up_proj"
    first = apart if module.gate_up_proj is None else "gate_up_proj"
    return Kind(_named, ExpertLayout(activation), first, "down_proj")


class Compute:
    """Runs an experts module. Later versions of Prime-RL take it in `set_compute`."""

    # Any would do for us. Its dispatchers pad each group to this.
    token_group_alignment = 8

    def __init__(self, kind: Kind, recipe: Recipe) -> None:
        self.kind, self.recipe = kind, recipe

    def validate(self, experts: Any) -> None:
        """`apply` has checked every layer before it changes any."""

    def __call__(self, experts: Any, x: Tensor, routing: Routing) -> Tensor:
        pairs: Weights = {} if self.kind.pairs is None else pairs_of(experts, *self.kind.pairs)
        arguments = self.kind.layout.arguments(**self.kind.weights(experts), **pairs)
        arguments["recipe"], rows = self.recipe, x.bfloat16()
        if isinstance(routing, tuple):
            return moe(rows, topk_weights=routing[0], topk_ids=routing[1], **arguments).to(x.dtype)
        ends, count = routing.cumsum(0, dtype=torch.int32), arguments["down"].shape[0]
        if ends.shape[0] == count:
            return grouped_experts(rows, offs=ends, **arguments).to(x.dtype)
        # Sorted by rank, then by expert. `moe` gathers them itself, which spares two passes in torch.
        numbers = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)[:, None]
        groups = torch.searchsorted(ends, numbers, right=True)
        ids = (groups % count).where(groups < ends.shape[0], -1)
        ones = torch.ones_like(ids, dtype=torch.float32)
        return moe(rows, topk_weights=ones, topk_ids=ids, **arguments).to(x.dtype)

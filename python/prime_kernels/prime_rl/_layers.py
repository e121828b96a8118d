"""Sends a layer's tokens straight to `moe`, bypassing Prime-RL's own sort, gather and scatter.

`moe` does those three steps itself. Under expert parallelism, Prime-RL's all-to-all needs sorted rows, so the
layer keeps its own dispatch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from . import _host
from ._sharded import class_name

# The token dispatchers that call the experts module, and so reach our `Compute`. Prime-RL's other dispatchers
# read the weights themselves, or expect the compute object to do the all-to-all. A subclass might do either,
# so the class name must match exactly.
_DISPATCHERS = (
    "LocalTokenDispatcher",
    "TorchTokenDispatcher",
    "MXFP8TorchTokenDispatcher",
    "DeepEPTokenDispatcher",
    "DeepEPV2TokenDispatcher",
)


class Method:
    """Binds a function to one module, so that `call` can be assigned as a method of that module.

    A method that is bound in the usual way cannot be unpickled, since pickle looks its name up on the module.
    """

    def __init__(self, function: Callable[..., Any], module: Any) -> None:
        self.function, self.module = function, module

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(self.module, *arguments, **keywords)


def check_dispatcher(path: str, layer: Any) -> None:
    """Raises if the layer has a token dispatcher that might never reach our `Compute`."""
    dispatcher = getattr(layer, "token_dispatcher", None)
    if dispatcher is None or isinstance(dispatcher, _Dispatcher):
        return
    if (name := type(dispatcher).__name__) not in _DISPATCHERS:
        raise ValueError(
            f"{path} must have a dispatcher that is known to call the experts ({', '.join(_DISPATCHERS)}), "
            f"but has a {name}: set model.moe.dispatch.type to 'torch' or 'deepep'"
        )


def bypass_dispatch(layer: Any) -> None:
    """Makes the layer pass unsorted tokens and their routing to its experts, where that is possible.

    Any other layer goes on sorting its rows itself, and its experts get them in groups.
    """
    # If the scores multiply the input, each of a token's top-k choices has a different input row, and `moe`
    # takes only one row for a token.
    if getattr(layer, "score_before_experts", False):
        return
    if hasattr(layer, "set_token_dispatcher"):
        if type(layer.token_dispatcher).__name__ == "LocalTokenDispatcher":
            layer.set_token_dispatcher(_Dispatcher())
        return
    kind = class_name(layer, ("MoE", "LatentMoE", "GptOssMoE"))
    if kind == "MoE" and hasattr(layer, "fused_kernel"):
        _host.set_fused_kernel(layer, Method(_routed, layer).call)
    elif kind in ("LatentMoE", "GptOssMoE"):
        layer.forward = Method(_latent_forward if kind == "LatentMoE" else _gpt_oss_forward, layer).call


class _Dispatcher:
    """Replaces Prime-RL's `LocalTokenDispatcher`, and passes the tokens to the experts unsorted."""

    def run(
        self, x: Tensor, scores: Tensor, ids: Tensor, experts: Any, *, score_before_experts: bool = False
    ) -> Tensor:
        return experts(x, (scores, ids))

    def synchronize(self) -> None:
        """Does nothing, since this dispatcher starts no communication."""


def _is_parallel(layer: Any) -> bool:
    """Returns whether the layer runs under expert parallelism.

    Each forward has to ask, since expert parallelism may be set up after `apply`. Inside a forward, FSDP2 has
    already gathered its shards into plain tensors, so only expert parallelism leaves a DTensor.
    """
    return isinstance(layer.experts.w2, DTensor)


def _whole(layer: Any, x: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
    """Runs the routed experts on unsorted tokens, in one call of `moe`."""
    # Prime-RL's selective checkpointing wraps `_run_routed_experts`, which this path bypasses. So the
    # checkpoint has to be applied here.
    if _host.checkpoints_routed_experts(layer) and layer.training and torch.is_grad_enabled():
        return checkpoint(layer.experts, x, (scores, ids), use_reentrant=False, preserve_rng_state=False)
    return layer.experts(x, (scores, ids))


def _routed(layer: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """Runs the routed experts of Prime-RL's `MoE`, in the place of its fused kernel."""
    if not _is_parallel(layer):
        return _whole(layer, x, scores, ids)
    scores, tokens, counts = layer.reorderer(scores, ids)
    rows = _host.run_routed_experts(layer, x, tokens, counts, scores)
    return torch.zeros_like(x).index_add(0, tokens, rows)


def _latent_forward(layer: Any, x: Tensor, routed_experts: Tensor | None = None) -> Tensor:
    """Replaces the forward of `LatentMoE`, whose experts run between two shared latent projections."""
    if _is_parallel(layer):
        return type(layer).forward(layer, x, routed_experts)
    tokens, replayed = x.flatten(0, 1), None if routed_experts is None else routed_experts.flatten(0, 1)
    scores, ids, counts, confidence = layer.router(tokens, layer.expert_bias, routed_experts=replayed)
    layer.tokens_per_expert.add_(counts.detach())
    layer.routing_confidence_sum.add_(confidence.detach())
    # Prime-RL runs the latent projections for each of a token's top-k choices. They are linear, so running
    # them once for each token gives the same function.
    routed = _whole(layer, layer.fc1_latent_proj(tokens), scores * layer.routed_scaling_factor, ids)
    return (layer.shared_expert(tokens) + layer.fc2_latent_proj(routed)).view_as(x)


def _gpt_oss_forward(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Replaces the forward of `GptOssMoE`, which returns the router's scores beside the output."""
    tokens = hidden_states.flatten(0, 1)
    scores, ids, _ = layer.router(tokens)
    return layer.experts(tokens, (scores, ids)).view_as(hidden_states), scores

"""Takes a layer's tokens straight to its experts, past its own sort, gather and scatter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from . import _host
from ._sharded import class_name

# These call the experts, and so our compute. Others read the weights themselves, or expect the compute to do
# the all-to-all. A subclass may do either, so it does not count.
_DISPATCHERS = (
    "LocalTokenDispatcher",
    "TorchTokenDispatcher",
    "MXFP8TorchTokenDispatcher",
    "DeepEPTokenDispatcher",
    "DeepEPV2TokenDispatcher",
)


class Method:
    """Its `call` is a method for one module. Pickle would look a true method up in the module's class."""

    def __init__(self, function: Callable[..., Any], module: Any) -> None:
        self.function, self.module = function, module

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(self.module, *arguments, **keywords)


def check_dispatcher(path: str, layer: Any) -> None:
    dispatcher = getattr(layer, "token_dispatcher", None)
    if dispatcher is None or isinstance(dispatcher, _Dispatcher):
        return
    if (name := type(dispatcher).__name__) not in _DISPATCHERS:
        raise ValueError(
            f"{path} must have a dispatcher that is known to call the experts ({', '.join(_DISPATCHERS)}), "
            f"but has a {name}: set model.moe.dispatch.type to 'torch' or 'deepep'"
        )


def bypass_dispatch(layer: Any) -> None:
    """Where it can. Otherwise the layer sorts its rows as before, and the experts get them in groups."""
    # Scores that multiply the input make a row of its own for each choice.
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
    def run(
        self, x: Tensor, scores: Tensor, ids: Tensor, experts: Any, *, score_before_experts: bool = False
    ) -> Tensor:
        return experts(x, (scores, ids))

    def synchronize(self) -> None:
        """Nothing is in flight."""


def _is_parallel(layer: Any) -> bool:
    """Expert parallelism may be set up after `apply`. Without it, FSDP has gathered plain tensors by now."""
    return isinstance(layer.experts.w2, DTensor)


def _whole(layer: Any, x: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
    # Selective checkpointing wraps a method that we no longer call.
    if _host.checkpoints_routed_experts(layer) and layer.training and torch.is_grad_enabled():
        return checkpoint(layer.experts, x, (scores, ids), use_reentrant=False, preserve_rng_state=False)
    return layer.experts(x, (scores, ids))


def _routed(layer: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    if not _is_parallel(layer):
        return _whole(layer, x, scores, ids)
    scores, tokens, counts = layer.reorderer(scores, ids)
    rows = _host.run_routed_experts(layer, x, tokens, counts, scores)
    return torch.zeros_like(x).index_add(0, tokens, rows)


def _latent_forward(layer: Any, x: Tensor, routed_experts: Tensor | None = None) -> Tensor:
    if _is_parallel(layer):
        return type(layer).forward(layer, x, routed_experts)
    tokens, replayed = x.flatten(0, 1), None if routed_experts is None else routed_experts.flatten(0, 1)
    scores, ids, counts, confidence = layer.router(tokens, layer.expert_bias, routed_experts=replayed)
    layer.tokens_per_expert.add_(counts.detach())
    layer.routing_confidence_sum.add_(confidence.detach())
    # Both projections are linear, so each runs once for a token, and not for each of its choices.
    routed = _whole(layer, layer.fc1_latent_proj(tokens), scores * layer.routed_scaling_factor, ids)
    return (layer.shared_expert(tokens) + layer.fc2_latent_proj(routed)).view_as(x)


def _gpt_oss_forward(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden_states.flatten(0, 1)
    scores, ids, _ = layer.router(tokens)
    return layer.experts(tokens, (scores, ids)).view_as(hidden_states), scores

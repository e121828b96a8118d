"""`Experts`, an `nn.Module` that holds the weights of `moe`, for users who write their own model."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ._runtime.checks import (
    check_flag,
    check_int,
    check_is_tensor,
    check_weight_shape,
    unsupported_shape_reason,
    wrong_shape,
)
from ._runtime.torch_private import is_under_fsdp, unsafe_view
from .activations import Activation, checked_tag, inputs_of
from .formats import FrozenWeight
from .formats.frozen import quantize_experts
from .layers.experts import moe
from .recipe import Recipe, as_recipe

_WEIGHTS = "gate_up_proj", "down_proj"


class Experts(nn.Module):
    """The routed experts of one MoE layer, as a module that owns its weights and calls `moe`.

    The module has no router: `forward` takes the routing that your model computed.

    Args:
        num_experts: the number of experts, `E`, from 1 to 1024.
        hidden_size, intermediate_size: the model's width `K`, and the width `I` inside an expert. Both are
            multiples of 32.
        recipe, options: a `Recipe` or its name, and keywords that override its options.
        activation: the activation, as `moe` takes it.
        bias: whether the two projections have biases.
        cache_weights: if True, the module keeps its quantized weights until the parameters change, as the
            `weight_cache` of `moe` does. It uses no cache if it has a parametrization, or if FSDP2 shards it:
            there, use `quantize_shards`. A `state_dict`, a copy or a pickle leaves the cache out, and moving
            the module frees it.
        device, dtype: the device and the dtype of the parameters. The dtype may be BF16, FP16 or FP32. The
            GEMMs see the parameters rounded to BF16, as under autocast.

    Attributes:
        gate_up_proj: `[E, 2I, K]` with the gate's rows first, or `[E, I, K]` for an activation with no gate.
        down_proj: `[E, K, I]`.
        gate_up_proj_bias, down_proj_bias: `[E, 2I]` (or `[E, I]`) and `[E, K]`, or None without `bias`.

    Raises:
        ValueError, TypeError: a size, the recipe or the activation is not supported.

    Example:
        >>> experts, x = Experts(4, 64, 32, recipe="nvfp4"), torch.randn(2, 5, 64)
        >>> weights, ids = torch.randn(2, 5, 4).softmax(-1).topk(2)
        >>> torch.equal(experts(x, ids, weights), experts.freeze()(x, ids, weights))
        True
    """

    # Pickles name a class by its module. Naming the public module keeps them loadable if this file moves.
    __module__ = "prime_kernels"
    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter
    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        recipe: Recipe | str = "bf16",
        activation: Activation = "swiglu",
        bias: bool = False,
        cache_weights: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        check_int("num_experts", num_experts)
        check_int("hidden_size", hidden_size)
        check_int("intermediate_size", intermediate_size)
        check_flag("bias", bias)
        check_flag("cache_weights", cache_weights)
        if reason := unsupported_shape_reason(hidden_size, intermediate_size):
            raise ValueError(reason.replace("hidden_dim", "intermediate_size").replace("dim", "hidden_size"))
        self.num_experts, self.hidden_size = num_experts, hidden_size
        self.intermediate_size, self.cache_weights = intermediate_size, cache_weights
        self.recipe, self.activation = as_recipe(recipe, options), activation
        self._cache: dict[str, Any] = {}
        rows = inputs_of(checked_tag(activation)) * intermediate_size
        shapes = (num_experts, rows, hidden_size), (num_experts, hidden_size, intermediate_size)
        for name, shape in zip(_WEIGHTS, shapes, strict=True):
            check_weight_shape(name, shape, ("E", "N", "K"))
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
            new_bias = nn.Parameter(torch.empty(shape[:2], device=device, dtype=dtype)) if bias else None
            self.register_parameter(f"{name}_bias", new_bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes each expert's weights and biases from the distribution that `nn.Linear` uses."""
        for name in _WEIGHTS:
            bound = (weight := getattr(self, name)).shape[2] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
            if (bias := getattr(self, f"{name}_bias")) is not None:
                nn.init.uniform_(bias, -bound, bound)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Sends each token through its experts, and returns the weighted sum of their outputs.

        Args:
            x: the tokens, `[..., K]` in BF16, FP16 or FP32. They are rounded to BF16.
            topk_ids, topk_weights: each token's experts and routing weights, both `[..., top_k]`, in the
                dtypes that `moe` takes. If the parameters are DTensors sharded by experts, an id is an index
                among this rank's experts.

        Returns:
            A tensor with the shape and the dtype of `x`.

        Raises:
            ValueError, TypeError: an argument has the wrong shape, dtype or device, or a parameter is a
                DTensor that is sharded along another axis than the experts.
        """
        self._check_inputs(x, topk_ids, topk_weights)
        gate_up, down = (_local(name, getattr(self, name)) for name in _WEIGHTS)
        gate_up_bias, down_bias = (_local(f"{name}_bias", getattr(self, f"{name}_bias")) for name in _WEIGHTS)
        # Under FSDP2, a cache would hold the unsharded weights on every rank. A parametrization computes a
        # new weight tensor for each pass, so the cache could not rely on a version counter to see a change.
        caches = self.cache_weights and not is_under_fsdp(self) and not is_parametrized(self)
        is_bf16 = x.dtype == down.dtype == torch.bfloat16
        with nullcontext() if is_bf16 or x.is_meta else torch.autocast(x.device.type, torch.bfloat16):
            result = moe(
                _as_rows(x),
                gate_up,
                down,
                _as_rows(topk_ids),
                _as_rows(topk_weights),
                recipe=self.recipe,
                activation=self.activation,
                gate_up_bias=gate_up_bias,
                down_bias=down_bias,
                weight_cache=self._cache if caches and not isinstance(down, FrozenWeight) else None,
            )
        # Autograd must not see the result as a view. If it did, a caller's in-place `+=` would drop the hook
        # with which FSDP2 gathers the parameters for the backward pass.
        return unsafe_view(result, x.shape).to(x.dtype)

    def freeze(self) -> "Experts":
        """Replaces both weights by quantized `FrozenWeight`s, and stops training all of the parameters.

        The module's outputs do not change. Its `state_dict` keeps the same keys, and `load_state_dict`
        quantizes any plain weights that it is given. Freeze and load the module before you shard it.

        Returns:
            The module itself.

        Raises:
            ValueError: the weights are sharded, parametrized or on the meta device.
        """
        if (
            is_parametrized(self)
            or is_under_fsdp(self)
            or _is_dtensor(self.down_proj)
            or self.down_proj.is_meta
        ):
            raise ValueError(
                "freeze needs whole weights that have values, but these are sharded, parametrized or on the "
                "meta device: load them, then freeze, and then shard"
            )
        frozen = {name: nn.Parameter(self._quantized(getattr(self, name)), False) for name in _WEIGHTS}
        for name, weight in frozen.items():
            setattr(self, name, weight)
        self._cache.clear()
        return self.requires_grad_(False)

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}"
        return f"{sizes}, recipe={self.recipe.name!r}, activation={self.activation!r}"

    def _check_inputs(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> None:
        """Checks the leading axes here, since `moe` sees them flattened and could miss a mismatch."""
        check_is_tensor("x", x)
        if x.ndim == 0 or x.shape[-1] != self.hidden_size:
            raise wrong_shape("x", x.shape, f"have shape [..., {self.hidden_size}]")
        for name, routing in (("topk_ids", topk_ids), ("topk_weights", topk_weights)):
            check_is_tensor(name, routing)
            if routing.ndim != x.ndim or routing.shape[:-1] != x.shape[:-1]:
                raise wrong_shape(name, routing.shape, f"have the leading axes of x, {list(x.shape[:-1])}")

    def _quantized(self, weight: Tensor) -> FrozenWeight:
        if isinstance(weight, FrozenWeight):
            return weight
        packed = quantize_experts(weight.detach().bfloat16(), self.recipe, forward_only=True).packed
        return FrozenWeight(packed, dtype=weight.dtype)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for name in _WEIGHTS:
            held, given = getattr(self, name), state.get(prefix + name)
            # An entry that is missing or has the wrong shape is left for torch to report.
            if isinstance(held, FrozenWeight) and isinstance(given, Tensor) and given.shape == held.shape:
                state[prefix + name] = weight = self._quantized(given.to(held.device))
                if weight.format is not held.format:
                    raise ValueError(
                        f"{prefix}{name} must be in {held.format.name} or not quantized, but is in "
                        f"{weight.format.name}: freeze this module under the recipe that was saved"
                    )
                held.make_room_for(weight)
        super()._load_from_state_dict(state, prefix, *others)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> "Experts":
        # A module that leaves the GPU must leave no cache there.
        self._cache.clear()
        return super()._apply(function, recurse)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the cache out, so that a copy or a pickle of the module starts with an empty one."""
        return super().__getstate__() | {"_cache": {}}


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[None].flatten(0, -2)


def _is_dtensor(tensor: Tensor | None) -> bool:
    """Compares the class's name, since importing `DTensor` takes a second."""
    return type(tensor).__name__ == "DTensor"


def _local(name: str, tensor: Any) -> Any:
    """Returns this rank's experts of a DTensor parameter. Anything else passes through."""
    if not _is_dtensor(tensor):
        return tensor
    if not all(place.is_replicate() or place.is_shard(0) for place in tensor.placements):
        raise ValueError(f"{name} must be sharded by experts alone, but has {tensor.placements}")
    return tensor.to_local()

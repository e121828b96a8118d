"""The whole layer as one op, where no gradient is wanted."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._checks import autocast_input
from .._formats import Bf16, Operand
from .._frozen import QuantizedExperts
from .._gemm import needs_gradient
from .._library import native_op
from .._recipe import Recipe

Biases = tuple[Tensor | None, Tensor | None]
ROUTING_DTYPES = torch.float32, torch.bfloat16, torch.float16
_PLAIN = frozenset((Tensor, Parameter))
_PLAIN_OR_NONE = _PLAIN | {type(None)}


def infer(
    recipe: Recipe,
    activation: str,
    x: Operand,
    gate_up: Operand,
    down: Operand,
    topk_ids: Tensor,
    topk_weights: Tensor,
    biases: Biases = (None, None),
) -> Tensor:
    """Rust plans all of it from the sizes, so one compiled graph serves any number of tokens."""
    weights = gate_up.tagged()[1], down.tensors()
    return _infer(*x.tagged(), *weights, topk_ids, topk_weights, *biases, activation, recipe.tag)


def infer_unchecked(
    recipe: Recipe,
    activation: str,
    x: Tensor,
    gate_up: Any,
    down: Any,
    topk_ids: Tensor,
    topk_weights: Tensor,
    biases: Biases,
) -> Tensor | None:
    """An eager rollout on frozen weights, or None for any other call, a wrong one included.

    Python's checks would take as long as the launches, and Rust makes them anyway before it launches. So
    they are left to word the error of a call that Rust refuses.
    """
    if not (
        isinstance(gate_up, QuantizedExperts)
        and isinstance(down, QuantizedExperts)
        and gate_up._format == down._format == recipe.forward.b.name
        and _PLAIN.issuperset((type(x), type(topk_ids), type(topk_weights)))
        and _PLAIN_OR_NONE.issuperset(map(type, biases))
        and topk_weights.dtype in ROUTING_DTYPES
        and not x.is_meta
        and not needs_gradient(x, topk_weights, *biases)
    ):
        return None
    count = len(recipe.forward.b.buffers)
    first, second = gate_up()[:count], down()[:count]
    if not _PLAIN.issuperset(map(type, first + second)):
        return None
    routing = topk_ids, topk_weights.float()
    try:
        return _infer(
            Bf16.name, [x], first, second, *routing, *map(autocast_input, biases), activation, recipe.tag
        )
    except (TypeError, ValueError):
        return None


@native_op()
def _infer(
    x_format: str,
    x: list[Tensor],
    gate_up: list[Tensor],
    down: list[Tensor],
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    recipe: str,
) -> Tensor:
    return x[0].new_empty(x[0].shape[0], down[0].shape[1], dtype=torch.bfloat16)

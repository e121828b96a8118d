"""Inference: the whole expert layer as the single op `_infer`, for calls that need no gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .._runtime.checks import autocast_input
from .._runtime.library import native_op
from ..formats import BF16, SHUFFLED_NVFP4, QuantizedTensor
from ..formats.frozen import FROZEN, QuantizedExperts
from ..formats.parameter import parts_of
from ..recipe import Recipe, for_rust
from .autograd import needs_gradient

ROUTING_DTYPES = torch.float32, torch.bfloat16, torch.float16
_PLAIN = frozenset((Tensor, Parameter))
_PLAIN_OR_NONE = _PLAIN | {type(None)}


class Lora(NamedTuple):
    """Both projections' LoRA pairs. With `adapter_ids`, each has an axis of adapters before its rank."""

    gate_up_a: Tensor | None = None
    gate_up_b: Tensor | None = None
    down_a: Tensor | None = None
    down_b: Tensor | None = None
    adapter_ids: Tensor | None = None

    def side_by_side(self) -> tuple[Any, ...]:
        """Returns the LoRA arguments of `_infer`, in which the adapters are concatenated along the rank."""
        if self.adapter_ids is None:
            return self
        pairs = [
            None if part is None else part.flatten(1 + i % 2, 2 + i % 2) for i, part in enumerate(self[:4])
        ]
        count = next(a.shape[1] for a in (self.gate_up_a, self.down_a) if a is not None)
        return *pairs, self.adapter_ids, count


_NO_LORA = Lora()


def infer(
    recipe: Recipe,
    activation: str,
    x: QuantizedTensor,
    gate_up: QuantizedTensor,
    down: QuantizedTensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    lora: Lora = _NO_LORA,
) -> Tensor:
    """Runs the layer on checked arguments.

    Rust chooses the kernels from the sizes when the op runs, so one compiled graph serves any number of
    tokens.
    """
    routing, biases = (topk_ids, topk_weights), (gate_up_bias, down_bias)
    options = activation, for_rust(recipe), *lora.side_by_side()
    weights = gate_up.format.name, gate_up.parts, down.format.name, down.parts
    return _infer(x.format.name, x.parts, *weights, *routing, *biases, *options)


def infer_frozen(
    recipe: Recipe,
    activation: str,
    x: Tensor,
    gate_up: Any,
    down: Any,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *biases: Tensor | None,
) -> Tensor | None:
    """The fast path of `moe`, for eager inference on frozen weights. Returns None for any other call.

    This path skips Python's argument checks, which would take as long as the kernel launches. Rust makes the
    same checks, and its errors name the wrong argument.
    """
    if not (
        isinstance(gate_up, FROZEN)
        and isinstance(down, FROZEN)
        and gate_up.format.standard.name == down.format.standard.name == recipe.weight_format
        and not (recipe.expands_weights and SHUFFLED_NVFP4 in (gate_up.format, down.format))
        and _PLAIN.issuperset((type(x), type(topk_ids), type(topk_weights)))
        and _PLAIN_OR_NONE.issuperset(map(type, biases))
        and topk_weights.dtype in ROUTING_DTYPES
        and not x.is_meta
        and not needs_gradient(x, topk_weights, *biases)
    ):
        return None
    count = len(down.format.part_names)
    first = gate_up()[:count] if isinstance(gate_up, QuantizedExperts) else parts_of(gate_up)
    second = down()[:count] if isinstance(down, QuantizedExperts) else parts_of(down)
    if not _PLAIN.issuperset(map(type, first + second)):
        return None
    weights, routing = (
        (gate_up.format.name, first, down.format.name, second),
        (topk_ids, topk_weights.float()),
    )
    return _infer(
        BF16.name, [x], *weights, *routing, *map(autocast_input, biases), activation, for_rust(recipe)
    )


@native_op()
def _infer(
    x_format: str,
    x: list[Tensor],
    gate_up_format: str,
    gate_up: list[Tensor],
    down_format: str,
    down: list[Tensor],
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    recipe: str,
    gate_up_a: Tensor | None = None,
    gate_up_b: Tensor | None = None,
    down_a: Tensor | None = None,
    down_b: Tensor | None = None,
    adapter_ids: Tensor | None = None,
    adapter_count: int = 1,
) -> Tensor:
    return x[0].new_empty(x[0].shape[0], down[0].shape[1], dtype=torch.bfloat16)

"""The layer where no gradient is wanted. It is one op, so a compiled graph serves any number of tokens."""

from dataclasses import dataclass

from torch import Tensor

from .. import _native
from .._library import opaque_op
from ._forward import Routing, forward, route
from ._recipe import Parts, Recipe


@dataclass(frozen=True)
class Rollout(Recipe):
    """Quantizes rows straight into what the GEMM reads, which has the same bits and saves a launch."""

    def round_rows(self, matrix: Tensor, ids: tuple[Tensor, int] | None) -> tuple[Parts, Parts | None]:
        nvfp4 = (self.four_over_six, self.arithmetic) if self.is_nvfp4 else None
        return _native.round_rows(matrix, nvfp4, self.exact, ids)

    def quantize_rows(self, matrix: Tensor, offsets: Tensor | None = None) -> Parts:
        return self.round_rows(matrix, None)[0]


@opaque_op(fake=lambda x, *_: x.new_empty(x.shape))
def _infer(
    x: Tensor,
    gate_up: list[Tensor],
    down: list[Tensor],
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    name: str,
    four_over_six: bool,
    arithmetic: str,
    exact: bool,
) -> Tensor:
    recipe, experts = Recipe(name, four_over_six, arithmetic, exact=exact), len(down[0])
    if recipe.quantizes_rows and _native.rounds_rows(x, topk_ids.numel(), experts):
        rollout = Rollout(name, four_over_six, arithmetic, exact=exact)
        rows, routing = rollout.round_rows(x, (topk_ids, experts))
        # The FP8 tensor cores read codes, whose scales the second GEMM wants in groups.
        recipe = rollout if rows[0].dtype == x.dtype else recipe
    else:
        rows, routing = recipe.quantize_rows(x), route(topk_ids, experts)
    assert routing is not None
    return forward(
        recipe, activation, Routing(*routing), rows, gate_up, down, topk_weights, gate_up_bias, down_bias
    )[0]

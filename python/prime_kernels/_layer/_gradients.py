"""The four GEMMs of the layer's backward pass, in BF16 or in MXFP8."""

from dataclasses import dataclass

from torch import Tensor

from .._bf16_ops import grouped_bf16_weight_gradient
from ..mxfp8_moe._products import Products
from ..nvfp4_moe._gemm import input_gradient
from . import _ops
from ._forward import Routing
from ._recipe import Parts, Recipe, dequantize_weights, transposed

# The narrowest matrix that a GEMM takes.
_LEAST_WIDTH = 8


@dataclass(frozen=True)
class Bf16Gradients:
    routing: Routing

    def output_operand(self, gradient: Tensor) -> list[Tensor]:
        return [gradient]

    def weight_operand(self, rows: Parts, columns: Parts) -> list[Tensor]:
        """What an input gradient multiplies by, from whichever form of the weight was saved."""
        return list(rows)

    def of_down(self, gradient: Tensor, weighted: Tensor) -> Tensor:
        return _ops._gathered_weight_gradient(
            gradient, weighted, self.routing.offsets, self.routing.tokens, False
        )

    def through_gate_up(
        self, of_hidden: Tensor, x: Tensor | None, weight: list[Tensor]
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the tokens and of the weight. Each is None without the other's operand."""
        offsets, tokens = self.routing.offsets, self.routing.tokens
        # The routed rows' gradient is gone before the weight's is made.
        return (
            _of_tokens(self.routing, input_gradient(of_hidden, weight, offsets)) if weight else None,
            None if x is None else _ops._gathered_weight_gradient(of_hidden, x, offsets, tokens, True),
        )


@dataclass(frozen=True)
class Mxfp8Gradients:
    routing: Routing
    exact: bool

    def output_operand(self, gradient: Tensor) -> list[Tensor]:
        return list(Recipe("mxfp8", exact=self.exact).quantize_rows(gradient))

    def weight_operand(self, rows: Parts, columns: Parts) -> list[Tensor]:
        return transposed(
            columns if columns else self._products().quantize_weights(dequantize_weights(rows), "columns")
        )

    def of_down(self, gradient: Tensor, weighted: Tensor) -> Tensor:
        columns = self._products().quantize_activations(weighted, rows=False, columns=True)[1]
        return self._products().weight_gradient(self._gathered_columns(gradient), columns)

    def through_gate_up(
        self, of_hidden: Tensor, x: Tensor | None, weight: list[Tensor]
    ) -> tuple[Tensor | None, Tensor | None]:
        of_rows, of_weight = self._products().gradients(
            of_hidden, () if x is None else self._gathered_columns(x), transposed(weight) if weight else ()
        )
        return (
            None if of_rows is None else _of_tokens(self.routing, of_rows),
            None if of_weight is None else of_weight.mT,
        )

    def _products(self) -> Products:
        return Products(self.routing.offsets, self.exact)

    def _gathered_columns(self, matrix: Tensor) -> Parts:
        return _ops._quantize_gathered_columns(matrix, self.routing.offsets, self.routing.tokens, self.exact)


def _of_tokens(routing: Routing, of_rows: Tensor) -> Tensor:
    return _ops._combine(of_rows, routing.positions, routing.offsets, None, None)


def of_gate_up_bias(routing: Routing, of_hidden: Tensor) -> Tensor:
    ones = of_hidden.new_ones(of_hidden.shape[0], _LEAST_WIDTH)
    return grouped_bf16_weight_gradient(ones, of_hidden, routing.offsets)[:, 0]


def of_down_bias(routing: Routing, gradient: Tensor, row_weights: Tensor) -> Tensor:
    weights = row_weights.to(gradient.dtype)[:, None].expand(-1, _LEAST_WIDTH)
    return _ops._gathered_weight_gradient(weights, gradient, routing.offsets, routing.tokens, True)[:, 0]

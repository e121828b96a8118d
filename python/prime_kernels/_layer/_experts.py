"""The layer's second stage: two GEMMs on the routed rows, with the activation between them.

`tokens` gives each routed row's token. The GEMMs gather by it, so no gathered copy of `x` is kept. It is
None for rows that come sorted.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _gemm
from .._activations import inputs_of
from .._formats import Bf16, LowRank, Mxfp8, Operand, dequantize_rows, weight_columns
from .._gemm import Weight
from .._library import native_op
from .._recipe import Recipe
from ._lora import Lora

_DOT_VALUES = 64
# The narrowest matrix that a GEMM takes.
_LEAST_WIDTH = 8


class Experts(NamedTuple):
    recipe: Recipe
    activation: str
    offsets: Tensor
    tokens: Tensor | None
    gate_up_bias: Tensor | None
    gate_up_lora: Lora | None = None
    down_lora: Lora | None = None

    def quantize_input(self, x: Tensor, saves: bool = False) -> tuple[Operand, Operand | None]:
        """As `_gemm.quantize_input`. Each token is quantized once, before any gather."""
        recipe = self.recipe
        if self.tokens is None and recipe.forward.a.exact:
            return _gemm.quantize_input(recipe, x, self.offsets, saves)
        rows = recipe.forward.a.quantize_rows(x, self._own_offsets())
        original = None if recipe.weight_gradient.b.transposes(rows) else Operand(Bf16.name, x)
        return rows, _gemm.to_save(recipe, original, rows) if saves else None

    def quantize_gradient(self, gradient: Tensor) -> Operand:
        return self.recipe.input_gradient.a.quantize_rows(gradient, self._own_offsets())

    def forward(
        self,
        x: Tensor,
        rows: Operand,
        first: Weight,
        second: Weight,
        trains: bool = False,
        needs_x: bool = False,
    ) -> tuple[Tensor, Tensor | None, list[Tensor | None], list[Operand | None]]:
        """The routed rows' outputs, from `x` and its quantized `rows`.

        If it `trains`, also the first GEMM's result, the thin product of each LoRA, and the operands to
        save: both weights, and the second GEMM's rows unless the backward can compute them from that result.
        """
        recipe, offsets = self.recipe, self.offsets
        gate_up, saved_gate_up = first.for_training(recipe, needs_x)
        to_mxfp8 = (
            recipe.forward.a.name == Mxfp8.name and self.gate_up_lora is None and self.down_lora is None
        )
        source = Operand(Bf16.name, x, tokens=self.tokens)
        added: LowRank = () if self.gate_up_lora is None else self.gate_up_lora.forward(source, offsets)
        inners = [added[0] if added else None]
        results = _gather_activate(
            *rows.tagged(), *gate_up.tagged(True), *self._arguments(), trains, to_mxfp8, *added
        )
        used = (
            Operand(Mxfp8.name, *results[:2])
            if to_mxfp8
            else recipe.forward.a.quantize_rows(results[0], offsets)
        )
        added = (
            () if self.down_lora is None else self.down_lora.forward(Operand(Bf16.name, results[0]), offsets)
        )
        hidden = results[-1] if trains else None
        # Each large tensor is freed before the next is made.
        del results, gate_up
        down, saved_down = second.for_training(recipe, trains)
        saves_used = recipe.saves_quantized and used.format != Bf16.name
        routed = _gemm.forward(recipe, used, down, offsets, added)
        inners.append(added[0] if added else None)
        return routed, hidden, inners, [saved_gate_up, saved_down, used if saves_used else None]

    def differentiate(
        self,
        rows: Operand,
        added: LowRank,
        row_weights: Tensor,
        down: Operand,
        hidden: Tensor,
        used: Operand | None,
        trains_all: bool,
    ) -> list[Any]:
        """Takes the tokens' quantized gradient back through `down` and the activation.

        Returns the second GEMM's rows times their routing weights; the gradient of `hidden`; and pieces of
        the dot products that make the routing weights' gradient. If it `trains_all` of `x` and both weights,
        and only MXFP8 GEMMs read the first two, they come in the forms that those take.
        """
        recipe, offsets = self.recipe, self.offsets
        down = _gemm.weight_along_n(recipe, down)
        saved = hidden, None if used is None else dequantize_rows(used, offsets), row_weights
        is_plain = used is None and self.gate_up_bias is None and self.gate_up_lora is None and not added
        to_mxfp8 = trains_all and is_plain and rows.format == Mxfp8.name
        operands = *rows.tagged(), *down.tagged(down.along_columns), down.along_columns
        parts = _gather_differentiate(*operands, *self._arguments(), *saved, to_mxfp8, *added)
        if not to_mxfp8:
            return parts
        weighted, columns = (Operand(Mxfp8.name, parts[i], parts[i + 1], along_columns=True) for i in (0, 2))
        return [weighted, (Operand(Mxfp8.name, parts[4], parts[5]), columns), parts[6]]

    def grad_down(self, gradient: Tensor, rows: Operand, weighted: Tensor | Operand) -> Tensor:
        a, b = self.recipe.weight_gradient
        columns = b.quantize_columns(weighted, self.offsets) if isinstance(weighted, Tensor) else weighted
        source = rows if a.transposes(rows) else Operand(Bf16.name, gradient)
        return b.weight_gradient(a.requantize_rows(source, self.offsets, self.tokens), columns, self.offsets)

    def grad_gate_up_bias(self, grad_hidden: Tensor) -> Tensor:
        return sum_groups(grad_hidden.new_ones(grad_hidden.shape[0]), grad_hidden, self.offsets)

    def _own_offsets(self) -> Tensor | None:
        """Of the layer's input and of its output's gradient. Tokens are one group."""
        return self.offsets if self.tokens is None else None

    def _arguments(self) -> tuple[Tensor, Tensor | None, Tensor | None, str, bool]:
        return self.offsets, self.tokens, self.gate_up_bias, self.activation, self.recipe.forward.a.exact


def sum_groups(weights: Tensor, rows: Tensor, offsets: Tensor, tokens: Tensor | None = None) -> Tensor:
    """For each group, the sum of its rows times their weights. That is a bias's gradient."""
    spread = Operand(Bf16.name, weights[:, None].expand(-1, _LEAST_WIDTH))
    return Bf16().weight_gradient(spread, Operand(Bf16.name, rows, tokens=tokens), offsets)[:, 0]


def _rows(like: Tensor, width: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return like.new_empty(like.shape[0], width, dtype=dtype)


@native_op()
def _gather_activate(
    matrix_format: str,
    matrix: list[Tensor],
    weight_format: str,
    weight: list[Tensor],
    offsets: Tensor,
    tokens: Tensor | None,
    bias: Tensor | None,
    activation: str,
    exact: bool,
    keeps_hidden: bool,
    to_mxfp8: bool,
    inner: Tensor | None = None,
    outer: Tensor | None = None,
) -> list[Tensor]:
    rows, columns = matrix[0] if tokens is None else tokens, weight_columns(weight_format, weight)
    width, hidden = columns // inputs_of(activation), [_rows(rows, columns)] * keeps_hidden
    if not to_mxfp8:
        return [_rows(rows, width), *hidden]
    return [*Mxfp8.empty(rows, Mxfp8.rows_shapes(rows.shape[0], width, offsets.numel())), *hidden]


@native_op()
def _gather_differentiate(
    matrix_format: str,
    matrix: list[Tensor],
    weight_format: str,
    weight: list[Tensor],
    blocks_along_k: bool,
    offsets: Tensor,
    tokens: Tensor | None,
    bias: Tensor | None,
    activation: str,
    exact: bool,
    hidden: Tensor,
    used: Tensor | None,
    row_weights: Tensor,
    to_mxfp8: bool,
    inner: Tensor | None = None,
    outer: Tensor | None = None,
) -> list[Tensor]:
    width = hidden.shape[1] // inputs_of(activation)
    weighted, grad_hidden = _rows(hidden, width), _rows(hidden, hidden.shape[1])
    dots = _rows(hidden, (width + _DOT_VALUES - 1) // _DOT_VALUES, torch.float32)
    if not to_mxfp8:
        return [weighted, grad_hidden, dots]
    columns = (
        Mxfp8.columns_shapes(own.shape[0], own.shape[1], offsets.numel()) for own in (weighted, grad_hidden)
    )
    shapes = *columns, Mxfp8.rows_shapes(hidden.shape[0], hidden.shape[1], offsets.numel())
    return [*(part for own in shapes for part in Mxfp8.empty(hidden, own)), dots]

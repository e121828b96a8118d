"""The MXFP8 format and its ops: E4M3 codes, with an E8M0 scale for each block of 32 values.

Hopper's FP8 tensor cores need one scale for each span, which is four neighbouring blocks of a row. To rebase
a span is to give its blocks that one scale. docs/numerics.md explains the method, and docs/api.md the ops.
"""

import torch
from torch import Tensor

from .._runtime.checks import check_choice, check_rank
from .._runtime.library import native_op, opaque_op
from ..recipe import Recipe, for_rust
from . import scale_layout
from .base import FORMATS, GradientFormat, QuantizedTensor, Shapes, one_group
from .bf16 import bf16


class Mxfp8(GradientFormat):
    name = "mxfp8"
    element = codes_dtype = torch.float8_e4m3fn
    block = (1, 32)
    scale_dtype = torch.float8_e8m0fnu
    scale_layout = "swizzled"
    stores_transposed = True

    def quantize_weight(self, weight: QuantizedTensor, recipe: Recipe, both: bool = False) -> QuantizedTensor:
        along = "both" if both else "rows"
        return self._of_weight(*quantize_mxfp8_weights(weight.codes, along, _rebase(recipe), True, weight.up))

    def freeze(
        self, weight: Tensor, recipe: Recipe, forward_only: bool, amax: Tensor | None = None
    ) -> "MXFP8Tensor":
        # Frozen weights must have the same bytes on every back end, which rules out rebase="gemm".
        parts = quantize_mxfp8_weights(weight, "rows" if forward_only else "both", "lossless", True)
        return self.view(self._of_weight(*parts))

    def dequantize_weight(self, weight: QuantizedTensor) -> Tensor:
        return dequantize_mxfp8_weights(*weight.parts)

    def view(self, weight: QuantizedTensor) -> "MXFP8Tensor":
        transposed = None if weight.transposed is None else self.view(weight.transposed)
        return MXFP8Tensor(weight.codes, weight.block_scales, transposed)

    def multiply(
        self, rows: QuantizedTensor, weight: QuantizedTensor, offsets: Tensor, exact: bool
    ) -> Tensor | None:
        if rows.format.name != self.name:
            return None
        return grouped_mxfp8_gemm(
            rows.codes, weight.codes.mT, rows.block_scales, weight.block_scales, offsets, exact
        )

    def quantize_rows(self, matrix: Tensor, recipe: Recipe, offsets: Tensor | None = None) -> QuantizedTensor:
        return QuantizedTensor(self, *_quantize(matrix, recipe, offsets, "rows"))

    def dequantize_rows(self, rows: QuantizedTensor, offsets: Tensor | None) -> Tensor:
        """Handles only rows that were quantized as one group.

        A grouped GEMM never needs more, because it saves the form along columns or the BF16 original.
        """
        return _dequantize_mxfp8_group(*rows.parts)

    def quantize_both(
        self, matrix: Tensor, recipe: Recipe, offsets: Tensor | None
    ) -> tuple[QuantizedTensor, QuantizedTensor]:
        parts = _quantize(matrix, recipe, offsets, "both")
        return QuantizedTensor(self, *parts[:2]), QuantizedTensor(self, *parts[2:])

    def quantize_columns(
        self, matrix: Tensor, recipe: Recipe, offsets: Tensor, tokens: Tensor | None = None
    ) -> QuantizedTensor:
        if tokens is None:
            return QuantizedTensor(self, *_quantize(matrix, recipe, offsets, "columns"))
        return QuantizedTensor(self, *_quantize_gathered_columns(matrix, offsets, tokens, recipe.exact))

    def requantize_rows(
        self, rows: QuantizedTensor, recipe: Recipe, offsets: Tensor, tokens: Tensor | None
    ) -> QuantizedTensor:
        if not self.transposes(rows, recipe):
            return super().requantize_rows(rows, recipe, offsets, tokens)
        return QuantizedTensor(self, *_transpose_rows(*rows.parts, offsets, tokens))

    def transposes(self, rows: QuantizedTensor, recipe: Recipe) -> bool:
        return rows.format.name == self.name and not recipe.exact

    def requantize_weight(self, weight: QuantizedTensor, recipe: Recipe) -> QuantizedTensor:
        if weight.format.block is not None:
            weight = weight.format.to_standard(weight)
            return self._of_weight(*_requantize_weights(weight.format.name, weight.parts, for_rust(recipe)))
        return self._of_weight(
            *quantize_mxfp8_weights(weight.codes, "columns", _rebase(recipe), True, weight.up)
        )

    def weight_gradient(
        self, gradient: QuantizedTensor, x: QuantizedTensor, offsets: Tensor, exact: bool
    ) -> Tensor:
        return grouped_mxfp8_weight_gradient(
            gradient.codes, x.codes, gradient.block_scales, x.block_scales, offsets, exact
        )

    def columns_shapes(self, rows: int, width: int, groups: int) -> Shapes:
        """Returns the shapes of the form along columns, which is transposed and pads each group of rows."""
        return self.rows_shapes(width, scale_layout.grouped_rows(rows, groups), None)

    def _of_weight(self, codes: Tensor, scales: Tensor, *along_n: Tensor) -> QuantizedTensor:
        return QuantizedTensor(
            self, codes, scales, transposed=QuantizedTensor(self, *along_n) if along_n else None
        )


MXFP8 = Mxfp8()
"""The `Format` of MXFP8: E4M3 codes, with an E8M0 scale for each block of 32 values."""


class MXFP8Tensor(QuantizedTensor):
    """Weights in MXFP8, as `mxfp8_moe.quantize_weights` returns them.

    Args:
        data: the E4M3 codes, `[E, N, K]`.
        block_scales: the E8M0 scales, one for each 32 codes, in the swizzled layout of
            docs/numerics.md#the-scale-layout.
        transposed: a second `MXFP8Tensor` with the same weights quantized along N, which the input gradient
            reads, or None.

    Example:
        >>> weight = mxfp8_moe.quantize_weights(torch.ones(2, 64, 8, dtype=torch.bfloat16))
        >>> mxfp8_moe.MXFP8Tensor(weight.data, weight.block_scales).dequantize().shape
        torch.Size([2, 64, 8])
    """

    # Saved files record the class's module. Naming the public one keeps them loadable if this file moves.
    __module__ = "prime_kernels.mxfp8_moe"
    format = MXFP8

    def __init__(self, data: Tensor, block_scales: Tensor, transposed: "MXFP8Tensor | None" = None) -> None:
        self.codes, self.block_scales, self.transposed = data, block_scales, transposed


torch.serialization.add_safe_globals([MXFP8Tensor])


def _quantize(matrix: Tensor, recipe: Recipe, offsets: Tensor | None, along: str) -> list[Tensor]:
    offsets = one_group(matrix) if offsets is None else offsets
    return quantize_mxfp8_activations(matrix, offsets, along, _rebase(recipe), True)


def _rebase(recipe: Recipe) -> str:
    return "never" if recipe.exact else "gemm"


def _quantized(values: Tensor, along: str, along_rows: Shapes, along_columns: Shapes) -> list[Tensor]:
    """Allocates the outputs of a quantize op: the codes and the scales of each form that `along` names."""
    forms = {"rows": [along_rows], "columns": [along_columns], "both": [along_rows, along_columns]}
    check_choice("along", along, forms)
    return [part for form in forms[along] for part in MXFP8.empty(values, form)]


@native_op(takes_bf16=True)
def quantize_mxfp8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    check_rank("x", x, ("M", "K"))
    codes, scales = MXFP8.empty(x, (x.shape, (x.shape[0], x.shape[1] // MXFP8.block[1])))
    return codes, scales


@native_op()
def dequantize_mxfp8_rows(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)


@native_op(takes_bf16=True)
def quantize_mxfp8_activations(
    matrix: Tensor, offsets: Tensor, along: str = "rows", rebase: str = "never", inf_is_nan: bool = False
) -> list[Tensor]:
    check_rank("matrix", matrix, ("M", "K"))
    rows, width = matrix.shape
    along_rows = MXFP8.rows_shapes(rows, width, offsets.numel())
    return _quantized(matrix, along, along_rows, MXFP8.columns_shapes(rows, width, offsets.numel()))


@native_op(takes_bf16=True)
def quantize_mxfp8_weights(
    weight_rows: Tensor,
    along: str = "rows",
    rebase: str = "never",
    inf_is_nan: bool = False,
    up_rows: Tensor | None = None,
) -> list[Tensor]:
    check_rank("weight_rows", weight_rows, ("E", "N", "K"))
    experts, rows, width = bf16(weight_rows, up_rows).shape
    along_rows = MXFP8.weight_shapes(experts, rows, width)
    return _quantized(weight_rows, along, along_rows, MXFP8.weight_shapes(experts, width, rows))


@native_op()
def dequantize_mxfp8_weights(data: Tensor, block_scales: Tensor) -> Tensor:
    return data.new_empty(data.shape, dtype=torch.bfloat16)


@native_op()
def grouped_mxfp8_gemm(
    activations: Tensor,
    weight: Tensor,
    activation_block_scales: Tensor,
    weight_block_scales: Tensor,
    offsets: Tensor,
    exact: bool = False,
) -> Tensor:
    check_rank("activations", activations, ("M", "K"))
    check_rank("weight", weight, ("E", "K", "N"))
    return activations.new_empty(activations.shape[0], weight.shape[2], dtype=torch.bfloat16)


@native_op()
def grouped_mxfp8_weight_gradient(
    gradient: Tensor,
    matrix: Tensor,
    gradient_block_scales: Tensor,
    matrix_block_scales: Tensor,
    offsets: Tensor,
    exact: bool = False,
) -> Tensor:
    check_rank("gradient", gradient, ("N", "P"))
    check_rank("matrix", matrix, ("K", "P"))
    return gradient.new_empty(offsets.numel(), gradient.shape[0], matrix.shape[0], dtype=torch.bfloat16)


@native_op()
def _quantize_gathered_columns(matrix: Tensor, offsets: Tensor, tokens: Tensor, exact: bool) -> list[Tensor]:
    """Quantizes `matrix[tokens]` along its columns, without a separate pass for the gather."""
    return MXFP8.empty(matrix, MXFP8.columns_shapes(tokens.numel(), matrix.shape[1], offsets.numel()))


@native_op()
def _transpose_rows(codes: Tensor, scales: Tensor, offsets: Tensor, tokens: Tensor | None) -> list[Tensor]:
    """Turns a form along rows into the form along columns. If given, `tokens` gathers the rows first."""
    rows = (codes if tokens is None else tokens).shape[0]
    return MXFP8.empty(codes, MXFP8.columns_shapes(rows, codes.shape[1], offsets.numel()))


@native_op()
def _requantize_weights(format: str, weight: list[Tensor], recipe: str) -> list[Tensor]:
    """Turns the parts of weights in `format`, quantized along K, into the MXFP8 form along N."""
    experts, rows, width = QuantizedTensor(FORMATS[format], *weight).shape
    return MXFP8.empty(weight[0], MXFP8.weight_shapes(experts, width, rows))


@opaque_op(fake=lambda codes, _: codes.new_empty(codes.shape, dtype=torch.bfloat16))
def _dequantize_mxfp8_group(codes: Tensor, scales: Tensor) -> Tensor:
    """Dequantizes one group of rows. This is an opaque op because the compiler has no code for E8M0."""
    rows, width = codes.shape
    row_major = scale_layout.unswizzle(scales, *scales.shape)[0, :rows, : width // MXFP8.block[1]]
    return dequantize_mxfp8_rows(codes, row_major, torch.bfloat16)

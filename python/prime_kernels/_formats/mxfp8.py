"""MXFP8: E4M3 codes, and an E8M0 scale for each 32."""

import torch
from torch import Tensor

from .. import _scale_layout
from .._checks import check_choice, check_rank
from .._library import native_op, opaque_op
from .base import GradientFormat, Operand, Shapes, one_group, row_values, whole_shape


class MXFP8Tensor:
    """Weights `[E, K, N]`, quantized along K: `data` is `[E, N, K]`.

    `transposed` holds them quantized along N, for the input gradient, or is None.
    """

    def __init__(self, data: Tensor, block_scales: Tensor, transposed: "MXFP8Tensor | None" = None) -> None:
        self.codes = data
        self.block_scales = block_scales
        self.transposed = transposed

    @property
    def data(self) -> Tensor:
        return self.codes

    def dequantize(self) -> Tensor:
        """BF16, in the shape that was quantized."""
        return dequantize_mxfp8_weights(self.codes, self.block_scales).mT

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "MXFP8Tensor":
        codes, scales = (
            part.to(device=device, non_blocking=non_blocking) for part in (self.codes, self.block_scales)
        )
        transposed = (
            None if self.transposed is None else self.transposed.to(device, non_blocking=non_blocking)
        )
        return MXFP8Tensor(codes, scales, transposed)


# Saved files name the class by its module: keep that the public one, wherever this file moves.
MXFP8Tensor.__module__ = "prime_kernels.mxfp8_moe"
torch.serialization.add_safe_globals([MXFP8Tensor])


class Mxfp8(GradientFormat):
    name = "mxfp8"
    packed_class = MXFP8Tensor
    codes_dtype = torch.float8_e4m3fn
    block = 32
    scales_dtype = torch.float8_e8m0fnu

    def quantize_weight(self, weight: Tensor, up: Tensor | None = None) -> Operand:
        return Operand(self.name, *quantize_mxfp8_weights(weight, "rows", self._rebase(), True, up))

    def quantize_weight_both(self, weight: Tensor, up: Tensor | None) -> tuple[Operand, Operand]:
        codes, scales, *transposed = quantize_mxfp8_weights(weight, "both", self._rebase(), True, up)
        return Operand(self.name, codes, scales), self._columns(*transposed)

    def pack(self, rows: Operand, columns: Operand | None = None) -> MXFP8Tensor:
        codes, scales = rows.tensors()
        return MXFP8Tensor(codes, scales, None if columns is None else self.pack(columns))

    def unpack(self, packed: MXFP8Tensor) -> tuple[Operand, Operand | None]:
        rows, other = Operand(self.name, packed.codes, packed.block_scales), packed.transposed
        return rows, None if other is None else self._columns(other.codes, other.block_scales)

    def freeze(self, weight: Tensor, forward_only: bool) -> MXFP8Tensor:
        # Only a lossless rebase gives the same bytes on every back end.
        along = "rows" if forward_only else "both"
        codes, scales, *transposed = quantize_mxfp8_weights(weight, along, "lossless", True)
        return MXFP8Tensor(codes, scales, MXFP8Tensor(*transposed) if transposed else None)

    def multiply(self, rows: Operand, weight: Operand, offsets: Tensor) -> Tensor:
        return grouped_mxfp8_gemm(rows.data, weight.data.mT, rows.scales, weight.scales, offsets, self.exact)

    def quantize_rows(self, matrix: Tensor, offsets: Tensor | None = None) -> Operand:
        codes, scales = self._quantize(matrix, offsets, "rows")
        return Operand(self.name, codes, scales)

    def dequantize_rows(self, rows: Operand, offsets: Tensor | None) -> Tensor:
        """Only of one group: a grouped GEMM saves the form along columns, or the original."""
        return _dequantize_mxfp8_group(rows.data, rows.scales)

    def quantize_columns(self, matrix: Tensor, offsets: Tensor, tokens: Tensor | None = None) -> Operand:
        if tokens is None:
            return self._columns(*self._quantize(matrix, offsets, "columns"))
        return self._columns(*_quantize_gathered_columns(matrix, offsets, tokens, self.exact))

    def requantize_rows(self, rows: Operand, offsets: Tensor, tokens: Tensor | None = None) -> Operand:
        if not self.transposes(rows):
            return super().requantize_rows(rows, offsets, tokens)
        return self._columns(*_transpose_rows(rows.data, rows.scales, offsets, tokens))

    def transposes(self, rows: Operand) -> bool:
        return rows.format == self.name and not self.exact

    def quantize_both(self, matrix: Tensor, offsets: Tensor | None) -> tuple[Operand, Operand]:
        codes, scales, *transposed = self._quantize(matrix, offsets, "both")
        return Operand(self.name, codes, scales), self._columns(*transposed)

    def requantize_weight(self, weight: Operand) -> Operand:
        if weight.scales is not None:
            return self._columns(*_requantize_weights(*weight.tagged(), self.exact))
        return self._columns(*quantize_mxfp8_weights(weight.data, "columns", self._rebase(), True, weight.up))

    def plain_weight_gradient(self, gradient: Operand, x: Operand, offsets: Tensor) -> Tensor:
        return grouped_mxfp8_weight_gradient(
            gradient.data, x.data, gradient.scales, x.scales, offsets, self.exact
        )

    @classmethod
    def columns_shapes(cls, rows: int, width: int, groups: int) -> Shapes:
        return cls.rows_shapes(width, _scale_layout.grouped_rows(rows, groups), None)

    def _quantize(self, matrix: Tensor, offsets: Tensor | None, along: str) -> list[Tensor]:
        offsets = one_group(matrix) if offsets is None else offsets
        return quantize_mxfp8_activations(matrix, offsets, along, self._rebase(), True)

    def _columns(self, codes: Tensor, scales: Tensor) -> Operand:
        return Operand(self.name, codes, scales, along_columns=True)

    def _rebase(self) -> str:
        return "never" if self.exact else "gemm"


def _quantized(values: Tensor, along: str, along_rows: Shapes, along_columns: Shapes) -> list[Tensor]:
    forms = {"rows": [along_rows], "columns": [along_columns], "both": [along_rows, along_columns]}
    check_choice("along", along, forms)
    return [part for form in forms[along] for part in Mxfp8.empty(values, form)]


@native_op(takes_bf16=True)
def quantize_mxfp8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    check_rank("x", x, ("M", "K"))
    codes, scales = Mxfp8.empty(x, (x.shape, (x.shape[0], x.shape[1] // Mxfp8.block)))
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
    along_rows = Mxfp8.rows_shapes(rows, width, offsets.numel())
    return _quantized(matrix, along, along_rows, Mxfp8.columns_shapes(rows, width, offsets.numel()))


@native_op(takes_bf16=True)
def quantize_mxfp8_weights(
    weight_rows: Tensor,
    along: str = "rows",
    rebase: str = "never",
    inf_is_nan: bool = False,
    up_rows: Tensor | None = None,
) -> list[Tensor]:
    experts, rows, width = whole_shape(weight_rows, up_rows)
    return _quantized(
        weight_rows,
        along,
        Mxfp8.weight_shapes(experts, rows, width),
        Mxfp8.weight_shapes(experts, width, rows),
    )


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
    return Mxfp8.empty(matrix, Mxfp8.columns_shapes(tokens.numel(), matrix.shape[1], offsets.numel()))


@native_op()
def _transpose_rows(codes: Tensor, scales: Tensor, offsets: Tensor, tokens: Tensor | None) -> list[Tensor]:
    rows = (codes if tokens is None else tokens).shape[0]
    return Mxfp8.empty(codes, Mxfp8.columns_shapes(rows, codes.shape[1], offsets.numel()))


@native_op()
def _requantize_weights(format: str, weight: list[Tensor], exact: bool) -> list[Tensor]:
    experts, rows, _ = weight[0].shape
    return Mxfp8.empty(weight[0], Mxfp8.weight_shapes(experts, row_values(format, weight[0]), rows))


@opaque_op(fake=lambda codes, _: codes.new_empty(codes.shape, dtype=torch.bfloat16))
def _dequantize_mxfp8_group(codes: Tensor, scales: Tensor) -> Tensor:
    """An op, since the compiler has no code for E8M0."""
    rows, width = codes.shape
    row_major = _scale_layout.unswizzle(scales, *scales.shape)[0, :rows, : width // Mxfp8.block]
    return dequantize_mxfp8_rows(codes, row_major, torch.bfloat16)

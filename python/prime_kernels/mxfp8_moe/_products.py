"""The three MXFP8 GEMMs, each with the quantization that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from . import _ops

# Codes, then block scales.
Packed = Sequence[Tensor]


def gemm_rebase(exact: bool) -> str:
    return "never" if exact else "gemm"


@dataclass(frozen=True)
class Products:
    offsets: Tensor
    exact: bool = False

    def quantize_activations(self, matrix: Tensor, *, rows: bool, columns: bool) -> tuple[Packed, Packed]:
        """The form along rows and the form along columns, from one read. One that is not wanted is empty."""
        along = "both" if rows and columns else "rows" if rows else "columns"
        parts = _ops.quantize_mxfp8_activations(matrix, self.offsets, along, gemm_rebase(self.exact), True)
        return parts[: 2 * rows], parts[2 * rows :]

    def quantize_weights(self, weight_rows: Tensor, along: str) -> Packed:
        return _ops.quantize_mxfp8_weights(weight_rows, along, gemm_rebase(self.exact), True)

    def multiply(self, matrix: Packed, weight: Packed) -> Tensor:
        return _ops.grouped_mxfp8_gemm(
            matrix[0], weight[0].mT, matrix[1], weight[1], self.offsets, self.exact
        )

    def gradients(
        self, gradient: Tensor, matrix: Packed, weight: Packed
    ) -> tuple[Tensor | None, Tensor | None]:
        """Of the matrix and of the weight. Each needs the other's form along columns, or is None."""
        if not matrix and not weight:
            return None, None
        rows, columns = self.quantize_activations(gradient, rows=len(weight) > 0, columns=len(matrix) > 0)
        of_matrix = self.multiply(rows, weight) if weight else None
        return of_matrix, self.weight_gradient(columns, matrix).mT if matrix else None

    def weight_gradient(self, gradient: Packed, matrix: Packed) -> Tensor:
        """`[E, N, K]`, from two forms along columns."""
        return _ops.grouped_mxfp8_weight_gradient(
            gradient[0], matrix[0], gradient[1], matrix[1], self.offsets, self.exact
        )

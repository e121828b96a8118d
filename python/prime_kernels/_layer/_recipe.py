"""What each recipe does to the operands of the layer's GEMMs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._checks import check_choice, check_flag
from ..mxfp8_moe import _ops as mxfp8_ops
from ..mxfp8_moe._products import Products, gemm_rebase
from ..nvfp4_moe import _ops as nvfp4_ops
from ..nvfp4_moe._gemm import BACKWARDS
from ..nvfp4_moe._quantize import check_recipe

RECIPES = ("bf16", "mxfp8", "nvfp4", "nvfp4_a16")

# BF16 values alone; MXFP8 codes and block scales; or NVFP4 codes, block scales and global scales.
Parts = Sequence[Tensor]


@dataclass(frozen=True)
class Recipe:
    name: str
    four_over_six: bool = False
    arithmetic: str = "flashinfer"
    backward: str = "dequant_bf16"
    exact: bool = False

    @property
    def is_nvfp4(self) -> bool:
        return self.name.startswith("nvfp4")

    @property
    def quantizes_rows(self) -> bool:
        return self.name in ("mxfp8", "nvfp4")

    @property
    def saves_packed(self) -> bool:
        """Whether the gradients multiply by the forward's quantized operands, and not by the originals."""
        return self.is_nvfp4 and self.backward.startswith("dequant")

    @property
    def has_mxfp8_gradients(self) -> bool:
        return self.backward.endswith("mxfp8") if self.is_nvfp4 else self.name == "mxfp8"

    def quantize_rows(self, matrix: Tensor, offsets: Tensor | None = None) -> Parts:
        """With no `offsets`, the rows are one group."""
        if not self.quantizes_rows:
            return (matrix,)
        offsets = one_group(matrix) if offsets is None else offsets
        if self.is_nvfp4:
            return nvfp4_ops.quantize_nvfp4_activations(
                matrix, offsets, self.four_over_six, self.arithmetic, True
            )
        return Products(offsets, self.exact).quantize_activations(matrix, rows=True, columns=False)[0]

    def quantize_weights(self, weight_rows: Tensor) -> Parts:
        if self.is_nvfp4:
            return nvfp4_ops.quantize_nvfp4_weights(weight_rows, self.four_over_six, self.arithmetic)
        if self.name == "mxfp8":
            return mxfp8_ops.quantize_mxfp8_weights(weight_rows, "rows", gemm_rebase(self.exact), True)
        return (weight_rows,)


def checked_recipe(name: str, four_over_six: bool, arithmetic: str, backward: str, exact: bool) -> Recipe:
    check_choice("recipe", name, RECIPES)
    check_choice("backward", backward, BACKWARDS)
    check_recipe(four_over_six, arithmetic)
    check_flag("exact", exact)
    return Recipe(name, four_over_six, arithmetic, backward, exact)


def one_group(matrix: Tensor) -> Tensor:
    return torch.full((1,), matrix.shape[0], dtype=torch.int32, device=matrix.device)


def transposed(weight: Parts) -> list[Tensor]:
    """From `[E, N, K]` to the `[E, K, N]` that a GEMM takes."""
    return [weight[0].mT, *weight[1:]]


def dequantize_weights(weight: Parts) -> Tensor:
    if len(weight) == 1:
        return weight[0]
    return (mxfp8_ops.dequantize_mxfp8_weights if len(weight) == 2 else nvfp4_ops.dequantize_nvfp4_weights)(
        *weight
    )


def dequantize_rows(matrix: Parts, offsets: Tensor | None = None) -> Tensor:
    """Of BF16 or NVFP4."""
    if len(matrix) == 1:
        return matrix[0]
    return nvfp4_ops.dequantize_nvfp4_activations(
        *matrix, one_group(matrix[0]) if offsets is None else offsets
    )

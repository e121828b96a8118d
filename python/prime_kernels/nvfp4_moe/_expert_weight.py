"""A weight's forms for both passes, as tensors that FSDP can gather in place of the BF16 weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._checks import check_like, checked_weight
from .._formats import Bf16, Mxfp8, Nvfp4, Operand
from .._formats.nvfp4 import NVFP4Tensor
from .._formats.options import FourOverSix
from .._gemm import Weight
from .._recipe import checked_recipe

# By the number of tensors: NVFP4's three, then the original or MXFP8's two.
_BACKWARDS = {3: ("dequant_bf16",), 4: ("bf16",), 5: ("dequant_mxfp8", "mxfp8")}


class QuantizedExpertWeight:
    """All that `grouped_gemm` reads of a weight, under one `backward`. It goes in as `weight_quantized`."""

    def __init__(self, tensors: Sequence[Tensor], backwards: tuple[str, ...]) -> None:
        self._tensors, self._backwards = tuple(tensors), backwards

    def tensors(self) -> tuple[Tensor, ...]:
        """Each has the experts on its first axis, so shards of them can be concatenated."""
        return self._tensors

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> "QuantizedExpertWeight":
        if len(tensors) not in _BACKWARDS:
            raise ValueError(f"tensors must be the 3 to 5 that tensors() gave, but got {len(tensors)}")
        weight = cls(tensors, _BACKWARDS[len(tensors)])
        rows, other = Operand(Nvfp4.name, tensors[0], tensors[1], tensors[2]), tensors[3:]
        experts, n, k = Nvfp4().check_weight("tensors", rows, None)
        if len(other) == 1:
            check_like("tensors[3]", other[0], torch.bfloat16, (experts, n, k), rows.data)
        elif other:
            codes, scales = Mxfp8.weight_shapes(experts, k, n)
            check_like("tensors[3]", other[0], Mxfp8.codes_dtype, codes, rows.data)
            check_like("tensors[4]", other[1], Mxfp8.scales_dtype, scales, rows.data)
        return weight

    def forms(self, backward: str) -> tuple[NVFP4Tensor, Operand | None]:
        """The forward's operand, and the input gradient's if that is another."""
        if backward not in self._backwards:
            raise ValueError(
                f"backward must be {' or '.join(map(repr, self._backwards))}, which weight_quantized was "
                f"made for, but got {backward!r}"
            )
        rows, other = NVFP4Tensor(*self._tensors[:3]), self._tensors[3:]
        if len(other) == 2:
            return rows, Operand(Mxfp8.name, *other, along_columns=True)
        return rows, Operand(Bf16.name, other[0]) if other else None


def quantize_expert_weight(
    rows: Tensor,
    *,
    four_over_six: bool | FourOverSix = False,
    backward: str = "dequant_bf16",
    arithmetic: str = "flashinfer",
    scale_search: bool = False,
) -> QuantizedExpertWeight:
    """Quantizes `rows [E, N, K]` for a `grouped_gemm` with the same options, by `rows.mT`."""
    rows = checked_weight("rows", rows, ("E", "N", "K")).detach()
    recipe = checked_recipe("nvfp4", four_over_six, arithmetic, backward, scale_search=scale_search)
    weight = Weight(rows.shape, rows).with_forms(recipe)
    along_k, along_n = weight.along_k(recipe), weight.columns
    # A copy, or the two forms would part as the weight is trained.
    original = [rows.clone(memory_format=torch.contiguous_format)] if backward == "bf16" else []
    return QuantizedExpertWeight(
        [*along_k.tensors(), *(original if along_n is None else along_n.tensors())], (backward,)
    )

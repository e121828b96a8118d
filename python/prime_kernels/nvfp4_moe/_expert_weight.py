"""A weight quantized for both passes, as plain tensors that FSDP can gather in place of the BF16 weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import check_like, checked_weight
from ..formats import MXFP8, NVFP4, QuantizedTensor
from ..layers.gemm import Operand
from ..layers.projection import Parameters, Projection
from ..recipe import FourOverSix, as_recipe

# The backward modes that a weight can serve, by its number of tensors. The first three tensors are the NVFP4
# parts. They are followed by nothing, by the BF16 original, or by the two parts of the MXFP8 form along N.
_BACKWARDS = {3: ("dequant_bf16",), 4: ("bf16",), 5: ("dequant_mxfp8", "mxfp8")}


class QuantizedExpertWeight:
    """Everything that `grouped_gemm` reads of a weight, in both passes, under one `backward` mode.

    Make one with `quantize_expert_weight` or `from_tensors`, and pass it to `grouped_gemm` as
    `weight_quantized`. That call then never reads the values of its `weight`, so FSDP can gather the
    quantized tensors instead. `weight` may be a placeholder with the right shape, dtype and device, such as
    one value that is expanded. This class and `quantize_expert_weight` can also be imported from the module
    `prime_kernels.nvfp4_moe.grouped_gemm`.

    Args:
        tensors: the tensors that `tensors()` returns.
        backwards: the `backward` modes that the tensors serve. Any other mode makes `grouped_gemm` raise
            `ValueError`.

    Example:
        >>> weight = nvfp4_moe.quantize_expert_weight(torch.randn(2, 8, 64).bfloat16())
        >>> len(nvfp4_moe.QuantizedExpertWeight.from_tensors(weight.tensors()).tensors())
        3
    """

    def __init__(self, tensors: Sequence[Tensor], backwards: tuple[str, ...]) -> None:
        self._tensors, self._backwards = tuple(tensors), backwards

    def tensors(self) -> tuple[Tensor, ...]:
        """Returns the 3 to 5 tensors of the weight.

        Each has the experts on its first axis, so the tensors of several shards can be concatenated.
        """
        return self._tensors

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> "QuantizedExpertWeight":
        """Rebuilds a weight from the result of `tensors()`.

        The number of tensors gives the `backward` mode: three for "dequant_bf16", and four for "bf16". Five
        tensors do not show whether they were made for "mxfp8" or "dequant_mxfp8", so they serve either mode.

        Raises:
            ValueError, TypeError: the number of tensors is wrong, or the tensors do not fit together.
        """
        if len(tensors) not in _BACKWARDS:
            raise ValueError(f"tensors must be the 3 to 5 that tensors() gave, but got {len(tensors)}")
        experts, n, k = NVFP4.check_weight("tensors", QuantizedTensor(NVFP4, *tensors[:3]))
        if len(tensors) == 4:
            check_like("tensors[3]", tensors[3], torch.bfloat16, (experts, n, k), tensors[0])
        elif len(tensors) == 5:
            codes, scales = MXFP8.weight_shapes(experts, k, n)
            check_like("tensors[3]", tensors[3], MXFP8.codes_dtype, codes, tensors[0])
            check_like("tensors[4]", tensors[4], MXFP8.scale_dtype, scales, tensors[0])
        return cls(tensors, _BACKWARDS[len(tensors)])

    def forms(self, backward: str) -> tuple[QuantizedTensor, Operand]:
        """Returns the forward's NVFP4 operand, and whatever else the input gradient reads under `backward`.

        Raises:
            ValueError: the weight was quantized for another `backward`.
        """
        if backward not in self._backwards:
            raise ValueError(
                f"backward must be {' or '.join(map(repr, self._backwards))}, which weight_quantized was "
                f"made for, but got {backward!r}"
            )
        rows, others = QuantizedTensor(NVFP4, *self._tensors[:3]), self._tensors[3:]
        if len(others) == 2:
            return rows, Operand(columns=QuantizedTensor(MXFP8, *others))
        return rows, Operand(others[0] if others else None)


def quantize_expert_weight(
    rows: Tensor, *, four_over_six: bool | FourOverSix = False, backward: str = "dequant_bf16", **options: Any
) -> QuantizedExpertWeight:
    """Quantizes a weight for both passes of `grouped_gemm(matrix, rows.mT, ...)`.

    Args:
        rows: the weight, `[E, N, K]` in BF16. `K` is a multiple of 32, and `N` a multiple of 8.
        four_over_six, backward, options: options of `Recipe`. Give `grouped_gemm` the same ones.

    Returns:
        The value to pass to `grouped_gemm` as `weight_quantized`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype or value.

    Example:
        >>> rows = torch.randn(2, 8, 64).bfloat16()
        >>> len(nvfp4_moe.quantize_expert_weight(rows, backward="mxfp8").tensors())
        5
    """
    rows = checked_weight("rows", rows, ("E", "N", "K")).detach()
    recipe = as_recipe("nvfp4", options | {"four_over_six": four_over_six, "backward": backward})
    tensors = [part for form in Projection(Parameters(rows)).all_forms(recipe) for part in form.parts]
    # Without a copy, an optimizer step would change the BF16 tensor but not the NVFP4 parts beside it.
    original = [rows.clone(memory_format=torch.contiguous_format)] if backward == "bf16" else []
    return QuantizedExpertWeight(tensors + original, (backward,))

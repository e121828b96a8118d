"""The MXFP4 format and its ops: E2M1 codes, with an E8M0 scale for each block of 32 values.

Only weights have this format. docs/numerics.md defines the quantizer.
"""

import torch
from torch import Tensor

from .._runtime.checks import check_rank
from .._runtime.library import native_op
from ..recipe import Recipe
from .base import Format, QuantizedTensor
from .bf16 import bf16
from .mxfp8 import MXFP8
from .nvfp4 import NVFP4


class Mxfp4(Format):
    name = "mxfp4"
    element, packing, codes_dtype = NVFP4.element, NVFP4.packing, NVFP4.codes_dtype
    block, scale_dtype, scale_layout = MXFP8.block, MXFP8.scale_dtype, MXFP8.scale_layout

    def quantize_weight(self, weight: QuantizedTensor, recipe: Recipe, both: bool = False) -> QuantizedTensor:
        return QuantizedTensor(self, *_quantize_mxfp4_weights(weight.codes, weight.up))

    def freeze(
        self, weight: Tensor, recipe: Recipe, forward_only: bool, amax: Tensor | None = None
    ) -> QuantizedTensor:
        return self.quantize_weight(bf16(weight), recipe)

    def dequantize_weight(self, weight: QuantizedTensor) -> Tensor:
        return _dequantize_mxfp4_weights(*weight.parts)


MXFP4 = Mxfp4()
"""The `Format` of MXFP4 weights: E2M1 codes, with an E8M0 scale for each block of 32 values."""


@native_op()
def _quantize_mxfp4_weights(weight_rows: Tensor, up_rows: Tensor | None = None) -> list[Tensor]:
    check_rank("weight_rows", weight_rows, ("E", "N", "K"))
    return MXFP4.empty(weight_rows, MXFP4.weight_shapes(*bf16(weight_rows, up_rows).shape))


@native_op()
def _dequantize_mxfp4_weights(data: Tensor, block_scales: Tensor) -> Tensor:
    return data.new_empty(QuantizedTensor(MXFP4, data).shape, dtype=torch.bfloat16)

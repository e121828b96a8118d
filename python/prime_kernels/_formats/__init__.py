"""The formats of a GEMM's operands, with a file for each. docs/architecture.md says how to add one."""

from .base import (
    FORMATS,
    ActivationFormat,
    Format,
    GradientFormat,
    LowRank,
    Operand,
    as_integers,
    dequantize_rows,
    dequantize_weight,
    one_group,
    product,
    weight_columns,
)
from .bf16 import Bf16
from .mxfp8 import Mxfp8
from .nvfp4 import Nvfp4

__all__ = [
    "FORMATS",
    "ActivationFormat",
    "Bf16",
    "Format",
    "GradientFormat",
    "LowRank",
    "Mxfp8",
    "Nvfp4",
    "Operand",
    "as_integers",
    "dequantize_rows",
    "dequantize_weight",
    "one_group",
    "product",
    "weight_columns",
]

FORMATS.update({format.name: format for format in (Bf16(), Mxfp8(), Nvfp4())})

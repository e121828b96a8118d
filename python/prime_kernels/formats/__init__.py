"""The number formats of a GEMM's operands, and the tensor types that carry quantized values.

A quantized tensor consists of *parts*: its codes, its block scales and, in NVFP4, its global scales. A *form*
of a matrix is the matrix quantized along one of its two axes. The forward GEMM reads a weight's form along K,
and the input gradient reads its form along N. *Frozen* weights are kept only quantized, and are not trained.
docs/numerics.md defines each format.
"""

from .base import FORMATS, ActivationFormat, Format, GradientFormat, QuantizedTensor
from .bf16 import BF16
from .fp8_block import FP8_BLOCK
from .mxfp4 import MXFP4
from .mxfp8 import MXFP8
from .nvfp4 import NVFP4
from .parameter import FrozenWeight
from .shuffled import SHUFFLED_NVFP4, forward_only_format

__all__ = [
    "BF16",
    "FORMATS",
    "FP8_BLOCK",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "SHUFFLED_NVFP4",
    "Format",
    "FrozenWeight",
    "QuantizedTensor",
    "forward_only_format",
]

# By name, the formats that activations can have, and the formats that the gradient GEMMs can run in.
ACTIVATION_FORMATS = {
    name: format for name, format in FORMATS.items() if isinstance(format, ActivationFormat)
}
GRADIENT_FORMATS = {name: format for name, format in FORMATS.items() if isinstance(format, GradientFormat)}

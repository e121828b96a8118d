"""The formats of a GEMM's operands, with a file for each, and the tensor type that carries them."""

from .base import FORMATS, ActivationFormat, Format, GradientFormat, QuantizedTensor
from .bf16 import BF16
from .fp8_block import FP8_BLOCK
from .mxfp8 import MXFP8
from .nvfp4 import NVFP4
from .parameter import FrozenWeight
from .shuffled import SHUFFLED_NVFP4, forward_only_format

__all__ = [
    "BF16",
    "FORMATS",
    "FP8_BLOCK",
    "MXFP8",
    "NVFP4",
    "SHUFFLED_NVFP4",
    "Format",
    "FrozenWeight",
    "QuantizedTensor",
    "forward_only_format",
]

ACTIVATION_FORMATS = {
    name: format for name, format in FORMATS.items() if isinstance(format, ActivationFormat)
}
GRADIENT_FORMATS = {name: format for name, format in FORMATS.items() if isinstance(format, GradientFormat)}

"""The fused expert layer, which `prime_kernels.moe` and `flash_moe` both run."""

from ._experts import quantize_experts
from ._moe import moe
from ._quantized import QuantizedExperts

__all__ = ["QuantizedExperts", "moe", "quantize_experts"]

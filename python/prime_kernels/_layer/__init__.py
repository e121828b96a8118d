"""The fused expert layer, which `prime_kernels.moe` and `flash_moe` both run."""

from ._experts import QuantizedExperts, quantize_experts
from ._moe import moe

__all__ = ["QuantizedExperts", "moe", "quantize_experts"]

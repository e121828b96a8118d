"""A quantized linear layer, and the fused RMSNorm that quantizes its input. See docs/dense.md."""

from ..layers.dense import linear, quantize_weight
from ..layers.norm import rmsnorm_quantize
from ..layers.rows import QuantizedRows

__all__ = ["QuantizedRows", "linear", "quantize_weight", "rmsnorm_quantize"]

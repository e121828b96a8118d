"""FP8 with no block scales, on any GPU and on the CPU."""

from ._functions import cast, matmul
from ._scaled_mm import enable_scaled_mm

__all__ = ["cast", "enable_scaled_mm", "matmul"]

"""Casts and GEMMs in plain FP8 (E4M3 and E5M2, with no block scales), on any GPU and on the CPU.

docs/fp8.md has an example, and says which arguments are fastest.
"""

from ._functions import cast, matmul
from ._scaled_mm import enable_scaled_mm

__all__ = ["cast", "enable_scaled_mm", "matmul"]

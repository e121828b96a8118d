"""FP8 with no block scales, on any GPU and on the CPU."""

from ._functions import cast, matmul

__all__ = ["cast", "matmul"]

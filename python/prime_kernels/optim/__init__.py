"""A fused AdamW, which can also write an FP8 or MXFP8 copy of each weight as it updates the weight.

docs/optimizer.md explains its rounding, its checkpoints and the copies.
"""

from ._adamw import AdamW
from ._copies import FP8Copy

__all__ = ["AdamW", "FP8Copy"]

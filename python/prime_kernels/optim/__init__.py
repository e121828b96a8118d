"""AdamW in one pass, which can also write each weight's FP8 or MXFP8 copy."""

from ._adamw import AdamW
from ._copies import FP8Copy

__all__ = ["AdamW", "FP8Copy"]

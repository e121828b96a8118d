"""Reads and writes quantized experts in safetensors checkpoints, without building a model.

It knows the tensor names of ModelOpt, compressed-tensors and `quant_method: fp8`, among others.
"""

from ._config import can_read, format_of
from ._export import Export
from ._four_bits import as_format
from ._fp8 import row_scales
from ._load import load_experts
from ._matrices import Stack, mxfp4_stack
from ._model import StoredModel
from ._mxfp4 import as_nvfp4
from ._names import CONVENTIONS, Convention
from ._save import save_experts

__all__ = [
    "CONVENTIONS",
    "Convention",
    "Export",
    "Stack",
    "StoredModel",
    "as_format",
    "as_nvfp4",
    "can_read",
    "format_of",
    "load_experts",
    "mxfp4_stack",
    "row_scales",
    "save_experts",
]

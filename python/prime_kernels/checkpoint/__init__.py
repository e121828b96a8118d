"""4-bit weights in other libraries' checkpoints."""

from ._files import Checkpoint
from ._load import load_experts, read_experts
from ._matrices import Stack
from ._model import Dequantized, contents_of
from ._mxfp4 import as_nvfp4
from ._names import CONVENTIONS, Convention, format_of
from ._save import compressed_tensors, save_experts

__all__ = [
    "CONVENTIONS",
    "Checkpoint",
    "Convention",
    "Dequantized",
    "Stack",
    "as_nvfp4",
    "compressed_tensors",
    "contents_of",
    "format_of",
    "load_experts",
    "read_experts",
    "save_experts",
]

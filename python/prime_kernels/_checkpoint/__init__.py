"""NVFP4 experts in other libraries' checkpoints."""

from ._load import load_experts
from ._save import save_experts

__all__ = ["load_experts", "save_experts"]

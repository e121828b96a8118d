"""NVFP4 experts in other libraries' checkpoints."""

from ._experts import load_experts, save_experts

__all__ = ["load_experts", "save_experts"]

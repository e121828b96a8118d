"""Puts the MoE layers of a Prime-RL model on the fused layer. Nothing of Prime-RL's is imported."""

from ._apply import apply

__all__ = ["apply"]

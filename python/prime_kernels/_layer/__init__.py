"""The fused expert layer, which `moe`, `grouped_experts` and `flash_moe` run: route, experts, combine."""

from ._autograd import run
from ._inference import infer
from ._moe import check_projections, grouped_experts, moe

__all__ = ["check_projections", "grouped_experts", "infer", "moe", "run"]

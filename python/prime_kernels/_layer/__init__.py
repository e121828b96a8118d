"""The fused expert layer, which `prime_kernels.moe` and `flash_moe` both run: route, experts, combine."""

from ._autograd import infer, run
from ._moe import check_projections, moe

__all__ = ["check_projections", "infer", "moe", "run"]

"""MXFP4's scales as NVFP4's. The codes are the same, and no value changes."""

import torch
from torch import Tensor

from ..formats import NVFP4

SCALES = torch.uint8, torch.float8_e8m0fnu
BLOCK_BYTES = 16
_BIAS, _NAN = 127, 255
# The powers of two that E4M3 holds.
_LEAST, _MOST = -9, 8


def as_nvfp4(name: str, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """From codes `[..., N, K/2]` and E8M0 bytes `[..., N, K/32]`: E4M3 bytes, and factors `[..., N]`.

    An expert's rows share a factor where they can, since other formats have no room for more.
    """
    if (scales == _NAN).any():
        raise ValueError(f"{name} must give finite weights, but holds NaN")
    # A block of zeros, of either sign, may have any scale.
    is_live = (codes & 0x77).unflatten(-1, (-1, BLOCK_BYTES)).view(torch.int64).any(-1)
    exponents = scales.to(torch.int16)
    most, least = exponents.where(is_live, 0).amax(-1), exponents.where(is_live, _NAN).amin(-1)
    if len(wide := (most - least > _MOST - _LEAST).nonzero()):
        row = tuple(wide[0].tolist())
        raise ValueError(
            f"{name} must have scales within {_MOST - _LEAST + 1} powers of two in each row, as NVFP4 can "
            f"hold, but row {list(row)} has from 2^{least[row] - _BIAS} to 2^{most[row] - _BIAS}"
        )
    shared = most.amax(-1, keepdim=True)
    tops = shared.where(shared - least.amin(-1, keepdim=True) <= _MOST - _LEAST, most)
    powers = torch.arange(_LEAST, _MOST + 1).exp2().to(NVFP4.scale_dtype).view(torch.uint8).to(codes.device)
    places = (exponents - tops[..., None] + _MOST - _LEAST).where(is_live, 0)
    factors = (tops.double() - _BIAS - _MOST).exp2().float()
    return powers[places.int()].repeat_interleave(2, -1), factors

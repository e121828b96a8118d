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
    """Gives MXFP4 weights the scales of NVFP4. The codes stay as they are, and no value changes.

    Args:
        name: what an error calls the scales.
        codes, scales: uint8 `[..., N, K/2]`, and E8M0 bytes `[..., N, K/32]`.

    Returns:
        E4M3 bytes `[..., N, K/16]` and FP32 factors `[..., N]`, as a `Stack` takes them. An expert's rows
        share a factor where they can, since other libraries have no room for more.

    Raises:
        ValueError: a scale is NaN, or a row's scales span more powers of two than E4M3 holds.

    Example:
        >>> codes, scales = torch.ones(8, 16, dtype=torch.uint8), torch.full((8, 1), 127, dtype=torch.uint8)
        >>> [list(part.shape) for part in checkpoint.as_nvfp4("scales", codes, scales)]
        [[8, 2], [8]]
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

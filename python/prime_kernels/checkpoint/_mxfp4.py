"""Prepares a checkpoint's MXFP4 scales for the kernels, either as MXFP4's or as NVFP4's.

The two formats have the same codes, so only the scales change, and every weight keeps its value.
"""

import torch
from torch import Tensor

from ..formats import NVFP4

SCALES = torch.uint8, torch.float8_e8m0fnu
BLOCK_BYTES = 16
_BIAS, NAN = 127, 255
# The least and greatest exponents of the powers of two that E4M3 can hold.
_LEAST, _MOST = -9, 8
# The kernels on the BF16 tensor cores multiply a scale by 2^7, so a greater exponent would overflow.
_GREATEST_EXPONENT = 120


def live_blocks(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Returns whether each block has a code other than +0 and -0. Raises `ValueError` if a scale is NaN."""
    if (scales == NAN).any():
        raise ValueError(f"{name} must give finite weights, but holds NaN")
    # The mask 0x77 clears the sign bits of both codes in a byte.
    return (codes & 0x77).unflatten(-1, (-1, BLOCK_BYTES)).view(torch.int64).any(-1)


def check_scale_range(name: str, scales: Tensor) -> None:
    """Refuses MXFP4 scales that a GPU's kernels would turn into NaN or infinity."""
    if (scales > _BIAS + _GREATEST_EXPONENT).any():
        raise ValueError(
            f"{name} must have no scale above 2^{_GREATEST_EXPONENT}, but has one of "
            f"2^{int(scales.max()) - _BIAS}: the weights are damaged, or their training has diverged"
        )


def as_nvfp4(name: str, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Converts the scales of MXFP4 weights to the scales of NVFP4.

    The codes need no conversion, and the weights keep their values exactly.

    Args:
        name: the name of the scales, for error messages.
        codes: uint8 `[..., N, K/2]`, with two E2M1 values in each byte.
        scales: E8M0 bytes as uint8, `[..., N, K/32]`.

    Returns:
        The `block_scales` and `factors` of a `Stack`: E4M3 bytes `[..., N, K/16]`, and FP32 `[..., N]`. All
        rows of an expert get the same factor where possible, since other libraries store only one global
        scale for a matrix.

    Raises:
        ValueError: a scale is NaN, or the scales of a row's nonzero blocks span more than the 18 powers of
            two that E4M3 holds.

    Example:
        >>> codes, scales = torch.ones(8, 16, dtype=torch.uint8), torch.full((8, 1), 127, dtype=torch.uint8)
        >>> [list(part.shape) for part in checkpoint.as_nvfp4("scales", codes, scales)]
        [[8, 2], [8]]
    """
    # A block of zeros may have any scale, so only the other blocks constrain the range.
    is_live = live_blocks(name, codes, scales)
    exponents = scales.to(torch.int16)
    most, least = exponents.where(is_live, 0).amax(-1), exponents.where(is_live, NAN).amin(-1)
    if len(wide := (most - least > _MOST - _LEAST).nonzero()):
        row = tuple(wide[0].tolist())
        raise ValueError(
            f"{name} must have scales within {_MOST - _LEAST + 1} powers of two in each row, as NVFP4 can "
            f"hold, but row {list(row)} has from 2^{least[row] - _BIAS} to 2^{most[row] - _BIAS}: use "
            "the recipe 'mxfp4_a16' or 'mxfp4_a8', which have no such limit"
        )
    # `tops` is the exponent that each row maps to E4M3's greatest power of two. It is the expert's greatest
    # exponent if the whole expert then fits E4M3's range, and otherwise the row's.
    shared = most.amax(-1, keepdim=True)
    tops = shared.where(shared - least.amin(-1, keepdim=True) <= _MOST - _LEAST, most)
    powers = torch.arange(_LEAST, _MOST + 1).exp2().to(NVFP4.scale_dtype).view(torch.uint8).to(codes.device)
    places = (exponents - tops[..., None] + _MOST - _LEAST).where(is_live, 0)
    factors = (tops.double() - _BIAS - _MOST).exp2().float()
    return powers[places.int()].repeat_interleave(2, -1), factors

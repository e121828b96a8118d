"""Converts weights in memory between MXFP4 and NVFP4, where that changes no value."""

from typing import Any

import torch

from ..formats import MXFP4, NVFP4, Format, QuantizedTensor
from ..recipe import Recipe
from ._matrices import mxfp4_stack, split_stacks


def as_format(name: str, weight: QuantizedTensor, format: Format) -> Any:
    """Returns weights in `format`, with exactly the same values and on the same device.

    MXFP4 converts to NVFP4 as in `as_nvfp4`. NVFP4 converts to MXFP4 only if MXFP4 can hold all of its
    values, as it can if the weights came from MXFP4. Weights that are in `format` are returned as they are.

    Args:
        name: the name of the weights, for error messages.
        weight: packed weights `[E, N, K]`, such as the `.packed` of a result of `load_experts`.
        format: the format to return.

    Raises:
        ValueError: the conversion would change a value, or is between any other two formats.

    Example:
        >>> weight = quantize_experts(torch.randn(2, 8, 32).bfloat16(), "mxfp4_a16").packed
        >>> torch.equal(checkpoint.as_format("down", weight, formats.NVFP4).dequantize(), weight.dequantize())
        True
    """
    given = weight.format.standard
    if given is format:
        return weight
    if (given, format) == (MXFP4, NVFP4):
        ((codes, scales, _),) = split_stacks(weight, 1)
        return mxfp4_stack(name, codes, scales, NVFP4).packed().to(weight.codes.device)
    if (given, format) == (NVFP4, MXFP4):
        values = weight.dequantize().mT.contiguous()
        result = MXFP4.freeze(values, Recipe(), False)
        if torch.equal(result.dequantize().mT, values):
            return result
    raise ValueError(
        f"{name} must be in {format.name}, or convert to it exactly, but is in {given.name}: use a recipe "
        f"for {given.name}"
    )

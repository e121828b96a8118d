"""The experts' weights, as the layer takes them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import mxfp8_moe, nvfp4_moe
from .._checks import check_beside, check_choice, check_flag, check_tensor, wrong_shape
from .._grouped import check_weight_shape
from .._library import autocast_input
from ..mxfp8_moe._tensor import MXFP8Tensor
from ..mxfp8_moe._tensor import check_quantized_weight as check_mxfp8
from ..nvfp4_moe._quantize import check_recipe
from ..nvfp4_moe._tensor import NVFP4Tensor
from ..nvfp4_moe._tensor import check_quantized_weight as check_nvfp4
from ._quantized import QuantizedExperts
from ._recipe import RECIPES, Parts, Recipe

_AXES = ("E", "N", "K")


def quantize_experts(
    weight: Tensor,
    recipe: str,
    *,
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    forward_only: bool = False,
) -> QuantizedExperts:
    """Quantizes `weight [E, N, K]`, to stand in for `gate_up` or `down` in `moe` under the same recipe.

    `forward_only` halves MXFP8's memory, as in `mxfp8_moe.quantize_weights`.
    """
    weight = checked_original("weight", weight).detach().mT
    check_choice("recipe", recipe, RECIPES)
    check_recipe(four_over_six, arithmetic)
    check_flag("forward_only", forward_only)
    if recipe == "bf16":
        return QuantizedExperts(weight)
    if recipe == "mxfp8":
        return QuantizedExperts(mxfp8_moe.quantize_weights(weight, forward_only=forward_only))
    return QuantizedExperts(
        nvfp4_moe.quantize_weights(weight, four_over_six=four_over_six, arithmetic=arithmetic)
    )


class Projection(NamedTuple):
    """One checked weight, in whichever forms are at hand."""

    shape: tuple[int, ...]
    original: Tensor | None
    rows: Parts = ()
    # MXFP8, quantized for the input gradient.
    columns: Parts = ()

    def operand(self, recipe: Recipe) -> Parts:
        return self.rows if self.rows or self.original is None else recipe.quantize_weights(self.original)


def checked_projection(
    name: str,
    weight: Tensor | QuantizedExperts,
    quantized: QuantizedExperts | None,
    recipe: Recipe,
    x: Tensor,
) -> Projection:
    if isinstance(weight, QuantizedExperts):
        if quantized is not None:
            raise ValueError(f"{name}_quantized must be None when {name} is already quantized, but got both")
        return _checked_quantized(name, weight, recipe, x)
    original = checked_original(name, weight)
    check_beside(name, original, "x", x)
    if quantized is None:
        return Projection(tuple(original.shape), original)
    shape, _, rows, columns = _checked_quantized(f"{name}_quantized", quantized, recipe, x)
    if original.shape != shape:
        raise wrong_shape(f"{name}_quantized", shape, f"have the shape of {name}, {list(original.shape)}")
    return Projection(shape, original, rows, columns)


def checked_original(name: str, weight: Tensor) -> Tensor:
    weight = autocast_input(weight)
    check_tensor(name, weight, torch.bfloat16, _AXES)
    check_weight_shape(name, weight.shape, _AXES)
    return weight


def _checked_quantized(name: str, weight: object, recipe: Recipe, x: Tensor) -> Projection:
    packed = weight.packed if isinstance(weight, QuantizedExperts) else None
    rows: Parts
    columns: Parts = ()
    if isinstance(packed, NVFP4Tensor) and recipe.is_nvfp4:
        experts, depth, width = check_nvfp4(name, packed)
        rows = packed.codes, packed.block_scales, packed.global_scales
    elif isinstance(packed, MXFP8Tensor) and recipe.name == "mxfp8":
        experts, depth, width = check_mxfp8(name, packed)
        rows = packed.codes, packed.block_scales
        if packed.transposed is not None:
            columns = packed.transposed.codes, packed.transposed.block_scales
    elif isinstance(packed, Tensor) and recipe.name == "bf16":
        rows = (checked_original(name, packed.mT),)
        experts, depth, width = packed.shape
    else:
        got = type(weight).__name__ if packed is None else f"one that holds a {type(packed).__name__}"
        raise TypeError(
            f"{name} must be a result of quantize_experts for recipe={recipe.name!r}, but got {got}"
        )
    check_beside(name, rows[0], "x", x)
    return Projection((experts, width, depth), None, rows, columns)

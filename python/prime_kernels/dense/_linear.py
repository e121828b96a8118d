"""The linear layer: the grouped GEMM, with one group."""

import math
from typing import Any

import torch
from torch import Tensor

from .._cache import WeightCache, cached
from .._checks import (
    autocast_input,
    check_beside,
    check_choice,
    check_dtype,
    check_flag,
    check_like,
    checked_weight,
    wrong_shape,
)
from .._formats import Bf16, Nvfp4, Operand
from .._formats.options import FourOverSix, checked_quantizer
from .._frozen import QuantizedExperts, checked_forms, quantize_experts
from .._gemm import Weight, needs_gradient
from .._recipe import Recipe, checked_recipe
from . import _ops
from ._autograd import Epilogue, Linear, multiply
from ._rows import Anchor, QuantizedRows, as_matrix, operand_of, with_shape

_QUANTIZED_WIDTH_MULTIPLE = 32
_BF16_BITS = 8


def quantize_weight(
    weight: Tensor,
    recipe: str,
    *,
    four_over_six: bool | FourOverSix = False,
    arithmetic: str = "flashinfer",
    scale_search: bool = False,
    forward_only: bool = False,
) -> QuantizedExperts:
    """Quantizes `weight [N, K]` for `linear`: this is `quantize_experts` of one expert."""
    return quantize_experts(
        _as_expert(weight),
        recipe,
        four_over_six=four_over_six,
        arithmetic=arithmetic,
        scale_search=scale_search,
        forward_only=forward_only,
    )


def linear(
    x: Tensor | QuantizedRows,
    weight: Tensor | QuantizedExperts,
    bias: Tensor | None = None,
    *,
    recipe: str = "nvfp4",
    activation: str | None = None,
    quantize_output: bool = False,
    output_bound: Tensor | float | None = None,
    batch_invariant: bool = True,
    four_over_six: bool | FourOverSix = False,
    arithmetic: str = "flashinfer",
    scale_search: bool = False,
    backward: str = "dequant_bf16",
    exact: bool = False,
    weight_quantized: QuantizedExperts | None = None,
    weight_cache: WeightCache | None = None,
) -> Any:
    """`activation(x [..., K] @ weight.T + bias)`: a BF16 tensor, or `QuantizedRows` under `quantize_output`.

    Args:
        weight: `[N, K]` in BF16, or frozen by `quantize_weight`.
        recipe: "nvfp4", "nvfp4_a16" for the weights alone, "mxfp8" or "bf16".
        activation: None, "gelu" or "gelu_tanh".
        quantize_output: give NVFP4, for the next `linear`.
        output_bound: a bound on the output's magnitude: a number, or BF16 with one value or one for each row.
            The GEMM then quantizes as it ends, and what passes the bound saturates. With none, a pass of
            its own finds each row's largest value.
        batch_invariant: if False, a long K with few output tiles is split. A row's bits then depend
            on the shapes.
        four_over_six, arithmetic, scale_search, backward, exact: as in `moe`.
        weight_quantized: `quantize_weight` of a weight that is trained, if already at hand.
        weight_cache: a dict that keeps this weight's quantized forms, until the caller clears it.
    """
    options = checked_recipe(recipe, four_over_six, arithmetic, backward, exact, scale_search)
    check_choice("activation", activation, (None, *_ops.ACTIVATIONS))
    check_flag("quantize_output", quantize_output)
    check_flag("batch_invariant", batch_invariant)
    x, bias = _checked_input(x, recipe), autocast_input(bias)
    first, (*outer, k) = x if isinstance(x, Tensor) else x.parts[0], x.shape
    forms = _checked_weight(weight, weight_quantized, options, first, k)
    columns = forms.shape[1]
    if bias is not None:
        check_like("bias", bias, torch.bfloat16, (columns,), first)
    if quantize_output and columns % _QUANTIZED_WIDTH_MULTIPLE:
        raise wrong_shape(
            "weight",
            forms.shape[1:],
            f"have N a multiple of {_QUANTIZED_WIDTH_MULTIPLE} to quantize the output",
        )
    if output_bound is not None and not quantize_output:
        raise ValueError("output_bound must be None unless quantize_output is True, but got a bound")
    bounds = None if output_bound is None else _checked_bounds(output_bound, tuple(outer), first)

    (forms,) = cached(weight_cache, options, first.device, forms)
    anchor, result = _run(x, forms, bias, options, Epilogue(activation, bounds, batch_invariant))
    shape = (*outer, columns)
    if not quantize_output:
        return with_shape(result[0], shape)
    if bounds is None:
        anchor = Anchor.apply(result[0]) if needs_gradient(result[0]) else None
        result = Nvfp4(checked_quantizer(four_over_six, arithmetic)).quantize_rows(result[0]).tensors()
    return QuantizedRows(result, shape, None if anchor is None else with_shape(anchor, shape), Nvfp4.name)


def _run(
    x: Tensor | QuantizedRows, weight: Weight, bias: Tensor | None, recipe: Recipe, epilogue: Epilogue
) -> tuple[Tensor | None, list[Tensor]]:
    """The result's anchor if it has one, and its tensors."""
    source: Any
    if isinstance(x, Tensor):
        source, rows = as_matrix(x), None
    else:
        source, rows = None if x.anchor is None else as_matrix(x.anchor), operand_of(x)
    if needs_gradient(source, weight.original, bias):
        *results, _ = Linear.apply(source, weight.original, bias, rows, weight, recipe, epilogue)
        return (None, results) if epilogue.bounds is None else (results[0], results[1:])
    operand = Operand(Bf16.name, source) if rows is None else rows
    return None, multiply(recipe, operand, weight.along_k(recipe), bias, epilogue)


def _checked_input(x: Tensor | QuantizedRows, recipe: str) -> Tensor | QuantizedRows:
    if isinstance(x, QuantizedRows):
        if x.recipe != recipe:
            raise ValueError(f"recipe must be {x.recipe!r}, which x is quantized for, but got {recipe!r}")
        return x
    x = autocast_input(x)
    check_dtype("x", x, torch.bfloat16)
    if x.ndim == 0:
        raise wrong_shape("x", x.shape, "have shape [..., K]")
    return x


def _as_expert(weight: Tensor) -> Tensor:
    return checked_weight("weight", weight, ("N", "K"))[None]


def _checked_weight(
    weight: Tensor | QuantizedExperts,
    quantized: QuantizedExperts | None,
    recipe: Recipe,
    x: Tensor,
    k: int,
) -> Weight:
    expert = weight if isinstance(weight, QuantizedExperts) else _as_expert(weight)
    forms = checked_forms("weight", expert, quantized, recipe, x)
    if forms.shape[0] != 1:
        raise wrong_shape("weight", forms.shape, "hold one expert")
    if forms.shape[2] != k:
        raise wrong_shape("weight", forms.shape[1:], f"be [N, K] with K = {k}, the width of x")
    return forms


def _checked_bounds(bound: Tensor | float, outer: tuple[int, ...], x: Tensor) -> Tensor:
    if isinstance(bound, int | float):
        if not 0 < bound <= torch.finfo(torch.bfloat16).max:
            raise ValueError(f"output_bound must be positive and finite in BF16, but got {bound}")
        unit = 2.0 ** (math.floor(math.log2(bound)) + 1 - _BF16_BITS)
        return x.new_full((1,), math.ceil(bound / unit) * unit, dtype=torch.bfloat16)
    check_dtype("output_bound", bound, torch.bfloat16)
    check_beside("output_bound", bound, "x", x)
    if bound.numel() != 1 and bound.shape != outer and bound.shape != (*outer, 1):
        raise wrong_shape("output_bound", bound.shape, f"have one value, or shape {list(outer)}")
    return bound.detach().reshape(-1)

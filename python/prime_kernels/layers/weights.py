"""Checks the weights that a user gave a layer, and makes a `Projection` of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime.checks import (
    autocast_input,
    check_beside,
    check_like,
    check_tensor,
    check_weight_shape,
    checked_weight,
    wrong_shape,
)
from ..activations import inputs_of
from ..formats import FORMATS, MXFP8, QuantizedTensor
from ..formats.frozen import FROZEN, QuantizedExperts, tensor_of
from ..formats.gathered import GatheredWeight, gathered_parts
from ..recipe import Recipe, for_rust
from .gemm import Operand
from .projection import FROZEN_PARAMETERS, Parameters, Projection

_AXES = ("E", "N", "K")
# LoRA's rank is padded to a multiple of the K that one BF16 tensor-core instruction sums over.
_RANK_MULTIPLE = 16


def checked_projection(
    name: str, recipe: Recipe, x: Tensor, weight: Any, quantized: QuantizedExperts | None = None
) -> tuple[Projection, tuple[int, ...]]:
    """Checks the arguments `<name>` and `<name>_quantized`. Returns their `Projection` and `(E, N, K)`."""
    if isinstance(weight, FROZEN):
        if quantized is not None:
            raise ValueError(f"{name}_quantized must be None when {name} is already quantized, but got both")
        shape, forms = _checked_frozen(name, weight, recipe, x)
        return Projection(FROZEN_PARAMETERS, forms), shape
    if name == "gate_up" and isinstance(weight, (tuple, list)):
        shape, parameters = _checked_halves(name, weight, x)
    else:
        check_beside(name, weight := checked_weight(name, weight, _AXES), "x", x)
        shape, parameters = weight.shape, Parameters(weight)
    if quantized is None:
        if isinstance(parameters.weight, GatheredWeight):
            return Projection(parameters, _gathered_forms(name, parameters[:2], recipe)), shape
        return Projection(parameters), shape
    given_shape, forms = _checked_frozen(f"{name}_quantized", quantized, recipe, x)
    if given_shape != shape:
        raise wrong_shape(f"{name}_quantized", given_shape, f"have the shape of {name}, {list(shape)}")
    return Projection(parameters, forms), shape


def with_additions(
    name: str,
    projection: Projection,
    bias: Tensor | None,
    lora: Sequence[Tensor] | None,
    x: Tensor,
    is_stacked: bool = False,
) -> Projection:
    """Checks a layer's arguments `<name>_bias` and `<name>_lora`, and returns the projection with them."""
    if bias is None and lora is None:
        return projection
    shape, (weight, up, *_) = projection.shape, projection.parameters
    if bias is not None:
        check_like(f"{name}_bias", bias := autocast_input(bias), torch.bfloat16, shape[:2], x)
    pair = (None, None) if lora is None else _checked_lora(f"{name}_lora", lora, shape, x, is_stacked)
    return Projection(Parameters(weight, up, bias, *pair), projection.forms)


def checked_forms(
    name: str, weight: QuantizedTensor, x_name: str, x: Tensor
) -> tuple[tuple[int, ...], Operand]:
    """Checks quantized weights, which must be on the device of `x`. Returns their shape and their forms."""
    shape = weight.format.check_weight(name, weight)
    check_beside(name, weight.codes, x_name, x)
    return shape, Operand(None, weight, weight.transposed)


def check_projections(
    x: Tensor, first: tuple[str, tuple[int, ...]], second: tuple[str, tuple[int, ...]], activation: str
) -> None:
    """Checks that `x` and the two weights have shapes that fit together. Each weight is `(name, shape)`."""
    experts, hidden, k = first[1]
    if k != x.shape[1]:
        raise wrong_shape(*first, f"be [E, N, K] with K = {x.shape[1]}, the width of x")
    wanted = experts, k, hidden // inputs_of(activation)
    if tuple(second[1]) != wanted:
        name = activation.partition(" ")[0]
        raise wrong_shape(*second, f"have shape {list(wanted)}, to match {first[0]} under {name}")


def _checked_frozen(name: str, weight: object, recipe: Recipe, x: Tensor) -> tuple[tuple[int, ...], Operand]:
    if isinstance(weight, FROZEN) and weight.format.standard.name == recipe.weight_format:
        shape, forms = checked_forms(name, given := tensor_of(weight), "x", x)
        if recipe.expands_weights:
            # The kernels for FP8 activations cannot read the shuffled layout.
            forms = forms._replace(rows=given.format.to_standard(given))
        return shape, forms
    got = type(weight).__name__
    if isinstance(weight, FROZEN):
        got = f"weights in {weight.format.standard.name}: pass the recipe that they were quantized for"
        if recipe.weight_format == "mxfp4":
            got += f", or load an MXFP4 checkpoint with load_experts(..., recipe={recipe.name!r})"
    raise TypeError(f"{name} must be a result of quantize_experts for recipe={recipe.name!r}, but got {got}")


def _gathered_forms(name: str, halves: tuple[Any, ...], recipe: Recipe) -> Operand:
    """Returns the forms of a weight that the ranks quantized before FSDP2 gathered it."""
    views = halves[:1] if halves[1] is None else halves
    for index, view in enumerate(views):
        if not (isinstance(view, GatheredWeight) and len(view.matches) == len(views) and view.matches[index]):
            raise ValueError(
                f"{name} must be the weight as quantize_shards quantized it, but is another view or order of "
                "its parameters: give quantize_shards their names and their layout"
            )
    if halves[0].recipe_text != for_rust(recipe):
        raise ValueError(
            f"{name} must be quantized under this call's recipe, {for_rust(recipe)}, but quantize_shards "
            f"was given {halves[0].recipe_text}"
        )
    format, parts = FORMATS[recipe.weight_format], gathered_parts(halves[0])
    rows, columns = parts[: len(format.part_names)], parts[len(format.part_names) :]
    return Operand(
        None, QuantizedTensor(format, *rows), QuantizedTensor(MXFP8, *columns) if columns else None
    )


def _checked_halves(name: str, weight: Sequence[Tensor], x: Tensor) -> tuple[tuple[int, ...], Parameters]:
    gate, up = checked_weight(f"{name}[0]", weight[0], _AXES), autocast_input(weight[1])
    check_beside(f"{name}[0]", gate, "x", x)
    check_like(f"{name}[1]", up, torch.bfloat16, gate.shape, x)
    shape = gate.shape[0], 2 * gate.shape[1], gate.shape[2]
    check_weight_shape(name, shape, _AXES)
    return shape, Parameters(gate, up)


def _checked_lora(
    name: str, pair: Sequence[Tensor], shape: tuple[int, ...], x: Tensor, is_stacked: bool
) -> tuple[Tensor, Tensor]:
    """Checks a LoRA pair, and pads its rank with zeros. Under `is_stacked`, it has an axis of adapters."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair (a, b) or None, but got {type(pair).__name__}")
    (experts, n, k), a, b = shape, autocast_input(pair[0]), autocast_input(pair[1])
    check_tensor(f"{name}[0]", a, torch.bfloat16, ("E", "S", "r", "K") if is_stacked else ("E", "r", "K"))
    *_, rank = ranks = a.shape[1:-1]
    if 0 in ranks:
        wanted = "have a rank of at least 1" if rank == 0 else "hold at least 1 adapter"
        raise wrong_shape(f"{name}[0]", a.shape, wanted)
    check_like(f"{name}[0]", a, torch.bfloat16, (experts, *ranks, k), x)
    check_like(f"{name}[1]", b, torch.bfloat16, (experts, n, *ranks), x)
    padding = -rank % _RANK_MULTIPLE
    return (pad(a, (0, 0, 0, padding)), pad(b, (0, padding))) if padding else (a, b)

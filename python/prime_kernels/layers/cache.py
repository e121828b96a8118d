"""`weight_cache`: a caller's dict, which keeps the quantized forms of one call's weights for the next."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import allowing_side_effects
from ..formats import BF16
from ..recipe import Recipe
from .gemm import Operand
from .projection import Projection

WeightCache = dict[str, Any]


def cached(
    cache: WeightCache | None, recipe: Recipe, x: Tensor, *projections: Projection
) -> list[Projection]:
    """Returns the projections with every form that both passes need. An empty cache is filled first."""
    if cache is None:
        return list(projections)
    if not isinstance(cache, dict):
        raise TypeError(f"weight_cache must be a dict or None, but got {type(cache).__name__}")
    # These are plain values, which the compiler can guard on.
    purpose = [tuple(projection.shape) for projection in projections], str(x.device), recipe.to_dict()
    if "purpose" not in cache:
        if torch.compiler.is_compiling():
            allowing_side_effects(_fill, cache, purpose, recipe, projections)
        else:
            # A trainer could not save what its rollouts made under inference mode.
            with torch.inference_mode(False):
                _fill(cache, purpose, recipe, projections)
    elif cache["purpose"] != purpose:
        raise ValueError(
            f"weight_cache must be empty, or filled for {_describe(*purpose)}, "
            f"but was filled for {_describe(*cache['purpose'])}"
        )
    return [
        projection._replace(forms=Operand(*map(_first_given, projection.forms, forms)))
        for projection, forms in zip(projections, cache["forms"], strict=True)
    ]


def _first_given(first: Any, second: Any) -> Any:
    return second if first is None else first


def _fill(cache: WeightCache, purpose: object, recipe: Recipe, projections: tuple[Projection, ...]) -> None:
    with torch.no_grad():
        cache["forms"] = [_missing_forms(recipe, projection) for projection in projections]
    cache["purpose"] = purpose


def _missing_forms(recipe: Recipe, projection: Projection) -> Operand:
    if recipe.weight_format == BF16.name:
        return Operand()
    (_, rows, columns, _), given = projection.with_all_forms(recipe), projection.forms
    return Operand(None, rows if given.rows is None else None, columns if given.columns is None else None)


def _describe(shapes: list[tuple[int, ...]], device: str, options: dict[str, object]) -> str:
    settings = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return f"weights of {' and '.join(str(list(shape)) for shape in shapes)} on {device} with {settings}"

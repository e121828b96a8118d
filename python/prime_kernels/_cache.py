"""`weight_cache`: a caller's dict, which keeps the quantized forms of one call's weights for the next."""

from typing import Any

import torch

from ._formats import Bf16, Operand
from ._gemm import Weight
from ._recipe import Recipe

WeightCache = dict[str, Any]
_Forms = tuple[Operand | None, Operand | None]


def cached(cache: WeightCache | None, recipe: Recipe, device: torch.device, *weights: Weight) -> list[Weight]:
    """The weights, with every form that the forward and the backward need. An empty cache is filled first."""
    if cache is None:
        return list(weights)
    if not isinstance(cache, dict):
        raise TypeError(f"weight_cache must be a dict or None, but got {type(cache).__name__}")
    # Plain values, which the compiler can guard on.
    purpose = [tuple(weight.shape) for weight in weights], str(device), recipe.weight_options()
    if "purpose" not in cache:
        _fill(cache, purpose, recipe, weights)
    elif cache["purpose"] != purpose:
        raise ValueError(
            f"weight_cache must be empty, or filled for {_describe(*purpose)}, "
            f"but was filled for {_describe(*cache['purpose'])}"
        )
    return [
        weight._replace(
            rows=rows if weight.rows is None else weight.rows,
            columns=columns if weight.columns is None else weight.columns,
        )
        for weight, (rows, columns) in zip(weights, cache["forms"], strict=True)
    ]


def _fill(cache: WeightCache, purpose: object, recipe: Recipe, weights: tuple[Weight, ...]) -> None:
    if torch.compiler.is_compiling():
        # In a checkpoint the compiler refuses side effects, as it would not repeat them. We want just that.
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
            _store, cache, purpose, recipe, weights
        )
        return
    # A trainer could not save what its rollouts made under inference mode.
    with torch.inference_mode(False):
        _store(cache, purpose, recipe, weights)


def _store(cache: WeightCache, purpose: object, recipe: Recipe, weights: tuple[Weight, ...]) -> None:
    with torch.no_grad():
        cache["forms"] = [_missing_forms(recipe, weight) for weight in weights]
    cache["purpose"] = purpose


def _missing_forms(recipe: Recipe, weight: Weight) -> _Forms:
    if recipe.forward.b.name == Bf16.name:
        return None, None
    filled = weight.with_forms(recipe)
    return filled.rows if weight.rows is None else None, filled.columns if weight.columns is None else None


def _describe(shapes: list[tuple[int, ...]], device: str, options: dict[str, object]) -> str:
    settings = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return f"weights of {' and '.join(str(list(shape)) for shape in shapes)} on {device} with {settings}"

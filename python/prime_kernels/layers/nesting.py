"""Flattens nested arguments into a list of tensors and a layout of literals, and rebuilds them from those.

Ops and `save_for_backward` take only flat lists of tensors. The layout survives `repr` and
`ast.literal_eval`, so an op can take it as a string.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from torch import Tensor

from ..formats import BF16, FORMATS, QuantizedTensor
from ..formats.bf16 import bf16
from ..recipe import Bf16WeightGradient, Recipe

T = TypeVar("T", bound=type)
# The classes that `put_tensors` can rebuild, by name.
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (Recipe, Bf16WeightGradient)}


def nestable(named_tuple: T) -> T:
    """Registers a NamedTuple class, so that `put_tensors` can rebuild its instances."""
    _CLASSES[named_tuple.__name__] = named_tuple
    return named_tuple


def take_tensors(values: Iterable[Any], tensors: list[Tensor]) -> list[Any]:
    """Appends the tensors in `values` to `tensors`, and returns the layout from which to rebuild `values`."""
    layout: list[Any] = []
    for value in values:
        if isinstance(value, QuantizedTensor):
            tensors += (parts := value.parts)
            layout.append(("quantized", value.format.name, len(parts)))
        elif isinstance(value, Tensor):
            tensors.append(value)
            layout.append(("tensor", None, None))
        elif isinstance(value, tuple):
            layout.append(("tuple", type(value).__name__, take_tensors(value, tensors)))
        elif isinstance(value, Recipe):
            layout.append(("recipe", type(value).__name__, value.to_dict()))
        else:
            layout.append(("constant", None, value))
    return layout


def put_tensors(layout: list[Any], tensors: Iterator[Tensor]) -> list[Any]:
    """Inverts `take_tensors`. It consumes from the iterator only as many tensors as the layout has."""
    values: list[Any] = []
    for kind, name, content in layout:
        if kind == "quantized":
            parts = islice(tensors, content)
            values.append(bf16(*parts) if name == BF16.name else QuantizedTensor(FORMATS[name], *parts))
        elif kind == "tensor":
            values.append(next(tensors))
        elif kind == "tuple":
            items = put_tensors(content, tensors)
            values.append(tuple(items) if name == "tuple" else _CLASSES[name](*items))
        elif kind == "recipe":
            recipe = Recipe.from_dict(content)
            values.append(recipe if name == "Recipe" else _CLASSES[name](recipe.name, exact=recipe.exact))
        else:
            values.append(content)
    return values

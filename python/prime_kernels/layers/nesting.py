"""Takes the tensors out of nested arguments, and puts them back. Autograd and ops take only flat lists."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor

from ..formats import FORMATS, QuantizedTensor
from ..recipe import Bf16WeightGradient, Recipe

T = TypeVar("T", bound=type)
# The classes that may hold tensors or options, by name.
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (Recipe, Bf16WeightGradient)}


def nestable(named_tuple: T) -> T:
    _CLASSES[named_tuple.__name__] = named_tuple
    return named_tuple


def take_tensors(value: Any, tensors: list[Tensor]) -> Any:
    """Moves the tensors of `value` to `tensors`, and returns plain literals to rebuild it from."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor", None
    if isinstance(value, QuantizedTensor):
        tensors += (parts := value.parts)
        return "quantized", (value.format.name, len(parts), value.up is not None)
    if isinstance(value, tuple):
        return type(value).__name__, [None if item is None else take_tensors(item, tensors) for item in value]
    if isinstance(value, dict):
        return "dict", {name: take_tensors(item, tensors) for name, item in value.items()}
    if isinstance(value, Recipe):
        return "recipe", (type(value).__name__, value.to_dict())
    return "constant", value


def put_tensors(layout: Any, tensors: Iterator[Tensor]) -> Any:
    kind, content = layout
    if kind == "tensor":
        return next(tensors)
    if kind == "quantized":
        format, parts, has_up = FORMATS[content[0]], [next(tensors) for _ in range(content[1])], content[2]
        return QuantizedTensor(format, parts[0], up=parts[1]) if has_up else QuantizedTensor(format, *parts)
    if kind == "constant":
        return content
    if kind == "dict":
        return {name: put_tensors(item, tensors) for name, item in content.items()}
    if kind == "recipe":
        recipe = Recipe.from_dict(content[1])
        return (
            recipe if content[0] == Recipe.__name__ else _CLASSES[content[0]](recipe.name, exact=recipe.exact)
        )
    items = [None if item is None else put_tensors(item, tensors) for item in content]
    return tuple(items) if kind == "tuple" else _CLASSES[kind](*items)

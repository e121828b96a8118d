"""`weight_cache`: a caller's dict, which keeps the quantized forms of one call's weights for the next."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.library import opaque_op
from .._runtime.torch_private import allowing_side_effects, base_of, is_traced, mark_static, version_of
from ..formats import BF16, FORMATS, GRADIENT_FORMATS, QuantizedTensor
from ..formats.refresh import new_fingerprints, refresh_weight
from ..recipe import Recipe, for_rust
from .gemm import Operand
from .nesting import nestable

WeightCache = dict[str, Any]


@nestable
class Cached(NamedTuple):
    """One weight's place in a cache. `formats/refresh.py` says what the fields are."""

    original: tuple[Tensor, ...]
    rows: tuple[Tensor, ...]
    columns: tuple[Tensor, ...]
    fingerprints: Tensor
    counted: tuple[Tensor, ...]
    writes_rows: bool
    expected: Tensor | None = None

    def refreshed(self, recipe: Recipe) -> tuple[Operand, "Cached"]:
        """Returns the forms of the weight as it is now, and what asks for those same forms again.

        A backward pass has to ask again, since another call may have refilled the cache since its forward.
        """
        rows, columns, traced = list(self.rows), list(self.columns), is_traced(self.fingerprints)
        flags = self.writes_rows, recipe.saves_quantized, False, traced
        checks = self.fingerprints, list(self.counted), self.expected
        found, *copies = refresh_weight(list(self.original), rows, columns, *checks, for_rust(recipe), *flags)
        for parts, copy in zip((rows, columns), copies, strict=False):
            parts[-1] = copy
        along_n = QuantizedTensor(FORMATS[recipe.transposed_weight_format], *columns) if columns else None
        forms = Operand(None, QuantizedTensor(FORMATS[recipe.weight_format], *rows), along_n)
        return forms, self._replace(expected=found)

    def is_taken(self) -> bool:
        """Whether the graph that is being traced uses this place for other values too.

        The compiler knows nothing of the refills, and could move one before the GEMM that reads another.
        """
        if not is_traced(self.fingerprints):
            return False
        user = (
            [(id(tensor), version_of(tensor)) for tensor in self.counted],
            [part.storage_offset() for part in self.original],
        )
        return vars(self.fingerprints).setdefault("prime_user", user) != user


def place_in(
    cache: WeightCache,
    name: str,
    recipe: Recipe,
    shape: tuple[int, ...],
    given: Operand,
    original: Sequence[Tensor],
) -> Cached | None:
    """Returns the place of the weight `name`, or None if both passes have all that they read.

    `given` has the forms that the caller made, and `original` the caller's own tensors, before any cast.
    """
    if not isinstance(cache, dict):
        raise TypeError(f"weight_cache must be a dict or None, but got {type(cache).__name__}")
    writes_rows = given.rows is None
    has_columns = given.columns is None and GRADIENT_FORMATS[recipe.input_gradient_format].stores_transposed
    if recipe.weight_format == BF16.name or not (writes_rows or has_columns):
        return None
    # Forward-only weights are kept for rollouts, so each backward pass makes its own form of them.
    if given.rows is not None and given.rows.format.name != recipe.weight_format:
        return None
    given_rows = () if given.rows is None else tuple(given.rows.parts)
    original = () if given_rows and recipe.saves_quantized_weights else tuple(original)
    weights = original or given_rows
    # These are plain values, which the compiler can guard on.
    purpose = tuple(shape), str(weights[0].device), for_rust(recipe), len(weights), writes_rows, has_columns
    if name not in cache or cache[name][0] != purpose:
        formats = [recipe.weight_format] * writes_rows, [recipe.transposed_weight_format] * has_columns
        arguments = cache, name, purpose, list(weights), formats
        if torch.compiler.is_dynamo_compiling():
            allowing_side_effects(_allocate, *arguments)
        else:
            _allocate(*arguments)
    _, fingerprints, rows, columns = cache[name]
    # A view that compiled code makes has a version counter of its own.
    counted = tuple(base_of(weight) for weight in weights)
    return Cached(original, rows or given_rows, columns, fingerprints, counted, writes_rows)


def _allocate(cache: WeightCache, name: str, purpose: Any, weights: list[Tensor], formats: Any) -> None:
    rows, columns = ("".join(names) for names in formats)
    fingerprints, *parts = _new_cache(weights, purpose[0], rows, columns)
    count = len(FORMATS[rows].part_names) if rows else 0
    cache[name] = purpose, fingerprints, tuple(parts[:count]), tuple(parts[count:])


# A CUDA graph of the compiler's would own these tensors, and overwrite them in its next step.
@opaque_op(tags=(torch.Tag.cudagraph_unsafe,))
def _new_cache(
    weights: list[Tensor], shape: list[int], rows_format: str, columns_format: str
) -> list[Tensor]:
    """Returns the fingerprints, and then the parts of each form whose format is named."""
    experts, n, k = shape
    # A trainer could not save what its rollouts made under inference mode.
    with torch.inference_mode(False):
        tensors = [new_fingerprints(weights)]
        for name, sides in ((rows_format, (n, k)), (columns_format, (k, n))):
            tensors += (
                FORMATS[name].empty(weights[0], FORMATS[name].weight_shapes(experts, *sides)) if name else []
            )
    return [mark_static(tensor) for tensor in tensors]

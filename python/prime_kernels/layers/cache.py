"""Implements `weight_cache`: the caller's dict, which keeps quantized weights from one call to the next.

The dict has one entry for each weight. This file allocates the entries, and formats/refresh.py detects that a
weight has changed and refills its entry in place.
"""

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
    """One weight's entry in a cache, with what is needed to refill it.

    The fields are the arguments of the same names of `refresh_weight`, in formats/refresh.py.
    """

    original: tuple[Tensor, ...]
    rows: tuple[Tensor, ...]
    columns: tuple[Tensor, ...]
    fingerprints: Tensor
    counted: tuple[Tensor, ...]
    writes_rows: bool
    expected: Tensor | None = None

    def refreshed(self, recipe: Recipe) -> tuple[Operand, "Cached"]:
        """Brings the entry up to date. Returns the weight's forms, and a `Cached` to save for the backward.

        The backward pass must call `refreshed` on that result, since another call may have refilled the entry
        with other values in between. If none did, the second refresh does not read the weight.
        """
        rows, columns, traced = list(self.rows), list(self.columns), is_traced(self.fingerprints)
        flags = self.writes_rows, recipe.saves_quantized_weights, False, traced
        checks = self.fingerprints, list(self.counted), self.expected
        found, *copies = refresh_weight(list(self.original), rows, columns, *checks, for_rust(recipe), *flags)
        # When traced, the op also returns a copy of each form's last part. The GEMM reads that copy, so the
        # compiler has to schedule it after the refill.
        for parts, copy in zip((rows, columns), copies, strict=False):
            parts[-1] = copy
        along_n = QuantizedTensor(FORMATS[recipe.transposed_weight_format], *columns) if columns else None
        forms = Operand(None, QuantizedTensor(FORMATS[recipe.weight_format], *rows), along_n)
        return forms, self._replace(expected=found)

    def is_taken(self) -> bool:
        """Whether the graph that is being traced has already used this entry for other weight values.

        The caller must then bypass the cache. The compiler does not know that a refill writes the entry, so
        it could move the second refill ahead of the GEMM that reads the first. The first use in a graph is
        recorded on the traced fingerprints.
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
    """Returns the cache's entry for the weight `name`, and allocates it if it is missing or does not fit.

    Returns None if there is nothing to cache. `given` holds the forms that the user quantized beforehand,
    which the cache need not make. `original` holds the user's own weight tensors, before any autocast, since
    those are the ones whose changes must be seen.
    """
    if not isinstance(cache, dict):
        raise TypeError(f"weight_cache must be a dict or None, but got {type(cache).__name__}")
    writes_rows = given.rows is None
    has_columns = given.columns is None and GRADIENT_FORMATS[recipe.input_gradient_format].stores_transposed
    if recipe.weight_format == BF16.name or not (writes_rows or has_columns):
        return None
    # The formats' names differ if the given weights are in shuffled NVFP4. That layout is meant for
    # inference, so the cache keeps no second form of them, and each backward pass makes the form it needs.
    if given.rows is not None and given.rows.format.name != recipe.weight_format:
        return None
    given_rows = () if given.rows is None else tuple(given.rows.parts)
    original = () if given_rows and recipe.saves_quantized_weights else tuple(original)
    weights = original or given_rows
    # An entry is reused only for the same `purpose`. It consists of plain values, so that the compiler can
    # guard on it.
    purpose = tuple(shape), str(weights[0].device), for_rust(recipe), len(weights), writes_rows, has_columns
    if name not in cache or cache[name][0] != purpose:
        formats = [recipe.weight_format] * writes_rows, [recipe.transposed_weight_format] * has_columns
        arguments = cache, name, purpose, list(weights), formats
        if torch.compiler.is_dynamo_compiling():
            allowing_side_effects(_allocate, *arguments)
        else:
            _allocate(*arguments)
    _, fingerprints, rows, columns = cache[name]
    # Writes are counted on each weight's base, since a view that compiled code makes has a separate version
    # counter.
    counted = tuple(base_of(weight) for weight in weights)
    return Cached(original, rows or given_rows, columns, fingerprints, counted, writes_rows)


def _allocate(cache: WeightCache, name: str, purpose: Any, weights: list[Tensor], formats: Any) -> None:
    rows, columns = ("".join(names) for names in formats)
    fingerprints, *parts = _new_cache(weights, purpose[0], rows, columns)
    count = len(FORMATS[rows].part_names) if rows else 0
    cache[name] = purpose, fingerprints, tuple(parts[:count]), tuple(parts[count:])


# The tag keeps this op out of the compiler's CUDA graphs. Such a graph would own the new tensors, and would
# overwrite them in its next replay.
@opaque_op(tags=(torch.Tag.cudagraph_unsafe,))
def _new_cache(
    weights: list[Tensor], shape: list[int], rows_format: str, columns_format: str
) -> list[Tensor]:
    """Allocates an entry: the fingerprints, then the parts of each form whose format's name is not empty."""
    experts, n, k = shape
    # The first call may be a rollout under inference mode. Autograd cannot save tensors that were made in
    # that mode, so a later training step could not use the entry.
    with torch.inference_mode(False):
        tensors = [new_fingerprints(weights)]
        for name, sides in ((rows_format, (n, k)), (columns_format, (k, n))):
            tensors += (
                FORMATS[name].empty(weights[0], FORMATS[name].weight_shapes(experts, *sides)) if name else []
            )
    return [mark_static(tensor) for tensor in tensors]

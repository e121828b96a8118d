"""Keeps quantized copies of weights current, whoever changes the weights and however.

Each use hashes a fixed sample of the weights on their device, together with their version counters. The
quantizers then refill the copy in place, or return at once if that fingerprint is the one that the copy was
made under. Nothing waits for the GPU, so a CUDA graph that captured the check makes it again in each replay.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._runtime.library import opaque_op
from .._runtime.torch_private import version_of

# A graph keeps no tensor alive. So a copy that one has captured stays for as long as its parameter does, or
# for good if its weight is some other tensor, which may be made anew in each replay.
_CAPTURED: "weakref.WeakKeyDictionary[Any, dict[int, list[Tensor]]]" = weakref.WeakKeyDictionary()


def new_fingerprints(weights: Sequence[Tensor]) -> Tensor:
    """Returns fingerprints that no weights have, so that the first check fills the copy."""
    return weights[0].new_zeros(len(weights), dtype=torch.int64)


def salt_of(*counted: Tensor) -> int:
    """Returns what the host knows of changes: the count of writes, and which parameter a tensor is."""
    return hash(
        tuple(
            (version_of(tensor), isinstance(tensor, torch.nn.Parameter) and id(tensor)) for tensor in counted
        )
    )


@contextmanager
def finding_changes(
    weights: Sequence[Tensor],
    salts: Sequence[int],
    fingerprints: list[Tensor],
    expected: Tensor | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Gives the new fingerprints, and flags on the device for the body to refill the copies by."""
    matrices = [weight.shape[0] if weight.ndim > 2 else 1 for weight in weights]
    try:
        yield _native.find_changes(list(zip(weights, matrices, salts, strict=True)), fingerprints, expected)
    except BaseException:
        # The fingerprints are new, and the copies may not be.
        for tensor in fingerprints:
            tensor.data.zero_()
        raise


def _fake(
    original: list[Tensor], rows: list[Tensor], columns: list[Tensor], fingerprints: Tensor, *others: Any
) -> list[Tensor]:
    return [torch.empty_like(part) for part in (fingerprints, *(rows[-1:] + columns[-1:]) * others[-1])]


@opaque_op(fake=_fake)
def _refresh_weight(
    original: list[Tensor],
    rows: list[Tensor],
    columns: list[Tensor],
    fingerprints: Tensor,
    counted: list[Tensor],
    expected: Tensor | None,
    recipe: str,
    writes_rows: bool,
    columns_from_rows: bool,
    lossless: bool,
    copies_scales: bool,
) -> list[Tensor]:
    """Makes any `columns`, and `rows` if it `writes_rows`, those of the weights as they are now.

    The weights are `original`, or `rows` if that list is empty. `counted` are the tensors whose version
    counters see their writes. Returns the fingerprints that the copy now has. A later call may pass those as
    `expected`: if the copy still has them, the call leaves it as it is.

    The schema hides the writes, since the compiler refuses any in a checkpoint or a backward pass. So that it
    still runs a GEMM after this op, `copies_scales` adds a copy of each form's last part for the GEMM to
    read.
    """
    weights = original or rows
    if fingerprints.is_cuda and torch.cuda.is_current_stream_capturing():
        owner = counted[0].untyped_storage() if isinstance(counted[0], torch.nn.Parameter) else torch.cuda
        _CAPTURED.setdefault(owner, {})[fingerprints.data_ptr()] = [
            fingerprints,
            *rows * writes_rows,
            *columns,
        ]
    with finding_changes(weights, [salt_of(*counted)] * len(weights), [fingerprints], expected) as (
        found,
        changed,
    ):
        _native.refill(changed, original, rows, writes_rows, columns, columns_from_rows, recipe, lossless)
    return [found, *(part.clone() for part in (rows[-1:] + columns[-1:]) * copies_scales)]


# An op takes its function's name, and this op is internal.
refresh_weight = _refresh_weight

"""Keeps quantized copies of weights current, no matter what code changes the weights.

Each use of a copy first computes the weights' *fingerprint* on their device: a hash of a fixed sample of the
values and of the tensors' version counters. If the copy was made under that same fingerprint, the quantizer
kernels return at once. Otherwise they refill the copy in place. The host never waits for the GPU, so a CUDA
graph can capture the check, and repeats it in each replay.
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

# The copies that CUDA graphs have captured, which must be kept alive because a graph holds no references. The
# copy of a parameter is keyed by the parameter's storage, and lives as long as that storage. The copy of any
# other tensor is kept for good, because a replay may compute that tensor anew.
_CAPTURED: "weakref.WeakKeyDictionary[Any, dict[int, list[Tensor]]]" = weakref.WeakKeyDictionary()


def new_fingerprints(weights: Sequence[Tensor]) -> Tensor:
    """Returns placeholder fingerprints that match no weights, so that the first check fills the copy."""
    return weights[0].new_zeros(len(weights), dtype=torch.int64)


def salt_of(*counted: Tensor) -> int:
    """Returns the host's share of a fingerprint: a hash of each tensor's version and each parameter's id."""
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
    """Updates `fingerprints` in place, for a `with` block that refills the copies of the changed weights.

    Yields a copy of the new fingerprints, and flags on the device that say which weights changed. If the
    stored fingerprints equal `expected`, the weights are not read and count as unchanged.
    """
    matrices = [weight.shape[0] if weight.ndim > 2 else 1 for weight in weights]
    try:
        yield _native.find_changes(list(zip(weights, matrices, salts, strict=True)), fingerprints, expected)
    except BaseException:
        # The fingerprints may be updated while the copies are not. Clear them, so that the next check refills
        # the copies.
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
    """Refills a weight's quantized forms in place, if the weight has changed since they were written.

    The schema does not declare these writes, because the compiler refuses writes inside a checkpoint or a
    backward pass.

    Args:
        original: the unquantized weight, or its gate and up halves. If this list is empty, `rows` takes its
            place: `rows` is checked for changes, and `columns` is made from it.
        rows, columns: the parts of the forms along K and along N. `columns` may be empty.
        fingerprints: the fingerprints under which the forms were written. They are updated in place.
        counted: the tensors whose version counters count the writes to the weight.
        expected: the fingerprints that an earlier call returned, or None. If the forms still have these
            fingerprints, they are left as they are, even if the weight has changed since.
        recipe: the recipe, as JSON.
        writes_rows: whether to refill `rows`, or only `columns`.
        columns_from_rows: whether `columns` is quantized from `rows`, and not from `original`.
        lossless: whether MXFP8 is quantized with `rebase="lossless"`, and not as this device's GEMM wants it.
            mxfp8.py explains rebasing.
        copies_scales: whether to return a copy of each form's last part. A compiled GEMM reads that copy,
            which forces the compiler to run the GEMM after this op.

    Returns:
        The fingerprints that the forms now have, followed by the copies that `copies_scales` asks for.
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


# An op is named after its function, and the leading underscore marks the op as internal. Other modules import
# it under this name.
refresh_weight = _refresh_weight

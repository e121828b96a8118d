"""The all-to-alls of expert parallelism, with MXFP8 on the wire in one direction."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._runtime.checks import check_dtype, check_rank, wrong_shape
from ..formats.mxfp8 import MXFP8, dequantize_mxfp8_rows, quantize_mxfp8_rows

_FLOATS = torch.bfloat16, torch.float16, torch.float32


def all_to_all_dispatch(
    x: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], group: "dist.ProcessGroup | None"
) -> Tensor:
    """Exchanges rows among the ranks in MXFP8. The gradient goes back in full precision.

    Args:
        x: `[M, K]` in BF16, FP16 or FP32.
        output_splits, input_splits: for each rank, the number of rows to receive from it and to send to it.
        group: a group of `torch.distributed`, or None for the default group.

    Returns:
        The rows that arrive, in the dtype of `x`.

    Raises:
        ValueError, TypeError: `x` or the splits are wrong on this rank. Nothing has been sent by then.

    Example:
        >>> rows = mxfp8_moe.all_to_all_dispatch(x, [3, 5], [3, 7], None)  # doctest: +SKIP
    """
    return _AllToAll.apply(x, *_checked_splits(x, output_splits, input_splits, group), group, True)


def all_to_all_combine(
    x: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], group: "dist.ProcessGroup | None"
) -> Tensor:
    """Works as `all_to_all_dispatch`, but the rows go in full precision and the gradient in MXFP8.

    Example:
        >>> x = mxfp8_moe.all_to_all_combine(rows, [3, 7], [3, 5], None)  # doctest: +SKIP
    """
    return _AllToAll.apply(x, *_checked_splits(x, output_splits, input_splits, group), group, False)


def _checked_splits(
    x: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], group: "dist.ProcessGroup | None"
) -> tuple[list[int], list[int]]:
    """Checks all that one rank can know. The backward pass must not be the first to refuse `x`."""
    check_dtype("x", x, *_FLOATS)
    check_rank("x", x, ("M", "K"))
    if x.shape[1] % MXFP8.block[1] != 0:
        raise wrong_shape("x", x.shape, f"have K a multiple of {MXFP8.block[1]}")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("group must hold this process, but it does not")
    for name, splits in (("output_splits", output_splits), ("input_splits", input_splits)):
        if not isinstance(splits, list | tuple) or not all(isinstance(n, int | torch.SymInt) for n in splits):
            raise TypeError(f"{name} must be a list of ints, but got {splits!r}")
        if len(splits) != ranks or any(count < 0 for count in splits):
            raise ValueError(f"{name} must hold a row count for each of the {ranks} ranks, but got {splits}")
    if sum(input_splits) != x.shape[0]:
        raise ValueError(f"input_splits must add up to the {x.shape[0]} rows of x, but got {input_splits}")
    if output_splits[rank] != input_splits[rank]:
        raise ValueError(
            f"output_splits[{rank}] must be the {input_splits[rank]} rows that this rank sends itself, "
            f"but got {output_splits[rank]}"
        )
    return list(output_splits), list(input_splits)


def _exchange(
    rows: Tensor, received: list[int], sent: list[int], group: "dist.ProcessGroup | None"
) -> Tensor:
    out = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
    # Dynamo drops the gradient of a Function's output that was written in place. The copy is compiled away.
    return out.clone() if torch.compiler.is_compiling() else out


def _exchange_quantized(
    rows: Tensor, received: list[int], sent: list[int], group: "dist.ProcessGroup | None"
) -> Tensor:
    """Each row travels as its codes and then its scales, so one collective carries both."""
    packed = torch.cat([part.view(torch.uint8) for part in quantize_mxfp8_rows(rows)], 1)
    codes, scales = _exchange(packed, received, sent, group).tensor_split([rows.shape[1]], 1)
    return dequantize_mxfp8_rows(codes, scales, rows.dtype)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        received: list[int],
        sent: list[int],
        group: "dist.ProcessGroup | None",
        quantizes: bool,
    ) -> Tensor:
        ctx.way_back, ctx.quantizes = (sent, received, group), not quantizes
        return (_exchange_quantized if quantizes else _exchange)(x, received, sent, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # The exchange is linear, so its gradient is another, which can be differentiated too.
        return _AllToAll.apply(gradient, *ctx.way_back, ctx.quantizes), *[None] * 4

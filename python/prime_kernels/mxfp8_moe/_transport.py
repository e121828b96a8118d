"""The two all-to-alls of expert parallelism. Each sends either its rows or their gradient in MXFP8."""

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
    """Exchanges rows among the ranks in MXFP8. The gradient travels back unquantized.

    The codes and the scales travel in one collective. Each rank checks its own splits, but nothing checks
    that the ranks agree with one another.

    Args:
        x: `[M, K]` in BF16, FP16 or FP32, sorted by the rank that each row goes to. `K` is a multiple of 32.
        output_splits: a list of ints, with the number of rows to receive from each rank.
        input_splits: a list of ints, with the number of rows to send to each rank. They add up to `M`.
        group: a process group of `torch.distributed`, or None for the default group.

    Returns:
        The rows that arrive, `[sum(output_splits), K]`, dequantized to the dtype of `x`.

    Raises:
        ValueError, TypeError: `x` or the splits are wrong on this rank, or this process is not in `group`.
            The error is raised before this rank sends anything.

    Example:
        >>> rows = mxfp8_moe.all_to_all_dispatch(x, [3, 5], [3, 7], None)  # doctest: +SKIP
    """
    return _AllToAll.apply(x, *_checked_splits(x, output_splits, input_splits, group), group, True)


def all_to_all_combine(
    x: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], group: "dist.ProcessGroup | None"
) -> Tensor:
    """Exchanges rows among the ranks unquantized. The gradient travels back in MXFP8.

    The arguments, the result's shape and dtype, and the errors are those of `all_to_all_dispatch`.

    Example:
        >>> x = mxfp8_moe.all_to_all_combine(rows, [3, 7], [3, 5], None)  # doctest: +SKIP
    """
    return _AllToAll.apply(x, *_checked_splits(x, output_splits, input_splits, group), group, False)


def _checked_splits(
    x: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], group: "dist.ProcessGroup | None"
) -> tuple[list[int], list[int]]:
    """Checks everything that one rank can know, and returns the splits as lists.

    `x` must be quantizable even for the combine, or only its backward pass would find the mistake.
    """
    check_dtype("x", x, *_FLOATS)
    check_rank("x", x, ("M", "K"))
    if x.shape[1] % MXFP8.block[1] != 0:
        raise wrong_shape("x", x.shape, f"have K a multiple of {MXFP8.block[1]}")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("group must hold this process, but this process is not one of its ranks")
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
    # Dynamo drops the gradient of a Function's output that was written in place, so return a clone. The
    # compiler removes the clone later.
    return out.clone() if torch.compiler.is_compiling() else out


def _exchange_quantized(
    rows: Tensor, received: list[int], sent: list[int], group: "dist.ProcessGroup | None"
) -> Tensor:
    """Exchanges rows in MXFP8. Each row's scales follow its codes, so that one collective carries both."""
    packed = torch.cat([part.view(torch.uint8) for part in quantize_mxfp8_rows(rows)], 1)
    codes, scales = _exchange(packed, received, sent, group).tensor_split([rows.shape[1]], 1)
    return dequantize_mxfp8_rows(codes, scales, rows.dtype)


class _AllToAll(torch.autograd.Function):
    """An all-to-all that sends the rows in MXFP8 if `quantizes` is set, and otherwise their gradient."""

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
        # The gradient of an exchange is the reverse exchange. Going through `apply` keeps it differentiable.
        return _AllToAll.apply(gradient, *ctx.way_back, ctx.quantizes), *[None] * 4

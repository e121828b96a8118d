"""The plain FP8 ops. Each function gives an op's schema, and allocates its outputs under tracing."""

import torch
from torch import Tensor

from .._runtime.checks import check_rank
from .._runtime.library import native_op


def _results(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype, with_amax: bool) -> list[Tensor]:
    return [like.new_empty(shape, dtype=dtype), like.new_empty((), dtype=torch.float32)][: 1 + with_amax]


@native_op(quantized=False)
def cast_fp8(
    x: Tensor, dtype: torch.dtype, scale: Tensor | None = None, with_amax: bool = False
) -> list[Tensor]:
    return _results(x, x.shape, dtype, with_amax)


@native_op(quantized=False)
def fp8_matmul(
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    c: Tensor | None = None,
    beta: float = 1.0,
    out_scale: Tensor | None = None,
    with_amax: bool = False,
    exact: bool = False,
) -> list[Tensor]:
    check_rank("a", a, ("M", "K"))
    check_rank("b", b, ("K", "N"))
    return _results(a, (a.shape[0], b.shape[1]), out_dtype, with_amax)


@native_op(mutates=("c",))
def fp8_accumulate(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    exact: bool = False,
) -> None:
    pass

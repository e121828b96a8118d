"""The cast and the GEMM. A backward pass through either raises."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import check_dtype, check_flag, check_is_tensor, check_number, check_rank, wrong_shape
from ..layers.autograd import needs_gradient
from . import _ops

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_K_MULTIPLE = 32

Scale = Tensor | float | None


def cast(x: Tensor, dtype: torch.dtype, *, scale: Scale = None, return_amax: bool = False) -> Any:
    """Returns `x * scale`, rounded to `dtype`. Each of the two types is E4M3, E5M2, BF16, FP16 or FP32.

    What is too large saturates, and NaN stays NaN. `return_amax` adds the largest magnitude of `x`, in FP32:
    something saturated if that times `scale` passes `torch.finfo(dtype).max`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> fp8.cast(torch.tensor([1000.0]), torch.float8_e4m3fn).float()
        tensor([448.])
    """
    check_is_tensor("x", x)
    _check_is_dtype("dtype", dtype)
    check_flag("return_amax", return_amax)
    results = _ops.cast_fp8(x, dtype, _checked_scale("scale", scale, x), return_amax)
    return tuple(results) if return_amax else results[0]


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    scale_a: Scale = None,
    scale_b: Scale = None,
    alpha: float = 1.0,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    beta: float = 1.0,
    inplace: bool = False,
    out_dtype: torch.dtype | None = None,
    out_scale: Scale = None,
    return_amax: bool = False,
) -> Any:
    """Computes `alpha * (a * scale_a) @ (b * scale_b) + bias + beta * c`, from exact products summed in FP32.

    Args:
        a, b: `[M, K]` and `[K, N]`, each E4M3 or E5M2. Pass `.mT` to transpose one.
        scale_a, scale_b: FP32: one value, or one for each row of `a` and for each column of `b`.
        bias, c: `[N]` and `[M, N]`, in BF16, FP16 or FP32.
        inplace: write the result into `c`, as for a main gradient.
        out_dtype: any that `cast` takes. It defaults to that of `c`, else BF16.
        out_scale, return_amax: as `scale` and `return_amax` in `cast`.

    Returns:
        `[M, N]`, followed by its amax under `return_amax`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> a = torch.ones(8, 32).to(torch.float8_e4m3fn)
        >>> fp8.matmul(a, a.mT, scale_a=0.5)[0, 0].item()
        16.0
    """
    for name, operand, axes in (("a", a, ("M", "K")), ("b", b, ("K", "N"))):
        check_dtype(name, operand, *_FP8)
        check_rank(name, operand, axes)
    if b.shape[0] != a.shape[1]:
        raise wrong_shape("b", b.shape, f"be [K, N] with K = {a.shape[1]}, the width of a")
    for name, tensor in (("bias", bias), ("c", c)):
        if tensor is not None:
            check_is_tensor(name, tensor)
    check_number("alpha", alpha)
    check_number("beta", beta)
    check_flag("inplace", inplace)
    check_flag("return_amax", return_amax)
    if out_dtype is None:
        out_dtype = torch.bfloat16 if c is None else c.dtype
    _check_is_dtype("out_dtype", out_dtype)
    if inplace and (c is None or out_dtype != c.dtype or out_scale is not None or return_amax):
        raise ValueError(
            "inplace must be False with no c, another out_dtype, an out_scale or return_amax, but got True"
        )

    scales = _checked_scale("scale_a", scale_a, a), _checked_scale("scale_b", scale_b, a)
    if a.shape[1] == 0 or a.shape[1] % _K_MULTIPLE:
        a, b = _pad_k(a), _pad_k(b.mT).mT
    if inplace and not needs_gradient(a, b, *scales, bias, c):
        _ops.fp8_accumulate(c, a, b, *scales, bias, alpha, beta)
        return c
    out_scale = _checked_scale("out_scale", out_scale, a)
    results = _ops.fp8_matmul(a, b, out_dtype, *scales, bias, alpha, c, beta, out_scale, return_amax)
    if inplace and c is not None:
        return c.copy_(results[0])
    return tuple(results) if return_amax else results[0]


def _pad_k(matrix: Tensor) -> Tensor:
    padding = _K_MULTIPLE - matrix.shape[1] % _K_MULTIPLE
    if needs_gradient(matrix):
        # A view as bytes would cut it from the graph.
        return torch.nn.functional.pad(matrix.float(), (0, padding)).to(matrix.dtype)
    return torch.nn.functional.pad(matrix.view(torch.uint8), (0, padding)).view(matrix.dtype)


def _check_is_dtype(name: str, dtype: object) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, but got {dtype!r}")


def _checked_scale(name: str, scale: Scale, like: Tensor) -> Tensor | None:
    if isinstance(scale, int | float):
        return like.new_full((), scale, dtype=torch.float32)
    if scale is not None:
        check_dtype(name, scale, torch.float32)
    return scale

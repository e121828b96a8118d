"""`fp8.cast` and `fp8.matmul`, which check and pad their arguments for the ops of _ops.py."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import (
    check_dtype,
    check_flag,
    check_is_tensor,
    check_like,
    check_number,
    check_rank,
    wrong_shape,
)
from ..layers.autograd import needs_gradient
from . import _ops

FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_WIDE = torch.bfloat16, torch.float16, torch.float32
# The op `fp8_matmul` needs K and N to be multiples of these.
_K_MULTIPLE, _N_MULTIPLE = 32, 8

Scale = Tensor | float | None


def cast(x: Tensor, dtype: torch.dtype, *, scale: Scale = None, return_amax: bool = False) -> Any:
    """Computes `x * scale` in FP32, and rounds it to the nearest value of `dtype`, with ties to even.

    A finite value that is too large for `dtype` saturates. Inf saturates in FP8, and stays Inf in a wider
    dtype. NaN stays NaN. The function has no gradient, and a backward pass through it raises `RuntimeError`.

    Args:
        x: a tensor of any shape, in E4M3, E5M2, BF16, FP16 or FP32.
        dtype: any of the same five. E4M3 is `torch.float8_e4m3fn`, and E5M2 is `torch.float8_e5m2`.
        scale: a number, or an FP32 tensor with one value. None means 1.
        return_amax: also returns the amax, which is the largest magnitude of `x` before scaling, or NaN if
            any value is NaN. A value has saturated if `amax * scale` exceeds `torch.finfo(dtype).max`.

    Returns:
        A tensor with the shape of `x`. With `return_amax`, a tuple of that tensor and the amax, which is an
        FP32 scalar tensor.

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
    exact: bool = False,
) -> Any:
    """Computes `alpha * (a * scale_a) @ (b * scale_b) + bias + beta * c`, and rounds the result once.

    A scale of None means 1, and a `bias` or `c` of None adds nothing. The function has no gradient, and a
    backward pass through it raises `RuntimeError`.

    Args:
        a, b: `[M, K]` and `[K, N]`, in any pairing of E4M3 and E5M2. One of the two may be BF16 instead. If
            `b` is in FP8, `N` is a multiple of 8. Pass `.mT` to transpose an operand.
        scale_a: a number, or an FP32 tensor with one value, or one for each row of `a`: `[M, 1]` or `[M]`.
        scale_b: a number, or an FP32 tensor with one value, or one for each column of `b`: `[1, N]` or `[N]`.
        alpha, beta: numbers. With `beta=0`, the values of `c` are not read.
        bias, c: `[N]` and `[M, N]`, in BF16, FP16 or FP32.
        inplace: writes the result into `c` and returns `c`, for example to accumulate a gradient in FP32. It
            cannot be combined with `out_scale`, `return_amax`, or an `out_dtype` other than that of `c`.
        out_dtype: E4M3, E5M2, BF16, FP16 or FP32. The default is the dtype of `c`, or BF16 without a `c`.
            Only an FP8 result saturates, and Inf becomes NaN in it.
        out_scale: a number, or an FP32 tensor with one value, that multiplies the result before rounding.
        return_amax: also returns the largest magnitude of the result before `out_scale`, as `cast` does.
        exact: keeps two FP8 operands off Hopper's FP8 tensor cores, whose sums have fewer bits than FP32. The
            GEMM then runs on the BF16 tensor cores, which have half the peak rate. The option changes nothing
            on other back ends.

    Returns:
        `[M, N]` in `out_dtype`. With `return_amax`, a tuple of that tensor and the amax.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> a = torch.ones(8, 32).to(torch.float8_e4m3fn)
        >>> fp8.matmul(a, a.mT, scale_a=0.5)[0, 0].item()
        16.0
    """
    for name, operand, axes in (("a", a, ("M", "K")), ("b", b, ("K", "N"))):
        check_dtype(name, operand, *FP8, torch.bfloat16)
        check_rank(name, operand, axes)
    if a.dtype == torch.bfloat16:
        check_dtype("b", b, *FP8)
    if b.shape[0] != a.shape[1]:
        raise wrong_shape("b", b.shape, f"be [K, N] with K = {a.shape[1]}, the width of a")
    for name, tensor in (("bias", bias), ("c", c)):
        if tensor is not None:
            check_is_tensor(name, tensor)
    check_number("alpha", alpha)
    check_number("beta", beta)
    check_flag("inplace", inplace)
    check_flag("exact", exact)
    check_flag("return_amax", return_amax)
    if out_dtype is None:
        out_dtype = torch.bfloat16 if c is None else c.dtype
    _check_is_dtype("out_dtype", out_dtype)
    if inplace and (c is None or out_dtype != c.dtype or out_scale is not None or return_amax):
        raise ValueError(
            "inplace=True writes the result into c, so it needs a c, and cannot be combined with out_scale, "
            "return_amax or an out_dtype other than that of c"
        )

    scales = _checked_scale("scale_a", scale_a, a), _checked_scale("scale_b", scale_b, a)
    if a.shape[1] == 0 or a.shape[1] % _K_MULTIPLE:
        a, b = _pad_k(a), _pad_k(b.mT).mT
    out_scale = _checked_scale("out_scale", out_scale, a)
    if b.dtype == torch.bfloat16:
        results = _finished(_by_bf16(a, b, *scales, alpha), bias, c, beta, out_dtype, out_scale, return_amax)
    elif inplace and not needs_gradient(a, b, *scales, bias, c):
        _ops.fp8_accumulate(c, a, b, *scales, bias, alpha, beta, exact)
        return c
    else:
        results = _ops.fp8_matmul(
            a, b, out_dtype, *scales, bias, alpha, c, beta, out_scale, return_amax, exact
        )
    if inplace and c is not None:
        return c.copy_(results[0])
    return tuple(results) if return_amax else results[0]


def _by_bf16(a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None, alpha: float) -> Tensor:
    """Returns the scaled product in FP32, for a `b` in BF16.

    Only a kernel's first operand can be BF16, so this computes `b.mT @ a.mT` and transposes the result. The
    rows of `a` become that GEMM's N, and are padded to suit it.
    """
    rows, columns = a.shape[0], b.shape[1]
    for name, scale, shape in (("scale_a", scale_a, (rows, 1)), ("scale_b", scale_b, (1, columns))):
        if scale is not None and scale.numel() != 1 and scale.shape not in (shape, (shape[0] * shape[1],)):
            raise wrong_shape(name, scale.shape, f"have shape {list(shape)}, or one value")
    padding = _N_MULTIPLE - rows % _N_MULTIPLE
    if scale_a is not None and scale_a.numel() != 1:
        scale_a = torch.nn.functional.pad(scale_a.flatten(), (0, padding))
    scale_b = None if scale_b is None else scale_b.flatten()
    transposed = _ops.fp8_matmul(
        b.mT, _padded(a, (0, 0, 0, padding)).mT, torch.float32, scale_b, scale_a, None, alpha
    )
    return transposed[0].mT[:rows].contiguous()


def _finished(
    product: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    beta: float,
    out_dtype: torch.dtype,
    out_scale: Tensor | None,
    with_amax: bool,
) -> list[Tensor]:
    """Applies the epilogue of `fp8_matmul` to an FP32 product: the bias, `c`, the scale and the cast."""
    for name, addend, shape, factor in (("bias", bias, product.shape[1:], 1), ("c", c, product.shape, beta)):
        if addend is not None:
            check_dtype(name, addend, *_WIDE)
            check_like(name, addend, addend.dtype, shape, product)
            product = product + factor * addend.float() if factor else product
    # The cast op checks the dtype and the scale, and finds the amax. Its values need two corrections, because
    # `matmul` lets a wider dtype overflow, and turns Inf into NaN in FP8, where the cast saturates both.
    saturated, *amax = _ops.cast_fp8(product, out_dtype, out_scale, with_amax)
    result = product if out_scale is None else product * out_scale.view(())
    if out_dtype in FP8:
        result = saturated.float().where(product.isfinite(), torch.nan)
    return [result.to(out_dtype), *amax]


def _pad_k(matrix: Tensor) -> Tensor:
    return _padded(matrix, (0, _K_MULTIPLE - matrix.shape[1] % _K_MULTIPLE))


def _padded(matrix: Tensor, padding: tuple[int, ...]) -> Tensor:
    """Pads with zeros. An FP8 matrix is padded as bytes, or through FP32 if it needs a gradient."""
    if matrix.dtype not in FP8:
        return torch.nn.functional.pad(matrix, padding)
    if needs_gradient(matrix):
        # A view as bytes would detach the matrix, and a backward pass would skip it instead of raising.
        return torch.nn.functional.pad(matrix.float(), padding).to(matrix.dtype)
    return torch.nn.functional.pad(matrix.view(torch.uint8), padding).view(matrix.dtype)


def _check_is_dtype(name: str, dtype: object) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, but got {dtype!r}")


def _checked_scale(name: str, scale: Scale, like: Tensor) -> Tensor | None:
    if isinstance(scale, int | float):
        return like.new_full((), scale, dtype=torch.float32)
    if scale is not None:
        check_dtype(name, scale, torch.float32)
    return scale

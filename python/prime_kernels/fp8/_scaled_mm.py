"""An implementation of `torch._scaled_mm` for GPUs that have no FP8 tensor cores."""

import functools
import os
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import check_dtype
from ._functions import FP8, matmul

# The compute capability of Ada, the first generation with FP8 tensor cores.
_LEAST_CAPABILITY = 8, 9


def enable_scaled_mm() -> None:
    """Makes `torch._scaled_mm` work on GPUs that have no FP8 tensor cores, such as the A100.

    For the rest of the process, `torch._scaled_mm` runs `fp8.matmul` on such a GPU. It takes every pairing of
    E4M3 and E5M2, with one FP32 scale for each operand, or one for each row of `a` and each column of `b`. It
    refuses block scales.

    A GPU from Ada on keeps torch's own kernel, unless `PRIME_KERNELS_BACKEND=sm80` forces the portable back
    end. `torch.nn.functional.scaled_mm` is a different op, and does not change. A second call does nothing.

    Example:
        >>> fp8.enable_scaled_mm()
    """
    _registration()


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Takes the arguments of `torch._scaled_mm`. As in torch, `scale_result` scales only an FP8 result."""
    check_dtype("a", a, *FP8)
    check_dtype("b", b, *FP8)
    dtype = out_dtype or (a if out is None else out).dtype
    out_scale = scale_result if dtype in FP8 else None
    result = matmul(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias, out_dtype=dtype, out_scale=out_scale)
    return result if out is None else out.resize_(result.shape).copy_(result)


@functools.cache
def _registration() -> torch.library.Library:
    """Overrides torch's CUDA kernels, once. They stay overridden as long as the cache holds the library."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("_scaled_mm", "_scaled_mm.out"):
        kernel = functools.partial(_dispatch, torch.library.get_kernel(f"aten::{name}", "CUDA"))
        library.impl(name, kernel, "CUDA", with_keyset=True, allow_override=True)
    return library


def _dispatch(torchs_kernel: Any, keys: Any, a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    is_forced = os.environ.get("PRIME_KERNELS_BACKEND") == "sm80"
    if is_forced or torch.cuda.get_device_capability(a.device) < _LEAST_CAPABILITY:
        return scaled_mm(a, *args, **kwargs)
    return torchs_kernel.call_boxed(keys, a, *args, **kwargs)

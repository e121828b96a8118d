"""A kernel that only holds multiprocessors."""

import triton
from triton.language.extra.cuda import globaltimer


def _spin(nanoseconds):  # type: ignore[no-untyped-def]
    end = globaltimer() + nanoseconds
    now = globaltimer()
    while now < end:
        now = globaltimer()


_KERNEL = triton.jit(_spin, do_not_specialize=["nanoseconds"])


def hold(blocks: int, nanoseconds: int) -> None:
    """A block of 1024 threads leaves too few registers for one of a wide GEMM."""
    if blocks:
        _KERNEL[(blocks,)](nanoseconds, num_warps=32)

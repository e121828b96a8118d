"""A Triton kernel that occupies SMs for a given time and does no work. sharing.py runs it beside a GEMM."""

import triton
from triton.language.extra.cuda import globaltimer


def _spin(nanoseconds):  # type: ignore[no-untyped-def]
    end = globaltimer() + nanoseconds
    now = globaltimer()
    while now < end:
        now = globaltimer()


_KERNEL = triton.jit(_spin, do_not_specialize=["nanoseconds"])


def hold(blocks: int, nanoseconds: int) -> None:
    """Launches `blocks` thread blocks that each spin for `nanoseconds`.

    Each has 1024 threads, which leaves its SM too few registers for a thread block of the wide GEMM.
    """
    if blocks:
        _KERNEL[(blocks,)](nanoseconds, num_warps=32)

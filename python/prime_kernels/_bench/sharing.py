"""The benchmark's rows for a GEMM that runs while another kernel occupies some SMs, as NCCL's kernels do."""

import statistics
from functools import partial

import torch

from .row import Row, Timing
from .rows import raw_bf16_gemm
from .shapes import Projection
from .timing import device_us


def beside(held: int, case: Projection) -> Timing:
    """Times the GEMM while `held` SMs are occupied.

    The baseline is the ideal: the GEMM's time alone, multiplied by the ratio of all SMs to the free SMs.
    """
    from .holding import hold

    call = raw_bf16_gemm(case)
    other, count = torch.cuda.Stream(), torch.cuda.get_device_properties(case.device).multi_processor_count
    times: dict[int, list[float]] = {0: [], held: []}
    nanoseconds = int(3e3 * device_us(call, case.device)) + 1_000_000
    hold(held, 0)
    for blocks in [*times] * 15:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            hold(blocks, nanoseconds)
        # Delay this stream until the other stream's kernel has started, and the host has enqueued the GEMM.
        hold(1, 300_000)
        start.record()
        call()
        end.record()
        torch.cuda.synchronize()
        times[blocks].append(1e3 * start.elapsed_time(end))
    alone, shared = map(statistics.median, times.values())
    return Timing(shared, alone * count / (count - held), 100 * (shared / alone - 1), "% longer than alone")


SHARING_ROWS = tuple(
    Row(
        f"bf16_gemm_{held}_held",
        "nvfp4_moe",
        "its share of the GPU",
        partial(beside, held),
        ("sm90",),
        "triton",
    )
    for held in (1, 16)
)

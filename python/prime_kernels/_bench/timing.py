"""The benchmark's ways to time a call. Times are in microseconds, and are medians except in `kernels_us`."""

import functools
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

Call = Callable[[], object]

_GRAPH_CALLS = 10

# The names of the values of three enums, in the order of csrc/abi/, to make kernels' names readable.
_ENUMS = {
    "PkProduct": ("forward", "input_gradient", "weight_gradient", "weight_gradient"),
    "PkFormat": (
        "bf16",
        "nvfp4",
        "mxfp8",
        "e4m3",
        "e5m2",
        "nvfp4_shuffled",
        "fp8_block",
        "mxfp4",
        "nvfp4_rounded",
    ),
    "PkEpilogueKind": ("store", "activate", "differentiate"),
}


def device_us(call: Call, device: torch.device) -> float:
    """Times a call between CUDA events, with L2 flushed before it. On the CPU, takes the wall time."""
    if device.type == "cpu":
        call()
        return statistics.median(_wall_us(call, 1) for _ in range(3))
    return by_turns_us([call])[0]


def by_turns_us(calls: list[Call], repeats: int = 15) -> list[float]:
    """Times several calls as `device_us` does, in alternation.

    All the calls then see the same GPU clock speeds, so even a small difference between them shows.
    """
    for call in calls * 3:
        call()
    torch.cuda.synchronize()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in calls * repeats]
    for call, (start, end) in zip(calls * repeats, events, strict=True):
        _flush()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    times = [1e3 * start.elapsed_time(end) for start, end in events]
    return [statistics.median(times[index :: len(calls)]) for index in range(len(calls))]


def graph_us(call: Call) -> float:
    """Times a call that is too short for CUDA events.

    It replays a CUDA graph of ten calls, each after an L2 flush, and subtracts a graph of the flushes alone.
    """
    for _ in range(3):
        call()
    both, alone = by_turns_us([_flushed_graph(call).replay, _flushes().replay], 9)
    if both <= alone:
        raise ValueError("A short call cannot be timed while other work runs on the GPU: stop that work.")
    return (both - alone) / _GRAPH_CALLS


@functools.cache
def _flushes() -> torch.cuda.CUDAGraph:
    return _flushed_graph(lambda: None)


def _flushed_graph(call: Call) -> torch.cuda.CUDAGraph:
    _flush()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_GRAPH_CALLS):
            _flush()
            call()
    return graph


def kernels_us(call: Call) -> dict[str, float]:
    """Profiles one call, and returns the GPU time of each kernel, in the order of their first launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    times: dict[str, float] = defaultdict(float)
    launches = [event for event in profile.events() if event.device_type.name == "CUDA"]
    for event in sorted(launches, key=lambda event: event.time_range.start):
        times[_short_name(event.name)] += event.time_range.elapsed_us()
    return dict(times)


def peak_bytes(call: Call) -> int:
    """Returns the most GPU memory that one call allocates on top of what was allocated before it."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _short_name(kernel: str) -> str:
    """Strips the namespaces and parameters from a kernel's name, and spells out its enum arguments."""
    if "prime_kernels" not in kernel:
        return "torch's own"
    name = re.sub(r"void |\(anonymous namespace\)::|\w+::|\([\w, *&]*\)$| ", "", kernel)
    for kind, values in _ENUMS.items():
        for number, value in enumerate(values):
            name = name.replace(f"({kind}){number}", value)
    return re.sub(r"\(\w+\)(?=\d)|\([\w,*&]*\)$", "", name)


def host_us(calls: dict[str, Call]) -> dict[str, float]:
    """Returns the host time to enqueue each call. The calls alternate, in bursts that fit the GPU's queue."""
    bursts: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(21):
        for name, call in calls.items():
            torch.cuda.synchronize()
            bursts[name].append(_wall_us(call, 50))
    return {name: statistics.median(times) for name, times in bursts.items()}


@functools.cache
def copy_bytes_per_us(device: torch.device) -> float:
    """Returns the bandwidth of a large device copy, counting the bytes read and the bytes written."""
    source = torch.empty(1 << 30, device=device, dtype=torch.bfloat16).normal_()
    return 2 * source.nbytes / device_us(functools.partial(torch.empty_like(source).copy_, source), device)


def _wall_us(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return 1e6 * (time.perf_counter() - start) / repeats


def _flush() -> None:
    # Evict L2 by reading 256 MiB. A write would leave dirty lines for the timed call to write back.
    _flush_buffer().sum()


@functools.cache
def _flush_buffer() -> Tensor:
    return torch.ones(64 << 20, device="cuda")

"""Streams, threads, long runs, and running out of memory."""

import gc
import itertools
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from conftest import DIRT
from dense import Dense
from layers import Layer
from support import GEMMS, Problem, assert_same_bits

from prime_kernels import fp8, moe, rmsnorm_quantize

MIB = 1 << 20


def workload(device, tokens):
    """A call of each family, on fresh values, as a function of how many of the tokens it takes."""
    layer, dense = Layer.random(device, tokens, dim=64, inner=64), Dense.random(device, tokens, 2048, 32)
    problem = Problem.random(device, (tokens,) + (0,) * 3, 64, 40)

    def run(count=tokens):
        offsets = torch.arange(1, 5, dtype=torch.int32, device=device) * count // 4
        some, x = (
            problem.but(matrix=problem.matrix[:count], gradient=problem.gradient[:count], offsets=offsets),
            dense.x[:count],
        )
        codes, amax = fp8.cast(x, torch.float8_e4m3fn, return_amax=True)
        return [
            *some.step(GEMMS["nvfp4-dequant_bf16"]),
            *layer.of_tokens(slice(count)).step(recipe="mxfp8"),
            layer.of_tokens(slice(count)).forward(recipe="nvfp4"),
            dense.but(x=rmsnorm_quantize(x, dense.x[0], x)[0]).forward(
                activation="gelu", batch_invariant=False
            ),
            fp8.matmul(codes, codes[:1].expand(8, -1).mT, scale_a=amax, out_dtype=torch.float32),
        ]

    return run


def test_two_streams_give_their_serial_results(gpu, undirtied_memory):
    runs, streams = [workload(gpu, tokens) for tokens in (3000, 40)], [torch.cuda.Stream() for _ in range(2)]
    want, got = [run() for run in runs], []
    torch.cuda.synchronize()
    for stream in streams:
        # The work piles up behind this, so the two really run together.
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
    for run, stream in [*zip(runs, streams, strict=True)] * 6:
        with torch.cuda.stream(stream):
            got.append(run())
    torch.cuda.synchronize()
    assert_same_bits(got, want * 6)


@pytest.mark.parametrize("own_streams", [False, True])
def test_two_threads_give_their_serial_results(device, own_streams, undirtied_memory):
    runs, on_gpu = [workload(device, tokens) for tokens in (700, 40)], device.type == "cuda"
    want, synchronize = [run() for run in runs], torch.cuda.synchronize if on_gpu else lambda: None

    def repeat(run):
        with torch.cuda.stream(torch.cuda.Stream()) if own_streams and on_gpu else nullcontext():
            return [run() for _ in range(10)]

    synchronize()
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(repeat, runs))
    synchronize()
    assert_same_bits(got, [[results] * 10 for results in want])


def memory_in_use(device):
    """On the host, in torch's tensors, and on the GPU outside torch."""
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    if device.type == "cpu":
        return host, 0, 0
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    # Other workers share the GPU.
    outside = 0 if "PYTEST_XDIST_WORKER" in os.environ else total - free - torch.cuda.memory_reserved()
    return host, torch.cuda.memory_allocated(), outside


def test_a_thousand_new_sizes_leave_memory_flat(device):
    run = workload(device, 1100)
    # Each kernel is loaded at its first launch.
    for count in (*range(1, 20), *range(20, 1100, 30), 1100):
        run(count)
    before = memory_in_use(device)
    for count in range(100, 1100, 1 if device.type == "cuda" else 10):
        run(count)
    host, tensors, outside = (
        after - start for start, after in zip(before, memory_in_use(device), strict=True)
    )
    # The CPU's own tensors come from malloc, which keeps some of what it is given back.
    assert host < (4 if device.type == "cuda" else 48) * MIB and tensors <= 0 and outside <= 0


def test_after_any_allocation_fails_the_next_call_works(device, monkeypatch):
    run = workload(device, 9)
    want = run()
    for allowed in itertools.count():
        monkeypatch.setitem(DIRT, "allowed", allowed)
        try:
            got = run()
            break
        except torch.OutOfMemoryError:
            continue
    assert allowed > 40
    assert_same_bits(got, want)


def test_running_out_of_memory_raises_torchs_error(gpu):
    layer = Layer.random(gpu, dim=1024)
    want = layer.forward(recipe="nvfp4")
    huge = {name: getattr(layer, name)[:1].expand(1 << 20, -1) for name in ("x", "topk_ids", "topk_weights")}
    torch.cuda.empty_cache()
    # Room for the codes, and not for the dense copy of x that comes after them.
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 1024 * MIB) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            moe(**layer.arguments() | huge, recipe="nvfp4")
        assert_same_bits(layer.forward(recipe="nvfp4"), want)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

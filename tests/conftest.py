import contextlib
import functools
import math
import os

import pytest
import torch
import torch.distributed as dist
from support import TILES, join

import prime_kernels
from prime_kernels._runtime import torch_private

# On Hopper, a build with emulators also runs sm120, with its block-scaled instruction emulated.
BACKENDS = ("cpu", "sm80", "sm90", "sm100", "sm110", "sm120")

# On a GPU, transformers would fetch kernels from the hub for the layers that are not ours.
os.environ["USE_HUB_KERNELS"] = "0"


def pytest_addoption(parser):
    parser.addoption("--trials", type=int, default=200, help="how many random calls test_trials.py makes")
    parser.addoption(
        "--untouched", action="store_true", help="do not fill new memory, so that initcheck sees it"
    )


def pytest_configure(config):
    if config.getoption("untouched"):
        DIRT["byte"] = None


@functools.cache
def pass_first_run(name):
    ones = torch.ones(1, 8, 8, dtype=torch.bfloat16, device="cuda")
    torch.ops.prime_rl.grouped_bf16_gemm(ones[0], ones, ones[0, 0, :1].int())


def select_backend(name, monkeypatch):
    """Routes calls to the back end `name`, and returns its device. Skips where it cannot run."""
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    name, _, tile = name.partition("-")
    monkeypatch.setenv("PRIME_KERNELS_BACKEND", name)
    monkeypatch.setenv("PRIME_KERNELS_TILE", tile)
    if "PRIME_KERNELS_BACKEND must" in (prime_kernels.unavailable_reason("nvfp4_moe") or ""):
        pytest.skip(f"this GPU and build have no {name} back end")
    pass_first_run(name)
    assert prime_kernels.backend("cuda") == name
    return torch.device("cuda", torch.cuda.current_device())


def pytest_generate_tests(metafunc):
    """Small problems take narrow tiles. A module may ask for more, by its FORCED_TILES."""
    forced = [
        f"{name}-{tile}" for name in ("sm80", "sm90") for tile in getattr(metafunc.module, "FORCED_TILES", ())
    ]
    forced += ["sm120-wide"] * ("sm90-wide" in forced)
    for fixture, names in (("device", BACKENDS), ("gpu", BACKENDS[1:])):
        chosen = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
        if fixture in metafunc.fixturenames and fixture not in chosen:
            metafunc.parametrize(fixture, [*names, *forced], indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    return select_backend(request.param, monkeypatch)


@pytest.fixture
def gpu(request, monkeypatch):
    return select_backend(request.param, monkeypatch)


@pytest.fixture
def each_backend(monkeypatch):
    """Selects each of the GPU's back ends in turn, or the one that is forced. With no GPU, the CPU."""
    forced = os.environ.get("PRIME_KERNELS_BACKEND")
    names = BACKENDS[:1] if not torch.cuda.is_available() else [forced] if forced else BACKENDS[1:]

    def backends():
        for name in names:
            with contextlib.suppress(pytest.skip.Exception):
                yield name, select_backend(name, monkeypatch)

    return backends


@pytest.fixture
def each_tile(device, monkeypatch):
    """Forces each tile in turn, then none."""

    def tiles():
        for tile in (*(TILES if device.type == "cuda" else ()), ""):
            monkeypatch.setenv("PRIME_KERNELS_TILE", tile)
            yield tile

    return tiles


@pytest.fixture
def launches(undirtied_memory):
    """Gives the names of the kernels that a call launches."""

    def names(call):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        events = [event for event in profile.events() if event.device_type.name == "CUDA"]
        return [event.name for event in sorted(events, key=lambda event: event.time_range.start)]

    return names


@pytest.fixture
def one_rank(device, tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    join("gloo" if device.type == "cpu" else "nccl", tmp_path, 0, 1)
    yield
    dist.destroy_process_group()


# What new memory is filled with, and how many more allocations succeed.
DIRT = {"byte": 0xFF, "allowed": math.inf}


def dirtying(allocate):
    def allocate_dirty(*arguments):
        if DIRT["allowed"] == 0:
            raise torch.OutOfMemoryError
        DIRT["allowed"] -= 1
        tensor = allocate(*arguments)
        if DIRT["byte"] is not None:
            tensor.untyped_storage().fill_(DIRT["byte"])
        return tensor

    return allocate_dirty


# The ops allocate through these. 0xFF is NaN in every format, so a byte left unwritten shows.
for name in ("empty_on_cpu", "empty_on_current_gpu"):
    setattr(torch_private, name, dirtying(getattr(torch_private, name)))


@pytest.fixture
def zeroed_memory(monkeypatch):
    """For tests that want NaN, which dirty memory would pass for."""
    monkeypatch.setitem(DIRT, "byte", 0)


@pytest.fixture
def undirtied_memory(monkeypatch):
    """For tests of what is launched, and of how launches overlap."""
    monkeypatch.setitem(DIRT, "byte", None)


@pytest.fixture(autouse=True)
def seeded_and_deterministic():
    """RL runs often set this mode, in which torch cannot make an FP4 tensor."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)

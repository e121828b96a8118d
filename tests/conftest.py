import prime_kernels
import pytest
import torch

BACKENDS = ("cpu", "sm80", "sm90")


def select_backend(name, monkeypatch):
    """Routes calls to the back end `name`, and returns its device. Skips where it cannot run."""
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if name == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("PRIME_KERNELS_BACKEND", name)
    assert prime_kernels.backend("cuda") == name
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    return select_backend(request.param, monkeypatch)


@pytest.fixture(params=BACKENDS[1:])
def gpu(request, monkeypatch):
    return select_backend(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def dirty_memory():
    """In this mode torch fills each new tensor with NaN or 0xFF, so a byte left unwritten shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)

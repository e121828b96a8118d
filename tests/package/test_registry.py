"""The registry, and the package as a new process sees it."""

import pytest
import torch
from support import run_python

import prime_kernels


def test_the_manifest_lists_every_registered_op():
    registered = {
        name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if "prime_rl::" in name
    }
    assert registered == {op for kernel in prime_kernels.KERNELS for op in prime_kernels.spec(kernel).ops}


def test_a_spec():
    spec = prime_kernels.spec("nvfp4_moe")
    assert spec.name == "nvfp4_moe" and "NVFP4" in spec.description
    assert "grouped_nvfp4_gemm" in spec.ops and {"8.0", "9.0a"} <= set(spec.archs)
    assert all(map(spec.supports, [(8, 0), (8, 9), (9, 0), (10, 3), (12, 1), (14, 0)]))
    assert not spec.supports((7, 5))


def test_every_kernel_loads(device):
    assert prime_kernels.status(device) == dict.fromkeys(prime_kernels.KERNELS, "available")
    for name in prime_kernels.KERNELS:
        assert prime_kernels.is_built(name) and prime_kernels.is_available(name, device)
        assert prime_kernels.load(name, device) is getattr(prime_kernels, name)


@pytest.mark.parametrize("function", ["spec", "load", "is_built", "is_available", "unavailable_reason"])
def test_an_unknown_kernel_is_a_key_error(function):
    with pytest.raises(KeyError, match=r"unknown kernel 'fp2_moe'.*nvfp4_moe"):
        getattr(prime_kernels, function)("fp2_moe")


@pytest.mark.parametrize("place", ["meta", "cuda:99", 99])
def test_an_unusable_device_gets_one_sentence_with_a_cure(place):
    reason = prime_kernels.unavailable_reason("nvfp4_moe", place)
    assert ": " in reason and reason.endswith(".") and ". " not in reason
    assert not prime_kernels.is_available("nvfp4_moe", place)
    assert prime_kernels.status(place)["nvfp4_moe"] == reason
    with pytest.raises(RuntimeError) as raised:
        prime_kernels.load("nvfp4_moe", place)
    assert str(raised.value) == reason


def test_an_unknown_forced_back_end_is_refused(gpu, monkeypatch):
    monkeypatch.setenv("PRIME_KERNELS_BACKEND", "volta")
    with pytest.raises(ValueError, match=r'PRIME_KERNELS_BACKEND must be sm80.*"volta"'):
        prime_kernels.nvfp4_moe.quantize_weights(torch.ones(1, 32, 8, dtype=torch.bfloat16, device=gpu))


def test_importing_and_asking_start_no_cuda_context():
    script = (
        "import torch, prime_kernels\n"
        "prime_kernels.status(), prime_kernels.backend(), torch.ops.prime_rl.grouped_nvfp4_gemm\n"
        "started = torch.cuda.is_available() and torch._C._cuda_hasPrimaryContext(0)\n"
        "print(started or torch.cuda.is_initialized())"
    )
    assert run_python("-c", script).stdout == "False\n"


def test_with_no_visible_gpu_the_cpu_is_the_default(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = "import prime_kernels as p; print(p.backend(), p.unavailable_reason('nvfp4_moe', 'cuda'))"
    output = run_python("-c", script).stdout
    assert output.startswith("cpu ") and "driver" in output and "use the CPU" in output

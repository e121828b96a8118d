"""What this machine is, and whether the kernels give right answers on it."""

import platform
from collections.abc import Iterator
from types import ModuleType

import torch

from . import _native
from ._registry import KERNELS, backend, is_available, is_built, load


def describe_machine(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        name = "{} (compute capability {}.{})".format(
            torch.cuda.get_device_name(device), *torch.cuda.get_device_capability(device)
        )
    else:
        name = f"{platform.machine()} CPU"
    driver = _native.driver_cuda_version()
    archs = dict.fromkeys(arch for kernel in KERNELS for arch in _native.built_archs(kernel) or ())
    return {
        "prime-kernels": f"{_native.VERSION}, built for {', '.join(['the CPU', *archs])}",
        "torch": f"{torch.__version__}, {torch.get_num_threads()} CPU threads",
        "device": name,
        "driver": f"CUDA {driver}" if driver else "none",
        "back end": backend(device) if any(is_available(kernel, device) for kernel in KERNELS) else "none",
    }


def self_test(device: torch.device) -> list[str]:
    """Runs a small ragged problem forward and backward in each kernel, and says what was wrong."""
    faults = []
    for kernel in filter(is_built, KERNELS):
        faults += [f"{kernel}: {fault}" for fault in _test_grouped_gemm(load(kernel, device), device)]
    return faults


def _test_grouped_gemm(module: ModuleType, device: torch.device) -> Iterator[str]:
    generator = torch.Generator().manual_seed(0)
    sizes = [3, 0, 130, 67]
    offsets = torch.tensor(sizes).cumsum(0).int().to(device)

    noise = torch.randn(4, 160, 136, generator=generator).bfloat16()
    on_device, on_cpu = (module.quantize_weights(noise.to(place)).dequantize() for place in (device, "cpu"))
    if not torch.equal(on_device.cpu(), on_cpu):
        yield "quantized values differ from the CPU's"

    # Every format holds these exactly, along any axis.
    matrix, weight, gradient = (
        torch.randint(-1, 2, shape, generator=generator).double()
        for shape in ((200, 160), (4, 160, 136), (200, 136))
    )
    exact = matrix.requires_grad_(), weight.requires_grad_()
    want = torch.cat([rows @ expert for rows, expert in zip(matrix.split(sizes), weight, strict=True)])
    leaves = [part.detach().to(device, torch.bfloat16).requires_grad_() for part in exact]
    got = module.grouped_gemm(*leaves, offsets)
    for name, result, reference in zip(
        ("output", "input gradient", "weight gradient"),
        (got, *torch.autograd.grad(got, leaves, gradient.to(got))),
        (want, *torch.autograd.grad(want, exact, gradient)),
        strict=True,
    ):
        if not (error := relative_error(result, reference)) < 5e-3:
            yield f"the {name} has a relative error of {error:.2g}"


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    got, want = got.detach().float(), want.detach().to(got.device, torch.float32)
    return float((got - want).norm() / want.norm())

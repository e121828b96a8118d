"""What this machine is, and whether the kernels give right answers on it."""

import platform

import torch

from . import _native, nvfp4_moe
from ._registry import KERNELS, backend, is_available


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
    """Runs a small ragged problem forward and backward, and says what was wrong, if anything."""
    generator = torch.Generator().manual_seed(0)
    sizes = [3, 0, 130, 67]
    matrix, weight, gradient = (
        torch.randn(shape, generator=generator).bfloat16()
        for shape in ((200, 160), (4, 160, 136), (200, 136))
    )
    offsets = torch.tensor(sizes).cumsum(0).int()

    def round_trip(place: torch.device | str) -> list[torch.Tensor]:
        rows = nvfp4_moe.quantize_activations(matrix.to(place), offsets.to(place))
        return [part.dequantize().cpu() for part in (rows, nvfp4_moe.quantize_weights(weight.to(place)))]

    rounded = round_trip("cpu")
    faults = (
        []
        if all(map(torch.equal, round_trip(device), rounded))
        else ["quantized values differ from the CPU's"]
    )

    exact = [part.double().requires_grad_() for part in rounded]
    want = torch.cat([rows @ expert for rows, expert in zip(exact[0].split(sizes), exact[1], strict=True)])
    leaves = [part.to(device).requires_grad_() for part in (matrix, weight)]
    got = nvfp4_moe.grouped_gemm(leaves[0], leaves[1], offsets.to(device))
    for name, result, reference in zip(
        ("output", "input gradient", "weight gradient"),
        (got, *torch.autograd.grad(got, leaves, gradient.to(device))),
        (want, *torch.autograd.grad(want, exact, gradient.double())),
        strict=True,
    ):
        if not (error := relative_error(result, reference)) < 5e-3:
            faults.append(f"the {name} has a relative error of {error:.2g}")
    return faults


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    got, want = got.detach().float(), want.detach().to(got.device, torch.float32)
    return float((got - want).norm() / want.norm())

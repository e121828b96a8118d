"""The description of the machine and the self-test that `python -m prime_kernels` prints.

Each `_test_` function runs one small problem, and yields a sentence for each result that is wrong.
"""

import platform
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor

from . import _native
from ._runtime.registry import KERNELS, backend, is_available, is_built, load
from .layers.experts import moe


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
    """Runs a small problem through each kernel that is built, and returns a list of the faults."""
    faults = []
    for kernel in filter(is_built, KERNELS):
        faults += [f"{kernel}: {fault}" for fault in _TESTS[kernel](load(kernel, device), device)]
    return faults


def _test_grouped_gemm(module: ModuleType, device: torch.device) -> Iterator[str]:
    generator = torch.Generator().manual_seed(0)
    sizes = [3, 0, 130, 67]
    offsets = torch.tensor(sizes).cumsum(0).int().to(device)

    noise = torch.randn(4, 160, 136, generator=generator).bfloat16()
    on_device, on_cpu = (module.quantize_weights(noise.to(place)).dequantize() for place in (device, "cpu"))
    if not torch.equal(on_device.cpu(), on_cpu):
        yield "quantized values differ from the CPU's"

    # Every format holds -1, 0 and 1 exactly, along any axis, so quantization adds no error to this test.
    matrix, weight, gradient = (
        torch.randint(-1, 2, shape, generator=generator).double()
        for shape in ((200, 160), (4, 160, 136), (200, 136))
    )
    exact = matrix.requires_grad_(), weight.requires_grad_()
    want = torch.cat([rows @ expert for rows, expert in zip(matrix.split(sizes), weight, strict=True)])
    leaves = [part.detach().to(device, torch.bfloat16).requires_grad_() for part in exact]
    got = module.grouped_gemm(*leaves, offsets)
    yield from _compare(
        ("output", "input gradient", "weight gradient"),
        (got, *torch.autograd.grad(got, leaves, gradient.to(got))),
        (want, *torch.autograd.grad(want, exact, gradient)),
        5e-3,
    )


def _test_layer(_: ModuleType, device: torch.device) -> Iterator[str]:
    generator = torch.Generator().manual_seed(0)
    shapes = (70, 96), (4, 128, 96), (4, 96, 64), (70, 2)
    exact = [
        (torch.randn(shape, generator=generator) / 4).bfloat16().double().requires_grad_() for shape in shapes
    ]
    x, gate_up, down, weights = exact
    ids = torch.randint(4, weights.shape, generator=generator)
    gate, up = torch.einsum("tk,tjnk->tjn", x, gate_up[ids]).chunk(2, -1)
    want = torch.einsum("tji,tjki,tj->tk", torch.nn.functional.silu(gate) * up, down[ids], weights)
    leaves = [part.detach().to(device, torch.bfloat16).requires_grad_() for part in exact]
    got = moe(leaves[0], leaves[1], leaves[2], ids.to(device), leaves[3])
    yield from _compare(
        ("output", "input gradient", "gate_up gradient", "down gradient", "routing gradient"),
        (got, *torch.autograd.grad(got, leaves, x.to(got))),
        (want, *torch.autograd.grad(want, exact, x)),
        1e-2,
    )


def _test_sorted_rows(module: ModuleType, device: torch.device) -> Iterator[str]:
    generator, counts, limit = torch.Generator().manual_seed(0), torch.tensor([3, 0, 67]), 0.5
    x, gate, up, down = (
        (torch.randn(shape, generator=generator) / 4).bfloat16()
        for shape in ((70, 96), (3, 64, 96), (3, 64, 96), (3, 96, 64))
    )
    got = module.moe_experts(*(part.to(device) for part in (x, gate, up, down, counts)), limit)

    def project(weight: Tensor, rows: Tensor) -> Tensor:
        return torch.einsum("mnk,mk->mn", weight.double().repeat_interleave(counts, 0), rows.double())

    opened = torch.nn.functional.silu(project(gate, x).clamp(max=limit))
    yield from _compare(
        ["output"], [got], [project(down, opened * project(up, x).clamp(-limit, limit))], 1e-2
    )


def _test_dense(dense: ModuleType, device: torch.device) -> Iterator[str]:
    generator = torch.Generator().manual_seed(0)
    x, norm, weight, bias = (
        torch.randn(shape, generator=generator).bfloat16() for shape in ((70, 160), (160,), (96, 160), (96,))
    )
    rows = dense.rmsnorm_quantize(x.to(device), norm.to(device))[0]
    frozen = dense.quantize_weight(weight.to(device), "nvfp4")
    normalized = torch.nn.functional.rms_norm(x.double(), norm.shape, norm.double())
    yield from _compare(["norm"], [rows.dequantize()], [normalized], 0.11)
    want = torch.nn.functional.gelu(
        rows.dequantize().cpu().double() @ frozen.dequantize()[0].cpu().double().T + bias
    )
    yield from _compare(
        ["output"], [dense.linear(rows, frozen, bias.to(device), activation="gelu")], [want], 1e-2
    )


def _test_fp8(fp8: ModuleType, device: torch.device) -> Iterator[str]:
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=generator) for shape in ((70, 160), (160, 96)))
    e5m2, e4m3 = torch.float8_e5m2, torch.float8_e4m3fn
    got = fp8.matmul(fp8.cast(a.to(device), e5m2), fp8.cast(b.to(device), e4m3), out_dtype=torch.float32)
    yield from _compare(["product"], [got], [a.to(e5m2).double() @ b.to(e4m3).double()], 3e-3)


def _test_optimizer(optim: ModuleType, device: torch.device) -> Iterator[str]:
    start, gradient = torch.randn(2, 5000, generator=torch.Generator().manual_seed(0))
    got, want = start.to(device, copy=True), start.double()
    for weight, make in ((got, optim.AdamW), (want, torch.optim.AdamW)):
        weight.grad = gradient.to(weight)
        make([weight], lr=0.5).step()
    yield from _compare(["weight"], [got], [want], 1e-5)


_TESTS: dict[str, Callable[[ModuleType, torch.device], Iterator[str]]] = {
    "nvfp4_moe": _test_grouped_gemm,
    "mxfp8_moe": _test_grouped_gemm,
    "flash_moe": _test_layer,
    "moe_experts": _test_sorted_rows,
    "dense": _test_dense,
    "fp8": _test_fp8,
    "optim": _test_optimizer,
}


def _compare(
    names: Sequence[str], got: Sequence[Tensor], want: Sequence[Tensor], limit: float
) -> Iterator[str]:
    """Yields a fault for each result whose relative error is NaN, or is not under `limit`."""
    for name, result, reference in zip(names, got, want, strict=True):
        if not (error := relative_error(result, reference)) < limit:
            yield f"the {name} has a relative error of {error:.2g}"


def relative_error(got: Tensor, want: Tensor) -> float:
    got, want = got.detach().float(), want.detach().to(got.device, torch.float32)
    return float((got - want).norm() / want.norm())

"""Compares our NVFP4 grouped GEMM with torch's BF16 one, in error and in time, forward and backward.

The weights and inputs are random. The script uses a GPU if there is one, and otherwise smaller shapes on the
CPU.
"""

import timeit
from collections.abc import Callable

import torch
from torch import Tensor

import prime_kernels
from prime_kernels import nvfp4_moe

Gemm = Callable[..., Tensor]


def milliseconds(call: Callable[[], object]) -> float:
    """Returns the time of one call, from the fastest of four runs of five calls."""

    def five_calls() -> None:
        for _ in range(5):
            call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return 1e3 * min(timeit.repeat(five_calls, number=1, repeat=4)) / 5


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if reason := prime_kernels.unavailable_reason("nvfp4_moe", device):
        raise SystemExit(reason)
    experts, rows, k, n = (32, 65536, 7168, 4096) if device == "cuda" else (8, 1024, 512, 512)
    print(f"back end: {prime_kernels.backend()}")
    print(f"{experts} experts, {rows} rows, K = {k}, N = {n}")

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    matrix, weight = normal(rows, k).requires_grad_(), normal(experts, n, k).mT.requires_grad_()
    gradient = normal(rows, n)
    # Torch's backward needs each group to have a multiple of 8 rows. Ours takes any group size.
    sizes = 8 * torch.randint(experts, (rows // 8,)).bincount(minlength=experts)
    offs = sizes.cumsum(0).int().to(device)

    def forward(gemm: Gemm) -> Tensor:
        return gemm(matrix, weight, offs=offs)

    def step(gemm: Gemm) -> tuple[Tensor, ...]:
        out = forward(gemm)
        return out.detach(), *torch.autograd.grad(out, (matrix, weight), gradient)

    ours, theirs = nvfp4_moe.grouped_gemm, torch.nn.functional.grouped_mm
    print("\nrelative RMS error against BF16")
    names = "output", "input gradient", "weight gradient"
    for name, got, want in zip(names, step(ours), step(theirs), strict=True):
        error = (got - want).norm(dtype=torch.float32) / want.norm(dtype=torch.float32)
        print(f"  {name:<34}{error:8.3f}")

    frozen = nvfp4_moe.quantize_weights(weight)
    print(f"\n{'time, ms':<36}{'NVFP4':>8}{'torch BF16':>12}")
    for name, our_call, their_call in (
        ("forward, weights quantized before", lambda: ours(matrix, frozen, offs), lambda: forward(theirs)),
        ("forward", lambda: forward(ours), lambda: forward(theirs)),
        ("forward and backward", lambda: step(ours), lambda: step(theirs)),
    ):
        print(f"  {name:<34}{milliseconds(our_call):8.2f}{milliseconds(their_call):12.2f}")


if __name__ == "__main__":
    main()

"""Seeded problems, and the comparisons that the tests share."""

import random
import subprocess
import sys
from dataclasses import dataclass, replace

import torch
from prime_kernels import nvfp4_moe
from reference import decode_nvfp4, grouped_product, swizzle_activations, swizzle_weights

ops = torch.ops.prime_rl

ARITHMETICS = ("flashinfer", "flashinfer-exact", "prime")
BACKWARDS = ("dequant_bf16", "bf16")
RAGGED = (3, 0, 130, 1, 64, 0, 277)


def bits(tensor):
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.detach().view(integers[tensor.element_size()]).cpu()


def assert_same_bits(got, want):
    if not isinstance(want, torch.Tensor):
        for got_part, want_part in zip(got, want, strict=True):
            assert_same_bits(got_part, want_part)
        return
    assert got.shape == want.shape
    differing = (bits(got) != bits(want)).nonzero()
    assert len(differing) == 0, f"{len(differing)} of {want.numel()} differ, first at {differing[0].tolist()}"


def relative_error(got, want):
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return ((got - want).norm() / want.norm()).item()


def assert_rounded_once(got, exact):
    """Each element is within BF16's rounding of `exact`, plus FP32's error in a sum of its row's size."""
    assert got.dtype == torch.bfloat16 and got.shape == exact.shape
    got, exact = got.detach().cpu().double(), exact.cpu()
    allowed = exact.abs() * 2**-8 + exact.square().mean(-1, keepdim=True).sqrt() * 2**-15
    wrong = (~((got - exact).abs() <= allowed)).nonzero()
    assert len(wrong) == 0, f"{len(wrong)} of {exact.numel()} are wrong, first at {wrong[0].tolist()}"


def offsets_of(sizes):
    return torch.tensor(sizes).cumsum(0).int()


def random_shape(seed):
    """Group sizes, K and N, that fall on and around the edges of tiles."""
    rng = random.Random(seed)
    edges = [0, 0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257]
    sizes = [rng.choice([*edges, rng.randrange(600)]) for _ in range(rng.choice([1, 2, 5, 9, 40]))]
    sizes[rng.randrange(len(sizes))] += 1
    return sizes, 32 * rng.randint(1, 20), 8 * rng.randint(1, 70)


@dataclass(frozen=True)
class Problem:
    """BF16 operands of a grouped GEMM, and a gradient for its output."""

    matrix: torch.Tensor
    weight: torch.Tensor
    offsets: torch.Tensor
    gradient: torch.Tensor

    @classmethod
    def random(cls, device, sizes=RAGGED, depth=160, columns=136, tail=0):
        rows = sum(sizes) + tail
        matrix = torch.randn(rows, depth) * torch.randn(rows, 1).exp()
        weight = torch.randn(len(sizes), columns, depth) * torch.randn(len(sizes), 1, 1).exp() * 0.02
        matrix, weight, gradient = (
            t.bfloat16().to(device) for t in (matrix, weight, torch.randn(rows, columns))
        )
        return cls(matrix, weight.mT, offsets_of(sizes).to(device), gradient)

    def but(self, **changes):
        return replace(self, **changes)

    def forward(self, gemm=nvfp4_moe.grouped_gemm, **options):
        return gemm(self.matrix, self.weight, self.offsets, **options)

    def step(self, gemm=nvfp4_moe.grouped_gemm, **options):
        """The output, the input gradient and the weight gradient."""
        leaves = self.matrix.detach().requires_grad_(), self.weight.detach().requires_grad_()
        out = gemm(*leaves, self.offsets, **options)
        return out.detach(), *torch.autograd.grad(out, leaves, self.gradient)


@dataclass
class PackedProblem:
    """NVFP4 operands of arbitrary bytes, with row-major scales, on the CPU."""

    codes: torch.Tensor
    scales: torch.Tensor
    token_scales: torch.Tensor
    weight_codes: torch.Tensor
    weight_scales: torch.Tensor
    expert_scales: torch.Tensor
    offsets: torch.Tensor

    @classmethod
    def random(cls, sizes=RAGGED, depth=160, columns=136, tail=0):
        def operand(*rows):
            codes = torch.randint(256, (*rows, depth // 2), dtype=torch.uint8)
            scales = torch.randint(0x50, 0x7F, (*rows, depth // 16), dtype=torch.uint8)
            return codes, scales, torch.randn(rows[0]).exp() / 2688

        return cls(*operand(sum(sizes) + tail), *operand(len(sizes), columns), offsets_of(sizes))

    def arguments(self, device):
        """The raw GEMM's arguments, by name."""
        arguments = {
            "activations": self.codes,
            "weight": self.weight_codes.mT,
            "activation_block_scales": swizzle_activations(self.scales, self.offsets).view(
                torch.float8_e4m3fn
            ),
            "weight_block_scales": swizzle_weights(self.weight_scales).view(torch.float8_e4m3fn),
            "offsets": self.offsets,
            "activation_token_scales": self.token_scales,
            "weight_expert_scales": self.expert_scales,
        }
        return {name: tensor.to(device) for name, tensor in arguments.items()}

    def multiply(self, device):
        return ops.grouped_nvfp4_gemm(**self.arguments(device))

    def exact(self):
        matrix = decode_nvfp4(self.codes, self.scales).double() * self.token_scales[:, None]
        weight = decode_nvfp4(self.weight_codes, self.weight_scales).double()
        weight *= self.expert_scales.view(len(weight), -1, 1)
        return grouped_product(matrix, weight.mT, self.offsets)


def run_python(*arguments, status=0):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stderr
    return result

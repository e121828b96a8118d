"""Seeded problems, and the comparisons that the tests share."""

import collections
import datetime
import os
import random
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from reference import decode_mxfp8, decode_nvfp4, grouped_product, swizzle_activations, swizzle_weights
from torch.utils._python_dispatch import TorchDispatchMode

from prime_kernels import backend, mxfp8_moe, nvfp4_moe

ops = torch.ops.prime_rl

ARITHMETICS = ("flashinfer", "flashinfer-exact", "prime")
TILES = ("16x16", "deep", "16x64", "32x128", "32x256", "64x128", "64x256", "96x128", "wide")
RAGGED = (3, 0, 130, 1, 64, 0, 277)
TESTS = Path(__file__).parents[1]
ROOT, HELPERS, STORED, VECTORS = TESTS.parent, TESTS / "helpers", TESTS / "stored", TESTS / "vectors"

GEMMS = {
    **{
        f"nvfp4-{mode}": partial(nvfp4_moe.grouped_gemm, backward=mode)
        for mode in ("dequant_bf16", "bf16", "dequant_mxfp8", "mxfp8")
    },
    "nvfp4-weight_only": partial(nvfp4_moe.grouped_gemm, weight_only=True),
    "mxfp8": mxfp8_moe.grouped_gemm,
    "mxfp8-exact": partial(mxfp8_moe.grouped_gemm, exact=True),
    "mxfp8-high_precision_wgrad": partial(mxfp8_moe.grouped_gemm, high_precision_wgrad=True),
}


def with_gemms(*names):
    return pytest.mark.parametrize("gemm", [GEMMS[name] for name in names], ids=names)


each_gemm = with_gemms(*GEMMS)
each_forward = with_gemms("nvfp4-dequant_bf16", "nvfp4-weight_only", "mxfp8", "mxfp8-exact")
each_module = pytest.mark.parametrize("module", [nvfp4_moe, mxfp8_moe], ids=["nvfp4", "mxfp8"])
each_kind = pytest.mark.parametrize("kind", ["nvfp4", "mxfp8", "mxfp8-exact"])


def has_block_scaled_cores(device):
    return backend(device) in ("sm100", "sm110", "sm120")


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
    """Each element is within BF16's rounding of `exact`, plus FP32's error in a sum of its row's size.

    Tensor cores truncate at each step, and the longest sums here take 448 steps.
    """
    assert got.dtype == torch.bfloat16 and got.shape == exact.shape
    got, exact = got.detach().cpu().double(), exact.cpu()
    allowed = exact.abs() * 2**-8 + exact.square().mean(-1, keepdim=True).sqrt() * 2**-14
    wrong = (~((got - exact).abs() <= allowed)).nonzero()
    assert len(wrong) == 0, f"{len(wrong)} of {exact.numel()} are wrong, first at {wrong[0].tolist()}"


def assert_mxfp8_product(got, want, exact):
    """Only Hopper's FP8 tensor cores have a looser bound. No row may hide behind larger ones."""
    if exact or backend(got.device) != "sm90":
        return assert_rounded_once(got, want)
    assert got.dtype == torch.bfloat16 and got.shape == want.shape
    assert relative_error(got, want) < 3e-3
    assert ((got.cpu() - want).norm(dim=-1) <= 8e-3 * want.norm(dim=-1)).all()


class RefuseKernels(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.namespace != "prime_rl", f"{op} ran before the call was refused"
        return op(*args, **kwargs or {})


def count_ops(call):
    """How often each of our ops runs. The profiler sees into compiled code, and changes nothing there."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    names = (event.name for event in profile.events() if event.name.startswith("prime_rl::"))
    return result, collections.Counter(names)


def count_weight_quantizations(call):
    result, counts = count_ops(call)
    names = "quantize_nvfp4_weights", "quantize_mxfp8_weights", "_requantize_weights"
    names += "_quantize_fp8_block_weights", "_transpose_fp8_block_weights", "_quantize_mxfp4_weights"
    return result, sum(counts[f"prime_rl::{name}"] for name in names)


def assert_refused(call, arguments, cases):
    for change, kind, message in cases:
        with RefuseKernels(), pytest.raises(kind, match=re.escape(message)):
            call(**arguments | change)


def shifted(tensor):
    """Dense, and off a 16-byte boundary."""
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


def spaced(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def sliced(tensor):
    return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]


def reversed_axes(tensor):
    axes = list(range(tensor.ndim))[::-1]
    return tensor.permute(axes).contiguous().permute(axes)


each_view = pytest.mark.parametrize("view", [shifted, spaced, sliced, reversed_axes, torch.Tensor.contiguous])


def load_vectors(name):
    with np.load(VECTORS / f"{name}.npz") as file:
        signed = {np.dtype("uint16"): np.int16, np.dtype("uint32"): np.int32}
        return {
            key: torch.from_numpy(array.view(signed.get(array.dtype, array.dtype)))
            for key, array in file.items()
        }


def wild_values(*shape):
    """Blocks of every size relative to their row, and rows of every size that BF16 has."""
    row_exponents = torch.randint(-135, 125, (shape[0],) + (1,) * (len(shape) - 1))
    block_exponents = -torch.empty(*shape[:-1], shape[-1] // 16).exponential_(0.3).repeat_interleave(16, -1)
    return (torch.randn(shape).double() * (row_exponents + block_exponents).double().exp2()).bfloat16()


def saved_bytes(run):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda t: t
    ):
        run()
    return sum(sizes)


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
    def random(cls, device, sizes=RAGGED, k=160, columns=136, tail=0):
        rows = sum(sizes) + tail
        matrix = torch.randn(rows, k) * torch.randn(rows, 1).exp()
        weight = torch.randn(len(sizes), columns, k) * torch.randn(len(sizes), 1, 1).exp() * 0.02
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
    """Operands of arbitrary bytes, with row-major scales, on the CPU. MXFP8 has no global scales."""

    kind: str
    offsets: torch.Tensor
    codes: torch.Tensor
    scales: torch.Tensor
    token_scales: torch.Tensor | None
    weight_codes: torch.Tensor
    weight_scales: torch.Tensor
    expert_scales: torch.Tensor | None

    @classmethod
    def random(cls, sizes=RAGGED, k=160, columns=136, tail=0, kind="nvfp4"):
        def random_bytes(low, high, *shape):
            return torch.randint(low, high, shape, dtype=torch.uint8)

        def operand(*rows):
            if kind == "nvfp4":
                codes, scales = (
                    random_bytes(0, 256, *rows, k // 2),
                    random_bytes(0x50, 0x7F, *rows, k // 16),
                )
                return codes, scales, torch.randn(rows[0]).exp() / 2688
            codes = random_bytes(0, 0x7F, *rows, k) | random_bytes(0, 2, *rows, k) << 7
            return codes, random_bytes(90, 130, *rows, 1) + random_bytes(0, 4, *rows, k // 32), None

        return cls(kind, offsets_of(sizes), *operand(sum(sizes) + tail), *operand(len(sizes), columns))

    @property
    def op(self):
        if self.kind == "nvfp4":
            return ops.grouped_nvfp4_gemm
        return partial(ops.grouped_mxfp8_gemm, exact=self.kind == "mxfp8-exact")

    def arguments(self, device):
        """The raw GEMM's tensors, by name."""
        dtype = torch.float8_e4m3fn if self.kind == "nvfp4" else torch.float8_e8m0fnu
        arguments = {
            "activations": self.codes,
            "weight": self.weight_codes.mT,
            "activation_block_scales": swizzle_activations(self.scales, self.offsets).view(dtype),
            "weight_block_scales": swizzle_weights(self.weight_scales).view(dtype),
            "offsets": self.offsets,
            "activation_token_scales": self.token_scales,
            "weight_expert_scales": self.expert_scales,
        }
        return {name: tensor.to(device) for name, tensor in arguments.items() if tensor is not None}

    def multiply(self, device):
        return self.op(**self.arguments(device))

    def exact(self):
        if self.kind == "nvfp4":
            matrix = decode_nvfp4(self.codes, self.scales).double() * self.token_scales[:, None]
            weight = decode_nvfp4(self.weight_codes, self.weight_scales).double()
            weight *= self.expert_scales.view(len(weight), -1, 1)
        else:
            matrix, weight = (
                decode_mxfp8(self.codes, self.scales),
                decode_mxfp8(self.weight_codes, self.weight_scales),
            )
        return grouped_product(matrix, weight.mT, self.offsets)

    def assert_is_right(self, device):
        assert_mxfp8_product(self.multiply(device), self.exact(), exact=self.kind != "mxfp8")


def join(backend, folder, rank, ranks):
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=datetime.timedelta(seconds=90)
    )


def run_python(*arguments, status=0):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stderr
    return result


def find_in_site_packages(relative):
    return next((path for folder in sys.path if (path := Path(folder, relative)).exists()), None)


def run_tool(name, *arguments, **options):
    """Runs a program of the system's, or of NVIDIA's Python packages, and returns what it printed."""
    path = f"{find_in_site_packages('nvidia/cu13/bin')}{os.pathsep}{os.environ['PATH']}"
    command = [shutil.which(name, path=path) or name, *arguments]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PATH": path}, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout

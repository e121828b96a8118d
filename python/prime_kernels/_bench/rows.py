"""The rows of the benchmark. Each times one call of ours and its yardstick on a projection."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from torch import Tensor

from .. import nvfp4_moe
from . import peers
from .shapes import Model, Projection
from .timing import Call, copy_bytes_per_us, device_us, host_us

ops = torch.ops.prime_rl


@dataclass(frozen=True)
class Timing:
    ours_us: float
    against_us: float
    rate: float
    unit: str


@dataclass(frozen=True)
class Row:
    name: str
    against: str
    measure: Callable[[Projection], Timing]
    backends: tuple[str, ...] = ("sm80", "sm90")


def _gemm(case: Projection, ours: Call, against: Call) -> Timing:
    ours_us = device_us(ours, case.device)
    return Timing(ours_us, device_us(against, case.device), case.flop / ours_us / 1e6, "TFLOP/s")


def _stream(case: Projection, values: Tensor, bits_per_value: float, ours: Call) -> Timing:
    """Counts the BF16 tensor and its quantized form once each."""
    moved = values.nbytes + values.numel() * bits_per_value / 8
    ours_us = device_us(ours, case.device)
    return Timing(ours_us, moved / copy_bytes_per_us(case.device), moved / ours_us / 1e3, "GB/s")


def _raw_nvfp4_gemm(case: Projection) -> Call:
    left, left_scales, token_scales = ops.quantize_nvfp4_activations(case.matrix, case.offsets)
    right, right_scales, expert_scales = ops.quantize_nvfp4_weights(case.weight.mT)
    arguments = left, right.mT, left_scales, right_scales, case.offsets, token_scales, expert_scales
    return partial(ops.grouped_nvfp4_gemm, *arguments)


def _nvfp4_forward(case: Projection) -> Call:
    return partial(nvfp4_moe.grouped_gemm, case.matrix, case.weight, case.offsets)


def nvfp4_quantize(case: Projection, four_over_six: bool = False) -> Timing:
    return _stream(
        case,
        case.matrix,
        4.5,
        partial(ops.quantize_nvfp4_activations, case.matrix, case.offsets, four_over_six),
    )


def nvfp4_quantize_weights(case: Projection) -> Timing:
    return _stream(case, case.weight, 4.5, partial(nvfp4_moe.quantize_weights, case.weight))


def nvfp4_dequantize(case: Projection) -> Timing:
    return _stream(
        case, case.matrix, 4.5, nvfp4_moe.quantize_activations(case.matrix, case.offsets).dequantize
    )


def nvfp4_gemm(case: Projection) -> Timing:
    return _gemm(case, _raw_nvfp4_gemm(case), peers.grouped_mm(case.matrix, case.weight, case.offsets))


def nvfp4_forward(case: Projection) -> Timing:
    return _gemm(case, _nvfp4_forward(case), peers.fake_quantized_forward(case, peers.fake_nvfp4))


def bf16_input_gradient(case: Projection) -> Timing:
    arguments = case.gradient, case.weight.mT, case.offsets
    return _gemm(case, partial(ops.grouped_bf16_gemm, *arguments), peers.grouped_mm(*arguments))


def bf16_weight_gradient(case: Projection) -> Timing:
    ours = partial(ops.grouped_bf16_weight_gradient, case.gradient, case.matrix, case.offsets)
    return _gemm(case, ours, peers.grouped_mm(case.gradient.mT, case.matrix, case.offsets))


def nvfp4_portable(case: Projection) -> Timing:
    tuned = _raw_nvfp4_gemm(case)
    tuned_us = device_us(tuned, case.device)
    with mock.patch.dict(os.environ, PRIME_KERNELS_BACKEND="sm80"):
        portable_us = device_us(tuned, case.device)
    return Timing(portable_us, tuned_us, case.flop / portable_us / 1e6, "TFLOP/s")


def nvfp4_gemm_cpu(case: Projection) -> Timing:
    return _gemm(case, _raw_nvfp4_gemm(case), peers.fp32_matmuls(case))


def nvfp4_forward_cpu(case: Projection) -> Timing:
    return _gemm(case, _nvfp4_forward(case), peers.fp32_matmuls(case))


_COPY, _TORCH, _FAKE = "device copy", "torch BF16 grouped GEMM", "compiled fake-quantize + torch"
ROWS = (
    Row("nvfp4_quantize", _COPY, nvfp4_quantize),
    Row("nvfp4_quantize_46", _COPY, partial(nvfp4_quantize, four_over_six=True)),
    Row("nvfp4_quantize_weights", _COPY, nvfp4_quantize_weights),
    Row("nvfp4_dequantize", _COPY, nvfp4_dequantize),
    Row("nvfp4_gemm", _TORCH, nvfp4_gemm),
    Row("nvfp4_forward", _FAKE, nvfp4_forward),
    Row("bf16_input_gradient", _TORCH, bf16_input_gradient),
    Row("bf16_weight_gradient", _TORCH, bf16_weight_gradient),
    Row("nvfp4_portable", "our Hopper path", nvfp4_portable, ("sm90",)),
    Row("nvfp4_gemm_cpu", "torch FP32 matmul", nvfp4_gemm_cpu, ("cpu",)),
    Row("nvfp4_forward_cpu", "torch FP32 matmul", nvfp4_forward_cpu, ("cpu",)),
)


def host_times(device: torch.device) -> dict[str, float]:
    """Microseconds of host time for a call, on a problem so small that the GPU keeps up."""
    case = Projection(Model("tiny", 8, 64, 32, 4), "up", device)
    matrix, weight = case.matrix.detach().requires_grad_(), case.weight.detach().requires_grad_()
    calls: dict[str, Call] = {
        "quantize_nvfp4_activations": partial(ops.quantize_nvfp4_activations, case.matrix, case.offsets),
        "quantize_nvfp4_weights": partial(ops.quantize_nvfp4_weights, case.weight.mT),
        "grouped_nvfp4_gemm": _raw_nvfp4_gemm(case),
        "nvfp4_moe.grouped_gemm": _nvfp4_forward(case),
        "nvfp4_moe.grouped_gemm, with autograd": partial(
            nvfp4_moe.grouped_gemm, matrix, weight, case.offsets
        ),
    }
    return {name: host_us(call) for name, call in calls.items()}

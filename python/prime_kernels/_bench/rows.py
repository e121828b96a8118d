"""The benchmark's rows for a single GEMM or quantizer, each against its baseline on one projection."""

import os
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch import Tensor

from .. import dense, mxfp8_moe, nvfp4_moe
from .._runtime.registry import is_built
from ..formats import FP8_BLOCK, MXFP8, QuantizedTensor
from ..formats.frozen import quantize_experts
from ..formats.scale_layout import TILE_ROWS, round_up
from ..layers.experts import moe
from ..layers.gemm import Gemm
from ..recipe import Recipe
from . import peers
from .row import Row, Timing
from .shapes import Layer, Model, Projection
from .timing import Call, by_turns_us, copy_bytes_per_us, device_us, host_us

ops = torch.ops.prime_rl


Measure = Callable[[Projection], Timing]


def _gemm(case: Projection, ours: Call, against: Call) -> Timing:
    ours_us = device_us(ours, case.device)
    return Timing(ours_us, device_us(against, case.device), case.flop / ours_us / 1e6, "TFLOP/s")


def _stream(case: Projection, values: Tensor, bits_per_value: float, ours: Call) -> Timing:
    """Times a quantizer against a device copy of the same traffic: the BF16 values and the quantized ones."""
    moved = values.nbytes + values.numel() * bits_per_value / 8
    ours_us = device_us(ours, case.device)
    return Timing(ours_us, moved / copy_bytes_per_us(case.device), moved / ours_us / 1e3, "GB/s")


def _raw_nvfp4_gemm(case: Projection) -> Call:
    """Prepares the GEMM op alone, on operands that are quantized beforehand."""
    a, a_scales, token_scales = ops.quantize_nvfp4_activations(case.matrix, case.offsets)
    b, b_scales, expert_scales = ops.quantize_nvfp4_weights(case.weight.mT)
    arguments = a, b.mT, a_scales, b_scales, case.offsets, token_scales, expert_scales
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


def nvfp4_quantize_weights(case: Projection, scale_search: bool = False) -> Timing:
    return _stream(
        case, case.weight, 4.5, partial(nvfp4_moe.quantize_weights, case.weight, scale_search=scale_search)
    )


def nvfp4_dequantize(case: Projection) -> Timing:
    return _stream(
        case, case.matrix, 4.5, nvfp4_moe.quantize_activations(case.matrix, case.offsets).dequantize
    )


def bf16_input_gradient(case: Projection) -> Timing:
    arguments = case.gradient, case.weight.mT, case.offsets
    return _gemm(case, partial(ops.grouped_bf16_gemm, *arguments), peers.grouped_mm(*arguments))


def bf16_weight_gradient(case: Projection) -> Timing:
    ours = partial(ops.grouped_bf16_weight_gradient, case.gradient, case.matrix, case.offsets)
    return _gemm(case, ours, peers.grouped_mm(case.gradient.mT, case.matrix, case.offsets))


def _raw_mxfp8_gemm(case: Projection, exact: bool = False) -> Call:
    a, a_scales = ops.quantize_mxfp8_activations(case.matrix, case.offsets, "rows", "gemm")
    b = mxfp8_moe.quantize_weights(case.weight, forward_only=True)
    arguments = a, b.data.mT, a_scales, b.block_scales, case.offsets, exact
    return partial(ops.grouped_mxfp8_gemm, *arguments)


def _raw_fp8_block_gemm(case: Projection) -> Call:
    rows = FP8_BLOCK.quantize_rows(case.matrix, Recipe("fp8_block"), case.offsets)
    return Gemm(rows, quantize_experts(case.weight.mT, "fp8_block").packed, case.offsets).run


def raw_four_bit_gemm(recipe: str, case: Projection) -> Call:
    """Prepares the GEMM of an `_a8` recipe alone, on rows that are laid out as Hopper's kernels read them.

    In a layer, the kernel that quantizes or gathers the rows writes that layout. docs/rollouts.md defines it.
    """
    codes, scales = MXFP8.quantize_rows(case.matrix, Recipe(recipe), case.offsets).parts
    codes = codes.view(torch.int32).unflatten(1, (-1, 4, 2)).mT.flatten(1).view(codes.dtype)
    scales = ((scales.view(torch.int32) & 0xFF) << 23).view(scales.dtype)
    weight = quantize_experts(case.weight.mT, recipe).packed
    return Gemm(QuantizedTensor(MXFP8, codes, scales), weight, case.offsets, is_activated=True).run


def _four_bit_beside_humming(recipe: str, case: Projection) -> Timing:
    ours_us, *against = by_turns_us(
        [raw_four_bit_gemm(recipe, case), *peers.humming_gemms(case, in_fp8=True)]
    )
    return Timing(ours_us, min(against), case.flop / ours_us / 1e6, "TFLOP/s")


def _without_slabs(case: Projection) -> Call:
    """Prepares the MXFP8 GEMM on weights as release 0.1.0 saved them.

    Each row of those weights is rebased by itself, as activations are. Today's weights share a scale across a
    slab of 32 rows, which is faster. docs/numerics.md defines both words.
    """
    rows, experts = case.weight.mT, torch.arange(len(case.weight), device=case.device)
    ends = (experts.int() + 1) * case.columns
    b, scales = ops.quantize_mxfp8_activations(rows.flatten(0, 1), ends, "rows", "lossless")
    scales = scales[: len(rows) * round_up(case.columns, TILE_ROWS)].view(len(rows), -1)
    a, a_scales = ops.quantize_mxfp8_activations(case.matrix, case.offsets, "rows", "gemm")
    return partial(ops.grouped_mxfp8_gemm, a, b.view(rows.shape).mT, a_scales, scales, case.offsets)


def _mxfp8_forward(case: Projection) -> Call:
    return partial(mxfp8_moe.grouped_gemm, case.matrix, case.weight, case.offsets)


def _mxfp8_cached(case: Projection) -> Call:
    weight = mxfp8_moe.quantize_weights(case.weight, forward_only=True)
    return partial(mxfp8_moe.grouped_gemm, case.matrix, weight, case.offsets)


def mxfp8_quantize(case: Projection) -> Timing:
    return _stream(case, case.matrix, 8.25, partial(mxfp8_moe.quantize_rows, case.matrix))


def mxfp8_quantize_operand(case: Projection, along: str) -> Timing:
    ours = partial(ops.quantize_mxfp8_activations, case.matrix, case.offsets, along, "gemm")
    return _stream(case, case.matrix, 16.5 if along == "both" else 8.25, ours)


def mxfp8_weight_gradient(case: Projection) -> Timing:
    a, b = (
        ops.quantize_mxfp8_activations(values, case.offsets, "columns", "gemm")
        for values in (case.gradient, case.matrix)
    )
    ours = partial(ops.grouped_mxfp8_weight_gradient, a[0], b[0], a[1], b[1], case.offsets)
    return _gemm(case, ours, peers.grouped_mm(case.gradient.mT, case.matrix, case.offsets))


def raw_bf16_gemm(case: Projection) -> Call:
    return partial(ops.grouped_bf16_gemm, case.matrix, case.weight, case.offsets)


def _torch_forward(case: Projection) -> Call:
    return peers.grouped_mm(case.matrix, case.weight, case.offsets)


def versus(ours: Callable[[Projection], Call], against: Callable[[Projection], Call]) -> Measure:
    return lambda case: _gemm(case, ours(case), against(case))


def portable(prepare: Callable[[Projection], Call], case: Projection, backend: str = "sm80") -> Timing:
    """Times a call with `backend` forced, against the same call on the GPU's own back end."""
    call = prepare(case)
    tuned_us = device_us(call, case.device)
    with mock.patch.dict(os.environ, PRIME_KERNELS_BACKEND=backend):
        portable_us = device_us(call, case.device)
    return Timing(portable_us, tuned_us, case.flop / portable_us / 1e6, "TFLOP/s")


_COPY, _TORCH, _FAKE = "device copy", "torch BF16 grouped GEMM", "compiled fake-quantize + torch"
_FP32 = "torch FP32 matmul"
HUMMING_FP8 = "Humming, MXFP4 by FP8"
GEMM_ROWS = (
    Row("nvfp4_quantize", "nvfp4_moe", _COPY, nvfp4_quantize),
    Row("nvfp4_quantize_46", "nvfp4_moe", _COPY, partial(nvfp4_quantize, four_over_six=True)),
    Row("nvfp4_quantize_weights", "nvfp4_moe", _COPY, nvfp4_quantize_weights),
    Row("nvfp4_quantize_search", "nvfp4_moe", _COPY, partial(nvfp4_quantize_weights, scale_search=True)),
    Row("nvfp4_dequantize", "nvfp4_moe", _COPY, nvfp4_dequantize),
    Row("nvfp4_gemm", "nvfp4_moe", _TORCH, versus(_raw_nvfp4_gemm, _torch_forward)),
    Row(
        "nvfp4_forward",
        "nvfp4_moe",
        _FAKE,
        versus(_nvfp4_forward, partial(peers.fake_quantized_forward, peers.fake_nvfp4)),
    ),
    Row("bf16_input_gradient", "nvfp4_moe", _TORCH, bf16_input_gradient),
    Row("bf16_weight_gradient", "nvfp4_moe", _TORCH, bf16_weight_gradient),
    Row("nvfp4_portable", "nvfp4_moe", "our Hopper path", partial(portable, _raw_nvfp4_gemm), ("sm90",)),
    Row("bf16_portable", "nvfp4_moe", "our Hopper path", partial(portable, raw_bf16_gemm), ("sm90",)),
    Row(
        "bf16_sm120",
        "nvfp4_moe",
        "our Hopper path",
        partial(portable, raw_bf16_gemm, backend="sm120"),
        ("sm90",),
        is_optional=True,
    ),
    Row("mxfp8_quantize", "mxfp8_moe", _COPY, mxfp8_quantize),
    Row("mxfp8_quantize_operand", "mxfp8_moe", _COPY, partial(mxfp8_quantize_operand, along="rows")),
    Row("mxfp8_quantize_both", "mxfp8_moe", _COPY, partial(mxfp8_quantize_operand, along="both")),
    Row("mxfp8_gemm", "mxfp8_moe", _TORCH, versus(_raw_mxfp8_gemm, _torch_forward)),
    Row(
        "mxfp8_gemm_deepgemm",
        "mxfp8_moe",
        "DeepGEMM FP8",
        versus(_raw_mxfp8_gemm, peers.deepgemm_fp8),
        ("sm90",),
        "deep_gemm",
    ),
    Row("fp8_block_gemm", "mxfp8_moe", _TORCH, versus(_raw_fp8_block_gemm, _torch_forward)),
    Row(
        "fp8_block_gemm_deepgemm",
        "mxfp8_moe",
        "DeepGEMM FP8",
        versus(_raw_fp8_block_gemm, peers.deepgemm_fp8),
        ("sm90",),
        "deep_gemm",
    ),
    *(
        row
        for recipe in ("nvfp4_a8", "mxfp4_a8")
        for row in (
            Row(
                f"{recipe}_gemm",
                "flash_moe",
                _TORCH,
                versus(partial(raw_four_bit_gemm, recipe), _torch_forward),
                ("sm90",),
            ),
            Row(
                f"{recipe}_gemm_humming",
                "flash_moe",
                HUMMING_FP8,
                partial(_four_bit_beside_humming, recipe),
                ("sm90",),
                "humming",
            ),
        )
    ),
    Row(
        "mxfp8_gemm_exact",
        "mxfp8_moe",
        _TORCH,
        versus(partial(_raw_mxfp8_gemm, exact=True), _torch_forward),
        ("sm90",),
    ),
    Row("mxfp8_gemm_without_slabs", "mxfp8_moe", _TORCH, versus(_without_slabs, _torch_forward), ("sm90",)),
    Row("mxfp8_cached", "mxfp8_moe", _TORCH, versus(_mxfp8_cached, _torch_forward)),
    Row(
        "mxfp8_forward",
        "mxfp8_moe",
        _FAKE,
        versus(_mxfp8_forward, partial(peers.fake_quantized_forward, peers.fake_mxfp8)),
    ),
    Row("mxfp8_weight_gradient", "mxfp8_moe", _TORCH, mxfp8_weight_gradient),
    Row("mxfp8_portable", "mxfp8_moe", "our Hopper path", partial(portable, _raw_mxfp8_gemm), ("sm90",)),
    Row("nvfp4_gemm_cpu", "nvfp4_moe", _FP32, versus(_raw_nvfp4_gemm, peers.fp32_matmuls), ("cpu",)),
    Row("nvfp4_forward_cpu", "nvfp4_moe", _FP32, versus(_nvfp4_forward, peers.fp32_matmuls), ("cpu",)),
    Row("mxfp8_gemm_cpu", "mxfp8_moe", _FP32, versus(_raw_mxfp8_gemm, peers.fp32_matmuls), ("cpu",)),
    Row("mxfp8_forward_cpu", "mxfp8_moe", _FP32, versus(_mxfp8_forward, peers.fp32_matmuls), ("cpu",)),
)


def host_times(device: torch.device) -> dict[str, float]:
    """Returns each call's host time in microseconds, on a problem so small that the GPU keeps up."""
    case = Projection(Model("tiny", 8, 64, 32, 4), "up", device)
    matrix, weight = case.matrix.detach().requires_grad_(), case.weight.detach().requires_grad_()
    calls: dict[str, Call] = {"torch.add, for comparison": partial(torch.add, case.matrix, case.matrix)}
    for name, module, raw_gemm in (
        ("nvfp4", nvfp4_moe, _raw_nvfp4_gemm),
        ("mxfp8", mxfp8_moe, _raw_mxfp8_gemm),
    ):
        if is_built(f"{name}_moe"):
            activations, weights = f"quantize_{name}_activations", f"quantize_{name}_weights"
            calls |= {
                activations: partial(getattr(ops, activations), case.matrix, case.offsets),
                weights: partial(getattr(ops, weights), case.weight.mT),
                f"grouped_{name}_gemm": raw_gemm(case),
                f"{name}_moe.grouped_gemm": partial(
                    module.grouped_gemm, case.matrix, case.weight, case.offsets
                ),
                f"{name}_moe.grouped_gemm, with autograd": partial(
                    module.grouped_gemm, matrix, weight, case.offsets
                ),
            }
    if is_built("dense"):
        layer = Layer(Model("tiny", 8, 64, 64, 4), device)
        x, gate_up, down, topk_weights = (leaf.detach() for leaf in layer.leaves)
        for recipe in ("nvfp4_a16", "nvfp4", "mxfp8"):
            frozen = [
                quantize_experts(weight, recipe, forward_only=True) for weight in (gate_up, down, down[:1])
            ]
            calls |= {
                f"moe, frozen in {recipe}": partial(
                    moe, x, frozen[0], frozen[1], layer.topk_ids, topk_weights, recipe=recipe
                ),
                f"linear, frozen in {recipe}": partial(dense.linear, x, frozen[2], recipe=recipe),
            }
    return host_us(calls)

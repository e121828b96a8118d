"""The quantizers on shapes and values that the golden vectors do not reach."""

import pytest
import torch
from reference import decode_nvfp4, group_slices, swizzle_activations, swizzle_weights
from support import (
    ARITHMETICS,
    PackedProblem,
    Problem,
    assert_same_bits,
    bits,
    offsets_of,
    ops,
    random_shape,
    relative_error,
    wild_values,
)

from prime_kernels import nvfp4_moe

every_recipe = pytest.mark.parametrize(
    ("arithmetic", "four_over_six"), [(name, flag) for name in ARITHMETICS for flag in (False, True)]
)


@every_recipe
def test_a_gpu_gives_the_bytes_of_the_cpu(gpu, arithmetic, four_over_six):
    offsets = offsets_of([1000, 0, 3001, 77])
    for op, arguments in (
        (ops.quantize_nvfp4_activations, (wild_values(4096, 1056), offsets)),
        (ops.quantize_nvfp4_weights, (wild_values(1024, 24, 160),)),
    ):
        got = op(*(tensor.to(gpu) for tensor in arguments), four_over_six, arithmetic)
        assert_same_bits(got, op(*arguments, four_over_six, arithmetic))


@pytest.mark.parametrize("width", [32, 64, 96, 480, 2048, 2080, 7168, 16384, 16416, 50016])
def test_a_row_is_quantized_as_its_blocks_would_be_beside_its_maximum(device, width):
    """Narrow rows are what the golden vectors vouch for."""
    rows = 37
    matrix = torch.randn(rows, width).bfloat16()
    matrix[torch.arange(rows), torch.randint(width, (rows,))] = 9
    narrow = torch.nn.functional.pad(matrix.view(-1, 16), (0, 16), value=9)
    codes, scales, global_scales = ops.quantize_nvfp4_activations(narrow, offsets_of([len(narrow)]))
    scales = bits(scales).view(-1, 32, 4, 4)[..., 0].mT.flatten()[: len(narrow)].view(rows, -1)

    offsets = offsets_of([5, 32])
    got = ops.quantize_nvfp4_activations(matrix.to(device), offsets.to(device))
    assert_same_bits(
        got, (codes[:, :8].reshape(rows, -1), swizzle_activations(scales, offsets), global_scales[:rows])
    )


@pytest.mark.parametrize("shape", [(1, 8, 32), (300, 8, 96), (3, 264, 1056), (2, 2056, 4128)])
def test_an_expert_is_quantized_as_one_long_row(device, shape):
    weight = torch.randn(shape).bfloat16()
    experts, rows, width = shape
    # Under "prime" without 4over6, weights and activations share one recipe.
    got = nvfp4_moe.quantize_weights(weight.to(device).mT, arithmetic="prime")
    largest = weight.abs().amax((1, 2)).repeat_interleave(rows)[:, None].expand(-1, 32)
    matrix = torch.cat([weight.flatten(0, 1), largest], 1)
    want = nvfp4_moe.quantize_activations(matrix, offsets_of([rows] * experts), arithmetic="prime")
    assert_same_bits(got.dequantize().mT, want.dequantize()[:, :width].reshape(shape))
    assert torch.count_nonzero(bits(got.block_scales)) == weight.numel() // 16


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_gaussian_values_come_back_with_the_error_of_four_bits(device, arithmetic):
    values = torch.randn(1, 512, 1024).bfloat16().to(device)
    offsets = offsets_of([512]).to(device)

    def errors(**recipe):
        rows = nvfp4_moe.quantize_activations(values[0], offsets, arithmetic=arithmetic, **recipe)
        expert = nvfp4_moe.quantize_weights(values, arithmetic=arithmetic, **recipe)
        return [relative_error(quantized.dequantize(), values) for quantized in (rows, expert)]

    assert errors() == pytest.approx([0.095] * 2, rel=0.02)
    assert all(0.08 < error < 0.092 for error in errors(four_over_six=True))


@pytest.mark.parametrize("seed", range(6))
def test_dequantizing_any_bytes(device, seed):
    problem = PackedProblem.random(*random_shape(seed), tail=seed)
    scales, weight_scales = (torch.randint_like(t, 256) for t in (problem.scales, problem.weight_scales))
    expert_scales = torch.randn(weight_scales.shape[: 1 + seed % 2])

    def check(op, want, codes, swizzled, *rest):
        got = op(
            codes.to(device), swizzled.view(torch.float8_e4m3fn).to(device), *(t.to(device) for t in rest)
        )
        assert_same_bits(got, bits(want.bfloat16()).masked_fill(want.isnan(), 0x7FFF))

    want = decode_nvfp4(problem.codes, scales, problem.token_scales)
    want[problem.offsets[-1] :] = 0
    swizzled = swizzle_activations(scales, problem.offsets)
    check(
        ops.dequantize_nvfp4_activations, want, problem.codes, swizzled, problem.token_scales, problem.offsets
    )
    want = decode_nvfp4(problem.weight_codes, weight_scales, expert_scales.view(len(expert_scales), -1))
    check(
        ops.dequantize_nvfp4_weights,
        want,
        problem.weight_codes,
        swizzle_weights(weight_scales),
        expert_scales,
    )


def test_padding_rows_quantize_to_zeros(device):
    problem = Problem.random(device, tail=150)
    live = group_slices(problem.offsets)[-1].stop
    problem.matrix[live:] = torch.nan
    got = ops.quantize_nvfp4_activations(problem.matrix, problem.offsets)
    for part, alone in zip(
        got, ops.quantize_nvfp4_activations(problem.matrix[:live], problem.offsets), strict=True
    ):
        assert_same_bits(part[: len(alone)], alone)
        assert len(part) > len(alone) and not bits(part)[len(alone) :].any()


def test_the_fields_of_a_quantized_tensor(device):
    problem = Problem.random(device, [3, 130], k=96, columns=136)

    def described(tensor):
        return [(part.dtype, part.shape) for part in (tensor.data, tensor.block_scales, tensor.global_scales)]

    dtypes = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float32
    activations = nvfp4_moe.quantize_activations(problem.matrix, problem.offsets)
    weights = nvfp4_moe.quantize_weights(problem.weight)
    assert described(activations) == list(zip(dtypes, [(133, 48), (512, 8), (133,)], strict=True))
    assert described(weights) == list(zip(dtypes, [(2, 136, 48), (2, 256 * 8), (2,)], strict=True))
    assert activations.offsets is problem.offsets and weights.offsets is None
    assert weights.dequantize().shape == (2, 96, 136)

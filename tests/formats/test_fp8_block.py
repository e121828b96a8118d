"""Block FP8: the quantizers' bytes, and the GEMM against FP64 on those bytes."""

import pytest
import torch
from reference import (
    decode_fp8_block,
    grouped_product,
    quantize_fp8_block,
    round_to_fp8_block,
    round_to_mxfp8,
    swizzle_activations,
    swizzle_weights,
)
from support import (
    Problem,
    assert_rounded_once,
    assert_same_bits,
    offsets_of,
    random_shape,
    relative_error,
    wild_values,
)

from prime_kernels import Recipe, backend, quantize_experts
from prime_kernels.formats import FP8_BLOCK, MXFP8, QuantizedTensor
from prime_kernels.formats.bf16 import bf16
from prime_kernels.layers.gemm import Gemm

RECIPE = Recipe("fp8_block")
SHAPES = [(1, 8, 32), (3, 136, 160), (2, 256, 384), (2, 328, 96)]
each_exactness = pytest.mark.parametrize("exact", [False, True])


def as_weights(codes, scales, device="cpu"):
    """Takes code bytes, and each row's FP32 scales."""
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 32)).view(torch.float8_e4m3fn)
    swizzled = swizzle_weights(scales.contiguous().view(torch.uint8)).view(torch.float32)
    return QuantizedTensor(FP8_BLOCK, padded, swizzled).to(device)


def assert_same_parts(got, want):
    assert_same_bits([part.cpu() for part in got.parts], want.parts)


def assert_close_enough(got, want, exact):
    if exact or backend(got.device) != "sm90":
        assert_rounded_once(got, want)
    else:
        assert relative_error(got, want) < 3e-3


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [1e-7, 1, 1e30])
def test_weights_have_the_documented_bytes_in_both_orientations(device, shape, size):
    weight = (torch.randn(shape) * torch.randn(*shape[:2], 1).exp() * size).bfloat16()
    weight[0, :, :16] = -0.0
    along_k, along_n = (as_weights(*quantize_fp8_block(side, True)) for side in (weight, weight.mT))
    both = FP8_BLOCK.quantize_weight(bf16(weight.to(device)), RECIPE, both=True)
    frozen = quantize_experts(weight.to(device), RECIPE)
    halves = bf16(*(half.contiguous() for half in weight.to(device).chunk(2, 1)))
    for got in (both, frozen.packed, *[FP8_BLOCK.quantize_weight(halves, RECIPE)] * (shape[1] % 16 == 0)):
        assert_same_parts(got, along_k)
    for got in (both.transposed, FP8_BLOCK.requantize_weight(frozen.packed, RECIPE)):
        assert_same_parts(got, along_n)
    assert list(frozen.state_dict()) == ["codes", "block_scales"]
    assert_same_bits(frozen.dequantize().cpu(), round_to_fp8_block(weight, True).float().bfloat16())


@pytest.mark.parametrize(("sizes", "width"), [([1], 32), ([130, 0, 7], 160), ([0, 300, 128], 1056)])
def test_activations_have_the_documented_bytes(device, sizes, width):
    values, offsets = wild_values(sum(sizes), width).nan_to_num(), offsets_of(sizes)
    codes, scales = quantize_fp8_block(values, False)
    got = FP8_BLOCK.quantize_rows(values.to(device), RECIPE, offsets.to(device))
    assert_same_bits(got.codes.view(torch.uint8).cpu(), codes)
    assert_same_bits(
        got.block_scales.view(torch.uint8).cpu(), swizzle_activations(scales.view(torch.uint8), offsets)
    )
    one_group = FP8_BLOCK.quantize_rows(values.to(device), RECIPE)
    assert_same_bits(one_group.dequantize().cpu(), decode_fp8_block(codes, scales).float().bfloat16())


def test_every_bf16_value_is_divided_by_every_scale(device):
    """A product by the reciprocal would round some of these to another code."""
    amax = (torch.arange(128, dtype=torch.int16) + 0x4000).view(torch.bfloat16)
    smaller = (0x4000 - torch.arange(127 * 20, dtype=torch.int16)).view(torch.bfloat16).view(20, 127)
    values = torch.cat([amax[:, None, None].expand(-1, 20, 1), smaller.expand(128, -1, -1)], 2).flatten(1)
    got = FP8_BLOCK.quantize_rows(torch.cat([values, -values]).to(device), RECIPE)
    assert_same_bits(
        got.codes.view(torch.uint8).cpu(), quantize_fp8_block(torch.cat([values, -values]), False)[0]
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_inf_spoil_one_span_or_one_square(device, value):
    values = torch.randn(136, 160).bfloat16()
    values[130, 5] = value
    rows = FP8_BLOCK.quantize_rows(values.to(device), RECIPE).dequantize()
    assert rows[130, :128].isnan().all() and rows.isnan().sum() == 128
    weight = quantize_experts(values[None].to(device), RECIPE).dequantize()
    assert weight[0, 128:, :128].isnan().all() and weight.isnan().sum() == 8 * 128


@each_exactness
@pytest.mark.parametrize("scales_of", ["squares", "channels", "signed"])
@pytest.mark.parametrize("seed", range(4))
def test_every_tile_gives_one_product_near_fp64s(device, each_tile, seed, scales_of, exact):
    sizes, k, columns = random_shape(seed)
    problem = Problem.random("cpu", sizes, k, columns, tail=3)
    codes, scales = quantize_fp8_block(problem.weight.mT, True)
    if scales_of == "channels":
        scales = torch.rand(*scales.shape[:2], 1).expand_as(scales) + 0.5
    scales = -scales if scales_of == "signed" else scales
    weight, matrix, offsets = (
        as_weights(codes, scales, device),
        problem.matrix.to(device),
        problem.offsets.to(device),
    )
    live = problem.matrix.nan_to_num()
    for format, values in ((FP8_BLOCK, round_to_fp8_block(live, False)), (MXFP8, round_to_mxfp8(live, 1))):
        rows = format.quantize_rows(matrix, Recipe("mxfp8", exact=exact), offsets)
        first, *others = [Gemm(rows, weight, offsets, exact=exact).run() for _ in each_tile()]
        assert_close_enough(
            first, grouped_product(values, decode_fp8_block(codes, scales).mT, problem.offsets), exact
        )
        assert_same_bits(others, [first] * len(others))


def test_scales_for_each_channel_are_rounded_again_for_the_input_gradient(device):
    codes, _ = quantize_fp8_block(torch.randn(2, 160, 288), True)
    scales = (torch.rand(2, 160, 1) + 0.1).expand(-1, -1, 3)
    got = FP8_BLOCK.requantize_weight(as_weights(codes, scales, device), RECIPE)
    assert_same_parts(got, FP8_BLOCK.requantize_weight(as_weights(codes, scales), RECIPE))
    assert 0.005 < relative_error(got.dequantize(), decode_fp8_block(codes, scales)) < 0.04


def test_block_fp8_rows_are_refused_by_other_weights(device):
    problem = Problem.random(device)
    rows = FP8_BLOCK.quantize_rows(problem.matrix, RECIPE, problem.offsets)
    with pytest.raises(ValueError, match="weight must be in block FP8"):
        Gemm(rows, quantize_experts(problem.weight.mT, "mxfp8").packed, problem.offsets).run()

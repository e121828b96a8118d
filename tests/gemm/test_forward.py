"""The forward product on packed operands, and NVFP4's ways into it."""

import pytest
import torch
from reference import decode_mxfp8, grouped_product
from support import (
    ARITHMETICS,
    TILES,
    PackedProblem,
    Problem,
    assert_same_bits,
    each_kind,
    has_block_scaled_cores,
    ops,
    random_shape,
    relative_error,
)

from prime_kernels import backend, nvfp4_moe

FORCED_TILES = TILES


@each_kind
@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_against_fp64(device, seed, kind):
    problem = PackedProblem.random(*random_shape(seed), tail=seed % 3 * 70, kind=kind)
    problem.assert_is_right(device)


@pytest.mark.parametrize(
    ("sizes", "k", "columns"),
    [(range(0, 270, 7), 96, 264), ([5000, 2, 2300], 64, 1032), ([200, 40], 7168, 264)],
    ids=["every tile height", "many tiles", "long sums"],
)
@each_kind
def test_chosen_shapes_against_fp64(device, sizes, k, columns, kind):
    problem = PackedProblem.random(list(sizes), k, columns, kind=kind)
    problem.assert_is_right(device)


@pytest.mark.parametrize("side", ["activations", "weight"])
def test_every_nvfp4_code_under_every_scale_byte_is_exact(device, side):
    """The other operand is the identity, so each output is one decoded value."""
    problem = PackedProblem.random([256], k=256, columns=256)
    # Each code comes at each place in a block.
    place = torch.arange(256)
    nibbles = ((place + place // 16) % 16).expand(256, -1).byte()
    # Blackwell's scales have no sign, and no quantizer gives them one.
    scales = place % 128 if has_block_scaled_cores(device) else place
    tested = nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales[:, None].expand(-1, 16).byte()
    one = 2 * torch.eye(256, dtype=torch.uint8)
    identity = one[:, ::2] | one[:, 1::2] << 4, torch.full((256, 16), 0x38, dtype=torch.uint8)
    left, right = (tested, identity) if side == "activations" else (identity, tested)
    problem.codes, problem.scales = left
    problem.weight_codes, problem.weight_scales = right[0][None], right[1][None]
    problem.token_scales, problem.expert_scales = torch.ones(256), torch.ones(1)
    want = problem.exact()
    assert want.isnan().sum() == 2 * 256
    torch.testing.assert_close(problem.multiply(device).cpu().double(), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["mxfp8", "mxfp8-exact"])
@pytest.mark.parametrize("side", ["activations", "weight"])
def test_every_mxfp8_code_under_every_scale_that_bf16_holds(device, side, kind):
    problem = PackedProblem.random([256], k=256, columns=256, kind=kind)
    every = torch.arange(256).byte()
    codes, scales = every.masked_fill(every & 0x7F == 0x7F, 0), every.masked_fill(every > 246, 255)
    tested = codes.expand(256, -1), scales[:, None].expand(-1, 8)
    identity = 0x38 * torch.eye(256, dtype=torch.uint8), torch.full((256, 8), 127, dtype=torch.uint8)
    (problem.codes, problem.scales), right = (
        (tested, identity) if side == "activations" else (identity, tested)
    )
    problem.weight_codes, problem.weight_scales = right[0][None], right[1][None]
    want = problem.exact().bfloat16()
    assert want.isnan().sum() == 9 * 256
    torch.testing.assert_close(problem.multiply(device).cpu(), want, rtol=0, atol=0, equal_nan=True)


def test_a_global_scale_for_each_column(device):
    problem = PackedProblem.random(columns=520)
    problem.expert_scales = torch.randn(problem.weight_codes.shape[:2]).exp()
    problem.assert_is_right(device)


@pytest.mark.parametrize(
    ("token", "expert"), [(1e-30, 1e-3), (1e-3, 1e-30), (1e30, 1e-30), (1e-30, 1e30), (1e25, 1.0)]
)
def test_global_scales_far_from_one(device, token, expert):
    problem = PackedProblem.random()
    problem.token_scales *= token
    problem.expert_scales *= expert * 2688
    problem.assert_is_right(device)


@each_kind
def test_the_padding_among_the_scales_is_never_used(device, kind):
    """Other quantizers leave those bytes unwritten."""
    # CUTLASS multiplies zeros by the scales that pad a row, so there only whole rows of padding are free.
    k = 256 if backend(device) in ("sm100", "sm110") else 160
    problem = PackedProblem.random(k=k, tail=9, kind=kind)
    arguments = problem.arguments(device)
    for name in ("activation_block_scales", "weight_block_scales"):
        swizzled = arguments[name].view(torch.uint8)
        swizzled[swizzled == 0] = 0xFF
    if kind == "nvfp4":
        arguments["activation_token_scales"] = problem.token_scales.clone().to(device)
        arguments["activation_token_scales"][-9:] = torch.nan
    assert_same_bits(problem.op(**arguments), problem.multiply(device))


@pytest.mark.parametrize("four_over_six", [False, True])
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_every_way_in_gives_the_same_bits(device, arithmetic, four_over_six):
    problem = Problem.random(device)
    recipe = {"four_over_six": four_over_six, "arithmetic": arithmetic}
    left = nvfp4_moe.quantize_activations(problem.matrix, problem.offsets, **recipe)
    right = nvfp4_moe.quantize_weights(problem.weight, **recipe)
    rest = left.block_scales, right.block_scales, problem.offsets, left.global_scales, right.global_scales
    want = ops.grouped_nvfp4_gemm(left.data, right.data.mT, *rest)
    assert_same_bits(
        ops.grouped_nvfp4_gemm(left.data.view(torch.uint8), right.data.view(torch.uint8).mT, *rest), want
    )
    assert_same_bits(
        nvfp4_moe.grouped_gemm(problem.matrix, problem.weight, offs=problem.offsets, **recipe), want
    )
    assert_same_bits(problem.step(**recipe)[0], want)
    assert_same_bits(problem.forward(weight_quantized=right, **recipe), want)
    assert_same_bits(problem.but(weight=right).forward(**recipe), want)


def test_the_error_against_bf16_is_that_of_two_quantized_operands(device):
    problem = Problem.random(device, k=512)
    want = grouped_product(problem.matrix, problem.weight, problem.offsets)
    assert relative_error(problem.forward(), want) == pytest.approx(0.134, rel=0.05)


@pytest.fixture
def decoding_gpu(gpu):
    if has_block_scaled_cores(gpu):
        pytest.skip("block-scaled tensor cores sum in their own order")
    return gpu


@pytest.mark.usefixtures("decoding_gpu")
def test_the_gpu_paths_agree_with_a_bf16_gemm_on_the_decoded_operands(gpu):
    """All sum K in one order, which lets an op with BF16 activations share a trainer's bits."""
    problem = PackedProblem.random(k=1056, columns=264)
    problem.token_scales.fill_(1)
    problem.expert_scales.fill_(1)
    arguments = problem.arguments(gpu)
    left, right, left_scales, right_scales, offsets, token_scales, expert_scales = arguments.values()
    matrix = ops.dequantize_nvfp4_activations(left, left_scales, token_scales, offsets)
    weight = ops.dequantize_nvfp4_weights(right.mT, right_scales, expert_scales)
    assert_same_bits(ops.grouped_nvfp4_gemm(**arguments), ops.grouped_bf16_gemm(matrix, weight.mT, offsets))


@pytest.mark.usefixtures("decoding_gpu")
def test_exact_mxfp8_agrees_with_a_bf16_gemm_on_the_decoded_operands(gpu):
    problem = PackedProblem.random(k=7168, columns=264, kind="mxfp8-exact")
    matrix = decode_mxfp8(problem.codes, problem.scales).to(gpu, torch.bfloat16)
    weight = decode_mxfp8(problem.weight_codes, problem.weight_scales).to(gpu, torch.bfloat16)
    assert_same_bits(problem.multiply(gpu), ops.grouped_bf16_gemm(matrix, weight.mT, problem.offsets.to(gpu)))

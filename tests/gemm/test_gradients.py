"""The backward pass, and the BF16 GEMMs that it runs."""

import pytest
import torch
from reference import decode_nvfp4, grouped_gradients, grouped_product, swizzle_weights
from support import (
    PackedProblem,
    Problem,
    assert_rounded_once,
    assert_same_bits,
    each_gemm,
    ops,
    random_shape,
    saved_bytes,
)

from prime_kernels import backend, nvfp4_moe

each_backward = pytest.mark.parametrize("backward", ["dequant_bf16", "bf16"])


def backward_operands(problem, backward, **recipe):
    if backward == "bf16":
        return problem
    matrix = nvfp4_moe.quantize_activations(problem.matrix, problem.offsets, **recipe).dequantize()
    return problem.but(
        matrix=matrix, weight=nvfp4_moe.quantize_weights(problem.weight, **recipe).dequantize()
    )


@each_backward
@pytest.mark.parametrize("seed", range(10))
def test_gradients_against_fp64(device, seed, backward):
    problem = Problem.random(device, *random_shape(seed), tail=seed % 3 * 70)
    recipe = {"four_over_six": seed % 2 == 1}
    operands = backward_operands(problem, backward, **recipe)
    wanted = grouped_gradients(operands.gradient, operands.matrix, operands.weight, operands.offsets)
    for got, want in zip(problem.step(backward=backward, **recipe)[1:], wanted, strict=True):
        assert_rounded_once(got, want)


@pytest.mark.parametrize(
    ("sizes", "k", "columns"),
    [(range(0, 530, 23), 72, 136), ([5000, 2, 2300], 520, 776), ([1], 8, 8)],
    ids=["every tile height", "many tiles", "smallest"],
)
def test_the_bf16_ops_against_fp64(device, sizes, k, columns):
    problem = Problem.random(device, list(sizes), k, columns, tail=3)
    matrix, weight, offsets, gradient = problem.matrix, problem.weight, problem.offsets, problem.gradient
    grad_matrix, grad_weight = grouped_gradients(gradient, matrix, weight, offsets)
    assert_rounded_once(
        ops.grouped_bf16_gemm(matrix, weight, offsets), grouped_product(matrix, weight, offsets)
    )
    assert_rounded_once(ops.grouped_bf16_gemm(gradient, weight.mT, offsets), grad_matrix)
    assert_rounded_once(ops.grouped_bf16_weight_gradient(gradient, matrix, offsets).mT, grad_weight)


@each_backward
@pytest.mark.parametrize("sizes", [(32, 0, 160, 1056, 96), (8, 136, 24, 520)])
def test_gradients_have_the_bits_of_torchs_grouped_gemm(gpu, sizes, backward):
    promised = {9: ("sm80", "sm90", "sm120"), 10: ("sm100",)}
    if backend(gpu) not in promised.get(torch.cuda.get_device_capability()[0], ()):
        pytest.skip("torch has no grouped GEMM on this back end's tensor cores")
    problem = Problem.random(gpu, sizes, k=1056, columns=520)
    wanted = backward_operands(problem, backward).step(
        lambda x, w, offs: torch.nn.functional.grouped_mm(x, w, offs=offs)
    )
    assert_same_bits(problem.step(backward=backward)[1:], wanted[1:])


@pytest.mark.parametrize("per_row", [False, True], ids=["expert scales", "row scales"])
@pytest.mark.parametrize(
    ("sizes", "k", "columns"),
    [(range(0, 530, 23), 96, 136), ([700, 2, 300], 544, 328), ([1], 32, 8), ([9000], 64, 40)],
    ids=["every tile height", "many tiles", "smallest", "many rows"],
)
def test_the_input_gradient_multiplies_by_the_dequantized_weights(device, sizes, k, columns, per_row):
    packed = PackedProblem.random(list(sizes), k, columns, tail=3)
    scales, gradient = packed.weight_scales, torch.randn(len(packed.codes), columns).bfloat16()
    # From products that are subnormal to ones near overflow.
    exponents = (
        torch.linspace(-140, 100, len(sizes))[:, None] if len(sizes) > 3 else torch.zeros(len(sizes), 1)
    )
    global_scales = (exponents + torch.randn(len(sizes), columns if per_row else 1)).exp2()
    steps = scales.view(torch.float8_e4m3fn).float() * global_scales[..., None]
    unscaled = decode_nvfp4(packed.weight_codes, torch.full_like(scales, 0x38)).float()
    weight = (unscaled * steps.repeat_interleave(16, -1)).bfloat16()
    is_padding = swizzle_weights(torch.ones_like(scales)) != 1
    block_scales = swizzle_weights(scales).masked_fill(is_padding, 0x7F)

    arguments = gradient, packed.weight_codes, block_scales, packed.offsets, global_scales.squeeze(1)
    got = ops.grouped_nvfp4_input_gradient(*(tensor.to(device) for tensor in arguments))
    want = ops.grouped_bf16_gemm(*(tensor.to(device) for tensor in (gradient, weight, packed.offsets)))
    assert want[-4].any() and want.isfinite().all()
    assert_same_bits(got, want)


def test_dequant_bf16_saves_only_the_packed_operands(device):
    problem = Problem.random(device, [512] * 4, k=1024, columns=256)
    originals = problem.matrix.nbytes + problem.weight.nbytes
    assert 0.28 * originals < saved_bytes(problem.step) <= 0.3 * originals
    assert saved_bytes(lambda: problem.step(backward="bf16")) == originals + problem.offsets.nbytes


@each_gemm
def test_one_gradient_alone_is_the_same_and_saves_less(device, gemm):
    problem = Problem.random(device)
    both = saved_bytes(lambda: problem.step(gemm))
    for name, want in zip(("matrix", "weight"), problem.step(gemm)[1:], strict=True):
        leaf = getattr(problem, name).detach().requires_grad_()
        alone = problem.but(**{name: leaf})
        assert saved_bytes(lambda alone=alone: alone.forward(gemm).backward(problem.gradient)) < both
        assert_same_bits(leaf.grad, want)


@each_backward
def test_weights_quantized_before(device, backward):
    problem = Problem.random(device)
    quantized = nvfp4_moe.quantize_weights(problem.weight)
    assert_same_bits(
        problem.step(weight_quantized=quantized, backward=backward), problem.step(backward=backward)
    )
    # Frozen weights have no original: either mode multiplies by their dequantized values.
    matrix = problem.matrix.detach().requires_grad_()
    nvfp4_moe.grouped_gemm(matrix, quantized, problem.offsets, backward=backward).backward(problem.gradient)
    assert_same_bits(matrix.grad, problem.step()[1])


@each_gemm
def test_a_parameters_gradient_has_its_layout(device, gemm):
    problem = Problem.random(device)
    assert problem.step(gemm)[2].mT.is_contiguous()


@each_gemm
def test_a_second_derivative_is_refused(device, gemm):
    problem = Problem.random(device)
    out = problem.but(matrix=problem.matrix.requires_grad_()).forward(gemm)
    (gradient,) = torch.autograd.grad(out.square().sum(), problem.matrix, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()

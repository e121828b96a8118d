"""The three MXFP8 GEMMs together, as `grouped_gemm` runs them."""

import pytest
import torch
from reference import grouped_gradients, mxfp8_step
from support import (
    Problem,
    assert_mxfp8_product,
    assert_rounded_once,
    assert_same_bits,
    load_vectors,
    ops,
    random_shape,
    relative_error,
    saved_bytes,
)

from prime_kernels import mxfp8_moe, nvfp4_moe

gemm = mxfp8_moe.grouped_gemm
each_precision = pytest.mark.parametrize("exact", [False, True])

FORCED_TILES = ("wide",)


def assert_step_is_right(problem, exact):
    wanted = mxfp8_step(problem.gradient, problem.matrix, problem.weight, problem.offsets)
    for got, want in zip(problem.step(gemm, exact=exact), wanted, strict=True):
        assert_mxfp8_product(got, want, exact)


def add_outliers(problem, size):
    for tensor in (problem.matrix, problem.weight, problem.gradient):
        tensor[torch.rand(tensor.shape) < 0.005] *= size
    return problem


@each_precision
@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_against_fp64(device, seed, exact):
    assert_step_is_right(Problem.random(device, *random_shape(seed), tail=seed % 3 * 70), exact)


@each_precision
@pytest.mark.parametrize(
    ("sizes", "k", "columns"),
    [([5000, 2, 2300], 544, 776), ([200, 40], 7168, 264), ([1], 32, 8)],
    ids=["many tiles", "long sums", "smallest"],
)
def test_chosen_shapes_against_fp64(device, sizes, k, columns, exact):
    assert_step_is_right(Problem.random(device, sizes, k, columns), exact)


@each_precision
def test_3000_fold_outliers(device, exact):
    assert_step_is_right(add_outliers(Problem.random(device, [700, 300], 1024, 520), 3000), exact)


@each_precision
def test_a_real_models_activations_and_weights(device, exact):
    matrix, weight = (
        load_vectors(name)["x"].view(torch.bfloat16).to(device) for name in ("act_real_mlp_in", "wgt_real")
    )
    problem = Problem.random(device, [20, 16], k=576, columns=32)
    assert_step_is_right(problem.but(matrix=matrix, weight=weight.mT), exact)


def test_operands_of_one_sign(device):
    """Here the truncation in the FP8 tensor cores' sums does not cancel."""
    problem = Problem.random(device, [700, 300], 1024, 520)
    for tensor in (problem.matrix, problem.weight, problem.gradient):
        tensor.abs_()
    assert_step_is_right(problem, False)


def test_spans_of_very_different_size_all_count(device):
    problem = Problem.random(device, [512], k=512, columns=512)
    sizes = torch.tensor([1.0, 2**-30, 2**30, 2**-15]).repeat_interleave(128).bfloat16().to(device)
    assert_step_is_right(
        problem.but(matrix=problem.matrix * sizes, weight=problem.weight / sizes[:, None]), False
    )


@each_precision
def test_tiny_gradients_are_as_accurate_as_ordinary_ones(device, exact):
    """2^-40 is 0.9e-12, and a power of two changes no code."""
    problem = Problem.random(device)
    tiny = problem.but(gradient=problem.gradient * 2**-40).step(gemm, exact=exact)
    assert_same_bits([part * 2**40 for part in tiny[1:]], problem.step(gemm, exact=exact)[1:])


def test_the_error_against_bf16_is_that_of_two_quantized_operands(device):
    problem = Problem.random(device, [512], k=512)
    wanted = problem.step(lambda matrix, weight, _: (matrix.float() @ weight[0].float()).bfloat16())
    assert list(map(relative_error, problem.step(gemm), wanted)) == pytest.approx([0.0375] * 3, rel=0.08)


def test_high_precision_wgrad(device):
    problem = Problem.random(device)
    *same, grad_weight = problem.step(gemm, high_precision_wgrad=True)
    assert_same_bits(same, problem.step(gemm)[:2])
    assert_rounded_once(
        grad_weight, grouped_gradients(problem.gradient, problem.matrix, problem.weight, problem.offsets)[1]
    )


@each_precision
@pytest.mark.parametrize("outliers", [1, 3e5])
def test_weights_quantized_before_give_the_same_bits(device, exact, outliers):
    problem = add_outliers(Problem.random(device, k=416, columns=296), outliers)
    want = problem.step(gemm, exact=exact)
    both, one = (mxfp8_moe.quantize_weights(problem.weight, forward_only=flag) for flag in (False, True))
    for quantized in (both, one):
        assert_same_bits(problem.step(gemm, exact=exact, weight_quantized=quantized), want)

    def frozen_step(quantized):
        matrix = problem.matrix.detach().requires_grad_()
        out = gemm(matrix, quantized, problem.offsets, exact=exact)
        return out, *torch.autograd.grad(out, matrix, problem.gradient)

    assert_same_bits(frozen_step(both), want[:2])
    assert_same_bits(
        frozen_step(one), (want[0], problem.but(weight=one.dequantize()).step(gemm, exact=exact)[1])
    )


@pytest.mark.parametrize("outliers", [1, 40, 3000, 3e5])
def test_the_raw_ops_take_operands_however_they_were_rebased(device, outliers):
    """Spans that were never rebased join no slab, and so keep a few low bits more."""
    problem = add_outliers(Problem.random(device, k=416, columns=296), outliers)
    want, offsets = problem.step(gemm), problem.offsets
    for rebase in ("never", "lossless", "gemm"):
        x, g = (
            ops.quantize_mxfp8_activations(t, offsets, "both", rebase)
            for t in (problem.matrix, problem.gradient)
        )
        w = ops.quantize_mxfp8_weights(problem.weight.mT, "both", rebase)
        got = (
            ops.grouped_mxfp8_gemm(x[0], w[0].mT, x[1], w[1], offsets),
            ops.grouped_mxfp8_gemm(g[0], w[2].mT, g[1], w[3], offsets),
            ops.grouped_mxfp8_weight_gradient(g[2], x[2], g[3], x[3], offsets).mT,
        )
        if rebase != "never":
            assert_same_bits(got, want)
        wanted = mxfp8_step(problem.gradient, problem.matrix, problem.weight, offsets)
        for result, exact in zip(got, wanted, strict=True) if outliers <= 3000 else ():
            assert_mxfp8_product(result, exact, False)


@pytest.mark.parametrize("size", [2**-5, 2**-7, 2**-20])
def test_a_small_column_beside_large_ones_is_as_accurate(device, size):
    """Its zeros and its round values could move to the slab's scale, and must not take the others along."""
    problem = Problem.random(device, [300], 512, 64)
    problem.weight[:, :, 5] *= size
    problem.weight[:, :32, 5] = 0
    want = mxfp8_step(problem.gradient, problem.matrix, problem.weight, problem.offsets)[0]
    assert relative_error(gemm(problem.matrix, problem.weight, problem.offsets)[:, 5], want[:, 5]) < 3e-3


def test_activations_are_saved_quantized(device):
    problem = Problem.random(device, [1024] * 2, k=256, columns=64)
    assert (
        0.5 < (saved_bytes(lambda: problem.step(gemm)) - problem.weight.nbytes) / problem.matrix.nbytes < 0.6
    )


@pytest.mark.parametrize("prefix", ["", "dequant_"])
@pytest.mark.parametrize("seed", range(4))
def test_nvfp4s_mxfp8_backward_is_close_to_its_bf16_twin(device, seed, prefix):
    problem = Problem.random(device, *random_shape(seed), tail=seed)
    out, *got = problem.step(backward=f"{prefix}mxfp8")
    twin_out, *twin = problem.step(backward=f"{prefix}bf16")
    assert_same_bits(out, twin_out)
    assert all(0.02 < error < 0.05 for error in map(relative_error, got, twin))
    if prefix:
        matrix = nvfp4_moe.quantize_activations(problem.matrix, problem.offsets).dequantize()
        problem = problem.but(matrix=matrix, weight=nvfp4_moe.quantize_weights(problem.weight).dequantize())
    assert_same_bits(got, problem.step(gemm)[1:])

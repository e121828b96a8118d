"""Tensors of more than 2^31 elements. Each is checked at its far end, against a small call."""

import pytest
import torch
from support import Problem, assert_same_bits, bits, each_forward, each_module, offsets_of, ops

WIDTH = 4096
ROWS = 2**31 // WIDTH + 256
END = 128


def ending_in(last, count):
    """`count` entries along the first axis, of which only the last few are not zero."""
    tensor = last.new_zeros(count, *last.shape[1:])
    tensor[-len(last) :] = last
    return tensor


def stretched(problem):
    """The last group keeps its rows, and the first grows."""
    offsets = offsets_of([ROWS - END, END]).to(problem.offsets.device)
    return Problem(
        ending_in(problem.matrix, ROWS), problem.weight, offsets, ending_in(problem.gradient, ROWS)
    )


@pytest.fixture(autouse=True)
def release_gpu_memory():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("k", "columns"), [(WIDTH, 8), (32, WIDTH)], ids=["input", "output"])
@each_forward
def test_many_rows(device, k, columns, gemm):
    small = Problem.random(device, [0, END], k, columns)
    want = small.step(gemm)
    large = stretched(small)
    assert max(large.matrix.numel(), large.gradient.numel()) > 2**31
    out, grad_matrix, grad_weight = large.step(gemm)
    assert_same_bits((out[-END:], grad_matrix[-END:], grad_weight[1]), (want[0], want[1], want[2][1]))
    assert not out[:END].any() and not grad_weight[0].any()


@each_module
def test_many_weights(device, module):
    experts = 130
    small = Problem.random(device, [END], WIDTH, WIDTH)
    offsets = offsets_of([0] * (experts - 1) + [END]).to(device)
    weight = ending_in(small.weight.mT, experts).mT
    assert weight[:-1].numel() > 2**31
    quantized = module.quantize_weights(weight)
    del weight
    want = small.step(module.grouped_gemm)
    matrix = small.matrix.requires_grad_()
    out = module.grouped_gemm(matrix, quantized, offsets)
    out.backward(small.gradient)
    assert_same_bits((out, matrix.grad), want[:2])
    grad_weight = ops.grouped_bf16_weight_gradient(small.gradient, matrix.detach(), offsets)
    assert_same_bits(grad_weight[-1].T, small.step(backward="bf16")[2][0])
    assert not bits(grad_weight[-2]).any()
